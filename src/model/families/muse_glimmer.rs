//! Muse-Glimmer. Each block's output has a norm, attention has a gate, and only the layers with a window have RoPE.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::gemma3::json_dense;
use super::llama::LLAMA;
use super::names::{
    FOLDER_LLAMA, FOLDER_POST_NORMS, GGUF_COMMON, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_POST_NORMS, GGUF_SEQUENTIAL,
};
use super::role::Role;
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{AttentionSpec, Config, Ffn, HeadNorm, LayerSpec, Mixer, Scalars};

/// The last of each so many layers has no window and no RoPE.
const PERIOD: usize = 4;
/// The epsilon of the norms after the blocks, which no key of a GGUF records.
const POST_NORM_EPSILON: f32 = 1e-8;

pub(super) const MUSE_GLIMMER: Family = Family {
    architecture: "muse-glimmer",
    has_unlike_layers: true,
    window_period: Some(PERIOD),
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_GATED,
        GGUF_HEAD_NORMS,
        GGUF_POST_NORMS,
        &[(Role::AttentionGate, "blk.#.attn_gate.weight")],
    ],
    own_keys: &["final_logit_softcapping", "logit_scale"],
    defaults: r#"{"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "sliding_window": 2048,
        "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404}"#,
    json_layers,
    gguf_mixer,
    gguf_ffn: GgufLayer::dense_only,
    json_config,
    gguf_config,
    ..LLAMA
};
pub(super) const MUSE_GLIMMER_FOLDER: Family =
    Family { architecture: "muse_glimmer", centres_norms: true, has_plain_output_norm: true, ..MUSE_GLIMMER }
        .in_folder(&[
            FOLDER_POST_NORMS,
            FOLDER_LLAMA,
            &[(Role::AttentionGate, "model.layers.#.self_attn.gate_proj.weight")],
        ]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let mut layers = blocks::llama_layers(json, family, Ffn::Dense(json_dense(json, family)?), None, 1e-5)?;
    let last = layers.len() - 1;
    let usually_slides = |index: usize| !(last - index).is_multiple_of(PERIOD);
    blocks::add_windows(json, &mut layers, usually_slides)?;
    // The model heeds only whether each of these is zero.
    let bases = json.for_each_layer::<f64>("layer_rope_theta", layers.len())?;
    for (index, attention) in blocks::attention_layers(&mut layers) {
        attention.has_rope = bases.as_ref().map_or(usually_slides(index), |bases| bases[index] != 0.0);
        attention.score_scale *= json.factor("qk_scale_factor")?;
        (attention.has_gate, attention.head_norm) = (true, HeadNorm::Unweighted);
    }
    Ok(layers)
}

fn gguf_mixer(layer: &GgufLayer) -> Result<Mixer> {
    let attention = layer.attention()?;
    Ok(Mixer::Attention(AttentionSpec { has_gate: true, has_rope: attention.window.is_some(), ..attention }))
}

fn json_config(json: &ConfigJson, config: &mut Config) -> Result<()> {
    let epsilon = json.required("post_norm_eps", Some(POST_NORM_EPSILON))?;
    finish(config, json.factor("output_multiplier")?, blocks::logit_cap(json)?, epsilon);
    Ok(())
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    let logit_scale = keys.factor("logit_scale")?.unwrap_or(1.0);
    finish(config, logit_scale, keys.factor("final_logit_softcapping")?, POST_NORM_EPSILON);
    Ok(())
}

fn finish(config: &mut Config, logit_scale: f32, logit_cap: Option<f32>, post_norm_epsilon: f32) {
    config.scalars = Scalars { normalises_embedding: true, embedding_scale: 1.0, logit_scale, logit_cap };
    for layer in &mut config.layers {
        layer.post_norm_epsilon = post_norm_epsilon;
    }
}
