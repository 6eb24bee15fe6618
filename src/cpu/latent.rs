//! The steps of latent attention that come before and after the attention itself.

use super::attention::rotate;
use super::norms::normalise;
use super::{Activations, Pool, Rotations, Rows, Write, multiply};
use crate::model::{LatentSpec, Norm};

/// Floats with a part for each head of each token.
pub(crate) struct ByHead<Floats> {
    pub floats: Floats,
    /// The floats from one head to the next, and from one token to the next.
    pub head_pitch: usize,
    pub token_pitch: usize,
}

/// Multiplies each of so many `heads` by its own part of the stacked `rows`. `input` is scratch.
pub(crate) fn multiply_heads(
    pool: &Pool,
    rows: Rows<'_>,
    heads: usize,
    input: &mut Activations,
    values: &ByHead<&[f32]>,
    out: ByHead<&mut [f32]>,
) {
    let height = rows.rows / heads;
    for head in 0..heads {
        input.set(&values.floats[head * values.head_pitch..], rows.columns, values.token_pitch);
        let own = rows.slice(head * height..(head + 1) * height);
        multiply(pool, &[own], input, &mut out.floats[head * out.head_pitch..], out.token_pitch, Write::Store);
    }
}

/// One layer's latent attention.
pub(crate) struct Latent<'a> {
    pub spec: LatentSpec,
    /// The weights of the RMS norm over the latent.
    pub norm: &'a [f32],
    pub rotations: Rotations<'a>,
}

impl Latent<'_> {
    /// Writes all of a token's `row` for attention but the queries' parts in the latent's space: their rotated parts, and
    /// then its key. `queries` are its heads as they were projected, and `latent` is followed by the key's rotated part.
    pub(crate) fn fill_row(&self, token: usize, queries: &[f32], latent: &[f32], row: &mut [f32]) {
        let spec @ LatentSpec { kv_rank, nope_size, rope_size, .. } = self.spec;
        let finish_head = |head: &mut [f32], turning: &[f32]| {
            let (padding, rotated) = head[kv_rank..].split_at_mut(spec.padded_rank() - kv_rank);
            padding.fill(0.0);
            rotated.copy_from_slice(&turning[..rope_size]);
            rotate(rotated, self.rotations.of(token));
        };
        let (heads, key) = row.split_at_mut(spec.attention().query_width());
        for (head, query) in heads.chunks_mut(key.len()).zip(queries.chunks(nope_size + rope_size)) {
            finish_head(head, &query[nope_size..]);
        }
        key[..kv_rank].copy_from_slice(&latent[..kv_rank]);
        normalise(&mut key[..kv_rank], Norm::Rms, self.norm, LatentSpec::EPSILON);
        finish_head(key, &latent[kv_rank..]);
    }
}
