//! Mistral Small 3, Ministral 3 and Devstral 2. They are Llama with queries that may grow with their position.

use super::blocks;
use super::family::Family;
use super::llama::LLAMA;
use super::names::FOLDER_LLAMA;
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::rope::Yarn;
use crate::model::{Config, Ffn, LayerSpec, QueryTemperature};

pub(super) const MISTRAL3: Family = Family {
    architecture: "mistral3",
    rope_base: 1e6,
    related_classes: &["mistral3"],
    own_keys: &["llama_4_scaling_beta", "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "sliding_window": null, "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384,
            "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}"#,
    json_layers,
    json_config,
    gguf_config,
    ..LLAMA
};
pub(super) const MINISTRAL3_FOLDER: Family =
    Family { architecture: "ministral3", ..MISTRAL3 }.in_folder(&[FOLDER_LLAMA]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
    let mut layers = blocks::llama_layers(json, family, ffn, None, 1e-5)?;
    blocks::add_windows(json, &mut layers, |_| true)?;
    Ok(layers)
}

fn json_config(json: &ConfigJson, config: &mut Config) -> Result<()> {
    let settings = json.rope_settings()?;
    if settings.optional::<f32>("llama_4_scaling_beta")?.is_some_and(|beta| beta != 0.0) {
        let span = settings.size("original_max_position_embeddings", None)?;
        config.rope.temperature = Some(QueryTemperature { beta: settings.factor("llama_4_scaling_beta")?, span });
    }
    Ok(())
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    if let Some(beta) = keys.factor("attention.temperature_scale")? {
        let span = keys.size("rope.scaling.original_context_length", None)?;
        config.rope.temperature = Some(QueryTemperature { beta, span });
    }
    // In this family the key holds `mscale_all_dim` itself.
    if let (Some(factor), Some(weight)) = (keys.yarn_factor()?, keys.factor("rope.scaling.yarn_log_multiplier")?) {
        config.rope.scale = (Yarn::scale(factor, 1.0) / Yarn::scale(factor, weight.into())) as f32;
    }
    Ok(())
}
