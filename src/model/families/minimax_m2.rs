//! MiniMax-M2. Its norms of queries and keys span all the heads.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::mixtral::FOLDER_MIXTRAL;
use super::names::{FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL};
use super::role::Role;
use super::scaled_moe::{self, GGUF_CHOICE_BIAS};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Config, Ffn, HeadNorm, LayerSpec, Scoring};

pub(super) const MINIMAX_M2: Family = Family {
    architecture: "minimax-m2",
    pairs_halves: true,
    rotated_share: Some(1.0),
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_HEAD_NORMS, GGUF_EXPERTS, GGUF_CHOICE_BIAS],
    rope_base: 5e6,
    own_keys: &["rotary_dim", "scoring_func"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608}"#,
    json_layers,
    gguf_ffn,
    json_config: |_, config| span_heads(config),
    gguf_config: |_, config| span_heads(config),
    ..LLAMA
};
pub(super) const MINIMAX_M2_FOLDER: Family = Family { architecture: "minimax_m2", ..MINIMAX_M2 }.in_folder(&[
    FOLDER_LLAMA,
    FOLDER_HEAD_NORMS,
    FOLDER_MIXTRAL,
    &[
        (Role::ChoiceBias, "model.layers.#.mlp.e_score_correction_bias"),
        (Role::ChoiceBias, "model.layers.#.block_sparse_moe.e_score_correction_bias"),
    ],
]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = scaled_moe::json_experts(json, blocks::gated(json, family, "intermediate_size")?, Scoring::Sigmoid)?;
    blocks::llama_layers(json, family, Ffn::Moe(moe), None, RMS_EPSILON)
}

fn gguf_ffn(layer: &GgufLayer) -> Result<Ffn> {
    layer.scaled_experts(Scoring::Sigmoid, true).map(Ffn::Moe)
}

fn span_heads(config: &mut Config) -> Result<()> {
    for (_, attention) in blocks::attention_layers(&mut config.layers) {
        attention.head_norm = HeadNorm::AcrossHeads;
    }
    Ok(())
}
