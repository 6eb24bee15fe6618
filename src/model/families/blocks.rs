//! Reads the blocks that families share. The defaults are those of transformers, and for a GGUF those of llama.cpp.

use super::family::{Family, GgufLayer};
use crate::model::checks::{self, unsupported};
use crate::model::config_json::{ConfigJson, SLIDING_LAYER};
use crate::model::{Activation, AttentionSpec, DenseSpec, Ffn, LayerSpec, Mixer, MoeSpec, NormSpec};
use crate::{Error, Result};

/// The usual value of `rms_norm_eps`.
pub(super) const RMS_EPSILON: f32 = 1e-6;

/// Attention with no window. A `head_size` of `None` shares the hidden size among the heads.
pub(super) fn attention(json: &ConfigJson, kv_heads: usize, head_size: Option<usize>) -> Result<Mixer> {
    let heads = json.heads()?;
    let usual_size = head_size.unwrap_or(json.size("hidden_size", None)? / heads);
    let head_size = checks::head_size(json.path, json.size("head_dim", Some(usual_size))?)?;
    Ok(Mixer::Attention(AttentionSpec {
        heads,
        kv_heads,
        head_size,
        window: None,
        has_rope: true,
        has_gate: false,
        indexer: None,
    }))
}

/// The activation that `key` names.
pub(super) fn activation(json: &ConfigJson, family: &Family, key: &str) -> Result<Activation> {
    // The ReLU fine-tunes of Falcon came before it had a key of its own.
    let activation = match json.optional::<String>(key)?.or(json.optional("hidden_act")?) {
        Some(name) => family.named_activation(&name, json.path)?,
        None => family.activation,
    };
    // Gemma's key, which overrules the other there.
    if let Some(name) = json.optional::<String>("hidden_activation")?
        && family.named_activation(&name, json.path).ok() != Some(activation)
    {
        return Err(unsupported(json.path, format_args!("a second activation (hidden_activation is {name:?})")));
    }
    Ok(activation)
}

/// Gated neurons, as many as `size_key` says.
pub(super) fn gated(json: &ConfigJson, family: &Family, size_key: &str) -> Result<DenseSpec> {
    Ok(DenseSpec { ffn_size: json.size(size_key, None)?, activation: activation(json, family, "hidden_act")? })
}

/// Experts that are each an `expert`, with none shared.
pub(super) fn moe(json: &ConfigJson, expert: DenseSpec, renormalises: bool) -> Result<MoeSpec> {
    let count_key = if json.values.contains_key("num_local_experts") { "num_local_experts" } else { "num_experts" };
    let (experts, top_k) = (json.size(count_key, None)?, json.size("num_experts_per_tok", None)?);
    Ok(MoeSpec { experts, top_k, renormalises, expert, shared: None })
}

/// Every layer, as Llama has them, around `ffn`.
pub(super) fn llama_layers(
    json: &ConfigJson,
    family: &Family,
    ffn: Ffn,
    usual_head_size: Option<usize>,
    usual_epsilon: f32,
) -> Result<Vec<LayerSpec>> {
    let kv_heads = json.size("num_key_value_heads", Some(json.heads()?))?;
    let norm = NormSpec { kind: family.norm, epsilon: json.required("rms_norm_eps", Some(usual_epsilon))? };
    let layer = LayerSpec { mixer: attention(json, kv_heads, usual_head_size)?, ffn, norm, parallel: family.parallel };
    Ok(vec![layer; json.layers()?])
}

/// Gives the sliding window to the layers that `layer_types` names, or else to those from `first_layer` on.
pub(super) fn add_windows(json: &ConfigJson, layers: &mut [LayerSpec], first_layer: usize) -> Result<()> {
    if json.values.get("sliding_window").is_some_and(|window| window.is_null()) {
        return Ok(());
    }
    let window = json.size("sliding_window", Some(4096))?;
    let kinds = json.optional::<Vec<String>>("layer_types")?;
    if kinds.as_ref().is_some_and(|kinds| kinds.len() != layers.len()) {
        return Err(Error::invalid_model(json.path, "layer_types does not have one entry for each layer"));
    }
    for (index, layer) in layers.iter_mut().enumerate() {
        let slides = match &kinds {
            Some(kinds) => kinds[index] == SLIDING_LAYER,
            None => index >= first_layer,
        };
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.window = slides.then_some(window);
        }
    }
    Ok(())
}

impl GgufLayer<'_> {
    pub(super) fn dense(&self) -> Result<DenseSpec> {
        Ok(DenseSpec { ffn_size: self.keys.size("feed_forward_length", None)?, activation: self.activation })
    }

    pub(super) fn counts_experts(&self) -> Result<bool> {
        Ok(self.keys.integer("expert_count")?.is_some_and(|count| count > 0))
    }

    /// The block of a family that has no experts.
    pub(super) fn dense_only(layer: &GgufLayer) -> Result<Ffn> {
        if layer.counts_experts()? {
            let what = format_args!("experts in the architecture {:?}", layer.keys.architecture);
            return Err(unsupported(layer.keys.metadata.path(), what));
        }
        Ok(Ffn::Dense(layer.dense()?))
    }

    /// Experts with none shared. The arguments stand in for keys that the file lacks.
    pub(super) fn moe(&self, usual_size: usize, usually_renormalises: bool) -> Result<MoeSpec> {
        let keys = self.keys;
        let is_softmax = keys.integer("expert_gating_func")?.is_none_or(|kind| kind <= 1);
        let is_grouped = keys.integer("expert_group_count")?.is_some_and(|groups| groups > 1);
        let is_scaled = keys.float("expert_weights_scale")?.is_some_and(|scale| scale != 0.0 && scale != 1.0);
        if !is_softmax || is_grouped || is_scaled {
            return Err(unsupported(keys.metadata.path(), "experts that are weighted other than by a plain softmax"));
        }
        let ffn_size = keys.size("expert_feed_forward_length", Some(usual_size))?;
        Ok(MoeSpec {
            experts: keys.size("expert_count", None)?,
            top_k: keys.size("expert_used_count", None)?,
            renormalises: keys.boolean("expert_weights_norm")?.unwrap_or(usually_renormalises),
            expert: DenseSpec { ffn_size, activation: self.activation },
            shared: None,
        })
    }
}
