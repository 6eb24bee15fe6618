//! The CPU lane, on the made-up layer.

use super::{LISTS, Layer, PROMPT_ROWS, PROMPT_TOKENS, ROW, WIDTH, Workload, bytes_read, median_rate};
use crate::Result;
use crate::cpu::{self, Activations, FeedForward, LISTED_BATCH, Pool, Write, multiply};
use crate::format::block::Format;
use crate::lanes::store::rows;
use crate::model::Activation;
use crate::plan::RowLayout;

/// A dense model's rows are read as this many matrices.
const MATRICES: usize = 32;

pub(super) struct CpuLane<'a> {
    layer: &'a Layer,
    pool: &'a Pool,
    feed_forward: FeedForward,
    input: Activations,
    pub sum: Vec<f32>,
    dots: Vec<f32>,
    turn: usize,
}

impl<'a> CpuLane<'a> {
    pub(super) fn new(layer: &'a Layer, pool: &'a Pool) -> Self {
        let mut input = Activations::new(1, WIDTH);
        input.set(&layer.input, WIDTH, WIDTH);
        let feed_forward = FeedForward::new(WIDTH, layer.neurons, 1, pool.threads());
        Self {
            layer,
            pool,
            feed_forward,
            input,
            sum: vec![0.0; WIDTH],
            dots: vec![0.0; 3 * layer.neurons / MATRICES],
            turn: 0,
        }
    }

    /// Adds a list's neurons to `sum`, and returns the bytes read.
    pub(super) fn run(&mut self, weights: &[u8], list: usize) -> usize {
        self.run_in(Format::Q4_0, weights, &self.layer.lists[list])
    }

    /// Runs the least of a list that sets every thread to work, and so has them all start and add up their sums.
    pub(super) fn run_briefly(&mut self, weights: &[u8], list: usize) {
        let picked = &self.layer.lists[list];
        self.run_in(Format::Q4_0, weights, &picked[..picked.len().min(LISTED_BATCH * self.pool.threads())]);
    }

    fn run_in(&mut self, format: Format, weights: &[u8], picked: &[u32]) -> usize {
        let [gate, up, down] = self.layer.layouts().map(|layout| rows(weights, RowLayout { format, ..layout }));
        let units = cpu::Units {
            gate,
            gate_bias: None,
            up: Some(up),
            down,
            up_bias: None,
            down_bias: None,
            activation: Activation::Relu,
        };
        let fired = self.feed_forward.neurons(self.pool, units, picked, &self.input, &mut self.sum);
        bytes_read(picked.len(), fired) / ROW * gate.row_bytes()
    }

    /// Multiply-adds a second, for many tokens.
    pub(super) fn prompt_rate(&self, weights: &[u8]) -> Result<f64> {
        let layout =
            RowLayout { rows: PROMPT_ROWS.min(3 * self.layer.neurons), stride: ROW, ..self.layer.layouts()[0] };
        let (mut input, mut out) = (Activations::new(PROMPT_TOKENS, WIDTH), vec![0.0; PROMPT_TOKENS * layout.rows]);
        input.set(&self.layer.input.repeat(PROMPT_TOKENS), WIDTH, WIDTH);
        median_rate(|| {
            multiply(self.pool, &[rows(weights, layout)], &input, &mut out, layout.rows, Write::Store);
            Ok(out.len() * WIDTH)
        })
    }

    /// Reads some more of the layer in the next of the workload's formats, and returns the bytes read. The layer's bytes
    /// are valid in any quantised format, though their values may be NaN.
    pub(super) fn run_next(&mut self, weights: &[u8]) -> usize {
        self.turn += 1;
        let Workload { formats, by_neuron, .. } = self.layer.workload;
        let format = formats[self.turn % formats.len()];
        let stride = format.packed_bytes(WIDTH);
        if by_neuron {
            // The layer's neurons have no room for longer rows than Q4_0's.
            let format = if stride <= ROW { format } else { Format::Q4_0 };
            return self.run_in(format, weights, &self.layer.lists[LISTS / 2 + self.turn % (LISTS / 2)]);
        }
        let matrix_bytes = self.dots.len() * ROW;
        let layout = RowLayout { format, rows: matrix_bytes / stride.max(ROW), stride, ..self.layer.layouts()[0] };
        let matrix = rows(&weights[self.turn % MATRICES * matrix_bytes..], layout);
        multiply(self.pool, &[matrix], &self.input, &mut self.dots[..layout.rows], layout.rows, Write::Store);
        layout.bytes()
    }
}

#[test]
fn every_quantised_format_can_be_timed_in_the_smallest_layer() {
    let pool = Pool::new(2).unwrap();
    for format in Format::ALL.into_iter().filter(|format| format.is_quantised()) {
        for by_neuron in [false, true] {
            let layer = Layer::new(1, Workload { formats: [format; 8], by_neuron, ..Workload::LARGE_DENSE });
            let (weights, mut lane) = (layer.weights(&pool).unwrap(), CpuLane::new(&layer, &pool));
            for _ in 0..MATRICES {
                assert!(lane.run_next(&weights) >= format.packed_bytes(WIDTH).min(ROW), "{format}");
            }
        }
    }
}
