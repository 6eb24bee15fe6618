//! Takes one layer's tensors from a model's file.

use std::sync::Arc;

use super::attention_reader::AttentionReader;
use super::checks::unsupported;
use super::families::Role;
use super::moe_reader::MoeReader;
use super::source::TensorSource;
use super::{
    Config, DenseWeights, Down, Ffn, GateBias, LayerVectors, LayerWeights, Matrix, Mixer, PostNorms, Predictor,
    delta_net_reader, indexer_reader, latent_reader, layer_embedding_reader, mamba_reader, ngram_reader,
    streams_reader,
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
    /// A layer has one norm, since its blocks read the same input or it has only one block.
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
            one_norm: !source.family.has(Role::AttentionNorm)
                || (source.family.parallel && !in_any_layer(Role::AttentionNorm)),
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
        let mut weights = LayerWeights::new(self.norms(source, layer)?);
        self.read_mixer(source, layer, &mut weights)?;
        match spec.ffn {
            Ffn::Dense(dense) => {
                weights.vectors.down_bias = self.bias(source, Role::Down, layer, width)?;
                weights.dense = Some(self.dense(source, layer, dense.ffn_size)?);
            }
            Ffn::Moe(spec) => {
                let reader = MoeReader { spec, layer, hidden_size: width, format: self.format };
                weights.dense = reader.shared_expert(source)?;
                weights.moe = Some(reader.weights(source)?);
                weights.vectors.moe = reader.vectors(source)?;
            }
            Ffn::None => {}
        }
        Ok(LayerWeights {
            connections: streams_reader::of_layer(source, self.config, layer, self.format)?,
            indexer: indexer_reader::weights(source, self.config, layer, self.format)?,
            ngrams: ngram_reader::weights(source, self.config, layer, self.format)?,
            layer_embedding: layer_embedding_reader::of_layer(source, self.config, layer, self.format)?,
            ..weights
        })
    }

    /// The norms before and after the layer's blocks.
    fn norms(&self, source: &mut TensorSource, layer: usize) -> Result<LayerVectors> {
        let width = self.config.streams_width();
        let own_norm = (!self.one_norm).then(|| source.take_norm(Role::AttentionNorm, layer, width)).transpose()?;
        let ffn_norm = source.take_norm(Role::FfnNorm, layer, width)?;
        let mut vectors = LayerVectors::new(own_norm.unwrap_or_else(|| ffn_norm.clone()), ffn_norm);
        if source.family.has(Role::PostAttentionNorm) {
            let is_scaled = source.expects(Role::LayerScale, layer);
            vectors.post_norms = Some(PostNorms {
                attention: source.take_norm(Role::PostAttentionNorm, layer, width)?,
                ffn: source.take_norm(Role::PostFfnNorm, layer, width)?,
                layer_scale: if is_scaled { source.take_vector(Role::LayerScale, layer, 1)?[0] } else { 1.0 },
            });
        }
        Ok(vectors)
    }

    fn read_mixer(&self, source: &mut TensorSource, layer: usize, weights: &mut LayerWeights) -> Result<()> {
        let (width, mixer, format) = (self.config.hidden_size, self.config.layers[layer].mixer, self.format);
        let LayerWeights { vectors, projections, latent, .. } = weights;
        let output_role = match mixer {
            Mixer::Attention(spec) => {
                let reader = AttentionReader { config: self.config, spec, layer, format };
                *projections = reader.projections(source)?;
                vectors.qkv_bias = reader.qkv_bias(source, &self.biased)?;
                vectors.head_norms = reader.head_norms(source)?;
                vectors.attention_output_bias = self.bias(source, Role::AttentionOutput, layer, width)?;
                if source.family.has(Role::Sinks) {
                    vectors.sinks = Some(source.take_vector(Role::Sinks, layer, spec.heads)?.into());
                }
                Role::AttentionOutput
            }
            Mixer::Latent(spec) => {
                *projections = latent_reader::projections(source, layer, spec, width, format)?;
                *latent = Some(latent_reader::weights(source, layer, spec, format)?);
                Role::AttentionOutput
            }
            Mixer::DeltaNet(spec) => {
                *projections = delta_net_reader::projections(source, layer, spec, width, format)?.into();
                vectors.recurrent = Some(delta_net_reader::vectors(source, layer, spec)?);
                Role::DeltaOutput
            }
            Mixer::Mamba(spec) => {
                *projections = mamba_reader::projections(source, layer, spec, width, format)?;
                vectors.recurrent = Some(mamba_reader::vectors(source, layer, spec)?);
                Role::MambaOutput
            }
            Mixer::None => return Ok(()),
        };
        weights.attention_output =
            Some(source.take(output_role, layer, width, mixer.output_width())?.quantised(format));
        Ok(())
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
        let (gate, up) = gate_and_up(source, layer, neurons, width)?;
        let mut take =
            |role, rows, columns| source.take(role, layer, rows, columns).map(|it| it.quantised(self.format));
        Ok(DenseWeights {
            gate: gate.quantised(self.format),
            gate_bias: gate_bias.transpose()?,
            up: up.map(|up| up.quantised(self.format)),
            down: if self.down_by_neuron {
                Down::ByNeuron(take(Role::DownByNeuron, neurons, width)?)
            } else {
                Down::ByOutput(take(Role::Down, width, neurons)?)
            },
            predictor,
            firing_counts: None,
        })
    }

    fn bias(&self, source: &mut TensorSource, role: Role, layer: usize, length: usize) -> Result<MaybeVector> {
        self.biased
            .contains(&role)
            .then(|| Ok(source.take_bias(role, layer, length)?.read_vector()?.into()))
            .transpose()
    }
}

/// The gate of a dense block, and its `up` unless the family has none.
fn gate_and_up(
    source: &mut TensorSource,
    layer: usize,
    neurons: usize,
    width: usize,
) -> Result<(Matrix, Option<Matrix>)> {
    if source.expects(Role::StackedGateUp, layer) {
        let [gate, up] = source.take_stacked(Role::StackedGateUp, layer, [neurons; 2], 1, width)?;
        return Ok((gate, Some(up)));
    }
    let gate = source.take(Role::Gate, layer, neurons, width)?;
    Ok((gate, source.family.has(Role::Up).then(|| source.take(Role::Up, layer, neurons, width)).transpose()?))
}
