//! A model's matrices by role. Each is `outputs × inputs` unless it says otherwise.

use super::family::{Role, unsupported};
use super::source::Source;
use super::{Activation, Description, Matrix, Quantisation, checks, from_folder, from_gguf};
use crate::Result;
use crate::format::block::Format;
use crate::format::locate::Location;

#[derive(Clone, Debug)]
pub(crate) enum Down {
    /// `width × neurons`.
    ByOutput(Matrix),
    /// `neurons × width`: row `i` is what neuron `i` adds.
    ByNeuron(Matrix),
}

/// Neuron `i` runs when `(expand · relu(reduce · input))[i]` reaches the threshold.
#[derive(Clone, Debug)]
pub(crate) struct Predictor {
    /// `rank × width`. The rank differs from layer to layer, and need not be a multiple of 32.
    pub reduce: Matrix,
    /// `neurons × rank`.
    pub expand: Matrix,
}

/// All layers agree on the kind of `down`, and on having a predictor and counts.
#[derive(Clone, Debug)]
pub(crate) struct LayerWeights {
    /// One row.
    pub attention_norm: Matrix,
    /// The members of each RoPE pair are adjacent rows, here and in `key`.
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub attention_output: Matrix,
    /// One row.
    pub ffn_norm: Matrix,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Down,
    /// Only with ReLU and [`Down::ByNeuron`].
    pub predictor: Option<Predictor>,
    /// One for each neuron; finite and not negative.
    pub firing_counts: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Weights {
    pub description: Description,
    /// `vocabulary × width`, never quantised on load.
    pub embedding: Matrix,
    pub layers: Vec<LayerWeights>,
    /// One row.
    pub output_norm: Matrix,
    pub output: Matrix,
    /// A logit.
    pub predictor_threshold: f32,
    /// How many tokens the firing counts cover, if the file says.
    pub counted_tokens: Option<u64>,
}

impl Weights {
    /// Maps the model's files and checks every shape, without reading a matrix.
    pub(crate) fn open(location: &Location, quantisation: Quantisation) -> Result<Self> {
        match location {
            Location::Gguf(path) => from_gguf::open(path),
            Location::Folder(folder) => from_folder::open(folder, quantisation),
        }
    }

    /// Whether single neurons can be run or skipped.
    pub(crate) fn is_by_neuron(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.down, Down::ByNeuron(_)))
    }

    /// If `tied`, either of the embedding and the output head can stand in for the other.
    pub(super) fn assemble(
        description: Description,
        mut source: Source,
        tied: bool,
        quantisation: Quantisation,
    ) -> Result<Self> {
        checks::description(source.path, &description)?;
        let Description { width, vocabulary, .. } = description;
        let stored = [Role::Embedding, Role::Output].map(|role| !tied || source.has(role, 0));
        let mut take = |role| source.take(role, 0, vocabulary, width);
        let (embedding, output) = match stored {
            [true, true] => (take(Role::Embedding)?, take(Role::Output)?),
            [false, true] => take(Role::Output).map(|matrix| (matrix.clone(), matrix))?,
            [_, false] => take(Role::Embedding).map(|matrix| (matrix.clone(), matrix))?,
        };
        let output = output.quantised(quantisation.output_format());
        let output_norm = source.take(Role::OutputNorm, 0, 1, width)?;

        // A damaged count of layers may be vast, but no more layers than tensors can exist.
        let in_any_layer = |role| (0..description.layers.min(source.tensors.len())).any(|it| source.has(role, it));
        let reader = LayerReader {
            description: &description,
            format: quantisation.layer_format(),
            down_by_neuron: in_any_layer(Role::DownByNeuron),
            predictors: in_any_layer(Role::PredictorReduce) || in_any_layer(Role::PredictorExpand),
        };
        if reader.predictors && !(reader.down_by_neuron && description.activation == Activation::Relu) {
            return Err(unsupported(source.path, "predictors, except in ReLU models that store `down` by neuron"));
        }
        let layers = (0..description.layers).map(|layer| reader.read(&mut source, layer)).collect::<Result<_>>()?;
        source.finish()?;
        Ok(Self { description, embedding, layers, output_norm, output, predictor_threshold: 0.0, counted_tokens: None })
    }
}

/// What all layers have in common.
struct LayerReader<'a> {
    description: &'a Description,
    /// What matrices are quantised to on load.
    format: Option<Format>,
    down_by_neuron: bool,
    predictors: bool,
}

impl LayerReader<'_> {
    fn read(&self, source: &mut Source, layer: usize) -> Result<LayerWeights> {
        let &Description { width, neurons, head_size, .. } = self.description;
        let (query_width, kv_width) = (self.description.query_width(), self.description.kv_width());
        let attention_norm = source.take(Role::AttentionNorm, layer, 1, width)?;
        let ffn_norm = source.take(Role::FfnNorm, layer, 1, width)?;
        let predictor = if self.predictors {
            let rank = source.rows(Role::PredictorReduce, layer)?;
            let reduce = source.take(Role::PredictorReduce, layer, rank, width)?;
            Some(Predictor { reduce, expand: source.take(Role::PredictorExpand, layer, neurons, rank)? })
        } else {
            None
        };
        let pairs_halves = source.layout.pairs_halves;
        let paired = |matrix: Matrix| if pairs_halves { matrix.with_halves_interleaved(head_size) } else { matrix };
        let mut take =
            |role, rows, columns| source.take(role, layer, rows, columns).map(|it| it.quantised(self.format));
        Ok(LayerWeights {
            attention_norm,
            query: paired(take(Role::Query, query_width, width)?),
            key: paired(take(Role::Key, kv_width, width)?),
            value: take(Role::Value, kv_width, width)?,
            attention_output: take(Role::AttentionOutput, width, query_width)?,
            ffn_norm,
            gate: take(Role::Gate, neurons, width)?,
            up: take(Role::Up, neurons, width)?,
            down: if self.down_by_neuron {
                Down::ByNeuron(take(Role::DownByNeuron, neurons, width)?)
            } else {
                Down::ByOutput(take(Role::Down, width, neurons)?)
            },
            predictor,
            firing_counts: None,
        })
    }
}
