//! Settings that change the output in ways that the forward pass lacks, each with the values at which it changes
//! nothing. Other families use them, and turn up under the name of a family that runs. A family's own keys are passed over.

use std::path::Path;

use serde_json::{Map, Value as Json};

use super::Config;
use super::checks::{first_attention, unsupported};
use super::families::{Family, Role};
use super::gguf_keys::Keys;
use crate::Result;
use crate::format::gguf::Value;

/// The values of a setting at which it does nothing.
#[derive(Clone, Copy)]
enum Neutral<'a> {
    /// Only a setting that is left out, or null.
    Absent,
    /// A boolean counts as 0 or 1.
    Numbers(&'a [f64]),
    Words(&'a [&'a str]),
}

const OFF: Neutral = Neutral::Numbers(&[0.0]);
const ON: Neutral = Neutral::Numbers(&[1.0]);
const ONE: Neutral = Neutral::Numbers(&[1.0]);
/// Converters write zero for a factor that is not used.
const ZERO_OR_ONE: Neutral = Neutral::Numbers(&[0.0, 1.0]);

/// Some keys, what they would do, and their neutral values.
type Settings<'a> = (&'a [&'a str], &'a str, Neutral<'a>);

const NOT_CAUSAL: &str = "attention that is not causal";
const SCALED_EMBEDDINGS: &str = "scaled embeddings";
const SCALED_RESIDUALS: &str = "scaled residuals";
const SCALED_LOGITS: &str = "scaled logits";
const SCALED_ATTENTION: &str = "another scale in attention";
const CAPPED: &str = "soft-capping";
const CLAMPED: &str = "clamped activations";
const OTHER_ROPE: &str = "another form of RoPE";
const OTHER_BLOCKS: &str = "another arrangement of a layer's blocks";
const OTHER_ROUTING: &str = "experts that are weighted other than by a plain softmax";
const LATENT_EXPERTS: &str = "experts that work in a latent space";
const NOT_GENERATIVE: &str = "embedding, reranking or classifying models";

impl Neutral<'_> {
    fn allows_number(self, number: f64) -> bool {
        // Files round a value such as 1/√128.
        let is_close = |neutral: &f64| (number - neutral).abs() <= 1e-5 * neutral.abs();
        matches!(self, Self::Numbers(numbers) if numbers.iter().any(is_close))
    }

    fn allows_json(self, value: &Json) -> bool {
        match value {
            Json::Null => true,
            Json::Bool(flag) => self.allows_number(f64::from(*flag)),
            Json::Number(number) => number.as_f64().is_some_and(|number| self.allows_number(number)),
            Json::String(word) => matches!(self, Self::Words(words) if words.contains(&word.as_str())),
            Json::Array(each_layer) => each_layer.iter().all(|value| self.allows_json(value)),
            Json::Object(_) => false,
        }
    }

    fn allows_gguf(self, value: &Value) -> bool {
        match value {
            Value::Boolean(flag) => self.allows_number(f64::from(*flag)),
            Value::Integer(number) => self.allows_number(*number as f64),
            Value::Float(number) => self.allows_number(f64::from(*number)),
            Value::String(word) => matches!(self, Self::Words(words) if words.contains(&word.as_str())),
            array => array.items().is_some_and(|each_layer| each_layer.iter().all(|value| self.allows_gguf(value))),
        }
    }
}

/// The values that a list of the layers with RoPE may hold.
fn rope_switches(family: &Family) -> Neutral<'static> {
    if family.no_rope_period.is_some() { Neutral::Numbers(&[0.0, 1.0]) } else { ON }
}

