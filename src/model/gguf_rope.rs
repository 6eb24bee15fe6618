//! Reads RoPE's frequencies from a GGUF's keys and tensors.

use super::checks::{self, unsupported};
use super::families::{Family, Role};
use super::gguf_keys::Keys;
use super::rope::{self, Rope, Yarn};
use super::source::TensorSource;
use super::{LongRope, RopeSpec};
use crate::Result;

impl Keys<'_> {
    pub(super) fn rope(&self, head_size: usize, max_context: usize, source: &mut TensorSource) -> Result<Rope> {
        let path = source.path;
        let rotated = checks::rotated(path, self.size("rope.dimension_count", Some(head_size))?, head_size)?;
        if rotated < head_size && source.family.pairs_halves && source.family.rotated_share.is_none() {
            return Err(unsupported(path, "RoPE over part of a head"));
        }
        let base = self.float("rope.freq_base")?.map_or(rope::DEFAULT_BASE, f64::from);
        let base = checks::positive(path, "the RoPE base", base)?;
        let scaling = self.string("rope.scaling.type")?;
        let scaling = scaling.as_deref();
        let factor = match scaling {
            Some("none") => None,
            // The divisors are tensors.
            Some("longrope") if source.has(Role::LongRopeDivisors, 0) => None,
            Some("linear" | "yarn") | None => self.float("rope.scaling.factor")?.or(self.float("rope.scale_linear")?),
            Some(other) => {
                return Err(unsupported(
                    path,
                    format_args!("RoPE scaling of the type {other:?} (supported: linear, yarn)"),
                ));
            }
        };
        // Converters write zero for no scaling.
        let factor = factor.filter(|factor| *factor != 0.0).map_or(1.0, f64::from);
        let factor = checks::positive(path, "the RoPE scaling factor", factor)?;

        let yarn = (scaling == Some("yarn")).then(|| self.yarn(factor, max_context, source.family)).transpose()?;
        let divided_by = |divisors: Vec<f32>| {
            rope::frequencies(head_size, rotated, base, |pair, _| {
                yarn.as_ref().map_or(factor, |yarn| yarn.divisor(pair, rotated, base)) * f64::from(divisors[pair])
            })
        };
        let frequencies = divided_by(take_divisors(source, Role::RopeDivisors, rotated / 2)?);
        let mut rope = match &yarn {
            Some(yarn) => yarn.rope(frequencies).over(rotated),
            None => Rope::new(frequencies).over(rotated),
        };
        if source.has(Role::LongRopeDivisors, 0) {
            rope.spec.long = Some(LongRope {
                original_context: self.size("rope.scaling.original_context_length", None)?,
                frequencies: divided_by(take_divisors(source, Role::LongRopeDivisors, rotated / 2)?),
            });
        }
        Ok(rope)
    }

    /// The rotations of the layers that have a sliding window, which are never scaled.
    pub(super) fn window_rope(&self, head_size: usize, usual_base: f64) -> Result<RopeSpec> {
        let path = self.metadata.path();
        let rotated = checks::rotated(path, self.size("rope.dimension_count_swa", Some(head_size))?, head_size)?;
        let base = self.factor("rope.freq_base_swa")?.map_or(usual_base, f64::from);
        Ok(Rope::new(rope::frequencies(head_size, rotated, base, |_, _| 1.0)).over(rotated).spec)
    }

    /// YaRN's factor, if the model has that scaling.
    pub(super) fn yarn_factor(&self) -> Result<Option<f64>> {
        let is_yarn = self.string("rope.scaling.type")?.is_some_and(|kind| kind == "yarn");
        Ok(self.factor("rope.scaling.factor")?.filter(|_| is_yarn).map(f64::from))
    }

    fn yarn(&self, factor: f64, max_context: usize, family: &Family) -> Result<Yarn> {
        let turns =
            |name, usual| checks::positive(self.metadata.path(), name, self.float(name)?.map_or(usual, f64::from));
        // The converter puts two settings under this key. One is the scale; the other, which transformers and
        // llama.cpp both ignore, is less than 1.
        let scale = self.float("rope.scaling.yarn_attn_factor")?.filter(|&scale| scale >= 1.0);
        Ok(Yarn {
            factor,
            original_context: self.size("rope.scaling.original_context_length", Some(max_context))? as f64,
            fast_turns: turns("rope.scaling.yarn_beta_fast", Yarn::FAST_TURNS)?,
            slow_turns: turns("rope.scaling.yarn_beta_slow", Yarn::SLOW_TURNS)?,
            truncates: self.boolean("rope.scaling.yarn_truncate")?.unwrap_or(family.truncates_yarn),
            scale: scale.map_or(Yarn::scale(factor, 1.0), f64::from),
        })
    }
}

/// What each of so many `pairs` has its frequency divided by.
fn take_divisors(source: &mut TensorSource, role: Role, pairs: usize) -> Result<Vec<f32>> {
    if !source.has(role, 0) {
        return Ok(vec![1.0; pairs]);
    }
    let divisors = source.take_vector(role, 0, pairs)?;
    for divisor in &divisors {
        checks::positive(source.path, "a RoPE frequency's divisor", f64::from(*divisor))?;
    }
    Ok(divisors)
}
