//! The mixture that DeepSeek introduced, and that GLM, MiniMax and Nemotron also have. Its weights are scaled, its experts may
//! form groups, its scores may be sigmoids, and any shared expert has no gate.

use super::blocks;
use super::family::{Family, GgufLayer};
use super::role::{Names, Role};
use crate::Result;
use crate::model::checks::{self, unsupported};
use crate::model::config_json::ConfigJson;
use crate::model::{DenseSpec, ExpertGroups, Ffn, LayerSpec, MoeSpec, Scoring, SharedJoin};

pub(super) const GGUF_CHOICE_BIAS: Names = &[(Role::ChoiceBias, "blk.#.exp_probs_b.bias")];
pub(super) const FOLDER_SCALED_MOE: Names = &[
    (Role::ChoiceBias, "model.layers.#.mlp.gate.e_score_correction_bias"),
    (Role::SharedExpertGate, "model.layers.#.mlp.shared_experts.gate_proj.weight"),
    (Role::SharedExpertUp, "model.layers.#.mlp.shared_experts.up_proj.weight"),
    (Role::SharedExpertDown, "model.layers.#.mlp.shared_experts.down_proj.weight"),
];

/// `None` if a token may use every group.
fn groups(count: usize, kept: usize) -> Option<ExpertGroups> {
    (kept > 0 && kept < count).then_some(ExpertGroups { count, kept })
}

/// The routed experts of a config.json.
pub(super) fn json_experts(json: &ConfigJson, expert: DenseSpec, scoring: Scoring) -> Result<MoeSpec> {
    let name = if scoring == Scoring::Sigmoid { "sigmoid" } else { "softmax" };
    if let Some(other) = json.optional::<String>("scoring_func")?.filter(|given| given != name) {
        return Err(unsupported(json.path, format_args!("the scoring_func {other:?} in this architecture")));
    }
    Ok(MoeSpec {
        scoring,
        weight_scale: json.factor("routed_scaling_factor")?,
        groups: groups(json.count("n_group")?, json.count("topk_group")?),
        ..blocks::moe(json, expert, json.required("norm_topk_prob", Some(scoring == Scoring::Sigmoid))?)?
    })
}

/// The same, with as many shared experts as it names, which run as one.
pub(super) fn json_moe(json: &ConfigJson, family: &Family, scoring: Scoring) -> Result<MoeSpec> {
    let moe = json_experts(json, blocks::gated(json, family, "moe_intermediate_size")?, scoring)?;
    match json.count("n_shared_experts")? * moe.expert.ffn_size {
        0 => Ok(moe),
        size => {
            Ok(moe.with_shared(checks::size(json.path, "the shared experts' size", size as u64)?, SharedJoin::Added))
        }
    }
}

/// Gives a dense block to the layers that config.json leaves without experts.
pub(super) fn add_dense_layers(json: &ConfigJson, family: &Family, layers: &mut [LayerSpec]) -> Result<()> {
    let (kinds, leading) =
        (json.for_each_layer::<String>("mlp_layer_types", layers.len())?, json.count("first_k_dense_replace")?);
    if json.size("moe_layer_freq", Some(1))? != 1 {
        return Err(unsupported(json.path, "experts in only some of the later layers (moe_layer_freq)"));
    }
    for (index, layer) in layers.iter_mut().enumerate() {
        if kinds.as_ref().map_or(index < leading, |kinds| kinds[index] != "sparse") {
            layer.ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
        }
    }
    Ok(())
}

impl GgufLayer<'_> {
    /// The routed experts of a GGUF. The arguments stand in for keys that the file lacks.
    pub(super) fn scaled_experts(&self, usual_scoring: Scoring, usually_renormalises: bool) -> Result<MoeSpec> {
        let keys = self.keys;
        let scoring = match keys.count("expert_gating_func")? {
            0 => usual_scoring,
            1 => Scoring::Softmax,
            2 => Scoring::Sigmoid,
            other => return Err(unsupported(keys.metadata.path(), format_args!("the expert_gating_func {other}"))),
        };
        let group_count = keys.count("expert_group_count")?;
        let kept = if group_count > 1 { keys.size("expert_group_used_count", None)? } else { 0 };
        Ok(MoeSpec {
            scoring,
            weight_scale: keys.factor("expert_weights_scale")?.unwrap_or(1.0),
            groups: groups(group_count, kept),
            ..self.experts(self.dense()?.ffn_size, usually_renormalises)?
        })
    }

    /// A dense block in the leading layers, and in the others a mixture with any shared experts.
    pub(super) fn dense_or_scaled_moe(&self, usual_scoring: Scoring) -> Result<Ffn> {
        if self.index < self.keys.count("leading_dense_block_count")? {
            return self.dense().map(Ffn::Dense);
        }
        let (moe, path) = (self.scaled_experts(usual_scoring, false)?, self.keys.metadata.path());
        Ok(Ffn::Moe(match self.keys.count("expert_shared_count")? * moe.expert.ffn_size {
            0 => moe,
            size => moe.with_shared(checks::size(path, "the shared experts' size", size as u64)?, SharedJoin::Added),
        }))
    }
}
