//! Lays the weights out in slabs, once it is known which are hot.

use std::ops::Range;
use std::sync::Arc;

use super::hand_over::cut_for_hand_over;
use super::layout::split_evenly;
use super::ranking::unit_neurons;
use super::rules::{HotSet, Rules, dense_bytes, greatest, neuron_bytes};
use super::{
    ALIGNMENT, Band, ConnectionLayout, HeadLayout, HotGates, IndexerLayout, Lane, LatentLayout, LayerEmbeddingLayout,
    LayerLayout, Layout, Loan, MatrixShard, MtpStreamsLayout, NgramLayout, Parts, Place, PredictorLayout, RowLayout,
    Share, SketchLayout, Slab, Tier, Units, Vector, WeightMatrix,
};
use crate::model::sketch::Sketch;
use crate::model::{
    Activation, DenseWeights, Down, HyperConnection, LatentSpec, LatentWeights, LayerSpec, LayerWeights, Matrix, Mixer,
    Weights,
};

/// Slabs stop growing here, so that a driver can find room for them and the loader can copy one.
const SLAB_BYTES: usize = 1 << 30;

impl Rules<'_> {
    pub(super) fn lay_out(&self, hot: &HotSet) -> Layout {
        let Weights { config, layers, .. } = self.weights;
        // Cold products are pinned first, since the CPU lane cannot take them.
        let cold_products: usize = self.products()[hot.products..].iter().flatten().map(|it| it.packed_bytes()).sum();
        let cold_neurons: usize =
            (0..layers.len()).map(|it| neuron_bytes(&layers[it], hot.loaded[it] - hot.neurons[it])).sum();
        let pinned_limit = if self.mix.pins { self.pinned_limit } else { 0 };
        let pinned_share = pinned_limit.saturating_sub(cold_products) as f64 / cold_neurons.max(1) as f64;

        let mut placer = Placer {
            rules: self,
            slabs: Vec::new(),
            loans: Vec::new(),
            vectors: Vec::new(),
            experts_placed: 0,
            hot_products_left: hot.products,
            pinned_left: pinned_limit,
            pinned_share: pinned_share.min(1.0),
            pinned_for_experts: pinned_limit.saturating_sub(cold_products + cold_neurons),
        };
        let mtp_projection = self.weights.mtp_input.as_ref().map(|input| placer.product(&[&input.projection], &None));
        let mtp_streams = self.mtp_streams().map(|(projection, connection)| {
            let (projection, norm) =
                (placer.product(&[projection], &None), placer.vector(self.weights.output_norm.clone()));
            MtpStreamsLayout {
                projection,
                connection: placer.connection(connection, &norm, config.output_norm.epsilon),
            }
        });
        let layer_projection =
            self.weights.layer_embeddings.as_ref().map(|it| placer.product(&[&it.projection], &None));
        // Sketches go cold before any product does.
        let sketch_tier = if cold_products == 0 { self.hot_tier } else { Tier::Host };
        let place_layer = |index: usize| {
            let (spec, neurons, order) = (config.layers[index], hot.neurons[index], &hot.orders[index]);
            let sketched = if self.trial { 0 } else { neurons }..spec.ffn.dense_size();
            let sketch = self.sketches.filter(|_| !sketched.is_empty()).map(|sketches| &sketches.layers[index]);
            let sketch = sketch.map(|sketch| placer.sketch(sketch, sketched, order, sketch_tier));
            let placed = placer.layer(index, hot);
            let moe = spec.ffn.moe().map(|spec| placer.moe(index, spec, &placed.vectors.moe, hot));
            LayerLayout { sketch, moe, ..placed }
        };
        let layers = (0..layers.len()).map(place_layer).collect();
        let head = self.head.then(|| placer.head());
        let Placer { slabs, loans, vectors, .. } = placer;
        let disk_cache = hot.disk_cache.filter(|_| slabs.iter().any(|slab| slab.tier == Tier::Disk));
        Layout {
            slabs,
            loans,
            vectors,
            mtp_projection,
            mtp_streams,
            layer_projection,
            layers,
            choices: Vec::new(),
            head,
            disk_cache,
        }
    }
}

