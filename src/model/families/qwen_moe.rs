//! The mixtures of experts of Qwen2, which have a shared expert, and of Qwen3. Some of their layers may be dense.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::names::{FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL};
use super::qwen::QWEN2;
use super::role::{Names, Role};
use crate::Result;
use crate::model::checks::unsupported;
use crate::model::config_json::ConfigJson;
use crate::model::{Ffn, LayerSpec, SharedJoin};

pub(super) const GGUF_SHARED_EXPERT: Names = &[
    (Role::SharedGate, "blk.#.ffn_gate_inp_shexp.weight"),
    (Role::SharedExpertGate, "blk.#.ffn_gate_shexp.weight"),
    (Role::SharedExpertUp, "blk.#.ffn_up_shexp.weight"),
    (Role::SharedExpertDown, "blk.#.ffn_down_shexp.weight"),
];
pub(super) const FOLDER_QWEN_EXPERTS: Names = &[
    (Role::Router, "model.layers.#.mlp.gate.weight"),
    (Role::ExpertGate, "model.layers.#.mlp.experts.@.gate_proj.weight"),
    (Role::ExpertUp, "model.layers.#.mlp.experts.@.up_proj.weight"),
    (Role::ExpertDown, "model.layers.#.mlp.experts.@.down_proj.weight"),
];
pub(super) const FOLDER_SHARED_EXPERT: Names = &[
    (Role::SharedGate, "model.layers.#.mlp.shared_expert_gate.weight"),
    (Role::SharedExpertGate, "model.layers.#.mlp.shared_expert.gate_proj.weight"),
    (Role::SharedExpertUp, "model.layers.#.mlp.shared_expert.up_proj.weight"),
    (Role::SharedExpertDown, "model.layers.#.mlp.shared_expert.down_proj.weight"),
];

pub(super) const QWEN2_MOE: Family = Family {
    architecture: "qwen2moe",
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_EXPERTS, GGUF_SHARED_EXPERT],
    json_layers,
    gguf_ffn: |layer| gguf_ffn(layer, true),
    ..QWEN2
};
pub(super) const QWEN3_MOE: Family = Family {
    architecture: "qwen3moe",
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_EXPERTS, GGUF_HEAD_NORMS],
    gguf_ffn: |layer| gguf_ffn(layer, false),
    ..QWEN2_MOE
};

pub(super) const QWEN2_MOE_FOLDER: Family = Family { architecture: "qwen2_moe", ..QWEN2_MOE }.in_folder(&[
    FOLDER_LLAMA,
    FOLDER_QWEN_EXPERTS,
    FOLDER_SHARED_EXPERT,
]);
pub(super) const QWEN3_MOE_FOLDER: Family = Family { architecture: "qwen3_moe", ..QWEN3_MOE }.in_folder(&[
    FOLDER_LLAMA,
    FOLDER_QWEN_EXPERTS,
    FOLDER_HEAD_NORMS,
]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    // Versions of transformers disagree on which layers have one.
    if json.required("use_sliding_window", Some(false))? {
        return Err(unsupported(json.path, "sliding windows in Qwen's mixtures of experts"));
    }
    let expert = blocks::gated(json, family, "moe_intermediate_size")?;
    let mut moe = blocks::moe(json, expert, json.required("norm_topk_prob", Some(false))?)?;
    if family.has(Role::SharedGate) {
        moe = moe.with_shared(json.size("shared_expert_intermediate_size", None)?, SharedJoin::Gated);
    }
    let mut layers = blocks::llama_layers(json, family, Ffn::Moe(moe), None, RMS_EPSILON)?;
    add_dense_layers(json, family, &mut layers)?;
    Ok(layers)
}

/// Gives a dense block to the layers that config.json leaves without experts.
pub(super) fn add_dense_layers(json: &ConfigJson, family: &Family, layers: &mut [LayerSpec]) -> Result<()> {
    let dense_layers = json.optional::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = json.size("decoder_sparse_step", Some(1))?;
    for (index, layer) in layers.iter_mut().enumerate() {
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
            layer.ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
        }
    }
    Ok(())
}

/// llama.cpp converts only models that have experts in every layer.
fn gguf_ffn(layer: &GgufLayer, is_qwen2: bool) -> Result<Ffn> {
    let dense = layer.dense()?;
    let top_k = layer.keys.size("expert_used_count", None)?;
    let moe = layer.moe(dense.ffn_size.div_ceil(top_k), !is_qwen2)?;
    if !is_qwen2 {
        return Ok(Ffn::Moe(moe));
    }
    let ffn_size = layer.keys.size("expert_shared_feed_forward_length", Some(dense.ffn_size))?;
    Ok(Ffn::Moe(moe.with_shared(ffn_size, SharedJoin::Gated)))
}
