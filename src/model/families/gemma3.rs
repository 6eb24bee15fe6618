//! Gemma 3. Each block's output has a norm, and five layers in six have a sliding window with rotations of its own.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{
    FOLDER_HEAD_NORMS, FOLDER_LLAMA, FOLDER_POST_NORMS, GGUF_COMMON, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_POST_NORMS,
    GGUF_SEQUENTIAL,
};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::{Keys, required};
use crate::model::{Activation, Config, DenseSpec, Ffn, LayerSpec};

/// The layers of the 27B, whose scores have another scale. No key of a GGUF records that.
const LAYERS_OF_27B: usize = 62;

pub(super) const GEMMA3: Family = Family {
    architecture: "gemma3",
    activation: Activation::GeluTanh,
    pairs_halves: true,
    window_period: Some(6),
    window_rope_base: Some(1e4),
    has_unlike_layers: true,
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_POST_NORMS],
    rope_base: 1e6,
    ties_embeddings: true,
    own_keys: &["query_pre_attn_scalar", "rope_local_base_freq", "final_logit_softcapping", "attention.scale"],
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}"#,
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    json_config,
    gguf_config,
    ..LLAMA
};
pub(super) const GEMMA3_FOLDER: Family =
    Family { centres_norms: true, ..GEMMA3 }.in_folder(&[FOLDER_POST_NORMS, FOLDER_LLAMA, FOLDER_HEAD_NORMS]);

pub(super) fn json_dense(json: &ConfigJson, family: &Family) -> Result<DenseSpec> {
    let activation = blocks::activation(json, family, "hidden_activation")?;
    Ok(DenseSpec { ffn_size: json.size("intermediate_size", None)?, activation })
}

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let mut layers = blocks::llama_layers(json, family, Ffn::Dense(json_dense(json, family)?), None, RMS_EPSILON)?;
    let period = json.size("sliding_window_pattern", family.window_period)?;
    blocks::add_windows(json, &mut layers, |index| !(index + 1).is_multiple_of(period))?;
    let score_scale = json.factor("query_pre_attn_scalar")?.sqrt().recip();
    for (_, attention) in blocks::attention_layers(&mut layers) {
        attention.score_scale = score_scale;
    }
    Ok(layers)
}

/// Reads the scalars that all Gemmas have.
pub(super) fn json_config(json: &ConfigJson, config: &mut Config) -> Result<()> {
    config.scalars.embedding_scale = (config.hidden_size as f32).sqrt();
    config.scalars.logit_cap = blocks::logit_cap(json)?;
    Ok(())
}

pub(super) fn gguf_scalars(keys: &Keys, config: &mut Config) -> Result<()> {
    // Ollama's files have other keys for RoPE, and none for its scaling.
    required(keys.metadata.path(), &keys.key("rope.freq_base"), keys.float("rope.freq_base")?)?;
    config.scalars.embedding_scale = (config.hidden_size as f32).sqrt();
    config.scalars.logit_cap = keys.factor("final_logit_softcapping")?;
    Ok(())
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    let (given, is_27b) = (keys.factor("attention.scale")?, config.layers.len() == LAYERS_OF_27B);
    for (_, attention) in blocks::attention_layers(&mut config.layers) {
        let size = if is_27b { config.hidden_size / attention.heads } else { attention.head_size };
        attention.score_scale = given.unwrap_or((size as f32).sqrt().recip());
    }
    gguf_scalars(keys, config)
}
