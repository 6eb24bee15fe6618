//! What sets one family of models apart: its traits, its tensors' names, and how its file describes its layers.

use std::path::Path;

use super::role::{Block, ConnectionPart, Names, Role};
use crate::Result;
use crate::model::checks::unsupported;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{Activation, Ffn, LayerSpec, Norm};

/// One family, as one container lays it out.
pub(in crate::model) struct Family {
    /// The value of GGUF's `general.architecture`, or of config.json's `model_type`.
    pub architecture: &'static str,
    pub norm: Norm,
    /// The activation of a model that names no other.
    pub activation: Activation,
    pub parallel: bool,
    /// Whether RoPE pairs the two halves of a head, rather than neighbours.
    pub pairs_halves: bool,
    /// The last of each so many layers has no RoPE, unless config.json says which do.
    pub no_rope_period: Option<usize>,
    /// The default of `partial_rotary_factor`, in a family whose RoPE may turn only the start of a head.
    pub rotated_share: Option<f64>,
    /// Whether the weights of a norm are stored less 1.
    pub centres_norms: bool,
    /// A role with several names goes by the first that the model has.
    pub tensors: &'static [Names],
    /// The endings of this family's own tensors that go unused.
    pub redundant: &'static [&'static str],
    /// The defaults of `rope_theta` and `tie_word_embeddings` in config.json.
    pub rope_base: f64,
    pub ties_embeddings: bool,
    /// Other classes of transformers that compute the same, in lower case and without `ForCausalLM`.
    pub related_classes: &'static [&'static str],
    /// Reads the layers from config.json.
    pub json_layers: fn(&ConfigJson, &Family) -> Result<Vec<LayerSpec>>,
    /// Reads the layers' feed-forward block from a GGUF.
    pub gguf_ffn: fn(&GgufLayer) -> Result<Ffn>,
    /// Changes the mixers of a GGUF's layers, which start as the attention that every family's keys describe.
    pub gguf_mixers: fn(&Keys, &mut [LayerSpec]) -> Result<()>,
}

/// What a GGUF says of each of its layers.
pub(in crate::model) struct GgufLayer<'a> {
    pub keys: &'a Keys<'a>,
    pub activation: Activation,
}

impl Family {
    pub(super) const fn in_folder(self, tensors: &'static [Names]) -> Self {
        Self { tensors, pairs_halves: true, ..self }
    }

    pub(in crate::model) fn find(families: &'static [Self], architecture: &str, path: &Path) -> Result<&'static Self> {
        families.iter().find(|family| family.architecture == architecture).ok_or_else(|| {
            let known: Vec<_> = families.iter().map(|family| family.architecture).collect();
            unsupported(path, format_args!("the architecture {architecture:?} (supported: {})", known.join(", ")))
        })
    }

    pub(in crate::model) fn names(&self, role: Role, layer: usize) -> impl Iterator<Item = String> {
        let patterns = self.tensors.iter().copied().flatten().filter(move |(candidate, _)| *candidate == role);
        patterns.map(move |(_, pattern)| pattern.replace('#', &layer.to_string()))
    }

    pub(in crate::model) fn name(&self, role: Role, layer: usize) -> Option<String> {
        self.names(role, layer).next()
    }

    pub(in crate::model) fn has(&self, role: Role) -> bool {
        self.name(role, 0).is_some()
    }

    /// Whether some layers have the delta rule in place of attention.
    pub(in crate::model) fn is_hybrid(&self) -> bool {
        self.has(Role::DeltaOutput)
    }

    /// Whether it has several residual streams, and may have sparse attention and n-grams.
    pub(in crate::model) fn has_streams(&self) -> bool {
        self.has(Role::Connection(Block::Output, ConnectionPart::Up))
    }

    /// What a model of this family means by that name.
    pub(in crate::model) fn named_activation(&self, name: &str, path: &Path) -> Result<Activation> {
        match name {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "relu" if self.activation.is_relu() => Ok(self.activation),
            "relu" => Ok(Activation::Relu),
            _ => Err(unsupported(path, format_args!("the activation {name:?} (supported: silu, gelu, relu)"))),
        }
    }
}
