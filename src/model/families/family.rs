//! What sets one family of models apart: its traits, its tensors' names, and how its file describes its layers.

use std::path::Path;

use serde_json::{Map, Value};

use super::role::{Block, ConnectionPart, Names, Role};
use crate::Result;
use crate::model::checks::unsupported;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{Activation, Config, Ffn, LayerSpec, Mixer, Norm};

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
    /// Whether the last norm is stored as it is, though the others are not.
    pub has_plain_output_norm: bool,
    /// Whether the router and the experts' matrices have biases.
    pub has_expert_biases: bool,
    /// Whether a GGUF's keys may differ from layer to layer.
    pub has_unlike_layers: bool,
    /// The last of each so many layers has no sliding window, unless the model says which do.
    pub window_period: Option<usize>,
    /// The default base of RoPE in the layers with a sliding window, if they have rotations of their own.
    pub window_rope_base: Option<f64>,
    /// Whether YaRN's blend begins and ends on whole pairs, in a GGUF that does not say.
    pub truncates_yarn: bool,
    /// A role with several names goes by the first that the model has.
    pub tensors: &'static [Names],
    /// The roles that some models of the family have no tensor for.
    pub may_lack: &'static [Role],
    /// The endings of this family's own tensors that go unused.
    pub redundant: &'static [&'static str],
    /// The defaults of `rope_theta` and `tie_word_embeddings` in config.json.
    pub rope_base: f64,
    pub ties_embeddings: bool,
    /// Other classes of transformers that compute the same, in lower case and without `ForCausalLM`.
    pub related_classes: &'static [&'static str],
    /// The keys of config.json and of a GGUF that this family reads, and that are refused in others.
    pub own_keys: &'static [&'static str],
    /// A JSON object with the values of keys that config.json may leave out.
    pub defaults: &'static str,
    /// Reads the layers from config.json.
    pub json_layers: fn(&ConfigJson, &Family) -> Result<Vec<LayerSpec>>,
    /// Reads a layer's two blocks from a GGUF.
    pub gguf_mixer: fn(&GgufLayer) -> Result<Mixer>,
    pub gguf_ffn: fn(&GgufLayer) -> Result<Ffn>,
    /// Adds what is particular to the family, once the layers and the rotations have been read.
    pub json_config: fn(&ConfigJson, &mut Config) -> Result<()>,
    pub gguf_config: fn(&Keys, &mut Config) -> Result<()>,
}

/// What a GGUF says of one of its layers.
pub(in crate::model) struct GgufLayer<'a> {
    pub keys: &'a Keys<'a>,
    pub family: &'a Family,
    pub index: usize,
    /// Whether the layer has a tensor in [`Role::ChoiceBias`].
    pub has_choice_bias: bool,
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

    pub(in crate::model) fn reads(&self, key: &str) -> bool {
        self.own_keys.contains(&key)
    }

    pub(in crate::model) fn json_defaults(&self) -> Map<String, Value> {
        serde_json::from_str(self.defaults).expect("a family's defaults are a JSON object")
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
            "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "relu2" => Ok(Activation::ReluSquared),
            "relu" if self.activation.is_relu() => Ok(self.activation),
            "relu" => Ok(Activation::Relu),
            _ => Err(unsupported(
                path,
                format_args!("the activation {name:?} (supported: silu, gelu, gelu_pytorch_tanh, relu, relu2)"),
            )),
        }
    }
}
