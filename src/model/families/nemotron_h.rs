//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention with no RoPE, or neurons with a squared ReLU.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{GGUF_COMMON, GGUF_UNGATED};
use super::role::{Names, Role};
use super::scaled_moe::{self, GGUF_CHOICE_BIAS};
use crate::model::checks::{self, unsupported};
use crate::model::config_json::{ConfigJson, FULL_LAYER, LINEAR_LAYER};
use crate::model::{
    Activation, AttentionSpec, DenseSpec, Ffn, LayerSpec, MambaSpec, Mixer, NormSpec, Scoring, SharedJoin,
};
use crate::{Error, Result};

const GGUF_NEMOTRON: Names = &[
    (Role::FfnNorm, "blk.#.attn_norm.weight"),
    (Role::Query, "blk.#.attn_q.weight"),
    (Role::Key, "blk.#.attn_k.weight"),
    (Role::Value, "blk.#.attn_v.weight"),
    (Role::StackedQkv, "blk.#.attn_qkv.weight"),
    (Role::MambaInput, "blk.#.ssm_in.weight"),
    (Role::Convolution, "blk.#.ssm_conv1d.weight"),
    (Role::DecayRate, "blk.#.ssm_a"),
    (Role::StepBias, "blk.#.ssm_dt.bias"),
    (Role::MambaSkip, "blk.#.ssm_d"),
    (Role::RecurrentNorm, "blk.#.ssm_norm.weight"),
    (Role::MambaOutput, "blk.#.ssm_out.weight"),
    (Role::Router, "blk.#.ffn_gate_inp.weight"),
    (Role::ExpertGate, "blk.#.ffn_up_exps.weight"),
    (Role::ExpertDown, "blk.#.ffn_down_exps.weight"),
    (Role::SharedExpertGate, "blk.#.ffn_up_shexp.weight"),
    (Role::SharedExpertDown, "blk.#.ffn_down_shexp.weight"),
];
const FOLDER_NEMOTRON: Names = &[
    (Role::Embedding, "backbone.embedding.weight"),
    (Role::Embedding, "backbone.embeddings.weight"),
    (Role::FfnNorm, "backbone.layers.#.norm.weight"),
    (Role::Query, "backbone.layers.#.mixer.q_proj.weight"),
    (Role::Key, "backbone.layers.#.mixer.k_proj.weight"),
    (Role::Value, "backbone.layers.#.mixer.v_proj.weight"),
    (Role::AttentionOutput, "backbone.layers.#.mixer.o_proj.weight"),
    (Role::MambaInput, "backbone.layers.#.mixer.in_proj.weight"),
    (Role::Convolution, "backbone.layers.#.mixer.conv1d.weight"),
    (Role::DecayLogRate, "backbone.layers.#.mixer.A_log"),
    (Role::StepBias, "backbone.layers.#.mixer.dt_bias"),
    (Role::MambaSkip, "backbone.layers.#.mixer.D"),
    (Role::RecurrentNorm, "backbone.layers.#.mixer.norm.weight"),
    (Role::MambaOutput, "backbone.layers.#.mixer.out_proj.weight"),
    (Role::Gate, "backbone.layers.#.mixer.up_proj.weight"),
    (Role::Down, "backbone.layers.#.mixer.down_proj.weight"),
    (Role::Router, "backbone.layers.#.mixer.gate.weight"),
    (Role::ChoiceBias, "backbone.layers.#.mixer.gate.e_score_correction_bias"),
    (Role::ExpertGate, "backbone.layers.#.mixer.experts.up_proj"),
    (Role::ExpertGate, "backbone.layers.#.mixer.experts.@.up_proj.weight"),
    (Role::ExpertDown, "backbone.layers.#.mixer.experts.down_proj"),
    (Role::ExpertDown, "backbone.layers.#.mixer.experts.@.down_proj.weight"),
    (Role::SharedExpertGate, "backbone.layers.#.mixer.shared_experts.up_proj.weight"),
    (Role::SharedExpertDown, "backbone.layers.#.mixer.shared_experts.down_proj.weight"),
    (Role::OutputNorm, "backbone.norm_f.weight"),
    (Role::Output, "lm_head.weight"),
];

