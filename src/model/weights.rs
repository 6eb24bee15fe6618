//! A model's matrices by role. Each is `outputs × inputs` unless it says otherwise.

use std::sync::Arc;

use super::families::{FIRST_POSITION_ROW, Role};
use super::layer_reader::LayerReader;
use super::matrix::RowPick;
use super::ngram_table::{NgramHash, NgramTable};
use super::sketch::Sketches;
use super::source::TensorSource;
use super::{
    Config, Contents, LayerVectors, Matrix, Quantisation, from_folder, from_gguf, layer_embedding_reader,
    streams_reader,
};
use crate::Result;
use crate::format::locate::{Location, Preview};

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

#[derive(Clone, Debug)]
pub(crate) struct Expert {
    /// The rows that are activated. An expert with no `up` has them under that name in its file.
    pub gate: Matrix,
    pub up: Option<Matrix>,
    pub down: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) struct MoeWeights {
    /// `experts × width`, never quantised on load.
    pub router: Matrix,
    /// One row. Its sigmoid scales the output of the shared expert.
    pub shared_gate: Option<Matrix>,
    /// All in the same formats.
    pub experts: Arc<[Expert]>,
}

/// The biases of a layer's gate, which must move with its neurons.
#[derive(Clone, Debug)]
pub(crate) struct GateBias {
    pub values: Arc<[f32]>,
    /// The one row that the values were read from.
    pub stored: Matrix,
}

impl GateBias {
    pub(super) fn read(stored: Matrix) -> Result<Self> {
        Ok(Self { values: stored.read_vector()?.into(), stored })
    }
}

/// What latent attention has beside its first projection and its output matrix.
#[derive(Clone, Debug)]
pub(crate) struct LatentWeights {
    /// The weights of the RMS norm over the low-rank queries, and the matrix that then makes the heads.
    pub query_up: Option<(Arc<[f32]>, Matrix)>,
    /// The weights of the RMS norm over the latent.
    pub latent_norm: Arc<[f32]>,
    /// `[head]` of `kv_rank × nope_size`, which maps a query into the latent's space. All are in one format.
    pub key_up: Vec<Matrix>,
    /// `[head]` of `value_size × kv_rank`, all in one format.
    pub value_up: Vec<Matrix>,
}

/// The embeddings that each layer has of each token. A layer's is the norm of its part of the projection of the usual
/// embedding, plus its part of the table's row, over √2.
#[derive(Clone, Debug)]
pub(crate) struct LayerEmbeddings {
    /// `vocabulary × layer_embeddings_width`. It stays in its file.
    pub table: Matrix,
    /// What a row of the table is multiplied by. It holds the division by √2, as do the weights of the norm.
    pub table_scale: f32,
    /// `layer_embeddings_width × width`.
    pub projection: Matrix,
    pub norm: Arc<[f32]>,
    pub epsilon: f32,
}

/// The block by which a layer's embedding joins the residual stream: `norm(output · (gelu(gate · stream) × embedding))`.
#[derive(Clone, Debug)]
pub(crate) struct LayerEmbeddingWeights {
    pub gate: Matrix,
    pub output: Matrix,
    pub post_norm: Arc<[f32]>,
}

/// How one block, or the output head, reads the residual streams and writes to them.
#[derive(Clone, Debug)]
pub(crate) struct HyperConnection {
    /// `rank × streams_width`.
    pub down: Matrix,
    /// A row for each stream, which gives the gain of the block's output there. The output head has none.
    pub inject: Option<Matrix>,
    /// `streams_width × rank`.
    pub up: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) struct IndexerWeights {
    /// The members of each RoPE pair are adjacent rows, here and in `key`.
    pub query: Matrix,
    pub key: Matrix,
    /// The weights of an RMS norm over each query head, and then those of one over a block's key.
    pub norms: Arc<[f32]>,
}

#[derive(Clone, Debug)]
pub(crate) struct NgramWeights {
    /// A key for each stream, and one value for all, from a token's rows of the table.
    pub key: Matrix,
    pub value: Matrix,
    /// `[3][streams_width]`: the weights of RMS norms over each key, each stream, and each input of the convolution.
    pub norms: Arc<[f32]>,
    /// `[tap][streams_width]`, the oldest token's tap first.
    pub convolution: Arc<[f32]>,
}

