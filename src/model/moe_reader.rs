//! Takes the tensors of one layer's mixture of experts from a model's file.

use std::sync::Arc;

use super::families::Role;
use super::source::TensorSource;
use super::{BranchNorms, DenseWeights, Down, Expert, Matrix, MoeSpec, MoeVectors, MoeWeights, Scoring, SharedJoin};
use crate::Result;
use crate::format::block::Format;

pub(super) struct MoeReader {
    pub spec: MoeSpec,
    pub layer: usize,
    pub hidden_size: usize,
    /// What matrices are quantised to on load.
    pub format: Option<Format>,
}

impl MoeReader {
    pub(super) fn weights(&self, source: &mut TensorSource) -> Result<MoeWeights> {
        let (layer, width) = (self.layer, self.hidden_size);
        let router = source.take(Role::Router, layer, self.spec.experts, width)?;
        let is_gated = self.spec.shared_join == SharedJoin::Gated;
        let shared_gate = is_gated.then(|| source.take(Role::SharedGate, layer, 1, width)).transpose()?;
        let [gates, ups, downs] = self.expert_matrices(source)?;
        let of_expert = |matrices: &[Matrix], expert: usize| matrices[expert].clone().quantised(self.format);
        let expert = |expert| Expert {
            gate: of_expert(&gates, expert),
            up: (!ups.is_empty()).then(|| of_expert(&ups, expert)),
            down: of_expert(&downs, expert),
        };
        Ok(MoeWeights { router, shared_gate, experts: (0..self.spec.experts).map(expert).collect() })
    }

    /// The gates, the ups and the downs. In some families there are no ups.
    fn expert_matrices(&self, source: &mut TensorSource) -> Result<[Vec<Matrix>; 3]> {
        let (layer, experts, neurons) = (self.layer, self.spec.experts, self.spec.expert.ffn_size);
        let (shape, down_shape) = ([experts, neurons, self.hidden_size], [experts, self.hidden_size, neurons]);
        if source.family.has(Role::ExpertInterleavedGateUp) {
            let [gates, ups] = source.take_interleaved_experts(Role::ExpertInterleavedGateUp, layer, shape)?;
            let [downs] = source.take_interleaved_experts(Role::ExpertTransposedDown, layer, down_shape)?;
            return Ok([gates, ups, downs]);
        }
        let [gates, ups] = if source.has(Role::ExpertGateUp, layer) || !source.family.has(Role::ExpertGate) {
            source.take_fused_experts(layer, shape)?
        } else if source.family.has(Role::ExpertUp) {
            [source.take_experts(Role::ExpertGate, layer, shape)?, source.take_experts(Role::ExpertUp, layer, shape)?]
        } else {
            [source.take_experts(Role::ExpertGate, layer, shape)?, Vec::new()]
        };
        Ok([gates, ups, source.take_experts(Role::ExpertDown, layer, down_shape)?])
    }

    pub(super) fn shared_expert(&self, source: &mut TensorSource) -> Result<Option<DenseWeights>> {
        let Some(neurons) = self.spec.shared.map(|shared| shared.ffn_size) else { return Ok(None) };
        let [gate, up, down] = match self.spec.shared_join {
            SharedJoin::Normed => [Role::Gate, Role::Up, Role::Down],
            _ => [Role::SharedExpertGate, Role::SharedExpertUp, Role::SharedExpertDown],
        };
        let (width, has_up) = (self.hidden_size, source.family.has(up));
        let mut take =
            |role, rows, columns| source.take(role, self.layer, rows, columns).map(|it| it.quantised(self.format));
        Ok(Some(DenseWeights {
            gate: take(gate, neurons, width)?,
            gate_bias: None,
            up: has_up.then(|| take(up, neurons, width)).transpose()?,
            down: Down::ByOutput(take(down, width, neurons)?),
            predictor: None,
            firing_counts: None,
        }))
    }

    pub(super) fn vectors(&self, source: &mut TensorSource) -> Result<MoeVectors> {
        let mut vectors = MoeVectors { adjustments: self.adjustments(source)?, ..MoeVectors::NONE };
        if source.family.has_expert_biases {
            let router_bias = source.take_bias(Role::Router, self.layer, self.spec.experts)?.read_vector()?;
            vectors.router_bias = Some(router_bias.into());
            vectors.expert_biases = Some(self.expert_biases(source)?.into());
        }
        if self.spec.shared_join == SharedJoin::Normed {
            vectors.branch_norms = Some(self.branch_norms(source)?);
        }
        Ok(vectors)
    }

    fn adjustments(&self, source: &mut TensorSource) -> Result<Option<Arc<[f32]>>> {
        let (layer, MoeSpec { experts, scoring, weight_scale, .. }) = (self.layer, self.spec);
        let has_biases = scoring == Scoring::Sigmoid && source.expects(Role::ChoiceBias, layer);
        let has_scales = source.expects(Role::ExpertScales, layer);
        if !has_biases && !has_scales && weight_scale == 1.0 {
            return Ok(None);
        }
        let biases =
            if has_biases { source.take_vector(Role::ChoiceBias, layer, experts)? } else { vec![0.0; experts] };
        let scales =
            if has_scales { source.take_vector(Role::ExpertScales, layer, experts)? } else { vec![1.0; experts] };
        Ok(Some(biases.into_iter().zip(scales).flat_map(|(bias, scale)| [bias, scale * weight_scale]).collect()))
    }

    fn expert_biases(&self, source: &mut TensorSource) -> Result<Vec<f32>> {
        let (experts, neurons, width) = (self.spec.experts, self.spec.expert.ffn_size, self.hidden_size);
        let is_interleaved = source.family.has(Role::ExpertInterleavedGateUp);
        let mut take = |role, rows| source.take_expert_biases(role, self.layer, [experts, rows]);
        let [gates, ups, downs] = if is_interleaved {
            let both = take(Role::ExpertInterleavedGateUp, 2 * neurons)?;
            let (gates, ups) = both.as_chunks().0.iter().map(|&[gate, up]| (gate, up)).unzip();
            [gates, ups, take(Role::ExpertTransposedDown, width)?]
        } else {
            [take(Role::ExpertGate, neurons)?, take(Role::ExpertUp, neurons)?, take(Role::ExpertDown, width)?]
        };
        let by_expert = gates.chunks(neurons).zip(ups.chunks(neurons)).zip(downs.chunks(width));
        Ok(by_expert.flat_map(|((gate, up), down)| [gate, up, down]).flatten().copied().collect())
    }

    fn branch_norms(&self, source: &mut TensorSource) -> Result<BranchNorms> {
        let mut take = |role| source.take_norm_weights(role, self.layer, self.hidden_size);
        let router_scale = (self.hidden_size as f32).sqrt().recip();
        Ok(BranchNorms {
            router: take(Role::RouterNorm)?.into_iter().map(|weight| weight * router_scale).collect(),
            experts: take(Role::ExpertsNorm)?.into(),
            outputs: [take(Role::PostSharedExpertNorm)?, take(Role::PostExpertsNorm)?].concat().into(),
        })
    }
}
