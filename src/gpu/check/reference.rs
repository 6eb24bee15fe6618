//! The steps of a sparse layer of a 70B model's size, against the values that `benches/reference_layer.py` stored.

use std::ops::Range;
use std::time::Instant;

use bytemuck::Zeroable;
use rand::RngExt;
use serde::Deserialize;

use super::seeded::{self, NEURONS, Part, RANK, WIDTH};
use super::{Bench, Measure};
use crate::Result;
use crate::cpu::HostMemory;
use crate::format::block::Format;
use crate::gpu::kernels::{
    BatchRecord, Bias, Epilogue, FloatRows, GpuRows, Input, Kernels, List, Mask, NeuronCounts, NeuronRows, NeuronWork,
    RowRecord, Transform,
};
use crate::gpu::{Binding, Call, Command, Extent, Gpu, Pinned, Tuning};
use crate::model::Activation;
use crate::plan::MAX_SLICES;

const ROW_BYTES: usize = Format::Q4_0.packed_bytes(WIDTH);
/// The first half of the neurons is hot. Each half is two runs, which fit the least binding that WebGPU allows.
const RUN: usize = NEURONS / 4;
/// In a timed submission. A software adapter takes one.
const REPEATS: usize = 48;
/// Timed runs take turns among this many sets of neurons. One set would stay in a large GPU's cache, even from RAM.
const TURNS: usize = 6;
/// As in `benches/reference_layer.py`.
const PICKED_SHARE: f32 = 0.15;

#[derive(Deserialize)]
struct Stored {
    /// PyTorch's version and its device.
    source: String,
    threshold: f32,
    /// A bit for each neuron: those that are picked, and those within rounding of the threshold.
    picked: Vec<u32>,
    borderline: Vec<u32>,
    /// Evenly spaced samples of each step's output.
    scores: Vec<f32>,
    hot: Vec<f32>,
    cold: Vec<f32>,
    layer: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Predictor,
    Hot,
    Cold,
    Layer,
}

impl Step {
    pub(super) const ALL: [Self; 4] = [Self::Predictor, Self::Hot, Self::Cold, Self::Layer];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Predictor => "predictor",
            Self::Hot => "masked hot neurons",
            Self::Cold => "gathered cold neurons",
            Self::Layer => "whole sparse layer",
        }
    }

    fn runs(self) -> Range<usize> {
        match self {
            Self::Predictor => 0..0,
            Self::Hot => 0..2,
            Self::Cold => 2..4,
            Self::Layer => 0..4,
        }
    }
}

struct Weights<'a> {
    reduce: GpuRows,
    expand: GpuRows,
    /// The cold ones are in RAM, if the GPU can read that.
    runs: Vec<Binding>,
    _owners: (Bench<'a>, Vec<Pinned>),
}

pub(super) struct Layer<'a> {
    gpu: &'a Gpu,
    stored: Stored,
    /// Made when first needed.
    weights: Option<Weights<'a>>,
}

impl<'a> Weights<'a> {
    fn new(gpu: &'a Gpu) -> Result<Self> {
        let (bench, mut pinned) = (Bench::new(gpu, gpu.tuning), Vec::new());
        let made = |parts: &[Part], rows: Range<usize>, columns| -> Result<HostMemory> {
            let bytes = rows.len() * parts.len() * Format::Q4_0.packed_bytes(columns);
            let mut memory = HostMemory::new(bytes.next_multiple_of(Pinned::STEP))?;
            seeded::write(parts, rows, columns, &mut memory);
            Ok(memory)
        };
        let matrix = |part, rows, columns| -> Result<GpuRows> {
            let place = bench.buffer(&made(&[part], 0..rows, columns)?)?;
            Ok(GpuRows { place, layout: seeded::layout(rows, columns, 0, 1) })
        };
        let (reduce, expand) = (matrix(Part::Reduce, RANK, WIDTH)?, matrix(Part::Expand, NEURONS, RANK)?);
        let mut runs = Vec::new();
        for run in Step::Layer.runs() {
            let neurons = || made(&[Part::Gate, Part::Up, Part::Down], run * RUN..(run + 1) * RUN, WIDTH);
            let in_ram = if Step::Cold.runs().contains(&run) { Pinned::new(gpu, neurons()?).ok() } else { None };
            runs.push(in_ram.as_ref().map_or_else(|| bench.buffer(&neurons()?), |it| Ok(it.binding()))?);
            pinned.extend(in_ram);
        }
        Ok(Self { reduce, expand, runs, _owners: (bench, pinned) })
    }

