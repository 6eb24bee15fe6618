//! Takes one layer's tensors from a model's file.

use std::sync::Arc;

use super::attention_reader::AttentionReader;
use super::checks::unsupported;
use super::families::Role;
use super::source::TensorSource;
use super::{
    Config, DenseWeights, Down, Expert, Ffn, GateBias, LayerVectors, LayerWeights, Matrix, Mixer, MoeSpec, MoeWeights,
    Predictor, delta_net_reader, indexer_reader, ngram_reader, streams_reader,
};
use crate::Result;
use crate::format::block::Format;

/// The matrices whose biases the forward pass adds. `Gate` is among them only where there is no `Up`.
const MAY_HAVE_BIAS: [Role; 8] = [
    Role::Query,
    Role::Key,
    Role::Value,
    Role::StackedQkv,
    Role::GroupedQkv,
    Role::AttentionOutput,
    Role::Gate,
    Role::Down,
];

/// A vector that not every family has.
type MaybeVector = Option<Arc<[f32]>>;

/// What all layers have in common. An optional tensor that any layer has, all must have.
pub(super) struct LayerReader<'a> {
    config: &'a Config,
    /// What matrices are quantised to on load.
    format: Option<Format>,
    down_by_neuron: bool,
    predictors: bool,
    /// Attention and the feed-forward layer read the same norm.
    one_norm: bool,
    biased: Vec<Role>,
}

impl<'a> LayerReader<'a> {
    pub(super) fn new(config: &'a Config, source: &TensorSource, format: Option<Format>) -> Result<Self> {
        let layers = || 0..config.layers.len();
        let in_any_layer = |role| layers().any(|layer| source.has(role, layer));
        let is_biased = |&role: &Role| {
            (role != Role::Gate || !source.family.has(Role::Up)) && layers().any(|layer| source.has_bias(role, layer))
        };
        let reader = Self {
            config,
            format,
            down_by_neuron: in_any_layer(Role::DownByNeuron),
            predictors: in_any_layer(Role::PredictorReduce) || in_any_layer(Role::PredictorExpand),
            one_norm: source.family.parallel && !in_any_layer(Role::AttentionNorm),
            biased: MAY_HAVE_BIAS.into_iter().filter(is_biased).collect(),
        };
        if reader.predictors && !(reader.down_by_neuron && config.is_relu()) {
            return Err(unsupported(source.path, "predictors, except in ReLU models that store `down` by neuron"));
        }
        let has_biases = reader.biased.iter().any(|role| matches!(role, Role::Gate | Role::Down));
        if config.moe_layers().next().is_some() && (reader.down_by_neuron || has_biases) {
            return Err(unsupported(source.path, "experts beside biases or a `down` that is stored by neuron"));
        }
        if source.family.is_hybrid() && !reader.biased.is_empty() {
            return Err(unsupported(source.path, "biases in a model that has the delta rule"));
        }
        Ok(reader)
    }

    pub(super) fn read(&self, source: &mut TensorSource, layer: usize) -> Result<LayerWeights> {
        let (width, spec) = (self.config.hidden_size, &self.config.layers[layer]);
        let mut take_norm = |role| source.take_norm(role, layer, self.config.streams_width());
        let own_norm = (!self.one_norm).then(|| take_norm(Role::AttentionNorm)).transpose()?;
        let ffn_norm = take_norm(Role::FfnNorm)?;
        let mut vectors = LayerVectors {
            attention_norm: own_norm.unwrap_or_else(|| ffn_norm.clone()),
            qkv_bias: None,
            head_norms: None,
            delta_net: None,
            attention_output_bias: self.bias(source, Role::AttentionOutput, layer, width)?,
            ffn_norm,
            down_bias: self.bias(source, Role::Down, layer, width)?,
        };
        let ([query, key, value], mixer_gates, output_role) = match spec.mixer {
            Mixer::Attention(spec) => {
                let reader = AttentionReader { config: self.config, spec, layer, format: self.format };
                let (qkv, gate) = reader.projections(source)?;
                vectors.qkv_bias = reader.qkv_bias(source, &self.biased)?;
                vectors.head_norms = reader.head_norms(source)?;
                (qkv, Vec::from_iter(gate), Role::AttentionOutput)
            }
            Mixer::DeltaNet(spec) => {
                let [query, key, value, gates @ ..] =
                    delta_net_reader::projections(source, layer, spec, width, self.format)?;
                vectors.delta_net = Some(delta_net_reader::vectors(source, layer, spec)?);
                ([query, key, value], gates.into(), Role::DeltaOutput)
            }
        };
        let attention_output =
            source.take(output_role, layer, width, spec.mixer.output_width())?.quantised(self.format);
        let (dense, moe) = match spec.ffn {
            Ffn::Dense(dense) => (Some(self.dense(source, layer, dense.ffn_size)?), None),
            Ffn::Moe(moe) => {
                let shared = moe.shared.map(|shared| self.shared_expert(source, layer, shared.ffn_size));
                (shared.transpose()?, Some(self.moe(source, layer, moe)?))
            }
        };
        Ok(LayerWeights {
            vectors,
            query,
            key,
            value,
            mixer_gates,
            attention_output,
            dense,
            moe,
            connections: streams_reader::of_layer(source, self.config, layer, self.format)?,
            indexer: indexer_reader::weights(source, self.config, layer, self.format)?,
            ngrams: ngram_reader::weights(source, self.config, layer, self.format)?,
        })
    }