pub(super) struct Placer<'a> {
    pub rules: &'a Rules<'a>,
    pub slabs: Vec<Slab>,
    pub loans: Vec<Loan>,
    vectors: Vec<Vector>,
    pub hot_products_left: usize,
    /// The bytes that may still be pinned for cold products.
    pinned_left: usize,
    /// The share of each layer's cold neurons that is pinned.
    pinned_share: f64,
    /// The bytes that may still be pinned for experts.
    pub pinned_for_experts: usize,
    /// The experts of the layers so far.
    pub experts_placed: usize,
}

type Order = Option<Arc<[u32]>>;

impl<'a> Placer<'a> {
    /// Puts `bands` side by side, in the last slab of a tier or in a new one.
    pub(super) fn place(&mut self, tier: Tier, bands: Vec<Band>) -> Place {
        let bytes: usize = bands.iter().map(Band::bytes).sum();
        let limit = if tier == Tier::Disk { 0 } else { SLAB_BYTES.min(self.rules.buffer_limit) };
        let is_open =
            |&slab: &usize| self.slabs[slab].tier == tier && self.loans.iter().all(|it| it.place.slab != slab);
        let slab = match (0..self.slabs.len()).rfind(is_open) {
            Some(last) if self.slabs[last].bytes + bytes <= limit => last,
            _ => self.new_slab(tier),
        };
        self.append(slab, bands)
    }

    pub(super) fn new_slab(&mut self, tier: Tier) -> usize {
        self.slabs.push(Slab { tier, bytes: 0, bands: Vec::new() });
        self.slabs.len() - 1
    }

    /// Puts `bands` side by side at the end of a slab.
    pub(super) fn append(&mut self, slab: usize, bands: Vec<Band>) -> Place {
        let offset = self.slabs[slab].bytes;
        let mut end = offset;
        for band in bands {
            let start = end;
            end += band.bytes();
            self.slabs[slab].bands.push((start, band));
        }
        self.slabs[slab].bytes = end.next_multiple_of(ALIGNMENT);
        Place { tier: self.slabs[slab].tier, slab, offset, bytes: end - offset }
    }

    pub(super) fn vector(&mut self, values: Arc<[f32]>) -> Vector {
        let vector = Vector { values, offset: self.vectors.last().map_or(0, Vector::end) };
        self.vectors.push(vector.clone());
        vector
    }

    fn head(&mut self) -> HeadLayout {
        let Weights { config, output_norm, output_connection, output, .. } = self.rules.weights;
        let norm = self.vector(output_norm.clone());
        let connection = output_connection.as_ref().map(|it| self.connection(it, &norm, config.output_norm.epsilon));
        let (norm, logit_cap) = (connection.is_none().then_some(norm), config.scalars.logit_cap);
        HeadLayout { norm, connection, output: self.product(&[output], &None), logit_cap }
    }

    fn latent(&mut self, latent: &LatentWeights, spec: LatentSpec) -> LatentLayout {
        let query_up = latent.query_up.as_ref();
        let query_up = query_up.map(|(norm, matrix)| (self.vector(norm.clone()), self.product(&[matrix], &None)));
        let [key_up, value_up] = [&latent.key_up, &latent.value_up].map(|heads| {
            let shards = self.product(&heads.iter().collect::<Vec<_>>(), &None);
            let [shard] = shards.try_into().expect("the heads' matrices are counted as indivisible");
            shard
        });
        LatentLayout { spec, query_up, latent_norm: self.vector(latent.latent_norm.clone()), key_up, value_up }
    }

