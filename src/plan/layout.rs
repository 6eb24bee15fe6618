//! The unit table: where each weight lies, in a form that the CPU and the GPU both read.

use std::ops::Range;
use std::sync::Arc;

use super::{Choice, DiskCache, GEMV_TOKENS, HotGates, Lane, Loan, MoeLayout, Parts, Share};
use crate::Result;
use crate::format::block::Format;
use crate::format::file::Gatherer;
use crate::model::{
    Activation, IndexerSpec, LatentSpec, LayerSpec, LayerVectors, Matrix, NgramSpec, RotationLayout, StreamsSpec,
};

/// Places start at multiples of this: the strictest alignment that a binding can need.
pub(crate) const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Vram,
    /// RAM that the GPU can read too.
    Pinned,
    Host,
    /// The model's own files. A place here has a slab to itself, which is never loaded whole.
    Disk,
}

impl Tier {
    /// How a [`MatrixShard`] in this tier reaches the GPU.
    pub(crate) fn lane(self) -> Option<Lane> {
        match self {
            Self::Vram => None,
            Self::Pinned => Some(Lane::Direct),
            Self::Host | Self::Disk => Some(Lane::Staged),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub tier: Tier,
    pub slab: usize,
    pub offset: usize,
    pub bytes: usize,
}

/// Packed rows within a [`Place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowLayout {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// Bytes to the first row, and from each row to the next.
    pub start: usize,
    pub stride: usize,
}

impl RowLayout {
    pub(crate) fn row_bytes(&self) -> usize {
        self.format.packed_bytes(self.columns)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

/// Neighbouring rows of a [`WeightMatrix`], in one format and one place.
#[derive(Clone, Debug)]
pub(crate) struct MatrixShard {
    pub place: Place,
    pub rows: RowLayout,
    /// The first of these rows in the whole matrix. It is even, except in a sketch.
    pub first_row: usize,
}

/// A matrix that every token needs whole, or several stacked.
pub(crate) type WeightMatrix = Vec<MatrixShard>;

/// A norm or a bias. The host reads its values, and the GPU a copy at `offset` bytes into `BufferId::Vectors`.
#[derive(Clone, Debug)]
pub(crate) struct Vector {
    pub values: Arc<[f32]>,
    pub offset: usize,
}

impl Vector {
    /// Where the next one starts.
    pub(crate) fn end(&self) -> usize {
        (self.offset + size_of_val(&*self.values)).next_multiple_of(ALIGNMENT)
    }
}

/// Neighbouring neurons of a layer, in one place.
///
/// Each neuron's gate row and any up row lie side by side. With `by_neuron` its down row follows them;
/// otherwise the columns of `down` that belong to these neurons follow the last neuron.
#[derive(Clone, Debug)]
pub(crate) struct Units {
    pub place: Place,
    pub first_neuron: usize,
    pub gate: RowLayout,
    /// The biases of all the layer's neurons.
    pub gate_bias: Option<Vector>,
    /// A copy in VRAM of the first neurons' gate rows, which the direct lane reads in place of those in RAM.
    pub hot_gates: Option<(Place, HotGates)>,
    pub up: Option<RowLayout>,
    pub down: RowLayout,
    pub activation: Activation,
    pub by_neuron: bool,
    /// Empty for hot units. Only units `by_neuron` have more than one.
    pub shares: Vec<Share>,
}

impl Units {
    pub(crate) fn neurons(&self) -> usize {
        self.gate.rows
    }

    pub(crate) fn is_hot(&self) -> bool {
        self.shares.is_empty()
    }

    pub(crate) fn uses(&self, lane: Lane) -> bool {
        self.parts_of(lane).is_some()
    }

    pub(crate) fn parts_of(&self, lane: Lane) -> Option<Parts> {
        self.shares.iter().find(|share| share.lane == lane).map(|share| share.parts)
    }

    /// Cuts units into even runs of at most `limit` bytes. Units that are not `by_neuron` always fit.
    pub(crate) fn runs(&self, limit: usize) -> Vec<Self> {
        if self.place.bytes <= limit {
            return vec![self.clone()];
        }
        let stride = self.gate.stride;
        let run = |range: Range<usize>| {
            let cut = |rows| RowLayout { rows: range.len(), ..rows };
            let offset = self.place.offset + range.start * stride;
            Self {
                place: Place { offset, bytes: range.len() * stride, ..self.place },
                first_neuron: self.first_neuron + range.start,
                gate: cut(self.gate),
                up: self.up.map(cut),
                down: cut(self.down),
                ..self.clone()
            }
        };
        split_evenly(0..self.neurons(), limit / stride, RUN_NEURONS).map(run).collect()
    }
}

/// Whether one kernel can run whole neurons with these rows, in so many bytes of workgroup memory.
pub(crate) fn runs_whole_neurons(
    gate: RowLayout,
    up: Option<RowLayout>,
    down: RowLayout,
    workgroup_bytes: usize,
) -> bool {
    /// The workgroup memory of that kernel's reduction.
    const REDUCTION_BYTES: usize = 4096;
    let (bytes, rows) = (gate.row_bytes(), 2 + up.iter().len());
    let is_next_to_gate =
        |(row, index): (&RowLayout, usize)| (row.format, row.start) == (gate.format, gate.start + index * bytes);
    up.iter().chain([&down]).zip(1..).all(is_next_to_gate) && rows * bytes + REDUCTION_BYTES <= workgroup_bytes
}

/// Runs of neurons are cut at multiples of this, which keeps them aligned.
pub(super) const RUN_NEURONS: usize = 32;

/// Cuts `range` at multiples of `step` from its start, into few and even parts of at most `limit`.
pub(super) fn split_evenly(range: Range<usize>, limit: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let steps = range.len().div_ceil(step);
    let parts = steps.div_ceil((limit / step).max(1));
    let cut = move |part: usize| (range.start + steps * part / parts * step).min(range.end);
    (0..parts).map(move |part| cut(part)..cut(part + 1))
}

#[derive(Clone, Debug)]
pub(crate) struct PredictorLayout {
    pub reduce: WeightMatrix,
    pub expand: WeightMatrix,
}

#[derive(Clone, Debug)]
pub(crate) struct SketchLayout {
    /// The records of the cold neurons, or in a trial of all. A shard's `first_row` is its first neuron.
    pub records: WeightMatrix,
    pub input: Vector,
}

#[derive(Clone, Debug)]
pub(crate) struct ConnectionLayout {
    pub spec: StreamsSpec,
    /// The weights of an RMS norm over each stream, and its epsilon.
    pub norm: Vector,
    pub epsilon: f32,
    /// The rows of `down`, and then any of `inject`.
    pub down: WeightMatrix,
    pub up: WeightMatrix,
}

impl ConnectionLayout {
    fn matrix_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        self.down.iter().chain(&self.up)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct IndexerLayout {
    pub spec: IndexerSpec,
    /// The queries and then the key.
    pub projection: WeightMatrix,
    pub norms: Vector,
}

/// The vectors are those of [`NgramWeights`](crate::model::NgramWeights).
#[derive(Clone, Debug)]
pub(crate) struct NgramLayout {
    pub spec: NgramSpec,
    /// The key of each stream, and then the value.
    pub projection: WeightMatrix,
    pub norms: Vector,
    pub convolution: Vector,
}

/// The parts are those of [`LatentWeights`](crate::model::LatentWeights).
#[derive(Clone, Debug)]
pub(crate) struct LatentLayout {
    pub spec: LatentSpec,
    pub query_up: Option<(Vector, WeightMatrix)>,
    pub latent_norm: Vector,
    /// The matrices of all the heads, stacked.
    pub key_up: MatrixShard,
    pub value_up: MatrixShard,
}

impl LatentLayout {
    fn matrix_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        self.query_up.iter().flat_map(|(_, matrix)| matrix).chain([&self.key_up, &self.value_up])
    }
}

/// How a layer's embedding of each token is made, and joins the residual stream.
#[derive(Clone, Debug)]
pub(crate) struct LayerEmbeddingLayout {
    /// The weights of the RMS norm over the layer's part of the projection, and its epsilon.
    pub norm: Vector,
    pub epsilon: f32,
    pub gate: WeightMatrix,
    pub output: WeightMatrix,
    pub post_norm: Vector,
}

#[derive(Clone, Debug)]
pub(crate) struct LayerLayout {
    pub spec: LayerSpec,
    pub vectors: LayerVectors<Vector>,
    /// `None` if the mixer rotates nothing.
    pub rotations: Option<RotationLayout>,
    /// The mixer's projections, stacked. This and `attention_output` are empty in a layer with no mixer.
    pub qkv: WeightMatrix,
    pub attention_output: WeightMatrix,
    pub latent: Option<LatentLayout>,
    pub embedding: Option<LayerEmbeddingLayout>,
    pub predictor: Option<PredictorLayout>,
    pub sketch: Option<SketchLayout>,
    /// The neurons that no router chooses among, the hot ones first.
    pub units: Vec<Units>,
    pub moe: Option<MoeLayout>,
    /// The mixer's and then the feed-forward block's, in a model with several streams.
    pub connections: Option<[ConnectionLayout; 2]>,
    pub indexer: Option<IndexerLayout>,
    pub ngrams: Option<NgramLayout>,
}

impl LayerLayout {
    pub(crate) fn matrix_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        let predictor = self.predictor.iter().flat_map(|predictor| predictor.reduce.iter().chain(&predictor.expand));
        let router = self.moe.iter().flat_map(|moe| &moe.router);
        let connections = self.connections.iter().flatten().flat_map(ConnectionLayout::matrix_shards);
        let indexer = self.indexer.iter().flat_map(|indexer| &indexer.projection);
        let ngrams = self.ngrams.iter().flat_map(|ngrams| &ngrams.projection);
        let latent = self.latent.iter().flat_map(LatentLayout::matrix_shards);
        let embedding = self.embedding.iter().flat_map(|embedding| embedding.gate.iter().chain(&embedding.output));
        let mixer = self.qkv.iter().chain(&self.attention_output).chain(indexer).chain(latent);
        mixer
            .chain(predictor)
            .chain(router)
            .chain(self.sketch_shards())
            .chain(connections)
            .chain(ngrams)
            .chain(embedding)
    }

    /// Whether each block's output is kept apart, to pass through a norm before it joins the residual stream.
    pub(crate) fn has_post_norms(&self) -> bool {
        self.vectors.post_norms.is_some()
    }

    pub(crate) fn sketch_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        self.sketch.iter().flat_map(|sketch| &sketch.records)
    }

