//! What Qwen's hybrids share: most layers have the delta rule, and the rest have gated attention.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::role::{Names, Role};
use crate::format::gguf::Value;
use crate::model::checks::unsupported;
use crate::model::config_json::{ConfigJson, LINEAR_LAYER};
use crate::model::gguf_keys::Keys;
use crate::model::{DeltaNetSpec, Ffn, LayerSpec, Mixer, SharedJoin};
use crate::{Error, Result};

/// The last of each so many layers has attention, unless the model says otherwise.
const ATTENTION_INTERVAL: usize = 4;
const USUAL_HEAD_SIZE: usize = 256;
const UNLIKE_HEADS: &str = "a delta rule whose keys and values differ in size";

pub(super) const GGUF_HYBRID: Names = &[
    (Role::FfnNorm, "blk.#.post_attention_norm.weight"),
    (Role::DeltaQkv, "blk.#.attn_qkv.weight"),
    (Role::DeltaGate, "blk.#.attn_gate.weight"),
    (Role::Convolution, "blk.#.ssm_conv1d.weight"),
    (Role::DecayRate, "blk.#.ssm_a"),
    // This name is Ollama's.
    (Role::StepBias, "blk.#.ssm_dt"),
    (Role::StepBias, "blk.#.ssm_dt.bias"),
    (Role::RecurrentNorm, "blk.#.ssm_norm.weight"),
    (Role::DeltaOutput, "blk.#.ssm_out.weight"),
];
pub(super) const FOLDER_HYBRID: Names = &[
    (Role::Convolution, "model.layers.#.linear_attn.conv1d.weight"),
    (Role::DecayLogRate, "model.layers.#.linear_attn.A_log"),
    (Role::StepBias, "model.layers.#.linear_attn.dt_bias"),
    (Role::RecurrentNorm, "model.layers.#.linear_attn.norm.weight"),
    (Role::DeltaOutput, "model.layers.#.linear_attn.out_proj.weight"),
];

/// Every layer of a config.json, around `ffn`.
pub(super) fn json_layers(json: &ConfigJson, family: &Family, ffn: Ffn) -> Result<Vec<LayerSpec>> {
    json.require_switch("attn_output_gate", true, "a hybrid whose attention has no gate")?;
    json.require_switch("use_sliding_window", false, "a hybrid with a sliding window")?;
    let has_sigmoid_gate = match json.optional::<String>("output_gate_type")?.as_deref() {
        None | Some("silu" | "swish") => false,
        // Transformers ignores the key in the earlier families, so there is no right answer to match in those.
        Some("sigmoid") if family.has_streams() => true,
        Some(kind) => {
            let what = format_args!("another gate on the delta rule (output_gate_type is {kind:?})");
            return Err(unsupported(json.path, what));
        }
    };
    let spec = DeltaNetSpec {
        key_heads: json.size("linear_num_key_heads", Some(16))?,
        value_heads: json.size("linear_num_value_heads", Some(32))?,
        head_size: json.size("linear_key_head_dim", Some(128))?,
        taps: json.size("linear_conv_kernel_dim", Some(4))?,
        cycles_key_heads: false,
        has_sigmoid_gate,
    };
    if json.size("linear_value_head_dim", Some(128))? != spec.head_size {
        return Err(unsupported(json.path, UNLIKE_HEADS));
    }
    let mut layers = blocks::llama_layers(json, family, ffn, Some(USUAL_HEAD_SIZE), RMS_EPSILON)?;
    let recurrent = match json.for_each_layer::<String>("layer_types", layers.len())? {
        Some(kinds) => kinds.iter().map(|kind| kind == LINEAR_LAYER).collect(),
        None => by_interval(layers.len(), json.size("full_attention_interval", Some(ATTENTION_INTERVAL))?),
    };
    set_mixers(&mut layers, &recurrent, spec);
    Ok(layers)
}

/// The experts of a config.json, with the shared one.
pub(super) fn json_moe(json: &ConfigJson, family: &Family, renormalises: bool) -> Result<Ffn> {
    let moe = blocks::moe(json, blocks::gated(json, family, "moe_intermediate_size")?, renormalises)?;
    Ok(Ffn::Moe(moe.with_shared(json.size("shared_expert_intermediate_size", None)?, SharedJoin::Gated)))
}

/// `usually_cycles` is [`DeltaNetSpec::cycles_key_heads`] for a file that does not say. Only Ollama's do.
pub(super) fn gguf_mixers(keys: &Keys, layers: &mut [LayerSpec], usually_cycles: bool) -> Result<()> {
    let (path, list_key) = (keys.metadata.path(), keys.key("attention.recurrent_layers"));
    let spec = DeltaNetSpec {
        key_heads: keys.size("ssm.group_count", None)?,
        value_heads: keys.size("ssm.time_step_rank", None)?,
        head_size: keys.size("ssm.state_size", None)?,
        taps: keys.size("ssm.conv_kernel", None)?,
        cycles_key_heads: keys.boolean("ssm.v_head_reordered")?.unwrap_or(usually_cycles),
        has_sigmoid_gate: false,
    };
    if keys.size("ssm.inner_size", Some(spec.value_width()))? != spec.value_width() {
        return Err(unsupported(path, UNLIKE_HEADS));
    }
    let recurrent = match keys.metadata.value(&list_key).map(Value::items) {
        Some(Some(items)) if items.len() >= layers.len() => {
            items.iter().map(|item| !matches!(item, Value::Boolean(false) | Value::Integer(0))).collect()
        }
        Some(_) => return Err(Error::invalid_model(path, format!("{list_key} does not have an entry for each layer"))),
        None => match keys.metadata.integers(&keys.key("attention.head_count_kv")) {
            // Ollama marks a recurrent layer by giving it no key and value heads.
            Ok(Some(counts)) if counts.len() >= layers.len() && counts.contains(&0) => {
                counts.iter().map(|&count| count == 0).collect()
            }
            _ => by_interval(layers.len(), keys.size("full_attention_interval", Some(ATTENTION_INTERVAL))?),
        },
    };
    set_mixers(layers, &recurrent, spec);
    Ok(())
}

/// The experts of a GGUF, with the shared one.
pub(super) fn gguf_moe(layer: &GgufLayer) -> Result<Ffn> {
    // This key is Ollama's.
    let renormalises = layer.keys.boolean("norm_top_k_prob")?.unwrap_or(true);
    let moe = layer.moe(layer.keys.size("expert_feed_forward_length", None)?, renormalises)?;
    let ffn_size = layer.keys.size("expert_shared_feed_forward_length", None)?;
    Ok(Ffn::Moe(moe.with_shared(ffn_size, SharedJoin::Gated)))
}

/// Whether each layer is recurrent, if the last of each `interval` is not.
fn by_interval(layers: usize, interval: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

fn set_mixers(layers: &mut [LayerSpec], recurrent: &[bool], spec: DeltaNetSpec) {
    for (layer, &is_recurrent) in layers.iter_mut().zip(recurrent) {
        match &mut layer.mixer {
            Mixer::Attention(attention) if !is_recurrent => attention.has_gate = true,
            mixer => *mixer = Mixer::DeltaNet(spec),
        }
    }
}