    fn layer_embedding(&mut self, layer: &LayerWeights) -> Option<LayerEmbeddingLayout> {
        let (all, own) = (self.rules.weights.layer_embeddings.as_ref()?, layer.layer_embedding.as_ref()?);
        Some(LayerEmbeddingLayout {
            norm: self.vector(all.norm.clone()),
            epsilon: all.epsilon,
            gate: self.product(&[&own.gate], &None),
            output: self.product(&[&own.output], &None),
            post_norm: self.vector(own.post_norm.clone()),
        })
    }

    fn connection(&mut self, connection: &HyperConnection, norm: &Vector, epsilon: f32) -> ConnectionLayout {
        let spec = self.rules.weights.config.streams.expect("a model with connections has streams");
        let [down, up] = connection.products().map(|matrices| self.product(&matrices, &None));
        ConnectionLayout { spec, norm: norm.clone(), epsilon, down, up }
    }

    fn layer(&mut self, index: usize, hot: &HotSet) -> LayerLayout {
        let weights: &'a Weights = self.rules.weights;
        let (layer, spec, order) = (&weights.layers[index], weights.config.layers[index], &hot.orders[index]);
        let gate_bias = layer.dense.as_ref().and_then(|dense| dense.gate_bias.as_ref()).map(|bias| {
            self.vector(match order {
                Some(order) => order.iter().map(|&neuron| bias.values[neuron as usize]).collect(),
                None => bias.values.clone(),
            })
        });
        let vectors = layer.vectors.clone().map(|values| self.vector(values));
        let mut placed = LayerLayout {
            spec,
            ngrams: layer.ngrams.as_ref().zip(self.rules.weights.config.ngrams).map(|(ngrams, spec)| NgramLayout {
                spec,
                projection: self.product(&[&ngrams.key, &ngrams.value], &None),
                norms: self.vector(ngrams.norms.clone()),
                convolution: self.vector(ngrams.convolution.clone()),
            }),
            connections: layer.connections.as_ref().map(|[mixer, ffn]| {
                let mixer = self.connection(mixer, &vectors.attention_norm, spec.norm.epsilon);
                [mixer, self.connection(ffn, &vectors.ffn_norm, spec.norm.epsilon)]
            }),
            indexer: layer.indexer.as_ref().zip(spec.indexer()).map(|(indexer, spec)| IndexerLayout {
                spec,
                projection: self.product(&[&indexer.query, &indexer.key], &None),
                norms: self.vector(indexer.norms.clone()),
            }),
            vectors,
            rotations: self.rules.weights.config.rotation_layout(spec.mixer),
            qkv: self.product(&layer.projections.iter().collect::<Vec<_>>(), &None),
            attention_output: self.product(&layer.attention_output.iter().collect::<Vec<_>>(), &None),
            latent: match (&layer.latent, spec.mixer) {
                (Some(latent), Mixer::Latent(spec)) => Some(self.latent(latent, spec)),
                _ => None,
            },
            embedding: self.layer_embedding(layer),
            predictor: self.rules.predictor(layer).map(|predictor| PredictorLayout {
                reduce: self.product(&[&predictor.reduce], &None),
                expand: self.product(&[&predictor.expand], order),
            }),
            sketch: None,
            units: Vec::new(),
            moe: None,
        };
        if let (Some(dense), Some(activation)) = (&layer.dense, spec.ffn.activation()) {
            let gates = hot.gates.get(index).copied().unwrap_or_default();
            for span in self.spans(dense, spec, hot.neurons[index]..hot.loaded[index], gates) {
                placed.units.extend(self.units(dense, span, activation, order));
            }
            if let Some(cold) = placed.units.iter_mut().find(|units| !units.is_hot() && gates.neurons > 0) {
                let rows = cold.first_neuron..cold.first_neuron + gates.neurons;
                let parts = vec![(dense.gate.clone(), 0..dense.gate.columns)];
                let band = Band { parts, rows, order: order.clone(), verbatim: false };
                cold.hot_gates = Some((self.place(Tier::Vram, vec![band]), gates));
            }
        }
        for units in &mut placed.units {
            units.gate_bias.clone_from(&gate_bias);
        }
        placed
    }