    /// Whether decoding sends any unit or expert by this lane.
    pub(crate) fn uses(&self, lane: Lane) -> bool {
        self.units.iter().any(|units| units.uses(lane)) || self.moe.iter().any(|moe| moe.uses(lane))
    }

    /// Whether a decoded token runs only some of the neurons.
    pub(crate) fn selects(&self) -> bool {
        self.predictor.is_some() || self.sketch.is_some()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct HeadLayout {
    /// A model has one of these two: the norm of its one stream, or what reads its several.
    pub norm: Option<Vector>,
    pub connection: Option<ConnectionLayout>,
    pub output: WeightMatrix,
    pub logit_cap: Option<f32>,
}

impl HeadLayout {
    fn matrix_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        self.connection.iter().flat_map(ConnectionLayout::matrix_shards).chain(&self.output)
    }
}

/// What an MTP head with several streams has beside its layer.
#[derive(Clone, Debug)]
pub(crate) struct MtpStreamsLayout {
    /// Makes each stream from the one that the head is given.
    pub projection: WeightMatrix,
    /// Merges the streams for the model's output head.
    pub connection: ConnectionLayout,
}

/// One allocation, and what the loader writes into it.
#[derive(Clone, Debug)]
pub(crate) struct Slab {
    pub tier: Tier,
    pub bytes: usize,
    /// The bands with their offsets, in rising order.
    pub bands: Vec<(usize, Band)>,
}

/// Records of one size, each holding a packed row of every part.
#[derive(Clone, Debug)]
pub(crate) struct Band {
    /// Matrices, and which of their columns.
    pub parts: Vec<(Matrix, Range<usize>)>,
    pub rows: Range<usize>,
    /// The file's row for each of `rows`, if they were reordered.
    pub order: Option<Arc<[u32]>>,
    /// The one part's rows are copied whole, as the file has them.
    pub verbatim: bool,
}

impl Band {
    pub(crate) fn record_bytes(&self) -> usize {
        let bytes = if self.verbatim { Format::file_bytes } else { Format::packed_bytes };
        self.parts.iter().map(|(matrix, columns)| bytes(matrix.format, columns.len())).sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows.len() * self.record_bytes()
    }

