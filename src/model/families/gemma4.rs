//! Gemma 4: dense, with experts beside the dense block, or with embeddings for each layer and a shared cache (the E series).
//!
//! Its layers without a window have larger heads, and may take their values from the keys' projection.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::gemma3::{self, GEMMA3};
use super::names::{
    FOLDER_HEAD_NORMS, FOLDER_LLAMA, FOLDER_POST_NORMS, GGUF_COMMON, GGUF_EXPERTS, GGUF_GATED, GGUF_HEAD_NORMS,
    GGUF_POST_NORMS, GGUF_SEQUENTIAL,
};
use super::role::{Names, Role};
use crate::model::checks::{self, unsupported};
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{Activation, Config, DenseSpec, Ffn, HeadNorm, KvSource, LayerSpec, MoeSpec, SharedJoin};
use crate::{Error, Result};

const GGUF_GEMMA4: Names = &[
    (Role::LayerScale, "blk.#.layer_output_scale.weight"),
    (Role::RouterNorm, "blk.#.ffn_gate_inp.scale"),
    (Role::ExpertScales, "blk.#.ffn_down_exps.scale"),
    (Role::ExpertsNorm, "blk.#.pre_ffw_norm_2.weight"),
    (Role::PostSharedExpertNorm, "blk.#.post_ffw_norm_1.weight"),
    (Role::PostExpertsNorm, "blk.#.post_ffw_norm_2.weight"),
    (Role::LayerEmbeddingTable, "per_layer_token_embd.weight"),
    (Role::LayerEmbeddingProjection, "per_layer_model_proj.weight"),
    (Role::LayerEmbeddingNorm, "per_layer_proj_norm.weight"),
    (Role::LayerEmbeddingGate, "blk.#.inp_gate.weight"),
    (Role::LayerEmbeddingOutput, "blk.#.proj.weight"),
    (Role::PostLayerEmbeddingNorm, "blk.#.post_norm.weight"),
];
const FOLDER_GEMMA4: Names = &[
    (Role::LayerScale, "model.layers.#.layer_scalar"),
    (Role::Router, "model.layers.#.router.proj.weight"),
    (Role::RouterNorm, "model.layers.#.router.scale"),
    (Role::ExpertScales, "model.layers.#.router.per_expert_scale"),
    (Role::ExpertGateUp, "model.layers.#.experts.gate_up_proj"),
    (Role::ExpertDown, "model.layers.#.experts.down_proj"),
    (Role::ExpertsNorm, "model.layers.#.pre_feedforward_layernorm_2.weight"),
    (Role::PostSharedExpertNorm, "model.layers.#.post_feedforward_layernorm_1.weight"),
    (Role::PostExpertsNorm, "model.layers.#.post_feedforward_layernorm_2.weight"),
    (Role::LayerEmbeddingTable, "model.embed_tokens_per_layer.weight"),
    (Role::LayerEmbeddingProjection, "model.per_layer_model_projection.weight"),
    (Role::LayerEmbeddingNorm, "model.per_layer_projection_norm.weight"),
    (Role::LayerEmbeddingGate, "model.layers.#.per_layer_input_gate.weight"),
    (Role::LayerEmbeddingOutput, "model.layers.#.per_layer_projection.weight"),
    (Role::PostLayerEmbeddingNorm, "model.layers.#.post_per_layer_input_norm.weight"),
];

pub(super) const GEMMA4: Family = Family {
    architecture: "gemma4",
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_POST_NORMS, GGUF_EXPERTS, GGUF_GEMMA4],
    may_lack: &[Role::Value, Role::LayerScale],
    own_keys: &["final_logit_softcapping", "use_bidirectional_attention", "attention.shared_kv_layers"],
    defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    json_layers,
    gguf_ffn,
    json_config,
    gguf_config,
    ..GEMMA3
};
pub(super) const GEMMA4_FOLDER: Family = Family {
    may_lack: &[Role::Value],
    ..GEMMA4.in_folder(&[FOLDER_POST_NORMS, FOLDER_LLAMA, FOLDER_HEAD_NORMS, FOLDER_GEMMA4])
};
/// The 12B, whose pictures and sound need no encoders.
pub(super) const GEMMA4_UNIFIED_FOLDER: Family = Family {
    architecture: "gemma4_unified",
    defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 262144, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 1024,
        "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    ..GEMMA4_FOLDER
};