    fn sketch(&mut self, sketch: &Sketch, neurons: Range<usize>, order: &Order, tier: Tier) -> SketchLayout {
        let (format, columns) = (sketch.records.format, sketch.records.columns);
        let stride = format.file_bytes(columns);
        let limit = if tier == self.rules.hot_tier { self.rules.binding_limit } else { self.rules.slot_bytes };
        let matrix_shard = |range: Range<usize>| {
            let rows = RowLayout { format, rows: range.len(), columns, start: 0, stride };
            let band = Band {
                parts: vec![(sketch.records.clone(), 0..columns)],
                rows: range.clone(),
                order: order.clone(),
                verbatim: true,
            };
            MatrixShard { place: self.place(tier, vec![band]), rows, first_row: range.start }
        };
        let records = split_evenly(neurons, limit / stride, 1).map(matrix_shard).collect();
        SketchLayout { records, input: self.vector(sketch.input.clone()) }
    }

    pub(super) fn product(&mut self, matrices: &[&Matrix], order: &Order) -> WeightMatrix {
        let bytes = matrices.iter().map(|it| it.packed_bytes()).sum();
        let (tier, limit) = if self.hot_products_left > 0 {
            self.hot_products_left -= 1;
            (self.rules.hot_tier, self.rules.binding_limit)
        } else if self.pinned_left >= bytes {
            self.pinned_left -= bytes;
            (Tier::Pinned, self.rules.slot_bytes)
        } else {
            (Tier::Host, self.rules.slot_bytes)
        };

        let mut matrix_shards = Vec::new();
        let mut first_row = 0;
        for alike in matrices.chunk_by(|a, b| a.format == b.format) {
            let (format, columns) = (alike[0].format, alike[0].columns);
            let stride = format.packed_bytes(columns);
            for range in split_evenly(0..alike.iter().map(|it| it.rows).sum(), limit / stride, 2) {
                let mut start = 0;
                let bands = alike.iter().map(|&matrix| {
                    let own = |row: usize| row.saturating_sub(start).min(matrix.rows);
                    let rows = own(range.start)..own(range.end);
                    start += matrix.rows;
                    Band { parts: vec![(matrix.clone(), 0..columns)], rows, order: order.clone(), verbatim: false }
                });
                let place = self.place(tier, bands.collect());
                let rows = RowLayout { format, rows: range.len(), columns, start: 0, stride };
                matrix_shards.push(MatrixShard { place, rows, first_row });
                first_row += range.len();
            }
        }
        matrix_shards
    }

    /// Divides a layer's neurons among the tiers and the lanes. Those before the ones `in_ram` are hot, and the rest on disk.
    fn spans(&self, dense: &DenseWeights, spec: LayerSpec, in_ram: Range<usize>, gates: HotGates) -> Vec<Span> {
        let Range { start: hot, end: loaded } = in_ram;
        let is_shared_expert = spec.ffn.moe().is_some() && self.rules.hot_tier == Tier::Vram;
        let (unit, mix) =
            (unit_neurons(dense), if is_shared_expert { self.rules.mix.without_cpu() } else { self.rules.mix });
        let cold_units = (loaded - hot) / unit;
        let pinned_units = (cold_units as f64 * self.pinned_share) as usize;
        let pinned_end = hot + pinned_units * unit;
        let direct = (mix.direct / mix.total() * cold_units as f64 / pinned_units.max(1) as f64).min(1.0);
        let direct = gates.direct_entries(direct, dense);
        // With a ReLU about half of the picked neurons fire, so an entry costs two of its three rows.
        let read = if spec.ffn.is_relu() { 2.0 / 3.0 } else { 1.0 };
        let entry_bytes = dense_bytes(dense, unit) as f64 * read * (1.0 - gates.saved_share(dense));
        let lead = (mix.lead_bytes / entry_bytes) as usize;
        let mut spans = vec![Span { neurons: 0..hot, tier: self.rules.hot_tier, shares: Vec::new() }];
        for (tier, neurons, direct) in [(Tier::Pinned, hot..pinned_end, direct), (Tier::Host, pinned_end..loaded, 0.0)]
        {
            if matches!(dense.down, Down::ByNeuron(_)) {
                spans.push(Span { neurons, tier, shares: mix.shares(direct, lead) });
                continue;
            }
            // With nothing to select, each lane's share is the same for every token.
            for Share { lane, parts } in mix.shares(direct, 0) {
                let units = parts.of(neurons.len() / unit);
                let can_hand_over = lane == Lane::Cpu && self.rules.hot_tier == Tier::Vram;
                let pieces =
                    if can_hand_over { cut_for_hand_over(units, dense_bytes(dense, unit)) } else { vec![units] };
                for units in pieces {
                    let neurons = neurons.start + units.start * unit..neurons.start + units.end * unit;
                    spans.push(Span { neurons, tier, shares: vec![Share { lane, parts: Parts::WHOLE }] });
                }
            }
        }
        // The disk is far slower than any lane, so its neurons run where they arrive.
        let shares = vec![Share { lane: Lane::Cpu, parts: Parts::WHOLE }];
        spans.push(Span { neurons: loaded..dense.gate.rows, tier: Tier::Disk, shares });
        spans
    }

