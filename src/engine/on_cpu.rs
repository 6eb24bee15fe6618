//! The forward pass on the CPU back end.

use super::by_layer::Trace;
use super::forward::{Pass, Scores, Steps, forward, norms};
use super::meter::Meter;
use crate::cold::{Store, in_batches, run_whole_units};
use crate::cpu::{Activations, FeedForward, KvCache, Pool, Write, attend, multiply};
use crate::model::{Description, Weights};
use crate::plan::{Layout, Options, Plan, PredictorLayout, Product, Side, Units, widest};

pub(super) struct OnCpu {
    description: Description,
    audit: bool,
    norms: Vec<Vec<f32>>,
    caches: Vec<KvCache>,
    input: Activations,
    feed_forward: FeedForward,
    /// `[token][query_width + 2 kv_width]`
    qkv: Vec<f32>,
    /// `[token][query_width]`
    attended: Vec<f32>,
    /// `[token][rank]`, or one token's gates and ups in an audit.
    hidden: Vec<f32>,
    /// `[token][neurons]`, from the predictor.
    scores: Vec<f32>,
    picked: Vec<u32>,
    /// The inputs of the last feed-forward step, if they are wanted.
    tap: Option<Trace>,
}

impl OnCpu {
    pub(super) fn new(weights: &Weights, plan: &Plan, options: &Options) -> Self {
        let (description, chunk) = (&weights.description, plan.chunk);
        let hidden = widest(weights, Side::Hidden);
        Self {
            description: description.clone(),
            audit: options.audit,
            norms: norms(weights),
            caches: (0..description.layers)
                .map(|_| KvCache::new(description, plan.summary.context, options.cache_type))
                .collect(),
            input: Activations::new(chunk, widest(weights, Side::Stream).max(hidden)),
            feed_forward: FeedForward::new(description, chunk, plan.summary.threads),
            qkv: vec![0.0; chunk * (description.query_width() + 2 * description.kv_width())],
            attended: vec![0.0; chunk * description.query_width()],
            hidden: vec![0.0; chunk.max(2) * hidden],
            scores: vec![0.0; chunk * description.neurons],
            picked: Vec::with_capacity(description.neurons),
            tap: options.trace.then(Trace::default),
        }
    }

    /// Adds the last pass of a model of one layer to `trace`.
    pub(super) fn read_tap(&mut self, tokens: usize, trace: &mut Trace) {
        let tap = self.tap.as_mut().expect("the model was loaded for a trace");
        trace.predictor_inputs.append(&mut tap.predictor_inputs);
        trace.inputs.append(&mut tap.inputs);
        for token in 0..tokens {
            trace.activations.extend_from_slice(&self.feed_forward.outputs(token)[..self.description.neurons]);
        }
    }

    pub(super) fn run(
        &mut self,
        (layout, store, pool): (&Layout, &Store, &Pool),
        pass: Pass,
        scores: &mut Scores,
        meter: &mut Meter,
    ) {
        let logits = &mut scores.logits;
        forward(layout, &mut Run { cpu: self, weights: Reader { store, pool }, pass, logits, meter });
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    store: &'a Store,
    pool: &'a Pool,
}

impl Reader<'_> {
    /// Returns the outputs for each token, which is the pitch of `out`.
    fn multiply(self, product: &Product, input: &Activations, out: &mut [f32], write: Write) -> usize {
        let pitch = product.iter().map(|piece| piece.rows.rows).sum();
        let mut first = 0;
        in_batches(product.iter().map(|piece| self.store.rows(piece.place, piece.rows)), |rows| {
            multiply(self.pool, rows, input, &mut out[first..input.tokens() * pitch], pitch, write);
            first += rows.iter().map(|it| it.rows).sum::<usize>();
        });
        pitch
    }
}

struct Run<'a> {
    cpu: &'a mut OnCpu,
    weights: Reader<'a>,
    pass: Pass<'a>,
    logits: &'a mut [f32],
    meter: &'a mut Meter,
}

