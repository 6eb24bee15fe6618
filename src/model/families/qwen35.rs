//! Qwen3.5 and the later models of its architecture, dense or with experts. Only their language model runs.

use super::family::Family;
use super::hybrid::{self, FOLDER_HYBRID, GGUF_HYBRID};
use super::names::{
    FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL,
};
use super::qwen_moe::{FOLDER_QWEN_EXPERTS, FOLDER_SHARED_EXPERT, GGUF_SHARED_EXPERT};
use super::role::{Names, Role};
use super::{blocks, qwen};
use crate::model::Ffn;

pub(super) const GGUF_DELTA: Names = &[
    (Role::DeltaStackedQkvz, "blk.#.attn_qkv_gate.weight"),
    (Role::DeltaBeta, "blk.#.ssm_beta.weight"),
    (Role::DeltaAlpha, "blk.#.ssm_alpha.weight"),
    (Role::DeltaStackedBetaAlpha, "blk.#.ssm_beta_alpha.weight"),
];
pub(super) const FOLDER_DELTA: Names = &[
    (Role::DeltaQkv, "model.layers.#.linear_attn.in_proj_qkv.weight"),
    (Role::DeltaGate, "model.layers.#.linear_attn.in_proj_z.weight"),
    (Role::DeltaBeta, "model.layers.#.linear_attn.in_proj_b.weight"),
    (Role::DeltaAlpha, "model.layers.#.linear_attn.in_proj_a.weight"),
];

pub(super) const QWEN35: Family = Family {
    architecture: "qwen35",
    rotated_share: Some(0.25),
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_HEAD_NORMS, GGUF_HYBRID, GGUF_DELTA, GGUF_GATED],
    json_layers: |json, family| {
        hybrid::json_layers(json, family, Ffn::Dense(blocks::gated(json, family, "intermediate_size")?))
    },
    // The converter reorders the value heads.
    gguf_config: |keys, config| hybrid::gguf_mixers(keys, &mut config.layers, true),
    ..qwen::QWEN3
};
pub(super) const QWEN35_MOE: Family = Family {
    architecture: "qwen35moe",
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_HEAD_NORMS,
        GGUF_HYBRID,
        GGUF_DELTA,
        GGUF_EXPERTS,
        GGUF_SHARED_EXPERT,
    ],
    json_layers: |json, family| hybrid::json_layers(json, family, hybrid::json_moe(json, family, true)?),
    gguf_ffn: hybrid::gguf_moe,
    ..QWEN35
};

pub(super) const QWEN35_FOLDER: Family =
    Family { architecture: "qwen3_5", related_classes: &["qwen3_5"], centres_norms: true, ..QWEN35 }.in_folder(&[
        FOLDER_LLAMA,
        FOLDER_HEAD_NORMS,
        FOLDER_HYBRID,
        FOLDER_DELTA,
    ]);
pub(super) const QWEN35_MOE_FOLDER: Family =
    Family { architecture: "qwen3_5_moe", related_classes: &["qwen3_5moe"], centres_norms: true, ..QWEN35_MOE }
        .in_folder(&[
            FOLDER_LLAMA,
            FOLDER_HEAD_NORMS,
            FOLDER_HYBRID,
            FOLDER_DELTA,
            FOLDER_QWEN_EXPERTS,
            FOLDER_SHARED_EXPERT,
        ]);