    fn dense(&self, source: &mut TensorSource, layer: usize, neurons: usize) -> Result<DenseWeights> {
        let width = self.config.hidden_size;
        let predictor = if self.predictors {
            let rank = source.rows(Role::PredictorReduce, layer)?;
            let reduce = source.take(Role::PredictorReduce, layer, rank, width)?;
            Some(Predictor { reduce, expand: source.take(Role::PredictorExpand, layer, neurons, rank)? })
        } else {
            None
        };
        let gate_bias =
            self.biased.contains(&Role::Gate).then(|| GateBias::read(source.take_bias(Role::Gate, layer, neurons)?));
        let gated = source.family.has(Role::Up);
        let mut take =
            |role, rows, columns| source.take(role, layer, rows, columns).map(|it| it.quantised(self.format));
        Ok(DenseWeights {
            gate: take(Role::Gate, neurons, width)?,
            gate_bias: gate_bias.transpose()?,
            up: gated.then(|| take(Role::Up, neurons, width)).transpose()?,
            down: if self.down_by_neuron {
                Down::ByNeuron(take(Role::DownByNeuron, neurons, width)?)
            } else {
                Down::ByOutput(take(Role::Down, width, neurons)?)
            },
            predictor,
            firing_counts: None,
        })
    }

    fn shared_expert(&self, source: &mut TensorSource, layer: usize, neurons: usize) -> Result<DenseWeights> {
        let width = self.config.hidden_size;
        let mut take =
            |role, rows, columns| source.take(role, layer, rows, columns).map(|it| it.quantised(self.format));
        Ok(DenseWeights {
            gate: take(Role::SharedExpertGate, neurons, width)?,
            gate_bias: None,
            up: Some(take(Role::SharedExpertUp, neurons, width)?),
            down: Down::ByOutput(take(Role::SharedExpertDown, width, neurons)?),
            predictor: None,
            firing_counts: None,
        })
    }

    fn moe(&self, source: &mut TensorSource, layer: usize, spec: MoeSpec) -> Result<MoeWeights> {
        let (width, experts, neurons) = (self.config.hidden_size, spec.experts, spec.expert.ffn_size);
        let router = source.take(Role::Router, layer, experts, width)?;
        let shared_gate = spec.shared.map(|_| source.take(Role::SharedGate, layer, 1, width)).transpose()?;
        let shape = [experts, neurons, width];
        let [gates, ups] = if source.has(Role::ExpertGateUp, layer) {
            source.take_fused_experts(layer, shape)?
        } else {
            [source.take_experts(Role::ExpertGate, layer, shape)?, source.take_experts(Role::ExpertUp, layer, shape)?]
        };
        let downs = source.take_experts(Role::ExpertDown, layer, [experts, width, neurons])?;
        let expert = |((gate, up), down)| {
            let [gate, up, down] = [gate, up, down].map(|matrix: Matrix| matrix.quantised(self.format));
            Expert { gate, up, down }
        };
        Ok(MoeWeights { router, shared_gate, experts: gates.into_iter().zip(ups).zip(downs).map(expert).collect() })
    }

    fn bias(&self, source: &mut TensorSource, role: Role, layer: usize, length: usize) -> Result<MaybeVector> {
        self.biased
            .contains(&role)
            .then(|| Ok(source.take_bias(role, layer, length)?.read_vector()?.into()))
            .transpose()
    }
}
