//! Opens a Hugging Face folder: config.json and safetensors.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::checks::{self, unsupported};
use super::config_json::{ConfigJson, FULL_LAYER, INDEXED_LAYER, LINEAR_LAYER, SLIDING_LAYER};
use super::families::{Family, Role, SAFETENSORS_FAMILIES};
use super::mtp::HeadTensors;
use super::rope::{Rope, RotarySizes};
use super::source::TensorSource;
use super::{
    Config, KvSource, Mixer, Quantisation, Scalars, Weights, neutral, ngram_reader, streams_reader, tensor_names,
};
use crate::format::choice::HADAMARD_MANIFEST;
use crate::format::safetensors;
use crate::format::tensor::Tensors;
use crate::{Error, Result};

/// The values of `model_type` whose language model runs without the rest of the model.
const MULTIMODAL_TYPES: [&str; 9] = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_exp",
    "qwen4_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "muse_glimmer",
];

pub(super) fn open(folder: &Path, quantisation: Quantisation) -> Result<Weights> {
    let (path, values) = read_config(folder)?;
    assemble(folder, &path, values, || safetensors::open(folder), quantisation)
}

pub(super) fn read_config(folder: &Path) -> Result<(PathBuf, Map<String, Value>)> {
    let path = folder.join("config.json");
    if !path.exists() {
        let reason = "there is no config.json here: give a folder with that and safetensors, or a GGUF file itself";
        return Err(Error::invalid_model(folder, reason));
    }
    if folder.join(HADAMARD_MANIFEST).exists() {
        return Err(unsupported(folder, format_args!("weights that need a Hadamard transform ({HADAMARD_MANIFEST})")));
    }
    crate::format::json::read_settings(&path, 1 << 20).map(|values| (path, values))
}

/// `values` are those of the config.json at `path`. `tensors` is called only once they have passed every check.
pub(super) fn assemble(
    folder: &Path,
    path: &Path,
    values: Map<String, Value>,
    tensors: impl FnOnce() -> Result<Tensors>,
    quantisation: Quantisation,
) -> Result<Weights> {
    let multimodal_type = multimodal_type(&values);
    let mut json = ConfigJson { path, values: language_model(with_current_names(values), multimodal_type) };
    let family = Family::find(SAFETENSORS_FAMILIES, &json.required::<String>("model_type", None)?, path)?;
    for (key, value) in family.json_defaults() {
        json.values.entry(key).or_insert(value);
    }
    let classes: Vec<String> = json.optional("architectures")?.unwrap_or_default();
    neutral::check_classes(path, &classes, family, multimodal_type.is_some())?;
    refuse_what_is_not_computed(&json, family)?;
    let config = describe(&json, family)?;
    checks::config(folder, &config)?;
    neutral::check_config(path, &json.values, family, &config)?;

    let mut source = TensorSource {
        path: folder,
        family,
        tensors: tensor_names::as_published(tensors()?, family, config.layers.len()),
    };
    require_optional_tensors(&json, &config, &source)?;
    let draft_layers: u16 = json.required("num_nextn_predict_layers", Some(0))?;
    let head = HeadTensors::in_folder(&source, config.layers.len());
    source.drop_layers(config.layers.len()..config.layers.len() + usize::from(draft_layers));
    // A head for scores is spare in what calls itself a language model. With no class named, it marks a classifier.
    if !classes.is_empty() {
        source.tensors.retain(|name, _| !name.starts_with("score."));
    }
    let tied = json.required("tie_word_embeddings", Some(family.ties_embeddings))?;
    let ngram_hash = config.ngrams.map(|spec| ngram_reader::folder_hash(&mut source, spec)).transpose()?;
    let mut weights = Weights::assemble(config, source, tied, ngram_hash, quantisation)?;
    weights.mtp = head.map(|head| head.read_or_explain(&weights, quantisation));
    Ok(weights)
}