    /// The matrices' row that a record holds.
    pub(crate) fn source_row(&self, record: usize) -> usize {
        let row = self.rows.start + record;
        self.order.as_ref().map_or(row, |order| order[row] as usize)
    }

    /// Fills `out` with whole records, from the band's `first` on.
    pub(crate) fn write(&self, first: usize, out: &mut [u8], gatherer: &mut Gatherer) -> Result<()> {
        let record_bytes = self.record_bytes();
        let records = out.len() / record_bytes;
        let mut wanted = Vec::with_capacity(records * self.parts.len());
        let mut part_start = 0;
        for (matrix, columns) in &self.parts {
            let part_bytes = if self.verbatim { record_bytes } else { matrix.format.packed_bytes(columns.len()) };
            let place =
                |record: usize| record * record_bytes + part_start..record * record_bytes + part_start + part_bytes;
            let rows = (first..first + records).map(|record| self.source_row(record));
            if matrix.is_scattered() {
                matrix.for_rows(rows, |record, stored| matrix.pack(stored, &mut out[place(record)]))?;
            } else {
                wanted
                    .extend(rows.enumerate().map(|(record, row)| matrix.wanted(row, columns, (matrix, place(record)))));
            }
            part_start += part_bytes;
        }
        gatherer.gather(wanted, |(matrix, place), stored| {
            if self.verbatim {
                out[place.clone()].copy_from_slice(stored);
            } else {
                matrix.pack(stored, &mut out[place.clone()]);
            }
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub slabs: Vec<Slab>,
    /// What a chunk of more than [`SHORT_CHUNK`](super::SHORT_CHUNK) tokens borrows from the cache of experts.
    pub loans: Vec<Loan>,
    /// Every norm and bias, by offset.
    pub vectors: Vec<Vector>,
    /// Makes the residual stream of an MTP head.
    pub mtp_projection: Option<WeightMatrix>,
    pub mtp_streams: Option<MtpStreamsLayout>,
    /// Makes a part for each layer from a token's embedding, in a model whose layers have embeddings of their own.
    pub layer_projection: Option<WeightMatrix>,
    pub layers: Vec<LayerLayout>,
    /// What each layer runs, if there are sketches.
    pub choices: Vec<Choice>,
    /// A model that computes no logits has none.
    pub head: Option<HeadLayout>,
    /// There is one if any weights are on disk.
    pub disk_cache: Option<DiskCache>,
}

impl Layout {
    pub(crate) fn matrix_shards(&self) -> impl Iterator<Item = &MatrixShard> {
        let in_head = self.head.iter().flat_map(HeadLayout::matrix_shards);
        self.layers
            .iter()
            .flat_map(LayerLayout::matrix_shards)
            .chain(in_head)
            .chain(self.mtp_projection.iter().chain(&self.layer_projection).flatten())
            .chain(self.mtp_streams.iter().flat_map(|mtp| mtp.projection.iter().chain(mtp.connection.matrix_shards())))
    }

    pub(crate) fn units(&self) -> impl Iterator<Item = &Units> {
        self.layers.iter().flat_map(|layer| &layer.units)
    }

    pub(crate) fn moe_layers(&self) -> impl Iterator<Item = &MoeLayout> {
        self.layers.iter().filter_map(|layer| layer.moe.as_ref())
    }

    /// Whether what a row reads depends on the row, because there are experts or neurons that can be skipped.
    pub(crate) fn selects(&self) -> bool {
        self.moe_layers().next().is_some() || self.units().any(|units| units.by_neuron)
    }

    /// The most rows that a GPU's GEMVs take if some are of one sequence. Such a row runs every neuron that no ReLU switches
    /// off, and where those are stored by neuron, GEMVs list them for each row apart.
    pub(crate) fn gemv_rows_of_one_sequence(&self) -> usize {
        let lists_all = self.units().any(|units| units.by_neuron && !units.activation.is_relu());
        if lists_all { 2 } else { GEMV_TOKENS }
    }

    /// The mixture whose experts a layer's router guesses.
    pub(crate) fn guessed_by(&self, layer: usize) -> Option<&MoeLayout> {
        self.layers[self.layers[layer].moe.as_ref()?.guessed_layer?].moe.as_ref()
    }

    /// The places that are not in VRAM.
    pub(crate) fn cold_places(&self) -> impl Iterator<Item = Place> {
        let places = self.matrix_shards().map(|shard| shard.place).chain(self.units().map(|units| units.place));
        places.chain(self.moe_layers().flat_map(MoeLayout::host_copies)).filter(|place| place.tier != Tier::Vram)
    }

    /// The bytes of the weights in RAM, and of the cache for those on disk.
    pub(crate) fn host_bytes(&self) -> usize {
        self.bytes_in(Tier::Pinned) + self.bytes_in(Tier::Host) + self.disk_cache.map_or(0, |cache| cache.bytes())
    }

    pub(crate) fn bytes_in(&self, tier: Tier) -> usize {
        self.slabs.iter().filter(|slab| slab.tier == tier).map(|slab| slab.bytes).sum()
    }
}
