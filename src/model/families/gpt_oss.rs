//! gpt-oss. Every other layer has a sliding window, attention has sinks, and the experts have biases and a clamped SwiGLU.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_LATE_FFN_NORM, GGUF_SEQUENTIAL};
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Activation, DenseSpec, Ffn, LayerSpec};

const GGUF_SINKS: Names = &[(Role::Sinks, "blk.#.attn_sinks.weight")];
const FOLDER_GPT_OSS: Names = &[
    (Role::Sinks, "model.layers.#.self_attn.sinks"),
    (Role::Router, "model.layers.#.mlp.router.weight"),
    (Role::ExpertInterleavedGateUp, "model.layers.#.mlp.experts.gate_up_proj"),
    (Role::ExpertTransposedDown, "model.layers.#.mlp.experts.down_proj"),
];

pub(super) const GPT_OSS: Family = Family {
    architecture: "gpt-oss",
    activation: Activation::ClampedSilu { alpha: 1.702, limit: 7.0 },
    pairs_halves: true,
    has_expert_biases: true,
    has_unlike_layers: true,
    window_period: Some(2),
    truncates_yarn: false,
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_LATE_FFN_NORM, GGUF_EXPERTS, GGUF_SINKS],
    rope_base: 150_000.0,
    own_keys: &["swiglu_limit"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131072,
        "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "rope_parameters": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": false}}"#,
    json_layers,
    gguf_ffn,
    ..LLAMA
};
pub(super) const GPT_OSS_FOLDER: Family =
    Family { architecture: "gpt_oss", ..GPT_OSS }.in_folder(&[FOLDER_LLAMA, FOLDER_GPT_OSS]);

/// `hidden_act` is not read, since the model does not heed it.
fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let activation =
        Activation::ClampedSilu { alpha: json.factor("swiglu_alpha")?, limit: json.factor("swiglu_limit")? };
    let moe = blocks::moe(json, DenseSpec { ffn_size: json.size("intermediate_size", None)?, activation }, true)?;
    let mut layers = blocks::llama_layers(json, family, Ffn::Moe(moe), None, 1e-5)?;
    blocks::add_windows(json, &mut layers, |index| index.is_multiple_of(2))?;
    Ok(layers)
}

fn gguf_ffn(layer: &GgufLayer) -> Result<Ffn> {
    layer.moe(layer.dense()?.ffn_size, true).map(Ffn::Moe)
}