impl Steps for Run<'_> {
    fn normalise(&mut self, norm: usize) {
        self.cpu.input.set_normalised(self.pass.residual, &self.cpu.norms[norm], self.cpu.description.norm_epsilon);
    }

    fn attend(&mut self, layer: usize, qkv: &Product) {
        let (cpu, Pass { tokens, position, rotations, .. }) = (&mut *self.cpu, &self.pass);
        let pitch = self.weights.multiply(qkv, &cpu.input, &mut cpu.qkv, Write::Store);
        let width = cpu.description.query_width();
        let (qkv, attended) = (&mut cpu.qkv[..tokens * pitch], &mut cpu.attended[..tokens * width]);
        attend(self.weights.pool, &cpu.description, &mut cpu.caches[layer], qkv, rotations, *position, attended);
        cpu.input.set(attended, width, width);
    }

    fn add_product(&mut self, product: &Product) {
        self.weights.multiply(product, &self.cpu.input, self.pass.residual, Write::Add);
    }

    fn select(&mut self, predictor: &PredictorLayout) {
        let cpu = &mut *self.cpu;
        cpu.input.set(self.pass.residual, cpu.description.width, cpu.description.width);
        let rank = self.weights.multiply(&predictor.reduce, &cpu.input, &mut cpu.hidden, Write::Store);
        let reduced = &mut cpu.hidden[..self.pass.tokens * rank];
        reduced.iter_mut().for_each(|value| *value = crate::model::Activation::Relu.apply(*value));
        cpu.input.set(reduced, rank, rank);
        self.weights.multiply(&predictor.expand, &cpu.input, &mut cpu.scores, Write::Store);
    }

    fn feed_forward(&mut self, layer: usize, all_units: &[Units], selected: bool) {
        let OnCpu { description, audit, input, feed_forward, hidden, scores, picked, tap, .. } = &mut *self.cpu;
        let (Reader { store, pool }, Pass { tokens, threshold, residual, .. }) = (self.weights, &mut self.pass);
        if let Some(tap) = tap {
            tap.predictor_inputs.extend_from_slice(residual);
            (0..*tokens).for_each(|token| tap.inputs.extend_from_slice(input.floats(token)));
        }
        let whole = all_units.iter().filter(|units| !units.by_neuron);
        run_whole_units((pool, feed_forward), store, whole, input, residual, &mut || ());

        for units in all_units.iter().filter(|units| units.by_neuron) {
            // A NaN selects its neuron: a damaged predictor must not silently switch the layer off.
            let is_selected = |token: usize, neuron: usize| {
                let skipped =
                    selected && scores[token * description.neurons + units.first_neuron + neuron] < *threshold;
                !skipped
            };
            let rows = store.units(units);
            if *tokens > 1 || tap.is_some() {
                feed_forward.neurons_batched(pool, rows, Some(&is_selected), input, residual);
                continue;
            }
            picked.clear();
            picked.extend((0..units.neurons() as u32).filter(|&neuron| is_selected(0, neuron as usize)));
            let fired = feed_forward.neurons(pool, rows, picked, input, residual, &mut || ());
            self.meter.add_list(units, units.shares.first().map(|share| share.lane), picked.len(), fired);

            if *audit && selected {
                let hidden = &mut hidden[..2 * units.neurons()];
                multiply(pool, &[rows.gate, rows.up], input, hidden, 2 * units.neurons(), Write::Store);
                let (gates, ups) = hidden.split_at(units.neurons());
                let energy = |neuron: usize| (description.activation.apply(gates[neuron]) * ups[neuron]).powi(2);
                let kept = picked.iter().map(|&neuron| energy(neuron as usize)).sum();
                self.meter.add_energy(layer, kept, (0..units.neurons()).map(energy).sum());
            }
        }
    }

    fn logits(&mut self, norm: usize, output: &Product) {
        let Description { width, norm_epsilon, .. } = self.cpu.description;
        let last = &self.pass.residual[(self.pass.tokens - 1) * width..];
        self.cpu.input.set_normalised(last, &self.cpu.norms[norm], norm_epsilon);
        self.weights.multiply(output, &self.cpu.input, self.logits, Write::Store);
    }
}