/// Refuses a folder that lacks a tensor which some models of its family do without, if config.json calls for it.
fn require_optional_tensors(json: &ConfigJson, config: &Config, source: &TensorSource) -> Result<()> {
    for (layer, spec) in config.layers.iter().enumerate() {
        match spec.mixer {
            Mixer::Attention(attention) if source.family.may_lack.contains(&Role::Value) => {
                let values_are_keys = json.required("attention_k_eq_v", Some(false))?;
                if attention.kv_source == KvSource::Own && !values_are_keys {
                    source.require(Role::Value, layer)?;
                }
            }
            Mixer::Mamba(_) => {
                let under_older_key = json.optional("mamba_conv_bias")?;
                if under_older_key.or(json.optional("use_conv_bias")?).unwrap_or(true) {
                    source.require_bias(Role::Convolution, layer)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Falcon and its early fine-tunes came with code of their own, which had other names for the same things.
fn with_current_names(mut values: Map<String, Value>) -> Map<String, Value> {
    let is_40b = match values.get("model_type").and_then(Value::as_str) {
        Some("RefinedWeb") => Some(true),
        Some("RefinedWebModel") => Some(false),
        Some("falcon") => None,
        _ => return values,
    };
    values.insert("model_type".into(), "falcon".into());
    values.extend(is_40b.map(|is_40b| ("new_decoder_architecture".into(), is_40b.into())));
    for (old, new) in [
        ("n_embed", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("n_head", "num_attention_heads"),
        ("n_head_kv", "num_kv_heads"),
    ] {
        if let Some(value) = values.remove(old).filter(|value| !value.is_null()) {
            values.insert(new.into(), value);
        }
    }
    values
}

/// The type of the multimodal model that this is, or is the language model of. Saved alone, that has a type of its own.
fn multimodal_type(values: &Map<String, Value>) -> Option<&'static str> {
    let own_type = values.get("model_type")?.as_str()?.trim_end_matches("_text");
    MULTIMODAL_TYPES.into_iter().find(|&known| known == own_type)
}

/// The settings of any multimodal model's language model, under the whole model's type.
fn language_model(mut values: Map<String, Value>, multimodal_type: Option<&str>) -> Map<String, Value> {
    let Some(mut model_type) = multimodal_type else { return values };
    // This one is built around either of two language models.
    if model_type == "mistral3" {
        values.entry("tie_word_embeddings").or_insert(true.into());
        let inner_type = values.get("text_config").and_then(|text| text.get("model_type"));
        model_type = if inner_type.is_none_or(|name| name == "mistral") { "mistral" } else { "ministral3" };
        if let Some(other) = inner_type.filter(|&name| name != model_type).cloned() {
            values.insert("model_type".into(), other);
            return values;
        }
    }
    if let Some(Value::Object(text)) = values.remove("text_config") {
        let is_tied = values.get("tie_word_embeddings") == Some(&Value::Bool(true));
        for (key, value) in text {
            if key != "architectures" && !(value.is_null() && values.contains_key(&key)) {
                values.insert(key, value);
            }
        }
        // Gemma 3's multimodal class has a head of its own, which caps nothing.
        if model_type == "gemma3" {
            values.remove("final_logit_softcapping");
        }
        values.extend(is_tied.then(|| ("tie_word_embeddings".into(), true.into())));
    }
    values.insert("model_type".into(), model_type.into());
    values
}

fn refuse_what_is_not_computed(json: &ConfigJson, family: &Family) -> Result<()> {
    let refuse = |what: &str| Err(unsupported(json.path, what));
    let is_readable = |quantisation: &Value| {
        family.has(Role::ExpertInterleavedGateUp) && quantisation.get("quant_method").is_some_and(|it| it == "mxfp4")
    };
    if json.optional::<Value>("quantization_config")?.is_some_and(|quantisation| !is_readable(&quantisation)) {
        return refuse("safetensors that are already quantised: use the original model, or a GGUF");
    }
    json.require_switch("mlp_bias", false, "biases in a gated feed-forward layer")?;
    let kinds = json.optional::<Vec<String>>("layer_types")?.unwrap_or_default();
    let other_kind = if family.is_hybrid() { LINEAR_LAYER } else { SLIDING_LAYER };
    let runs = |kind: &str| kind == FULL_LAYER || kind == other_kind || (kind == INDEXED_LAYER && family.has_streams());
    if let Some(kind) = kinds.iter().find(|kind| !runs(kind) && !family.reads("layer_types")) {
        return refuse(&format!("layers of the type {kind:?} (in layer_types)"));
    }
    let hidden_size = json.size("hidden_size", None)?;
    if json.size("word_embed_proj_dim", Some(hidden_size))? != hidden_size {
        return refuse("embeddings of another width than the model's, as in OPT-350M");
    }
    Ok(())
}

fn describe(json: &ConfigJson, family: &Family) -> Result<Config> {
    let layers = (family.json_layers)(json, family)?;
    let sizes = RotarySizes::of(json.path, &layers)?;
    let max_context = json.size("max_position_embeddings", Some(2048))?;
    let rope = if family.has(Role::Positions) || !sizes.rotates {
        Rope::none(sizes.main)
    } else {
        main_rope_settings(json, family)?.rope(sizes.main, family.rotated_share, max_context, family.rope_base)?
    };
    let mut window_rope = None;
    if let (Some(size), Some(base)) = (sizes.window, family.window_rope_base) {
        window_rope =
            Some(json.rope_settings_of(SLIDING_LAYER)?.rope(size, family.rotated_share, max_context, base)?.spec);
    }
    let mut config = Config {
        hidden_size: json.size("hidden_size", None)?,
        vocab_size: json.size("vocab_size", None)?,
        max_context: max_context.max(rope.context),
        rope: rope.spec,
        window_rope,
        scalars: Scalars::NONE,
        output_norm: layers[0].norm,
        streams: family.has_streams().then(|| streams_reader::json_spec(json)).transpose()?,
        ngrams: if family.has_streams() { ngram_reader::json_spec(json, layers.len())? } else { None },
        layer_embedding_size: 0,
        layers,
    };
    (family.json_config)(json, &mut config)?;
    Ok(config)
}

fn main_rope_settings<'a>(json: &ConfigJson<'a>, family: &Family) -> Result<ConfigJson<'a>> {
    const TEMPERATURE: &str = "llama_4_scaling_beta";
    let mut settings =
        if family.window_rope_base.is_some() { json.rope_settings_of(FULL_LAYER)? } else { json.rope_settings()? };
    if settings.optional::<f64>(TEMPERATURE)?.is_some_and(|beta| beta != 0.0) && !family.reads(TEMPERATURE) {
        return Err(unsupported(json.path, format_args!("queries that are scaled by their position ({TEMPERATURE})")));
    }
    if let Some(rotated) = json.optional::<f64>("rotary_dim")?.filter(|_| family.reads("rotary_dim")) {
        // Half a value more keeps the share from rounding down.
        let share = (rotated + 0.5) / json.size("head_dim", None)? as f64;
        settings.values.entry("partial_rotary_factor").or_insert(share.into());
    }
    Ok(settings)
}
