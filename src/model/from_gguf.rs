//! Opens a GGUF or PowerInfer model.

use std::path::Path;

use super::checks::{self, unsupported};
use super::families::{FIRST_POSITION_ROW, Family, GGUF_FAMILIES, GgufLayer, Role};
use super::gguf_keys::{Keys, required};
use super::mtp::HeadTensors;
use super::rope::{Rope, RotarySizes};
use super::source::TensorSource;
use super::{
    Activation, Config, LayerSpec, Norm, NormSpec, Quantisation, Scalars, Weights, counts, indexer_reader, neutral,
    ngram_reader, prepared, relu_names, streams_reader,
};
use crate::format::gguf::{Gguf, Metadata};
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
        let (hidden_size, norm) = (self.size("embedding_length", None)?, self.norm(family)?);
        let (activation, mut layers) = (self.activation(powerinfer, family)?, Vec::new());
        for index in 0..checks::layers(path, self.layers)? {
            let keys = &Keys { layer: family.has_unlike_layers.then_some(index), ..*self };
            let layer =
                GgufLayer { keys, family, index, has_choice_bias: source.has(Role::ChoiceBias, index), activation };
            let spec = LayerSpec::new((family.gguf_mixer)(&layer)?, (family.gguf_ffn)(&layer)?, norm);
            layers.push(LayerSpec { parallel: family.parallel, ..spec });
        }
        let sizes = RotarySizes::of(path, &layers)?;
        let (rope, max_context) = if family.has(Role::Positions) {
            // PowerInfer's converter writes a length that the table does not have.
            let positions = source.rows(Role::Positions, 0)?.saturating_sub(FIRST_POSITION_ROW);
            (Rope::none(sizes.main), checks::size(path, "the number of positions", positions as u64)?)
        } else {
            let max_context = self.size("context_length", None)?;
            let rope = if sizes.rotates { self.rope(sizes.main, max_context, source)? } else { Rope::none(sizes.main) };
            (rope, max_context)
        };
        let window_rope = sizes.window.zip(family.window_rope_base).map(|(size, base)| self.window_rope(size, base));
        let mut config = Config {
            hidden_size,
            vocab_size: source.rows(Role::Embedding, 0)?,
            max_context: max_context.max(rope.context),
            rope: rope.spec,
            window_rope: window_rope.transpose()?,
            scalars: Scalars::NONE,
            layers,
            output_norm: norm,
            streams: family.has_streams().then(|| streams_reader::gguf_spec(self)).transpose()?,
            ngrams: if family.has_streams() { ngram_reader::gguf_spec(self)? } else { None },
            layer_embedding_size: 0,
        };
        (family.gguf_config)(self, &mut config)?;
        Ok(config)
    }

    fn norm(&self, family: &Family) -> Result<NormSpec> {
        const LAYER_KEY: &str = "attention.layer_norm_epsilon";
        let (key, usual) = match family.norm {
            // Some converters write an RMS norm's epsilon under the other key alone.
            Norm::Rms => ("attention.layer_norm_rms_epsilon", self.float(LAYER_KEY)?),
            Norm::Layer => (LAYER_KEY, Some(1e-5)),
        };
        let epsilon = required(self.metadata.path(), &self.key(key), self.float(key)?.or(usual))?;
        Ok(NormSpec { kind: family.norm, epsilon })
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
}
