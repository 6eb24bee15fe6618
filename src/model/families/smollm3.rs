//! SmolLM3, which is Llama with no RoPE in every fourth layer.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{FOLDER_LLAMA, GGUF_COMMON, GGUF_GATED, GGUF_SEQUENTIAL};
use crate::model::config_json::ConfigJson;
use crate::model::{Ffn, LayerSpec};
use crate::{Error, Result};

pub(super) const SMOLLM3: Family = Family {
    architecture: "smollm3",
    no_rope_period: Some(4),
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED],
    rope_base: 2e6,
    ties_embeddings: true,
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    ..LLAMA
};

pub(super) const SMOLLM3_FOLDER: Family = SMOLLM3.in_folder(&[FOLDER_LLAMA]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    json.require_switch("use_sliding_window", false, "SmolLM3 with a sliding window")?;
    let ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
    let mut layers = blocks::llama_layers(json, family, ffn, None, RMS_EPSILON)?;
    let period = json.size("no_rope_layer_interval", family.no_rope_period)?;
    // The list holds 1 for a layer that does have RoPE.
    let listed = json.optional::<Vec<u8>>("no_rope_layers")?;
    if listed.as_ref().is_some_and(|listed| listed.len() < layers.len()) {
        return Err(Error::invalid_model(json.path, "no_rope_layers does not have an entry for each layer"));
    }
    for (index, attention) in blocks::attention_layers(&mut layers) {
        attention.has_rope = listed.as_ref().map_or(!(index + 1).is_multiple_of(period), |listed| listed[index] != 0);
    }
    Ok(layers)
}