/// Refuses a config.json that has any such setting at another value.
pub(super) fn check_config(path: &Path, values: &Map<String, Json>, family: &Family, config: &Config) -> Result<()> {
    let head_size = first_attention(path, &config.layers)?.head_size as f64;
    let (layers, width) = (config.layers.len() as f64, config.hidden_size as f64);
    let settings: &[Settings] = &[
        (&["is_causal", "causal", "causal_attention"], NOT_CAUSAL, ON),
        (&["use_bidirectional_attention", "bidirectional", "is_bidirectional", "prefix_lm"], NOT_CAUSAL, OFF),
        (&["is_encoder_decoder", "add_cross_attention"], "attention to an encoder", OFF),
        (
            &["scale_emb", "embedding_multiplier", "embedding_multiplier_scale", "mup_embedding_multiplier"],
            SCALED_EMBEDDINGS,
            ONE,
        ),
        (&["scale_embedding", "use_mup"], SCALED_EMBEDDINGS, OFF),
        (&["residual_multiplier"], SCALED_RESIDUALS, ONE),
        // MiniCPM multiplies each block's output by `scale_depth / √layers`, and divides the logits by
        // `hidden_size / dim_model_base`.
        (&["scale_depth"], SCALED_RESIDUALS, Neutral::Numbers(&[layers.sqrt()])),
        (&["dim_model_base"], SCALED_LOGITS, Neutral::Numbers(&[width])),
        (
            &["logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier_scale", "mup_width_multiplier"],
            SCALED_LOGITS,
            ONE,
        ),
        (&["norm_head", "normalize_head"], "a normalised output head", OFF),
        (&["attention_multiplier"], SCALED_ATTENTION, Neutral::Numbers(&[head_size.sqrt().recip()])),
        (&["query_pre_attn_scalar"], SCALED_ATTENTION, Neutral::Numbers(&[head_size])),
        (&["key_multiplier", "attention_in_multiplier", "attention_out_multiplier"], SCALED_ATTENTION, ONE),
        (&["mlp_multipliers"], "a scaled feed-forward layer", ONE),
        (&["attn_temperature_tuning", "llama_4_scaling", "scale_attn_by_inverse_layer_idx"], SCALED_ATTENTION, OFF),
        (
            &["attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping", "logits_soft_cap"],
            CAPPED,
            OFF,
        ),
        (&["clip_qkv", "swiglu_limit"], CLAMPED, OFF),
        (&["attention_chunk_size"], "attention in chunks", OFF),
        (&["alibi", "use_alibi"], "ALiBi", OFF),
        (&["position_embedding_type"], "another encoding of positions", Neutral::Words(&["rope", "rotary"])),
        // Its list holds 1 for a layer that does have RoPE.
        (&["no_rope_layers"], "layers without RoPE", rope_switches(family)),
        (&["rope_interleaved", "rope_interleave", "rope_traditional"], OTHER_ROPE, OFF),
        (&["rotary_pct", "rope_pct", "rope_ratio"], OTHER_ROPE, ONE),
        (&["rotary_dim"], OTHER_ROPE, Neutral::Numbers(&[head_size])),
        (&["rope_local_base_freq"], OTHER_ROPE, Neutral::Absent),
        (
            &["use_qk_norm", "qk_norm", "qk_layernorm"],
            "a family with other norms on queries and keys",
            Neutral::Numbers(&[f64::from(family.has(Role::QueryNorm))]),
        ),
        (&["use_parallel_residual", "parallel_attn"], OTHER_BLOCKS, Neutral::Numbers(&[f64::from(family.parallel)])),
        (&["apply_residual_connection_post_layernorm", "swin_norm"], OTHER_BLOCKS, OFF),
        (&["num_loops", "loop_num", "total_ut_steps"], "layers that run more than once", ONE),
        (&["routed_scaling_factor"], OTHER_ROUTING, ONE),
        (&["moe_latent_size"], LATENT_EXPERTS, Neutral::Absent),
        (&["n_group"], OTHER_ROUTING, ZERO_OR_ONE),
        (&["scoring_func", "score_function"], OTHER_ROUTING, Neutral::Words(&["softmax"])),
    ];
    for &(keys, what, neutral) in settings {
        for &key in keys.iter().filter(|key| !family.reads(key)) {
            if let Some(value) = values.get(key).filter(|value| !neutral.allows_json(value)) {
                return Err(unsupported(path, format_args!("{what} ({key} is {value})")));
            }
        }
    }
    Ok(())
}

