//! OPT, which learned its positions.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_UNGATED};
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Activation, DenseSpec, Ffn, LayerSpec, Norm, NormSpec};

const FOLDER_OPT: Names = &[
    (Role::Embedding, "model.decoder.embed_tokens.weight"),
    (Role::Positions, "model.decoder.embed_positions.weight"),
    (Role::AttentionNorm, "model.decoder.layers.#.self_attn_layer_norm.weight"),
    (Role::Query, "model.decoder.layers.#.self_attn.q_proj.weight"),
    (Role::Key, "model.decoder.layers.#.self_attn.k_proj.weight"),
    (Role::Value, "model.decoder.layers.#.self_attn.v_proj.weight"),
    (Role::AttentionOutput, "model.decoder.layers.#.self_attn.out_proj.weight"),
    (Role::FfnNorm, "model.decoder.layers.#.final_layer_norm.weight"),
    (Role::Gate, "model.decoder.layers.#.fc1.weight"),
    (Role::Down, "model.decoder.layers.#.fc2.weight"),
    (Role::OutputNorm, "model.decoder.final_layer_norm.weight"),
    (Role::Output, "lm_head.weight"),
];

pub(super) const OPT: Family = Family {
    architecture: "opt",
    norm: Norm::Layer,
    activation: Activation::Relu,
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_UNGATED, &[(Role::Positions, "position_embd.weight")]],
    ties_embeddings: true,
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    ..LLAMA
};
pub(super) const OPT_FOLDER: Family = OPT.in_folder(&[FOLDER_OPT]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    json.require_switch("do_layer_norm_before", true, "norms that come after their layer, as in OPT-350M")?;
    json.require_switch("_remove_final_layer_norm", false, "OPT without its last norm")?;
    json.require_switch("layer_norm_elementwise_affine", true, "norms without weights")?;
    let activation = blocks::activation(json, family, "activation_function")?;
    let ffn = Ffn::Dense(DenseSpec { ffn_size: json.size("ffn_dim", None)?, activation });
    let norm = NormSpec { kind: family.norm, epsilon: 1e-5 };
    let layer = LayerSpec {
        parallel: family.parallel,
        ..LayerSpec::new(blocks::attention(json, json.heads()?, None)?, ffn, norm)
    };
    Ok(vec![layer; json.layers()?])
}
