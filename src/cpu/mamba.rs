//! Mamba-2. Tokens run one after another, so no bit depends on how a text is cut into chunks.

use super::delta_net::part;
use super::kernels::Kernels;
use super::norms::{add_scaled, normalise, softplus};
use super::stages::Stage;
use super::{Disjoint, Pool};
use crate::model::{Activation, MAX_HEAD_SIZE, MambaSpec, Norm};

/// The channels that one task convolves. It divides the channels of every model.
const STRIP: usize = 16;

/// One layer's Mamba-2. The vectors are those of [`RecurrentVectors`](crate::model::RecurrentVectors).
pub(crate) struct Mamba<'a> {
    pub spec: MambaSpec,
    pub convolution: &'a [f32],
    pub decay: &'a [f32],
    pub norm: &'a [f32],
    pub epsilon: f32,
}

impl Mamba<'_> {
    /// Advances a sequence's `state` over its tokens from `position` on.
    ///
    /// `projected` is `[token][projected_width]`, and is overwritten. `out` is `[token][inner_width]`. The state is
    /// `[head][state_size][head_size]`, and then `[strip][position % (taps - 1)][STRIP]` of earlier inputs.
    #[allow(unsafe_code)]
    pub(crate) fn run(&self, pool: &Pool, state: &mut [f32], projected: &mut [f32], position: usize, out: &mut [f32]) {
        let spec @ MambaSpec { heads, head_size, groups, state_size, taps } = self.spec;
        let (pitch, tokens) = (spec.projected_width(), out.len() / spec.inner_width());
        if position == 0 {
            state.fill(0.0);
        }
        let (matrices, histories) = state.split_at_mut(spec.matrix_floats());
        let [matrices, histories, projected, out] = [matrices, histories, projected, out].map(Disjoint::new);

        let convolve_strip = |strip: usize| {
            // SAFETY: in this stage, one task has a strip of every token, and that strip's history.
            let history = unsafe { histories.slice(part(strip, (taps - 1) * STRIP)) };
            for token in 0..tokens {
                let start = token * pitch + strip * STRIP;
                // SAFETY: as above.
                self.convolve(strip, position + token, history, unsafe { projected.slice(start..start + STRIP) });
            }
        };
        let advance_head = |head: usize| {
            // SAFETY: this stage only reads `projected`, and one task has a head's matrix and outputs.
            let matrix = unsafe { matrices.slice(part(head, state_size * head_size)) };
            for token in 0..tokens {
                // SAFETY: as above.
                let (row, out) =
                    unsafe { (projected.read(part(token, pitch)), out.slice(part(token * heads + head, head_size))) };
                self.advance(head, row, matrix, out);
            }
        };
        let normalise_token = |token: usize| {
            // SAFETY: in this stage, one task has a token's outputs.
            let out = unsafe { out.slice(part(token, spec.inner_width())) };
            let size = spec.inner_width() / groups;
            for (group, weights) in out.chunks_mut(size).zip(self.norm.chunks(size)) {
                normalise(group, Norm::Rms, weights, self.epsilon);
            }
        };
        let stages = [Stage::new(spec.channels() / STRIP), Stage::new(heads), Stage::new(tokens)];
        pool.run_stages(&stages, &|task| match task.stage {
            0 => convolve_strip(task.item),
            1 => advance_head(task.item),
            _ => normalise_token(task.item),
        });
    }

    /// Replaces one token's `values` in a strip with their activated convolution, and adds them to its `history`.
    fn convolve(&self, strip: usize, position: usize, history: &mut [f32], values: &mut [f32]) {
        let (taps, channels) = (self.spec.taps, self.spec.channels());
        let row = |index: usize| &self.convolution[index * channels..][part(strip, STRIP)];
        let mut sums = [0.0; STRIP];
        sums.copy_from_slice(row(taps));
        for tap in 0..taps {
            let inputs = if tap + 1 < taps { &history[part((position + tap) % (taps - 1), STRIP)] } else { &*values };
            for ((sum, input), weight) in sums.iter_mut().zip(inputs).zip(row(tap)) {
                *sum += input * weight;
            }
        }
        history[part(position % (taps - 1), STRIP)].copy_from_slice(values);
        values.copy_from_slice(&sums);
        (Kernels::best().activate)(Activation::Silu, values, &[1.0; STRIP]);
    }

    /// Advances one head's `matrix` over a token whose `row` has been convolved, and writes its gated output.
    fn advance(&self, head: usize, row: &[f32], matrix: &mut [f32], out: &mut [f32]) {
        let spec @ MambaSpec { heads, head_size, groups, state_size, .. } = self.spec;
        let ([rate, bias, skip, _], group) = (self.decay.as_chunks().0[head], head / (heads / groups));
        let step = softplus(row[spec.time_step_start() + head] + bias);
        let (decay, inputs, shared) = ((rate * step).exp(), &row[part(head, head_size)], &row[spec.inner_width()..]);
        let (writes, reads) = (&shared[part(group, state_size)], &shared[part(groups + group, state_size)]);
        let sums = &mut [0.0; MAX_HEAD_SIZE][..head_size];
        for ((line, write), read) in matrix.chunks_exact_mut(head_size).zip(writes).zip(reads) {
            let gain = step * write;
            for ((held, input), sum) in line.iter_mut().zip(inputs).zip(sums.iter_mut()) {
                *held = decay * *held + gain * input;
                *sum += *held * read;
            }
        }
        add_scaled(sums, skip, inputs);
        out.copy_from_slice(&row[spec.channels()..][part(head, head_size)]);
        (Kernels::best().activate)(Activation::Silu, out, sums);
    }
}
