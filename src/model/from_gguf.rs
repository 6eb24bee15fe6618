//! Opens a GGUF or PowerInfer model.

use std::path::Path;

use super::checks::{self, unsupported};
use super::families::{FIRST_POSITION_ROW, Family, GGUF_FAMILIES, GgufLayer, Role};
use super::gguf_keys::{Keys, required};
use super::mtp::HeadTensors;
use super::rope::{self, Rope, Yarn};
use super::source::TensorSource;
use super::{
    Activation, AttentionSpec, Config, LayerSpec, Mixer, Norm, NormSpec, Quantisation, Weights, counts, indexer_reader,
    neutral, ngram_reader, prepared, relu_names, streams_reader,
};
use crate::format::gguf::{Gguf, Metadata, Value};
use crate::format::prepared::Container;
use crate::format::tensor::Tensors;
use crate::{Error, Result};

pub(super) fn open(path: &Path) -> Result<Weights> {
    read(Gguf::open(path)?.with_later_parts()?)
}

pub(super) fn read(gguf: Gguf) -> Result<Weights> {
    let path = gguf.metadata.path().to_owned();
    read_as_at(gguf, &path)
}

/// Any firing counts lie beside `path`.
pub(super) fn read_as_at(gguf: Gguf, path: &Path) -> Result<Weights> {
    let has_counts_beside = gguf.powerinfer && Container::of(&gguf.metadata)?.is_none();
    let mut weights = read_alone(gguf)?;
    // Other models may share the folder, and the counts are not theirs.
    if has_counts_beside
        && !weights.has_experts()
        && let Some(counts) = counts::read_beside(path, &weights.config)?
    {
        weights.set_firing_counts(counts);
    }
    Ok(weights)
}

/// Reads what the GGUF itself holds, and no file beside it.
fn read_alone(gguf: Gguf) -> Result<Weights> {
    match Container::of(&gguf.metadata)? {
        Some(container) => prepared::open(container, gguf),
        None => assemble(&gguf.metadata, gguf.powerinfer, gguf.tensors),
    }
}

pub(super) fn assemble(metadata: &Metadata, powerinfer: bool, tensors: Tensors) -> Result<Weights> {
    let path = metadata.path();
    if let Some(kind) = metadata.string("general.type")?.filter(|kind| *kind != "model") {
        return Err(unsupported(
            path,
            format_args!("a GGUF file of the type {kind:?}: name the model that it goes with"),
        ));
    }
    let architecture = required(path, "general.architecture", metadata.string("general.architecture")?)?;
    // Older converters gave such a file no type.
    if architecture == "clip" {
        return Err(unsupported(path, "an mmproj file, which encodes pictures: name the model that it goes with"));
    }
    let mut source = TensorSource { path, family: Family::find(GGUF_FAMILIES, architecture, path)?, tensors };
    let keys = Keys::new(metadata, architecture)?;
    let head = HeadTensors::in_gguf(&source);
    source.drop_layers(keys.layers..keys.layers + keys.draft_layers);
    let config = keys.describe(powerinfer, &mut source)?;
    checks::config(path, &config)?;
    neutral::check_gguf(&keys, source.family, &config)?;
    let tied = !source.has(Role::Output, 0);
    let ngram_hash = config.ngrams.map(|spec| ngram_reader::gguf_hash(&keys, spec)).transpose()?;
    let mut weights = Weights::assemble(config, source, tied, ngram_hash, Quantisation::None)?;
    weights.mtp = head.map(|head| head.read_or_explain(&weights, Quantisation::None));

    weights.contents.note = indexer_reader::gguf_note(&keys, &weights.config)?;
    weights.predictor_threshold = metadata.float("powerinfer.sparse_threshold")?.unwrap_or(0.0);
    if weights.predictor_threshold.is_nan() {
        return Err(Error::invalid_model(path, "powerinfer.sparse_threshold is not a number"));
    }
    Ok(weights)
}