pub(super) const NEMOTRON_H: Family = Family {
    architecture: "nemotron_h",
    activation: Activation::ReluSquared,
    has_unlike_layers: true,
    tensors: &[GGUF_COMMON, GGUF_UNGATED, GGUF_CHOICE_BIAS, GGUF_NEMOTRON],
    own_keys: &["layer_types", "routed_scaling_factor", "n_group"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "mlp_hidden_act": "relu2"}"#,
    json_layers,
    gguf_mixer,
    gguf_ffn,
    ..LLAMA
};
pub(super) const NEMOTRON_H_MOE: Family = Family { architecture: "nemotron_h_moe", ..NEMOTRON_H };
pub(super) const NEMOTRON_H_FOLDER: Family = Family { tensors: &[FOLDER_NEMOTRON], ..NEMOTRON_H };

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let kinds = match json.optional::<Vec<String>>("layers_block_type")?.or(json.optional("layer_types")?) {
        Some(kinds) => kinds,
        None => json.required::<String>("hybrid_override_pattern", None)?.chars().map(String::from).collect(),
    };
    checks::layers(json.path, kinds.len())?;
    let norm = NormSpec { kind: family.norm, epsilon: json.required("layer_norm_epsilon", Some(1e-5))? };
    let activation = blocks::activation(json, family, "mlp_hidden_act")?;
    let neurons = |key| json.size(key, None).map(|ffn_size| DenseSpec { ffn_size, activation });
    let layer = |kind: &String| {
        let (mixer, ffn) = match kind.as_str() {
            "M" | "mamba" | LINEAR_LAYER => (Mixer::Mamba(json_mamba(json)?), Ffn::None),
            "*" | "attention" | FULL_LAYER => {
                let attention = blocks::attention(json, json.size("num_key_value_heads", Some(json.heads()?))?, None)?;
                (without_rope(attention), Ffn::None)
            }
            "-" | "mlp" => (Mixer::None, Ffn::Dense(neurons("intermediate_size")?)),
            "E" | "moe" => {
                let moe = scaled_moe::json_experts(json, neurons("moe_intermediate_size")?, Scoring::Sigmoid)?;
                let shared_size = json.size("moe_shared_expert_intermediate_size", None)?;
                (Mixer::None, Ffn::Moe(moe.with_shared(shared_size, SharedJoin::Added)))
            }
            other => return Err(unsupported(json.path, format_args!("layers of the type {other:?}"))),
        };
        Ok(LayerSpec::new(mixer, ffn, norm))
    };
    kinds.iter().map(layer).collect()
}

fn json_mamba(json: &ConfigJson) -> Result<MambaSpec> {
    if let Some(name) = json.optional::<String>("mamba_hidden_act")?.filter(|name| name != "silu" && name != "swish") {
        return Err(unsupported(json.path, format_args!("the activation {name:?} in Mamba-2")));
    }
    for key in ["time_step_limit", "mamba_dt_limit"] {
        // Transformers saves infinity as an object.
        if let Some([least, most]) = json.optional::<[serde_json::Value; 2]>(key)?
            && (least.as_f64() != Some(0.0) || most.as_f64().is_some_and(|most| most < f64::from(f32::MAX)))
        {
            return Err(unsupported(json.path, format_args!("a clamped time step ({key})")));
        }
    }
    let size = |older_key, key| json.size(older_key, Some(json.size(key, None)?));
    Ok(MambaSpec {
        heads: json.size("mamba_num_heads", None)?,
        head_size: json.size("mamba_head_dim", None)?,
        groups: size("mamba_n_groups", "n_groups")?,
        state_size: json.size("ssm_state_size", None)?,
        taps: size("mamba_d_conv", "conv_kernel")?,
    })
}

fn without_rope(mixer: Mixer) -> Mixer {
    match mixer {
        Mixer::Attention(attention) => Mixer::Attention(AttentionSpec { has_rope: false, ..attention }),
        other => other,
    }
}

/// A layer with neither neurons nor key and value heads is Mamba-2.
fn gguf_mixer(layer: &GgufLayer) -> Result<Mixer> {
    let keys = layer.keys;
    if keys.count("feed_forward_length")? > 0 {
        return Ok(Mixer::None);
    } else if keys.count("attention.head_count_kv")? > 0 {
        return GgufLayer::attention_mixer(layer).map(without_rope);
    }
    let (heads, inner_width) = (keys.size("ssm.time_step_rank", None)?, keys.size("ssm.inner_size", None)?);
    if !inner_width.is_multiple_of(heads) {
        return Err(Error::invalid_model(
            keys.metadata.path(),
            format!("{heads} heads cannot share {inner_width} values"),
        ));
    }
    Ok(Mixer::Mamba(MambaSpec {
        heads,
        head_size: inner_width / heads,
        groups: keys.size("ssm.group_count", None)?,
        state_size: keys.size("ssm.state_size", None)?,
        taps: keys.size("ssm.conv_kernel", None)?,
    }))
}

/// Only a layer with experts has a bias for choosing them.
fn gguf_ffn(layer: &GgufLayer) -> Result<Ffn> {
    if layer.keys.count("feed_forward_length")? == 0 {
        return Ok(Ffn::None);
    } else if !layer.has_choice_bias {
        return layer.dense().map(Ffn::Dense);
    }
    let shared_size = layer.keys.size("expert_shared_feed_forward_length", None)?;
    Ok(Ffn::Moe(layer.scaled_experts(Scoring::Sigmoid, false)?.with_shared(shared_size, SharedJoin::Added)))
}
