//! Llama, Mistral and Bamboo. Mixtral's GGUF files call themselves Llama too.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::names::{FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_GATED, GGUF_SEQUENTIAL};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Activation, Ffn, LayerSpec, Norm, rope};

pub(super) const LLAMA: Family = Family {
    architecture: "llama",
    norm: Norm::Rms,
    activation: Activation::Silu,
    parallel: false,
    pairs_halves: false,
    no_rope_period: None,
    rotated_share: None,
    centres_norms: false,
    has_plain_output_norm: false,
    has_expert_biases: false,
    has_unlike_layers: false,
    window_period: None,
    window_rope_base: None,
    truncates_yarn: true,
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED, GGUF_EXPERTS],
    may_lack: &[],
    redundant: &[],
    rope_base: rope::DEFAULT_BASE,
    ties_embeddings: false,
    related_classes: &[],
    own_keys: &[],
    defaults: "{}",
    json_layers: llama_layers,
    gguf_mixer: GgufLayer::attention_mixer,
    gguf_ffn,
    json_config: |_, _| Ok(()),
    gguf_config: |_, _| Ok(()),
};
pub(super) const BAMBOO: Family = Family { architecture: "bamboo", activation: Activation::ReluOnBoth, ..LLAMA };

pub(super) const LLAMA_FOLDER: Family =
    Family { related_classes: &["llama", "mistral"], ..LLAMA }.in_folder(&[FOLDER_LLAMA]);
pub(super) const MISTRAL_FOLDER: Family = Family {
    architecture: "mistral",
    related_classes: &["llama", "mistral", "mistral3"],
    json_layers: mistral_layers,
    ..LLAMA_FOLDER
};

fn llama_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
    blocks::llama_layers(json, family, ffn, None, RMS_EPSILON)
}

fn mistral_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let mut layers = llama_layers(json, family)?;
    blocks::add_windows(json, &mut layers, |_| true)?;
    Ok(layers)
}

fn gguf_ffn(layer: &GgufLayer) -> Result<Ffn> {
    let dense = layer.dense()?;
    if layer.counts_experts()? { Ok(Ffn::Moe(layer.moe(dense.ffn_size, true)?)) } else { Ok(Ffn::Dense(dense)) }
}
