//! Reads the blocks that families share. The defaults are those of transformers, and for a GGUF those of llama.cpp.

use super::family::{Family, GgufLayer};
use crate::Result;
use crate::model::checks::{self, unsupported};
use crate::model::config_json::{ConfigJson, SLIDING_LAYER};
use crate::model::{Activation, AttentionSpec, DenseSpec, Ffn, LayerSpec, Mixer, MoeSpec, NormSpec};

/// The usual value of `rms_norm_eps`.
pub(super) const RMS_EPSILON: f32 = 1e-6;

/// Attention with no window. A `head_size` of `None` shares the hidden size among the heads.
pub(super) fn attention(json: &ConfigJson, kv_heads: usize, head_size: Option<usize>) -> Result<Mixer> {
    let heads = json.heads()?;
    let usual_size = head_size.unwrap_or(json.size("hidden_size", None)? / heads);
    let head_size = checks::attention_head_size(json.path, json.size("head_dim", Some(usual_size))?)?;
    Ok(Mixer::Attention(AttentionSpec::new(heads, kv_heads, head_size)))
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
    let count_key = ["n_routed_experts", "num_local_experts"].into_iter().find(|&key| json.values.contains_key(key));
    let count_key = count_key.unwrap_or("num_experts");
    let (experts, top_k) = (json.size(count_key, None)?, json.size("num_experts_per_tok", None)?);
    Ok(MoeSpec::new(experts, top_k, renormalises, expert))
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
    let layer = LayerSpec::new(attention(json, kv_heads, usual_head_size)?, ffn, norm);
    Ok(vec![layer; json.layers()?])
}

/// Gives the sliding window to the layers that `layer_types` names, or else to those whose number `usually_slides`.
pub(super) fn add_windows(
    json: &ConfigJson,
    layers: &mut [LayerSpec],
    usually_slides: impl Fn(usize) -> bool,
) -> Result<()> {
    if json.values.get("sliding_window").is_some_and(|window| window.is_null()) {
        return Ok(());
    }
    let window = json.size("sliding_window", Some(4096))?;
    let kinds = json.for_each_layer::<String>("layer_types", layers.len())?;
    for (index, attention) in attention_layers(layers) {
        let slides = kinds.as_ref().map_or(usually_slides(index), |kinds| kinds[index] == SLIDING_LAYER);
        attention.window = slides.then_some(window);
    }
    Ok(())
}

/// The attention of each layer that has the usual kind, with the number of that layer.
pub(super) fn attention_layers(layers: &mut [LayerSpec]) -> impl Iterator<Item = (usize, &mut AttentionSpec)> {
    layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
        Mixer::Attention(attention) => Some((index, attention)),
        _ => None,
    })
}

/// The soft cap on the logits, if there is one.
pub(super) fn logit_cap(json: &ConfigJson) -> Result<Option<f32>> {
    const KEY: &str = "final_logit_softcapping";
    json.optional::<f32>(KEY)?.filter(|&cap| cap != 0.0).map(|_| json.factor(KEY)).transpose()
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
        self.experts(usual_size, usually_renormalises)
    }

    /// As `moe`, whatever the keys say of the router.
    pub(super) fn experts(&self, usual_size: usize, usually_renormalises: bool) -> Result<MoeSpec> {
        let keys = self.keys;
        let ffn_size = keys.size("expert_feed_forward_length", Some(usual_size))?;
        let (experts, top_k) = (keys.size("expert_count", None)?, keys.size("expert_used_count", None)?);
        let renormalises = keys.boolean("expert_weights_norm")?.unwrap_or(usually_renormalises);
        Ok(MoeSpec::new(experts, top_k, renormalises, DenseSpec { ffn_size, activation: self.activation }))
    }
}