/// Refuses a config.json whose `architectures` name only other classes than the family's own language model.
pub(super) fn check_classes(path: &Path, classes: &[String], family: &Family, is_multimodal: bool) -> Result<()> {
    let own = family.architecture.replace('_', "");
    let is_own = |class: &String| {
        // Training libraries wrap a class under these names, and leave its logits as they are.
        let class = class.trim_start_matches("FSDP").trim_end_matches("WithValueHead").to_ascii_lowercase();
        let multimodal = class.strip_suffix("forconditionalgeneration").filter(|_| is_multimodal);
        multimodal
            .or(class.strip_suffix("forcausallm"))
            .is_some_and(|it| it == own || it == "automodel" || family.related_classes.contains(&it))
    };
    if classes.is_empty() || classes.iter().any(is_own) {
        return Ok(());
    }
    let name = family.architecture;
    Err(unsupported(
        path,
        format_args!("the architectures {classes:?} (supported: the causal language model of {name})"),
    ))
}

/// Refuses a GGUF that has any such setting at another value.
pub(super) fn check_gguf(keys: &Keys, family: &Family, config: &Config) -> Result<()> {
    let path = keys.metadata.path();
    let (width, head_size) = (config.hidden_size as f64, first_attention(path, &config.layers)?.head_size as f64);
    let settings: &[Settings] = &[
        (&["attention.causal"], NOT_CAUSAL, ON),
        // -1 leaves it open, and 0 is no pooling.
        (&["pooling_type"], NOT_GENERATIVE, Neutral::Numbers(&[-1.0, 0.0])),
        (&["classifier.output_labels"], NOT_GENERATIVE, Neutral::Absent),
        (&["embedding_length_out"], NOT_GENERATIVE, Neutral::Numbers(&[0.0, width])),
        (&["embedding_scale"], SCALED_EMBEDDINGS, ZERO_OR_ONE),
        (&["residual_scale"], SCALED_RESIDUALS, ZERO_OR_ONE),
        (&["logit_scale"], SCALED_LOGITS, ZERO_OR_ONE),
        (&["attention.scale"], SCALED_ATTENTION, Neutral::Numbers(&[0.0, head_size.sqrt().recip()])),
        (&["attention.output_scale", "attention.value_scale"], SCALED_ATTENTION, ZERO_OR_ONE),
        (&["attention.temperature_scale"], SCALED_ATTENTION, OFF),
        (
            &[
                "attn_logit_softcapping",
                "final_logit_softcapping",
                "router_logit_softcapping",
                "final_logit_sigmoid_capping",
            ],
            CAPPED,
            OFF,
        ),
        (
            &["attention.clamp_kqv", "attention.qk_clip", "swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp"],
            CLAMPED,
            OFF,
        ),
        (&["attention.max_alibi_bias"], "ALiBi", OFF),
        (&["attention.shared_kv_layers"], "layers that share keys and values", OFF),
        (&["attention.rope_pattern"], "layers without RoPE", rope_switches(family)),
        (&["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"], OTHER_ROPE, ONE),
        (&["rope.scaling.yarn_log_multiplier", "rope.scaling.alpha"], OTHER_ROPE, OFF),
        (&["use_parallel_residual"], OTHER_BLOCKS, Neutral::Numbers(&[f64::from(family.parallel)])),
        (&["swin_norm"], OTHER_BLOCKS, OFF),
        (&["moe_latent_size"], LATENT_EXPERTS, OFF),
        (&["num_loops", "loop.count"], "layers that run more than once", ZERO_OR_ONE),
    ];
    for &(names, what, neutral) in settings {
        for key in names.iter().filter(|name| !family.reads(name)).map(|name| keys.key(name)) {
            if let Some(value) = keys.metadata.value(&key).filter(|value| !neutral.allows_gguf(value)) {
                return Err(unsupported(path, format_args!("{what} ({key} = {value})")));
            }
        }
    }
    if let Some(key) = keys.metadata.keys().filter(|key| key.starts_with("prism.hadamard.")).min() {
        return Err(unsupported(path, format_args!("weights that need a Hadamard transform ({key})")));
    }
    Ok(())
}