/// Neurons that no router chooses among: a dense feed-forward block, or a mixture's shared expert.
///
/// All of a model's agree on the kind of `down`, and on which of the optional parts they have.
#[derive(Clone, Debug)]
pub(crate) struct DenseWeights {
    /// The rows that are activated, and so say whether a neuron fires. Falcon and OPT call them "up".
    pub gate: Matrix,
    /// Only neurons with no `up` have biases.
    pub gate_bias: Option<GateBias>,
    /// What the activated gate is multiplied by. Falcon and OPT have none.
    pub up: Option<Matrix>,
    pub down: Down,
    /// A predictor needs a ReLU and [`Down::ByNeuron`].
    pub predictor: Option<Predictor>,
    /// How often each neuron fired; finite and not negative.
    pub firing_counts: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub(crate) struct LayerWeights {
    pub vectors: LayerVectors,
    /// The matrices that the mixer's input is multiplied by, in the order of its spec. In attention's queries and keys, the
    /// members of each RoPE pair are adjacent rows.
    pub projections: Vec<Matrix>,
    /// The output matrix of the mixer, whatever its kind, if the layer has one.
    pub attention_output: Option<Matrix>,
    pub latent: Option<LatentWeights>,
    /// These two are there if the layer's [`Ffn`](super::Ffn) has them.
    pub dense: Option<DenseWeights>,
    pub moe: Option<MoeWeights>,
    /// The mixer's and then the feed-forward block's, in a model with several streams.
    pub connections: Option<[HyperConnection; 2]>,
    pub indexer: Option<IndexerWeights>,
    pub ngrams: Option<NgramWeights>,
    pub layer_embedding: Option<LayerEmbeddingWeights>,
}

impl LayerWeights {
    /// A layer that has no blocks yet.
    pub(super) fn new(vectors: LayerVectors) -> Self {
        Self {
            vectors,
            projections: Vec::new(),
            attention_output: None,
            latent: None,
            dense: None,
            moe: None,
            connections: None,
            indexer: None,
            ngrams: None,
            layer_embedding: None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Weights {
    pub config: Config,
    /// `vocabulary × width`, never quantised on load.
    pub embedding: Matrix,
    /// `max_context × width`, added to the embedding, in a model that learned its positions.
    pub positions: Option<Matrix>,
    pub ngram_table: Option<NgramTable>,
    pub layer_embeddings: Option<LayerEmbeddings>,
    pub layers: Vec<LayerWeights>,
    /// Its weights hold the scale of the logits.
    pub output_norm: Arc<[f32]>,
    /// In a model with several streams, `output_norm` is part of this.
    pub output_connection: Option<HyperConnection>,
    pub output: Matrix,
    /// The least predictor score, as a logit, at which a neuron runs.
    pub predictor_threshold: f32,
    /// Marks the tokens around which an adaptive threshold is lower. The list is empty until the tokenizer is read.
    pub symbols: Arc<[bool]>,
    /// How many tokens the firing counts cover, if the file says.
    pub counted_tokens: Option<u64>,
    /// Only a prepared model whose neurons are never quite off has sketches.
    pub sketches: Option<Sketches>,
    pub contents: Contents,
    /// The MTP head in the model's own files, or why that cannot run.
    pub mtp: Option<Result<Arc<Self>, String>>,
    /// Only an MTP head has it. Such weights have one layer, and use their model's `output`.
    pub mtp_input: Option<MtpInput>,
}

/// What turns a token, and a model's output for the token before, into the residual stream of an MTP head.
#[derive(Clone, Debug)]
pub(crate) struct MtpInput {
    pub embedding_norm: Arc<[f32]>,
    /// The weights for each stream in turn.
    pub hidden_norm: Arc<[f32]>,
    /// `width × 2 width`: the columns for the embedding come first. In a head with several streams it has only those.
    pub projection: Matrix,
    /// `width × width`, in a head with several streams: what multiplies each stream that it is given.
    pub stream_projection: Option<Matrix>,
}

impl Weights {
    /// Opens the model's files and checks every shape, without reading a matrix.
    pub(crate) fn open(location: &Location, quantisation: Quantisation) -> Result<Self> {
        match location {
            Location::Gguf(path) => from_gguf::open(path),
            Location::Folder(folder) => from_folder::open(folder, quantisation),
        }
    }

    /// As [`Self::open`], from a model's headers alone. Its shapes are the real ones, but it cannot be loaded.
    pub(crate) fn preview(preview: &Preview, quantisation: Quantisation) -> Result<Self> {
        match preview {
            Preview::Gguf(gguf, path) => from_gguf::read_as_at(gguf.clone(), path),
            Preview::Folder { folder, tensors } => {
                let (path, config) = from_folder::read_config(folder)?;
                from_folder::assemble(folder, &path, config, tensors, quantisation)
            }
        }
    }

    /// Whether single neurons can be run or skipped.
    pub(crate) fn is_by_neuron(&self) -> bool {
        self.dense_blocks().any(|dense| matches!(dense.down, Down::ByNeuron(_)))
    }

    pub(crate) fn is_mtp_head(&self) -> bool {
        self.mtp_input.is_some()
    }

    pub(crate) fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.moe.is_some())
    }

    /// One for each layer, in a model that has no experts.
    pub(crate) fn dense_blocks(&self) -> impl Iterator<Item = &DenseWeights> {
        self.layers.iter().filter_map(|layer| layer.dense.as_ref())
    }

    pub(crate) fn dense_blocks_mut(&mut self) -> impl Iterator<Item = &mut DenseWeights> {
        self.layers.iter_mut().filter_map(|layer| layer.dense.as_mut())
    }

    pub(super) fn set_firing_counts(&mut self, each_layer: Vec<Vec<f32>>) {
        for (dense, counts) in self.dense_blocks_mut().zip(each_layer) {
            dense.firing_counts = Some(counts);
        }
    }

    /// `config` has passed its checks. If `tied`, either of the embedding and the output head can stand in for the other.
    /// There is an `ngram_hash` if the config has n-grams.
    pub(super) fn assemble(
        config: Config,
        mut source: TensorSource,
        tied: bool,
        ngram_hash: Option<NgramHash>,
        quantisation: Quantisation,
    ) -> Result<Self> {
        let contents = Contents::of(&source);
        let Config { hidden_size: width, vocab_size: vocabulary, max_context, .. } = config;
        let stored = [Role::Embedding, Role::Output].map(|role| !tied || source.has(role, 0));
        let mut take = |role| source.take(role, 0, vocabulary, width);
        let (embedding, output) = match stored {
            [true, true] => (take(Role::Embedding)?, take(Role::Output)?),
            [false, true] => take(Role::Output).map(|matrix| (matrix.clone(), matrix))?,
            [_, false] => take(Role::Embedding).map(|matrix| (matrix.clone(), matrix))?,
        };
        let output = output.quantised(quantisation.output_format());
        let output_norm = source.take_norm(Role::OutputNorm, 0, config.streams_width())?;
        let output_norm = output_norm.iter().map(|weight| weight * config.scalars.logit_scale).collect();
        let layer_embeddings = layer_embedding_reader::of_model(&mut source, &config, quantisation.layer_format())?;
        let output_connection = streams_reader::of_output(&mut source, &config, quantisation.layer_format())?;
        let ngram_table = config.ngrams.zip(ngram_hash).map(|(spec, hash)| NgramTable::take(&mut source, spec, hash));
        let ngram_table = ngram_table.transpose()?;
        let positions = if source.family.has(Role::Positions) {
            let all = source.take(Role::Positions, 0, FIRST_POSITION_ROW + max_context, width)?;
            Some(all.pick(RowPick { first: FIRST_POSITION_ROW, ..RowPick::ALL }, max_context))
        } else {
            None
        };

        let reader = LayerReader::new(&config, &source, quantisation.layer_format())?;
        let layers = (0..config.layers.len()).map(|layer| reader.read(&mut source, layer)).collect::<Result<_>>()?;
        source.finish()?;
        Ok(Self {
            config,
            embedding,
            positions,
            ngram_table,
            layer_embeddings,
            layers,
            output_norm,
            output_connection,
            output,
            predictor_threshold: 0.0,
            symbols: Arc::default(),
            counted_tokens: None,
            sketches: None,
            contents,
            mtp: None,
            mtp_input: None,
        })
    }
}
