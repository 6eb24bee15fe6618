//! Chooses a token's experts from the router's logits.

use super::norms::sigmoid;
use crate::model::{ExpertGroups, MAX_EXPERTS, MoeSpec, Scoring};
use crate::plan::routes::Route;

/// Fills the first `top_k` of `routes`, highest score first. A NaN is highest, and so reaches the output.
/// Any `adjustments` are each expert's bias in the choice, and the factor of its weight.
pub(crate) fn route(logits: &[f32], spec: MoeSpec, adjustments: Option<&[f32]>, routes: &mut [Route]) {
    let MoeSpec { experts, top_k, scoring, renormalises, .. } = spec;
    let adjustment = |expert: usize| adjustments.map_or([0.0, 1.0], |all| all.as_chunks().0[expert]);
    let score = |expert: usize| if scoring == Scoring::Sigmoid { sigmoid(logits[expert]) } else { logits[expert] };
    let keys = &mut [0.0; MAX_EXPERTS][..experts];
    for (expert, key) in keys.iter_mut().enumerate() {
        let biased = score(expert) + adjustment(expert)[0];
        *key = if biased.is_nan() { biased.abs() } else { biased };
    }
    if let Some(groups) = spec.groups {
        leave_out_groups(keys, groups, scoring);
    }
    let ranked = &mut std::array::from_fn::<_, MAX_EXPERTS, _>(|expert| expert)[..experts];
    ranked.sort_unstable_by(|&a, &b| keys[b].total_cmp(&keys[a]).then(a.cmp(&b)));

    let weight = |&expert: &usize| match scoring {
        Scoring::Softmax => (score(expert) - score(ranked[0])).exp(),
        Scoring::Sigmoid => score(expert),
    };
    let total = match (renormalises, scoring) {
        (true, _) => ranked[..top_k].iter().map(weight).sum::<f32>() + MoeSpec::LEAST_TOTAL,
        (false, Scoring::Softmax) => ranked.iter().map(weight).sum(),
        (false, Scoring::Sigmoid) => 1.0,
    };
    for (route, expert) in routes.iter_mut().zip(&ranked[..top_k]) {
        let weight = weight(expert) / total * adjustment(*expert)[1];
        *route = Route { expert: *expert as u32, weight, ..Route::default() };
    }
}

/// Gives the lowest key to every expert outside the best groups. Of groups with equal scores, the earlier is better.
fn leave_out_groups(keys: &mut [f32], ExpertGroups { count, kept }: ExpertGroups, scoring: Scoring) {
    let (size, scores) = (keys.len() / count, &mut [0.0; MAX_EXPERTS][..count]);
    for (score, group) in scores.iter_mut().zip(keys.chunks(size)) {
        let (mut best, mut second) = (f32::MIN, f32::MIN);
        for &key in group {
            (best, second) = (best.max(key), second.max(best.min(key)));
        }
        *score = if scoring == Scoring::Sigmoid { best + second } else { best };
    }
    for (group, keys) in keys.chunks_mut(size).enumerate() {
        let is_ahead =
            |&other: &usize| scores[other] > scores[group] || (scores[other] == scores[group] && other < group);
        if (0..count).filter(is_ahead).count() >= kept {
            keys.fill(f32::MIN);
        }
    }
}