    fn units(&mut self, dense: &DenseWeights, span: Span, activation: Activation, order: &Order) -> Vec<Units> {
        let Rules { binding_limit, slot_bytes, most_neurons, .. } = *self.rules;
        let limit = match (&dense.down, span.shares.is_empty()) {
            _ if span.tier == Tier::Disk => usize::MAX,
            (_, true) => binding_limit,
            (Down::ByOutput(_), false) => slot_bytes,
            (Down::ByNeuron(_), false) => self.rules.most_listed_bytes(),
        };
        let unit = unit_neurons(dense);
        let most = unit
            * greatest(span.neurons.len().min(most_neurons) / unit, |units| dense_bytes(dense, units * unit) <= limit);
        split_evenly(span.neurons.clone(), most, unit)
            .map(|range| self.run(dense, range, &span, activation, order))
            .collect()
    }

    fn run(
        &mut self,
        dense: &DenseWeights,
        neurons: Range<usize>,
        span: &Span,
        activation: Activation,
        order: &Order,
    ) -> Units {
        let (width, count) = (dense.gate.columns, neurons.len());
        let whole = |matrix: &Matrix| (matrix.clone(), 0..width);
        let parts = [&dense.gate].into_iter().chain(&dense.up).map(whole).collect();
        let mut bands = vec![Band { parts, rows: neurons.clone(), order: order.clone(), verbatim: false }];
        let down_start = bands[0].record_bytes();
        let down = match &dense.down {
            Down::ByNeuron(down) => {
                bands[0].parts.push(whole(down));
                let stride = bands[0].record_bytes();
                RowLayout { format: down.format, rows: count, columns: width, start: down_start, stride }
            }
            Down::ByOutput(down) => {
                bands.push(Band {
                    parts: vec![(down.clone(), neurons.clone())],
                    rows: 0..width,
                    order: None,
                    verbatim: false,
                });
                let stride = bands[1].record_bytes();
                RowLayout { format: down.format, rows: width, columns: count, start: count * down_start, stride }
            }
        };
        let stride = bands[0].record_bytes();
        let gate = RowLayout { format: dense.gate.format, rows: count, columns: width, start: 0, stride };
        Units {
            place: self.place(span.tier, bands),
            first_neuron: neurons.start,
            gate,
            gate_bias: None,
            hot_gates: None,
            up: dense.up.as_ref().map(|up| RowLayout { format: up.format, start: gate.row_bytes(), ..gate }),
            down,
            activation,
            by_neuron: matches!(dense.down, Down::ByNeuron(_)),
            shares: span.shares.clone(),
        }
    }
}

/// Neighbouring neurons that are treated alike.
struct Span {
    neurons: Range<usize>,
    tier: Tier,
    shares: Vec<Share>,
}