    /// The calls that leave the neurons' scores as `finish` says.
    fn predict(&self, bench: &Bench, kernels: &Kernels, input: &Input, finish: Epilogue) -> Result<[Call; 3]> {
        let (reduced, passing) = (bench.source(&[vec![0.0; RANK]])?, bench.input(1, RANK)?);
        Ok([
            kernels.matmul(&self.reduce, input, Epilogue::Store(&reduced), 0),
            kernels.make_input(&reduced, &Transform::Relu, &passing),
            kernels.matmul(&self.expand, &passing, finish, 0),
        ])
    }
}

impl<'a> Layer<'a> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        let stored = serde_json::from_str(include_str!("reference.json")).expect("the stored values are well formed");
        Self { gpu, stored, weights: None }
    }

    pub(super) fn source(self) -> String {
        self.stored.source
    }

    /// The neurons that run are the stored picks, since one that is borderline would outweigh any rounding.
    pub(super) fn check(&mut self, step: Step, tuning: Tuning) -> Result<Measure> {
        let weights = match &mut self.weights {
            Some(weights) => weights,
            none => none.insert(Weights::new(self.gpu)?),
        };
        let (bench, stored) = (Bench::new(self.gpu, tuning), &self.stored);
        let mut batch = BatchRecord::zeroed();
        batch.push([RowRecord { threshold: stored.threshold, ..RowRecord::default() }]);
        let kernels = bench.kernels_for(batch, 1)?;
        let (source, input) = (bench.source(&[seeded::input()])?, bench.input(1, WIDTH)?);
        let (sum, counters) = (bench.source(&[vec![0.0; WIDTH]])?, bench.zeros(4)?);
        let own_picks = Mask { bits: bench.zeros(NEURONS / 32)?, pitch: NEURONS, first_neuron: 0 };
        let predicts = matches!(step, Step::Predictor | Step::Layer);
        let partials = bench.zeros(MAX_SLICES * WIDTH)?;
        let calls_for = |picked: &[u32]| -> Result<Vec<Call>> {
            let (mut calls, picks) =
                (vec![kernels.make_input(&source, &Transform::None, &input)], bench.buffer(picked)?);
            if predicts {
                calls.extend(weights.predict(&bench, &kernels, &input, Epilogue::Threshold(&own_picks))?);
            }
            for run in step.runs() {
                let [gate, up, down] = [0, 1, 2].map(|index| seeded::layout(RUN, WIDTH, index, 3));
                let rows = NeuronRows { place: weights.runs[run].clone(), gate, up: Some(up), down };
                let work = NeuronWork {
                    list: List::whole(bench.zeros(1 + RUN)?, 0),
                    input: input.clone(),
                    activation: Activation::Relu,
                    bias: Bias::default(),
                    partials: partials.clone(),
                    counters: Some((counters.clone(), 0)),
                };
                let mask = Mask { bits: picks.clone(), pitch: NEURONS, first_neuron: run * RUN };
                calls.push(kernels.compact(Some(&mask), &[(RUN, 0)], &work.list.lists, 0));
                if Step::Cold.runs().contains(&run) && kernels.takes_whole(gate, rows.up, down) {
                    calls.push(kernels.whole_neurons(&rows, &work));
                } else {
                    let outputs = bench.source(&[vec![0.0; RUN]])?;
                    calls.extend(kernels.listed_neurons(&rows, &work, &outputs).into_iter().flatten());
                }
            }
            if step != Step::Predictor {
                calls.push(kernels.sum_lanes(&sum.rows, WIDTH, std::slice::from_ref(&partials), None));
            }
            Ok(calls)
        };
        bench.run(1, calls_for(&stored.picked)?)?;

        let (values, expected) = if step == Step::Predictor {
            let scores = FloatRows { rows: bench.zeros(NEURONS)?, columns: NEURONS, pitch: NEURONS };
            bench.run(1, weights.predict(&bench, &kernels, &input, Epilogue::Store(&scores))?)?;
            (bench.read(&scores, 1)?.concat(), &stored.scores)
        } else {
            let expected = [(Step::Hot, &stored.hot), (Step::Cold, &stored.cold)].into_iter().find(|it| it.0 == step);
            (bench.read(&sum, 1)?.concat(), expected.map_or(&stored.layer, |it| it.1))
        };
        let samples: Vec<_> = values.iter().copied().step_by(values.len() / expected.len()).collect();
        let measure = Measure::of_all(&samples, expected, if tuning.integer_dot { 1e-2 } else { 1e-4 });
        let words = self.gpu.read::<u32>(&own_picks.bits)?;
        let differs = |((own, picked), borderline): ((&u32, &u32), &u32)| (own ^ picked) & !borderline != 0;
        if predicts && words.iter().zip(&stored.picked).zip(&stored.borderline).any(differs) {
            return Ok(Measure::WRONG);
        }

        let counts = self.gpu.read::<NeuronCounts>(&counters)?[0];
        let predictor_bytes = if predicts { weights.reduce.layout.bytes() + weights.expand.layout.bytes() } else { 0 };
        let bytes = predictor_bytes + (counts.gates_read + 2 * counts.rests_read) as usize * ROW_BYTES;
        let turns = disjoint_picks(&mut *bench.rng.borrow_mut());
        let seconds = seconds(&bench, &turns.iter().map(|picked| calls_for(picked)).collect::<Result<Vec<_>>>()?)?;
        Ok(Measure { seconds: Some(seconds), bytes_per_second: Some(bytes as f64 / seconds), ..measure })
    }
}