impl Keys<'_> {
    fn describe(&self, powerinfer: bool, source: &mut TensorSource) -> Result<Config> {
        let (path, family) = (source.path, source.family);
        let hidden_size = self.size("embedding_length", None)?;
        let heads = self.size("attention.head_count", None)?;
        let head_size = checks::head_size(path, self.size("attention.key_length", Some(hidden_size / heads))?)?;
        if self.size("attention.value_length", Some(head_size))? != head_size {
            return Err(unsupported(path, "keys and values of different sizes"));
        }
        let (rope, max_context) = if family.has(Role::Positions) {
            // PowerInfer's converter writes a length that the table does not have.
            let positions = source.rows(Role::Positions, 0)?.saturating_sub(FIRST_POSITION_ROW);
            (Rope::none(head_size), checks::size(path, "the number of positions", positions as u64)?)
        } else {
            let max_context = self.size("context_length", None)?;
            (self.rope(head_size, max_context, source)?, max_context)
        };
        let (epsilon_key, usual_epsilon) = match family.norm {
            Norm::Rms => ("attention.layer_norm_rms_epsilon", None),
            Norm::Layer => ("attention.layer_norm_epsilon", Some(1e-5)),
        };
        let epsilon = required(path, &self.key(epsilon_key), self.float(epsilon_key)?.or(usual_epsilon))?;
        let norm = NormSpec { kind: family.norm, epsilon };
        let kv_heads = self.kv_heads(family, heads)?;
        let attention = AttentionSpec {
            heads,
            kv_heads,
            head_size,
            window: self.window()?,
            has_rope: true,
            has_gate: false,
            indexer: None,
        };
        let activation = self.activation(powerinfer, family)?;
        let ffn = (family.gguf_ffn)(&GgufLayer { keys: self, activation })?;
        let layer = |has_rope| {
            let mixer = Mixer::Attention(AttentionSpec { has_rope, ..attention });
            LayerSpec { mixer, ffn, norm, parallel: family.parallel }
        };
        let mut layers: Vec<_> = self.layers_with_rope(family)?.into_iter().map(layer).collect();
        (family.gguf_mixers)(self, &mut layers)?;
        Ok(Config {
            hidden_size,
            vocab_size: source.rows(Role::Embedding, 0)?,
            max_context: max_context.max(rope.context),
            rope: rope.spec,
            layers,
            output_norm: norm,
            streams: family.has_streams().then(|| streams_reader::gguf_spec(self)).transpose()?,
            ngrams: if family.has_streams() { ngram_reader::gguf_spec(self)? } else { None },
        })
    }

    /// The key and value heads of the layers that have attention. Ollama gives a hybrid's other layers 0 of them.
    fn kv_heads(&self, family: &Family, heads: usize) -> Result<usize> {
        const NAME: &str = "attention.head_count_kv";
        let (path, key) = (self.metadata.path(), self.key(NAME));
        if let (true, Ok(Some(counts))) = (family.is_hybrid(), self.metadata.integers(&key)) {
            let mut counts = counts.iter().take(self.layers).filter(|&&count| count != 0);
            if let Some(first) = counts.next().filter(|&first| counts.all(|count| count == first)) {
                return checks::size(path, &key, first.cast_unsigned());
            }
        }
        self.size(NAME, Some(heads))
    }

    /// Whether each layer has RoPE. Older converters write no pattern, and leave it to the family.
    fn layers_with_rope(&self, family: &Family) -> Result<Vec<bool>> {
        let (path, key) = (self.metadata.path(), self.key("attention.rope_pattern"));
        let layers = checks::layers(path, self.layers)?;
        let Some(period) = family.no_rope_period else { return Ok(vec![true; layers]) };
        let Some(pattern) = self.metadata.value(&key) else {
            return Ok((1..=layers).map(|number| !number.is_multiple_of(period)).collect());
        };
        match pattern.items().filter(|items| items.len() >= layers) {
            Some(items) => {
                Ok(items[..layers].iter().map(|it| !matches!(it, Value::Boolean(false) | Value::Integer(0))).collect())
            }
            None => Err(Error::invalid_model(path, format!("{key} does not have an entry for each layer"))),
        }
    }

    /// How many positions a token sees in every layer, if not all.
    fn window(&self) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let path = self.metadata.path();
        // An array says whether each layer has the window. A number is the period of the layers that lack it.
        let is_array = self.metadata.value(&self.key(PATTERN)).and_then(Value::items).is_some();
        let applies = match (self.value(PATTERN)?, is_array) {
            (None | Some(Value::Boolean(true)), _)
            | (Some(Value::Integer(1)), true)
            | (Some(Value::Integer(0)), false) => true,
            (Some(Value::Boolean(false)), _) | (Some(Value::Integer(0)), true) | (Some(Value::Integer(1)), false) => {
                false
            }
            (Some(pattern), _) => {
                let key = self.key(PATTERN);
                let what = format_args!("GGUF files whose windows differ from layer to layer ({key} = {pattern})");
                return Err(unsupported(path, what));
            }
        };
        // Converters write zero for no window.
        let window = self.integer("attention.sliding_window")?.filter(|&window| applies && window > 0);
        window.map(|window| checks::size(path, "the sliding window", window)).transpose()
    }

    fn activation(&self, powerinfer: bool, family: &Family) -> Result<Activation> {
        if let Some(name) = self.string("hidden_activation")? {
            return family.named_activation(&name, self.metadata.path());
        }
        if powerinfer && !family.activation.is_relu() {
            return Ok(Activation::Relu);
        }
        Ok(relu_names::activation(self.metadata, self.architecture).unwrap_or(family.activation))
    }

    fn rope(&self, head_size: usize, max_context: usize, source: &mut TensorSource) -> Result<Rope> {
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
            Some(yarn) => yarn.rope(frequencies).over(rotated),
            None => Rope::new(frequencies).over(rotated),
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
            truncates: self.boolean("rope.scaling.yarn_truncate")?.unwrap_or(true),
            scale: scale.map_or(Yarn::scale(factor, 1.0), f64::from),
        })
    }
}
