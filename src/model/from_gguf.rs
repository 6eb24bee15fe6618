//! Opens a GGUF or PowerInfer model.

use std::path::Path;

use super::family::{Dialect, FIRST_POSITION_ROW, GGUF_LAYOUTS, Layout, Role, unsupported};
use super::rope::{self, Rope, Yarn};
use super::source::Source;
use super::{Activation, Description, Norm, Quantisation, Routing, Weights, checks, counts, prepared};
use crate::format::gguf::{Gguf, Metadata};
use crate::format::prepared::Container;
use crate::format::tensor::Tensors;
use crate::{Error, Result};

/// Keys that change the output unless they have the value beside them.
const NEUTRAL_FLOATS: [(&str, f32); 6] = [
    ("attention.scale", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

pub(super) fn open(path: &Path) -> Result<Weights> {
    read(Gguf::open(path)?.with_later_parts()?)
}

pub(super) fn read(gguf: Gguf) -> Result<Weights> {
    let path = &gguf.metadata.path().to_owned();
    if let Some(container) = Container::of(&gguf.metadata)? {
        return prepared::open(path, container, gguf);
    }
    let Gguf { metadata, powerinfer, tensors } = gguf;
    let mut weights = assemble(&metadata, powerinfer, tensors)?;
    // Other models may share the folder, and the counts are not theirs.
    if powerinfer
        && weights.description.routing.is_none()
        && let Some(counts) = counts::read_beside(path, &weights.description)?
    {
        weights.layers.iter_mut().zip(counts).for_each(|(layer, counts)| layer.firing_counts = Some(counts));
    }
    Ok(weights)
}

pub(super) fn assemble(metadata: &Metadata, powerinfer: bool, tensors: Tensors) -> Result<Weights> {
    let path = metadata.path();
    let architecture = required(path, "general.architecture", metadata.string("general.architecture")?)?;
    let mut source = Source { path, layout: Layout::find(GGUF_LAYOUTS, architecture, path)?, tensors };
    let description = Keys { metadata, architecture }.describe(powerinfer, &mut source)?;
    let tied = !source.has(Role::Output, 0);
    let mut weights = Weights::assemble(description, source, tied, Quantisation::None)?;

    weights.predictor_threshold = metadata.float("powerinfer.sparse_threshold")?.unwrap_or(0.0);
    if weights.predictor_threshold.is_nan() {
        return Err(Error::invalid_model(path, "powerinfer.sparse_threshold is not a number"));
    }
    Ok(weights)
}

fn required<T>(path: &Path, key: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid_model(path, format!("key {key:?} is missing")))
}

/// The keys under one architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl Keys<'_> {
    fn describe(&self, powerinfer: bool, source: &mut Source) -> Result<Description> {
        let (path, layout) = (source.path, source.layout);
        self.refuse_what_is_not_computed()?;
        let width = self.size("embedding_length", None)?;
        let heads = self.size("attention.head_count", None)?;
        let head_size = checks::head_size(path, self.size("attention.key_length", Some(width / heads))?)?;
        if self.size("attention.value_length", Some(head_size))? != head_size {
            return Err(unsupported(path, "keys and values of different sizes"));
        }
        let (rope, max_context) = if layout.has(Role::Positions) {
            // PowerInfer's converter writes a length that the table does not have.
            let positions = source.rows(Role::Positions, 0)?.saturating_sub(FIRST_POSITION_ROW);
            (Rope::none(head_size), checks::size(path, "the number of positions", positions as u64)?)
        } else {
            let max_context = self.size("context_length", None)?;
            (self.rope(head_size, max_context, source)?, max_context)
        };
        // Converters write zero for no window.
        let window = self.metadata.integer(&self.key("attention.sliding_window"))?.filter(|&window| window > 0);
        let window = window.map(|window| checks::size(path, "the sliding window", window)).transpose()?;
        let (epsilon_key, usual_epsilon) = match layout.norm {
            Norm::Rms => ("attention.layer_norm_rms_epsilon", None),
            Norm::Layer => ("attention.layer_norm_epsilon", Some(1e-5)),
        };
        let (neurons, routing) = self.feed_forward(layout)?;
        Ok(Description {
            layers: self.size("block_count", None)?,
            width,
            neurons,
            routing,
            heads,
            kv_heads: self.size("attention.head_count_kv", Some(heads))?,
            head_size,
            vocabulary: source.rows(Role::Embedding, 0)?,
            max_context: max_context.max(rope.context),
            norm: layout.norm,
            norm_epsilon: required(path, &self.key(epsilon_key), self.float(epsilon_key)?.or(usual_epsilon))?,
            activation: match self.metadata.string(&self.key("hidden_activation"))? {
                Some(name) => layout.named_activation(name, path)?,
                None if powerinfer && !layout.activation.is_relu() => Activation::Relu,
                None => layout.activation,
            },
            parallel: layout.parallel,
            windows: Vec::from_iter(window.map(Some)),
            rope_frequencies: rope.frequencies,
            rope_scale: rope.scale,
        })
    }

    /// A layer's own neurons, and its experts. The defaults are those of llama.cpp.
    fn feed_forward(&self, layout: &Layout) -> Result<(usize, Option<Routing>)> {
        let (path, length) = (self.metadata.path(), self.size("feed_forward_length", None)?);
        let is_qwen = matches!(layout.dialect, Dialect::Qwen2Moe | Dialect::Qwen3Moe);
        if !is_qwen && self.metadata.integer(&self.key("expert_count"))?.is_none_or(|count| count == 0) {
            return Ok((length, None));
        } else if !layout.has(Role::Router) {
            return Err(unsupported(path, format_args!("experts in the architecture {:?}", self.architecture)));
        }
        let is_softmax = self.metadata.integer(&self.key("expert_gating_func"))?.is_none_or(|kind| kind <= 1);
        let is_grouped = self.metadata.integer(&self.key("expert_group_count"))?.is_some_and(|groups| groups > 1);
        if !is_softmax || is_grouped || self.float("expert_weights_scale")?.is_some_and(|it| it != 0.0 && it != 1.0) {
            return Err(unsupported(path, "experts that are weighted other than by a plain softmax"));
        }
        let used = self.size("expert_used_count", None)?;
        let renormalises = self.metadata.boolean(&self.key("expert_weights_norm"))?;
        let routing = Routing {
            experts: self.size("expert_count", None)?,
            used,
            neurons: self
                .size("expert_feed_forward_length", Some(if is_qwen { length.div_ceil(used) } else { length }))?,
            renormalises: renormalises.unwrap_or(layout.dialect != Dialect::Qwen2Moe),
        };
        let shared = layout.has(Role::SharedGate).then(|| self.size("expert_shared_feed_forward_length", Some(length)));
        Ok((shared.transpose()?.unwrap_or(0), Some(routing)))
    }

    fn refuse_what_is_not_computed(&self) -> Result<()> {
        let path = self.metadata.path();
        if self.metadata.boolean(&self.key("attention.causal"))? == Some(false) {
            return Err(unsupported(path, "attention that is not causal"));
        }
        // It may be a number or a list.
        if !matches!(self.metadata.integer(&self.key("attention.sliding_window_pattern")), Ok(None)) {
            return Err(unsupported(path, "GGUF files whose windows differ from layer to layer"));
        }
        for (name, neutral) in NEUTRAL_FLOATS {
            if let Some(value) = self.float(name)?.filter(|value| *value != neutral) {
                return Err(unsupported(path, format_args!("{} = {value}", self.key(name))));
            }
        }
        Ok(())
    }

    fn rope(&self, head_size: usize, max_context: usize, source: &mut Source) -> Result<Rope> {
        let path = source.path;
        let rotated = self.size("rope.dimension_count", Some(head_size))?;
        if rotated > head_size || !rotated.is_multiple_of(2) {
            return Err(Error::invalid_model(path, format!("RoPE cannot rotate {rotated} of a head's {head_size}")));
        }
        if rotated < head_size && source.layout.pairs_halves {
            return Err(unsupported(path, "RoPE over part of a head"));
        }
        let base = self.float("rope.freq_base")?.map_or(rope::DEFAULT_BASE, f64::from);
        let base = checks::positive(path, "the RoPE base", base)?;
        let scaling = self.metadata.string(&self.key("rope.scaling.type"))?;
        let factor = match scaling {
            Some("none") => None,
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

        let mut divisors = vec![1.0; rotated / 2];
        if source.has(Role::RopeDivisors, 0) {
            divisors = source.take_vector(Role::RopeDivisors, 0, divisors.len())?;
        }
        for divisor in &divisors {
            checks::positive(path, "a RoPE frequency's divisor", f64::from(*divisor))?;
        }
        let yarn = (scaling == Some("yarn")).then(|| self.yarn(factor, max_context)).transpose()?;
        let frequencies = rope::frequencies(head_size, rotated, base, |pair, _| {
            yarn.as_ref().map_or(factor, |yarn| yarn.divisor(pair, rotated, base)) * f64::from(divisors[pair])
        });
        Ok(match yarn {
            Some(yarn) => yarn.rope(frequencies),
            None => Rope::new(frequencies),
        })
    }

    fn yarn(&self, factor: f64, max_context: usize) -> Result<Yarn> {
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
            truncates: true,
            scale: scale.map_or(Yarn::scale(factor, 1.0), f64::from),
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn float(&self, name: &str) -> Result<Option<f32>> {
        self.metadata.float(&self.key(name))
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let (path, key) = (self.metadata.path(), self.key(name));
        match self.metadata.integer(&key)? {
            Some(value) => checks::size(path, &key, value),
            None => required(path, &key, default),
        }
    }
}
