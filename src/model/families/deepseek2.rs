//! DeepSeek V2 and V3, and GLM-4.7-Flash, which have latent attention.

use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_GATED, GGUF_SEQUENTIAL};
use super::qwen_moe::{FOLDER_QWEN_EXPERTS, GGUF_SHARED_EXPERT};
use super::role::{Names, Role};
use super::scaled_moe::{self, FOLDER_SCALED_MOE, GGUF_CHOICE_BIAS};
use crate::Result;
use crate::model::checks::{self, unsupported};
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::rope::Yarn;
use crate::model::{Config, Ffn, LatentSpec, LayerSpec, Mixer, MoeSpec, NormSpec, Scoring};

/// This key holds a tenth of `mscale_all_dim`.
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

const GGUF_LATENT: Names = &[
    (Role::QueryDown, "blk.#.attn_q_a.weight"),
    (Role::QueryDownNorm, "blk.#.attn_q_a_norm.weight"),
    (Role::QueryUp, "blk.#.attn_q_b.weight"),
    (Role::LatentDown, "blk.#.attn_kv_a_mqa.weight"),
    (Role::LatentNorm, "blk.#.attn_kv_a_norm.weight"),
    (Role::LatentUp, "blk.#.attn_kv_b.weight"),
    (Role::LatentKeyUp, "blk.#.attn_k_b.weight"),
    (Role::LatentValueUp, "blk.#.attn_v_b.weight"),
];
const FOLDER_LATENT: Names = &[
    (Role::QueryDown, "model.layers.#.self_attn.q_a_proj.weight"),
    (Role::QueryDownNorm, "model.layers.#.self_attn.q_a_layernorm.weight"),
    (Role::QueryUp, "model.layers.#.self_attn.q_b_proj.weight"),
    (Role::LatentDown, "model.layers.#.self_attn.kv_a_proj_with_mqa.weight"),
    (Role::LatentNorm, "model.layers.#.self_attn.kv_a_layernorm.weight"),
    (Role::LatentUp, "model.layers.#.self_attn.kv_b_proj.weight"),
];

pub(super) const DEEPSEEK2: Family = Family {
    architecture: "deepseek2",
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_LATENT,
        GGUF_GATED,
        GGUF_EXPERTS,
        GGUF_SHARED_EXPERT,
        GGUF_CHOICE_BIAS,
    ],
    may_lack: &[Role::ChoiceBias],
    own_keys: &["rope_interleave", "routed_scaling_factor", "n_group", "scoring_func", LOG_MULTIPLIER],
    gguf_mixer,
    // Files that have no key for it are DeepSeek V2's, which have no bias of the choice, or GLM's.
    gguf_ffn: |layer| {
        layer.dense_or_scaled_moe(if layer.has_choice_bias { Scoring::Sigmoid } else { Scoring::Softmax })
    },
    gguf_config,
    ..LLAMA
};

pub(super) const DEEPSEEK_V3_FOLDER: Family = Family {
    architecture: "deepseek_v3",
    may_lack: &[],
    defaults: r#"{"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}"#,
    json_layers: |json, family| json_layers(json, family, scaled_moe::json_moe(json, family, Scoring::Sigmoid)?),
    ..DEEPSEEK2
}
.in_folder(&[FOLDER_LLAMA, FOLDER_LATENT, FOLDER_QWEN_EXPERTS, FOLDER_SCALED_MOE]);
pub(super) const DEEPSEEK_V2_FOLDER: Family = Family {
    architecture: "deepseek_v2",
    defaults: r#"{"rms_norm_eps": 1e-6, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "n_shared_experts": 2, "topk_method": "greedy"}"#,
    json_layers: v2_layers,
    ..DEEPSEEK_V3_FOLDER
};
pub(super) const GLM4_MOE_LITE_FOLDER: Family = Family {
    architecture: "glm4_moe_lite",
    defaults: r#"{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "n_shared_experts": 1,
        "routed_scaling_factor": 1.8, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}"#,
    ..DEEPSEEK_V3_FOLDER
};

/// YaRN sharpens all of a score by the square of its scale, and not only the part that RoPE turns.
fn score_scale(head_size: usize, yarn_factor: f64, weight: f64) -> f32 {
    (Yarn::scale(yarn_factor, weight).powi(2) / (head_size as f64).sqrt()) as f32
}

fn v2_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    // Transformers ignores the key, and the model's own code does not, so there is no right answer to match.
    json.require_switch("norm_topk_prob", false, "DeepSeek V2 with weights that add up to 1")?;
    let moe = scaled_moe::json_moe(json, family, Scoring::Softmax)?;
    match json.required::<String>("topk_method", None)?.as_str() {
        "greedy" => json_layers(json, family, MoeSpec { groups: None, ..moe }),
        "group_limited_greedy" => json_layers(json, family, moe),
        other => Err(unsupported(json.path, format_args!("the topk_method {other:?}"))),
    }
}

fn json_layers(json: &ConfigJson, family: &Family, moe: MoeSpec) -> Result<Vec<LayerSpec>> {
    json.require_switch("rope_interleave", true, "latent attention whose RoPE pairs halves")?;
    let (nope_size, rope_size) = (json.size("qk_nope_head_dim", None)?, json.size("qk_rope_head_dim", None)?);
    let settings = json.rope_settings()?;
    let weight = settings.optional("mscale_all_dim")?.filter(|_| settings.rope_type().is_ok_and(|it| it != "default"));
    let spec = LatentSpec {
        heads: json.heads()?,
        query_rank: Some(json.count("q_lora_rank")?).filter(|&rank| rank > 0),
        kv_rank: json.size("kv_lora_rank", None)?,
        nope_size,
        rope_size,
        value_size: json.size("v_head_dim", None)?,
        score_scale: score_scale(nope_size + rope_size, settings.factor("factor")?.into(), weight.unwrap_or(0.0)),
    };
    let norm = NormSpec { kind: family.norm, epsilon: json.required("rms_norm_eps", None)? };
    let layer = LayerSpec::new(Mixer::Latent(checks::latent(json.path, spec)?), Ffn::Moe(moe), norm);
    let mut layers = vec![layer; json.layers()?];
    scaled_moe::add_dense_layers(json, family, &mut layers)?;
    Ok(layers)
}

/// Newer files give the sizes of the cache under the usual keys, and those of a head under keys of their own.
fn gguf_mixer(&GgufLayer { keys, .. }: &GgufLayer) -> Result<Mixer> {
    let of_head = |name| keys.size(&format!("{name}_mla"), Some(keys.size(name, None)?));
    let (head_size, rope_size) = (of_head("attention.key_length")?, keys.size("rope.dimension_count", None)?);
    let weight = 10.0 * f64::from(keys.factor(LOG_MULTIPLIER)?.unwrap_or(0.0));
    let spec = LatentSpec {
        heads: keys.size("attention.head_count", None)?,
        query_rank: Some(keys.count("attention.q_lora_rank")?).filter(|&rank| rank > 0),
        kv_rank: keys.size("attention.kv_lora_rank", None)?,
        nope_size: head_size.saturating_sub(rope_size),
        rope_size,
        value_size: of_head("attention.value_length")?,
        score_scale: score_scale(head_size, keys.yarn_factor()?.unwrap_or(1.0), weight),
    };
    checks::latent(keys.metadata.path(), spec).map(Mixer::Latent)
}

/// No key holds `mscale`. In every published model it equals `mscale_all_dim`, and the two cancel in the rotations.
fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    if keys.factor(LOG_MULTIPLIER)?.is_some() {
        config.rope.scale = 1.0;
    }
    Ok(())
}