/// What `per_layer_config` may change in a layer.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct HeadShape {
    head_dim: Option<usize>,
    num_key_value_heads: Option<u32>,
}

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    if json.optional::<String>("use_bidirectional_attention")?.is_some_and(|where_used| where_used != "vision") {
        return Err(unsupported(json.path, "attention that is not causal (use_bidirectional_attention)"));
    }
    let dense = gemma3::json_dense(json, family)?;
    let mut layers = blocks::llama_layers(json, family, Ffn::Dense(dense), None, RMS_EPSILON)?;
    blocks::add_windows(json, &mut layers, |index| !(index + 1).is_multiple_of(6))?;
    set_head_shapes(json, &mut layers)?;
    let first_wide = layers.len().saturating_sub(json.count("num_kv_shared_layers")?);
    let widens = json.required("use_double_wide_mlp", Some(false))?;
    for (index, layer) in layers.iter_mut().enumerate() {
        let ffn_size = if widens && index >= first_wide { 2 * dense.ffn_size } else { dense.ffn_size };
        layer.ffn = Ffn::Dense(DenseSpec { ffn_size, ..dense });
        if json.required("enable_moe_block", Some(false))? {
            let expert = DenseSpec { ffn_size: json.size("moe_intermediate_size", None)?, ..dense };
            let moe = MoeSpec::new(json.size("num_experts", None)?, json.size("top_k_experts", None)?, true, expert);
            layer.ffn = Ffn::Moe(moe.with_shared(ffn_size, SharedJoin::Normed));
        }
    }
    Ok(layers)
}

/// Gives the layers without a window their own heads. Transformers saves those under `per_layer_config`.
fn set_head_shapes(json: &ConfigJson, layers: &mut [LayerSpec]) -> Result<()> {
    let listed = json.optional::<BTreeMap<String, HeadShape>>("per_layer_config")?;
    let has_own_count = json.required("attention_k_eq_v", Some(false))?;
    let global = HeadShape {
        head_dim: Some(json.size("global_head_dim", Some(512))?),
        num_key_value_heads: json.optional("num_global_key_value_heads")?.filter(|_| has_own_count),
    };
    let last = layers.len() - 1;
    for (index, attention) in blocks::attention_layers(layers) {
        // Transformers takes the window from the last layer, whatever config.json says.
        attention.window = attention.window.filter(|_| index < last);
        let shape = match &listed {
            Some(listed) => listed.iter().find(|(layer, _)| layer.parse() == Ok(index)).map(|(_, &shape)| shape),
            None => attention.window.is_none().then_some(global),
        };
        let HeadShape { head_dim, num_key_value_heads } = shape.unwrap_or_default();
        attention.head_size = checks::attention_head_size(json.path, head_dim.unwrap_or(attention.head_size))?;
        if let Some(heads) = num_key_value_heads {
            attention.kv_heads = checks::size(json.path, "a layer's num_key_value_heads", heads.into())?;
        }
    }
    Ok(())
}

fn gguf_ffn(layer: &GgufLayer) -> Result<Ffn> {
    let dense = layer.dense()?;
    if !layer.counts_experts()? {
        return Ok(Ffn::Dense(dense));
    }
    Ok(Ffn::Moe(layer.moe(dense.ffn_size, true)?.with_shared(dense.ffn_size, SharedJoin::Normed)))
}

fn json_config(json: &ConfigJson, config: &mut Config) -> Result<()> {
    gemma3::json_config(json, config)?;
    config.layer_embedding_size = json.count("hidden_size_per_layer_input")?;
    finish(json.path, config, json.count("num_kv_shared_layers")?)
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    gemma3::gguf_scalars(keys, config)?;
    config.layer_embedding_size = keys.count("embedding_length_per_layer_input")?;
    finish(keys.metadata.path(), config, keys.count("attention.shared_kv_layers")?)
}

/// The last `sharing` layers read the cache of the last earlier layer of their kind.
fn finish(path: &Path, config: &mut Config, sharing: usize) -> Result<()> {
    if config.layer_embedding_size > 0 && config.layers[0].ffn.activation() != Some(Activation::GeluTanh) {
        return Err(unsupported(path, "per-layer embeddings with an activation other than gelu_pytorch_tanh"));
    }
    let (first_sharing, mut last_owners) = (config.layers.len().saturating_sub(sharing), [None; 2]);
    for (index, attention) in blocks::attention_layers(&mut config.layers) {
        (attention.score_scale, attention.head_norm) = (1.0, HeadNorm::WithValues);
        let last_owner = &mut last_owners[usize::from(attention.window.is_some())];
        if index < first_sharing {
            *last_owner = Some(index);
            continue;
        }
        let no_owner = || Error::invalid_model(path, format!("layer {index} has no earlier layer's cache to share"));
        attention.kv_source = KvSource::Layer(last_owner.ok_or_else(no_owner)?);
    }
    Ok(())
}
