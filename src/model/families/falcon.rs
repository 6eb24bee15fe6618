//! Falcon, whose attention and feed-forward block read the same input.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{GGUF_COMMON, GGUF_UNGATED};
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Activation, DenseSpec, Ffn, LayerSpec, Norm, NormSpec};

const GGUF_PARALLEL: Names = &[
    (Role::AttentionNorm, "blk.#.attn_norm_2.weight"),
    (Role::StackedQkv, "blk.#.attn_qkv.weight"),
    (Role::FfnNorm, "blk.#.attn_norm.weight"),
];
const FOLDER_FALCON: Names = &[
    (Role::Embedding, "transformer.word_embeddings.weight"),
    (Role::AttentionNorm, "transformer.h.#.ln_attn.weight"),
    (Role::GroupedQkv, "transformer.h.#.self_attention.query_key_value.weight"),
    (Role::AttentionOutput, "transformer.h.#.self_attention.dense.weight"),
    (Role::FfnNorm, "transformer.h.#.input_layernorm.weight"),
    (Role::FfnNorm, "transformer.h.#.ln_mlp.weight"),
    (Role::Gate, "transformer.h.#.mlp.dense_h_to_4h.weight"),
    (Role::Down, "transformer.h.#.mlp.dense_4h_to_h.weight"),
    (Role::OutputNorm, "transformer.ln_f.weight"),
    (Role::Output, "lm_head.weight"),
];

pub(super) const FALCON: Family = Family {
    architecture: "falcon",
    norm: Norm::Layer,
    activation: Activation::Gelu,
    parallel: true,
    pairs_halves: true,
    tensors: &[GGUF_COMMON, GGUF_PARALLEL, GGUF_UNGATED],
    ties_embeddings: true,
    related_classes: &["rw"],
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    ..LLAMA
};
pub(super) const FALCON_FOLDER: Family = FALCON.in_folder(&[FOLDER_FALCON]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let kv_heads = if json.required("new_decoder_architecture", Some(false))? {
        json.size("num_kv_heads", Some(json.heads()?))?
    } else if json.required("multi_query", Some(true))? {
        1
    } else {
        json.heads()?
    };
    let ffn_size = json.size("ffn_hidden_size", Some(4 * json.size("hidden_size", None)?))?;
    let ffn = Ffn::Dense(DenseSpec { ffn_size, activation: blocks::activation(json, family, "activation")? });
    let norm = NormSpec { kind: family.norm, epsilon: json.required("layer_norm_epsilon", Some(1e-5))? };
    let layer =
        LayerSpec { parallel: family.parallel, ..LayerSpec::new(blocks::attention(json, kv_heads, None)?, ffn, norm) };
    Ok(vec![layer; json.layers()?])
}
