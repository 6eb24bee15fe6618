//! GLM-4.5 to 4.7, and their Air models. RoPE turns half of each head.

use super::blocks;
use super::family::Family;
use super::llama::LLAMA;
use super::names::{
    FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_LATE_FFN_NORM,
    GGUF_SEQUENTIAL,
};
use super::qwen_moe::{FOLDER_QWEN_EXPERTS, GGUF_SHARED_EXPERT};
use super::role::Role;
use super::scaled_moe::{self, FOLDER_SCALED_MOE, GGUF_CHOICE_BIAS};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Ffn, LayerSpec, Scoring};

pub(super) const GLM4_MOE: Family = Family {
    architecture: "glm4moe",
    pairs_halves: true,
    rotated_share: Some(0.5),
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_LATE_FFN_NORM,
        GGUF_HEAD_NORMS,
        GGUF_GATED,
        GGUF_EXPERTS,
        GGUF_SHARED_EXPERT,
        GGUF_CHOICE_BIAS,
    ],
    may_lack: &[Role::QueryNorm],
    own_keys: &["use_qk_norm", "routed_scaling_factor", "n_group", "scoring_func"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "n_shared_experts": 1,
        "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}"#,
    json_layers,
    gguf_ffn: |layer| layer.dense_or_scaled_moe(Scoring::Sigmoid),
    ..LLAMA
};
pub(super) const GLM4_MOE_FOLDER: Family = Family { architecture: "glm4_moe", ..GLM4_MOE }.in_folder(&[
    FOLDER_LLAMA,
    FOLDER_HEAD_NORMS,
    FOLDER_QWEN_EXPERTS,
    FOLDER_SCALED_MOE,
]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = scaled_moe::json_moe(json, family, Scoring::Sigmoid)?;
    let mut layers = blocks::llama_layers(json, family, Ffn::Moe(moe), None, 1e-5)?;
    scaled_moe::add_dense_layers(json, family, &mut layers)?;
    Ok(layers)
}