/// A mask for each turn, with about as many neurons as the stored one.
fn disjoint_picks(rng: &mut impl RngExt) -> Vec<Vec<u32>> {
    let mut masks = vec![vec![0; NEURONS / 32]; TURNS];
    for neuron in 0..NEURONS {
        if let Some(mask) = masks.get_mut((rng.random::<f32>() / PICKED_SHARE) as usize) {
            mask[neuron / 32] |= 1 << (neuron % 32);
        }
    }
    masks
}

/// For one turn, in the quickest submission.
fn seconds(bench: &Bench, turns: &[Vec<Call>]) -> Result<f64> {
    let repeats = if bench.gpu.is_software() { 1 } else { REPEATS };
    let command_list =
        bench.link(turns.iter().cycle().take(repeats).flatten().cloned().map(Command::from).collect())?;
    let (first, mut least) = (Instant::now(), f64::MAX);
    loop {
        let (commands, start) = (command_list.encode(bench.gpu, &Extent::of(1), None), Instant::now());
        bench.gpu.submit([commands])?;
        bench.gpu.finish()?;
        least = least.min(start.elapsed().as_secs_f64() / repeats as f64);
        if first.elapsed() >= bench.gpu.warm_up_time() {
            return Ok(least);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn each_timed_turn_picks_as_many_neurons_as_are_stored_and_none_of_anothers() {
        let stored: Stored = serde_json::from_str(include_str!("reference.json")).unwrap();
        let count = |mask: &[u32]| f64::from(mask.iter().map(|word| word.count_ones()).sum::<u32>());
        let mut seen = vec![0; NEURONS / 32];
        for mask in disjoint_picks(&mut rand_pcg::Pcg64::seed_from_u64(1)) {
            assert!((count(&mask) / count(&stored.picked) - 1.0).abs() < 0.05);
            for (seen, word) in seen.iter_mut().zip(mask) {
                assert_eq!(*seen & word, 0);
                *seen |= word;
            }
        }
        assert!(count(&seen) > 0.85 * NEURONS as f64);
    }
}
