//! Qwen3-Next and Qwen3-Coder-Next. They group the delta rule's rows by key head.

use super::family::Family;
use super::hybrid::{self, FOLDER_HYBRID, GGUF_HYBRID};
use super::names::{FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL};
use super::qwen_moe::{self, FOLDER_QWEN_EXPERTS, FOLDER_SHARED_EXPERT, GGUF_SHARED_EXPERT};
use super::qwen35::QWEN35_MOE;
use super::role::{Names, Role};
use crate::Result;
use crate::model::LayerSpec;
use crate::model::config_json::ConfigJson;

const GGUF_DELTA: Names =
    &[(Role::DeltaGroupedQkvz, "blk.#.ssm_in.weight"), (Role::DeltaGroupedBetaAlpha, "blk.#.ssm_ba.weight")];
const FOLDER_DELTA: Names = &[
    (Role::DeltaGroupedQkvz, "model.layers.#.linear_attn.in_proj_qkvz.weight"),
    (Role::DeltaGroupedBetaAlpha, "model.layers.#.linear_attn.in_proj_ba.weight"),
];

pub(super) const QWEN3_NEXT: Family = Family {
    architecture: "qwen3next",
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_HEAD_NORMS,
        GGUF_HYBRID,
        GGUF_DELTA,
        GGUF_EXPERTS,
        GGUF_SHARED_EXPERT,
    ],
    json_layers,
    gguf_config: |keys, config| hybrid::gguf_mixers(keys, &mut config.layers, false),
    ..QWEN35_MOE
};

pub(super) const QWEN3_NEXT_FOLDER: Family = Family { architecture: "qwen3_next", centres_norms: true, ..QWEN3_NEXT }
    .in_folder(&[
        FOLDER_LLAMA,
        FOLDER_HEAD_NORMS,
        FOLDER_HYBRID,
        FOLDER_DELTA,
        FOLDER_QWEN_EXPERTS,
        FOLDER_SHARED_EXPERT,
    ]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = hybrid::json_moe(json, family, json.required("norm_topk_prob", Some(true))?)?;
    let mut layers = hybrid::json_layers(json, family, moe)?;
    qwen_moe::add_dense_layers(json, family, &mut layers)?;
    Ok(layers)
}
