//! Phi-3 and Phi-4. They fuse Q, K and V, and the gate with `up`, and may have LongRoPE.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{FOLDER_LLAMA, GGUF_COMMON, GGUF_GATED, GGUF_SEQUENTIAL};
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{Config, Ffn, LayerSpec};

const GGUF_PHI3: Names = &[
    (Role::StackedGateUp, "blk.#.ffn_up.weight"),
    (Role::RopeDivisors, "rope_factors_short.weight"),
    (Role::LongRopeDivisors, "rope_factors_long.weight"),
];
const FOLDER_PHI3: Names = &[
    (Role::StackedQkv, "model.layers.#.self_attn.qkv_proj.weight"),
    (Role::StackedGateUp, "model.layers.#.mlp.gate_up_proj.weight"),
];

pub(super) const PHI3: Family = Family {
    architecture: "phi3",
    pairs_halves: true,
    rotated_share: Some(1.0),
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED, GGUF_PHI3],
    // A prepared file has the gate and `up` apart.
    may_lack: &[Role::StackedGateUp],
    own_keys: &["rope.scaling.attn_factor"],
    defaults: r#"{"sliding_window": null, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}"#,
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    gguf_config,
    ..LLAMA
};
pub(super) const PHI3_FOLDER: Family = PHI3.in_folder(&[FOLDER_LLAMA, FOLDER_PHI3]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
    let mut layers = blocks::llama_layers(json, family, ffn, None, 1e-5)?;
    blocks::add_windows(json, &mut layers, |_| true)?;
    Ok(layers)
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    config.rope.scale *= keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    Ok(())
}
