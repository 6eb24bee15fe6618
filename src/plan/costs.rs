//! What a pass costs, by its rows of guesses. The figures follow from remembered rates and never from the clock, so that the
//! choices which rest on them repeat.

use super::hand_over::ROWS_WITH_FIXED_SHARES;
use super::reads::{Reads, Seconds};
use super::rules::Rules;
use super::{CacheLayout, GEMV_TOKENS, Lane, Layout, MAX_TREE_ROWS, Machine, PAGE_TOKENS, Rates};
use crate::model::{Config, LayerWeights, Matrix};

/// What each further row of a GEMV adds to the time for weights in VRAM, as a share of the first row's.
const GEMV_ROW_SHARE: f64 = 0.17;
/// The share of a row's experts or neurons that the rows before it have not read.
const UNSHARED: f64 = 0.85;
/// For a GEMM of at most so many rows: the rows of a long prompt that take as long. Narrow tiles are less efficient.
const GEMM_ROWS: [(usize, f64); 3] = [(32, 120.0), (64, 140.0), (MAX_TREE_ROWS, 220.0)];
/// Where reading and arithmetic run at once, the share of the shorter that is not hidden behind the longer.
const EXPOSED_ON_CPU: f64 = 0.25;
const EXPOSED_ON_CPU_LANE: f64 = 0.45;
const EXPOSED_ON_GPU: f64 = 0.1;
/// How much longer than a perfect split the lanes take, once the CPU's has handed units to the bus.
const IMBALANCE: f64 = 1.3;
/// What a thread of the CPU reads and computes in a second where that has not been measured, and what RAM gives at most.
const THREAD_BYTES: f64 = 7e9;
const THREAD_MULTIPLY_ADDS: f64 = 20e9;
const RAM_BYTES: f64 = 40e9;
/// The bytes a second of a card that has not been measured.
const VRAM_BYTES: f64 = 500e9;

/// The most rows of a pass that holds guesses. A recurrent layer keeps each one's inputs.
pub(crate) fn most_tentative_rows(config: &Config, chunk: usize) -> usize {
    chunk.min(if config.is_recurrent() { GEMV_TOKENS } else { MAX_TREE_ROWS })
}

#[derive(Clone, Debug)]
pub(crate) struct PassCosts {
    /// `[rows - 1]` at the start of a text. It ends where more rows cannot be worth their time.
    seconds: Vec<f64>,
    /// What each position of the text adds for each row.
    position_seconds: f64,
    /// The part of one row's time that the output head takes.
    head_seconds: f64,
    /// Whether guesses may branch. A recurrent state follows one chain, and a GPU counts a window by places in the cache.
    pub has_branches: bool,
}

impl PassCosts {
    pub(super) fn new(rules: &Rules, layout: &Layout, machine: &Machine, cache: &CacheLayout) -> Self {
        let threads = machine.threads as f64;
        let cpu = (threads * THREAD_BYTES).min(RAM_BYTES);
        let usual = Rates { vram: VRAM_BYTES, staged: cpu, cpu, round_trip: 0.0, direct: None, multiply_adds: None };
        let (rates, reads) = (machine.rates.unwrap_or(usual), Reads::new(rules, layout, machine));
        let token = Token {
            seconds: reads.seconds(rules, layout, machine, &rates),
            multiply_adds: multiply_adds(rules),
            cpu_multiply_adds: rates.multiply_adds.map_or(threads * THREAD_MULTIPLY_ADDS, |it| it.cpu),
            selects: layout.selects(),
            reads,
            rates,
        };
        let cache_bytes = cache.page_bytes() as f64 / PAGE_TOKENS as f64;
        let head_bytes = rules.weights.output.packed_bytes() as f64;
        let config = &rules.weights.config;
        let mut windows = config.layers.iter().filter_map(|layer| layer.attention()?.window);
        let has_branches = !config.is_recurrent() && windows.all(|window| window >= cache.context);
        if machine.gpu.is_none() {
            let seconds = (1..=MAX_TREE_ROWS).map(|rows| token.on_cpu(rows)).collect();
            return Self {
                seconds,
                position_seconds: cache_bytes / rates.cpu,
                head_seconds: head_bytes / rates.cpu,
                has_branches,
            };
        }
        let gemv_rows = layout.gemv_rows_of_one_sequence();
        let mut seconds: Vec<_> = (1..=gemv_rows).map(|rows| token.by_gemvs(rows)).collect();
        // A GEMM reads all the experts or neurons that GEMVs choose among.
        if layout.moe_layers().next().is_none() && !rules.weights.config.is_relu() {
            seconds.extend((gemv_rows + 1..=MAX_TREE_ROWS).map_while(|rows| token.by_gemms(rows)));
        }
        Self {
            seconds,
            position_seconds: cache_bytes / rates.vram,
            head_seconds: head_bytes / rates.vram + 2.0 * rates.round_trip,
            has_branches,
        }
    }

    /// Adds the time of the `model`'s output head, which an MTP head uses in place of its own.
    pub(super) fn add_head_of(&mut self, model: &Self) {
        for seconds in &mut self.seconds {
            *seconds += model.head_seconds;
        }
    }

    /// The most rows whose cost is known.
    pub(crate) fn most_rows(&self) -> usize {
        self.seconds.len()
    }

    /// The time for so many `rows` after a text of this `length`.
    pub(crate) fn seconds(&self, rows: usize, length: usize) -> f64 {
        // Past this, a GPU's rows share their reads of the cache.
        let readers = rows.min(GEMM_ROWS[0].0);
        self.seconds[rows.min(self.most_rows()) - 1] + (readers * length) as f64 * self.position_seconds
    }
}

/// One token's work, and the machine's speeds.
struct Token {
    reads: Reads,
    seconds: Seconds,
    multiply_adds: f64,
    selects: bool,
    rates: Rates,
    /// A second's.
    cpu_multiply_adds: f64,
}

fn overlapped(one: f64, other: f64, exposed: f64) -> f64 {
    one.max(other) + exposed * one.min(other)
}

/// How many times one row's selection so many `rows` read.
fn selections(rows: usize) -> f64 {
    1.0 + UNSHARED * (rows - 1) as f64
}

impl Token {
    fn on_cpu(&self, rows: usize) -> f64 {
        let cold = self.reads.cold[Lane::Cpu as usize];
        let selected = if self.selects { self.reads.hot_selected + cold } else { 0.0 };
        let bytes = self.reads.hot + cold + selected * (selections(rows) - 1.0);
        // One row's arithmetic is part of the measured speed.
        overlapped(
            bytes / self.rates.cpu,
            (rows - 1) as f64 * self.multiply_adds / self.cpu_multiply_adds,
            EXPOSED_ON_CPU,
        )
    }

    fn by_gemvs(&self, rows: usize) -> f64 {
        let Seconds { hot, kernels, cold } = self.seconds;
        let selected = self.reads.hot_selected / self.reads.hot.max(1.0);
        let shared = 1.0 + GEMV_ROW_SHARE * (rows.next_power_of_two() - 1) as f64;
        let in_vram = kernels + hot * ((1.0 - selected) * shared + selected * rows as f64);
        if self.selects {
            return in_vram + cold * selections(rows);
        }
        let cpu_share = self.reads.cold[Lane::Cpu as usize] / (self.reads.hot + self.cold_bytes());
        let row_seconds = cpu_share * self.multiply_adds / self.cpu_multiply_adds;
        let unshared = overlapped(cold, (rows - 1) as f64 * row_seconds, EXPOSED_ON_CPU_LANE);
        let Some(direct) = self.rates.direct.filter(|_| rows > ROWS_WITH_FIXED_SHARES && cpu_share > 0.0) else {
            return in_vram + unshared;
        };
        let cpu_rate = self.reads.cold[Lane::Cpu as usize] / (rows as f64 * row_seconds);
        in_vram + unshared.min(IMBALANCE * self.cold_bytes() / (direct.alone + cpu_rate)).max(cold)
    }

    /// `None` if the GPU's arithmetic has not been measured.
    fn by_gemms(&self, rows: usize) -> Option<f64> {
        let (_, as_long) = GEMM_ROWS.into_iter().find(|&(most, _)| rows <= most)?;
        let arithmetic = self.seconds.hot.max(as_long * self.multiply_adds / self.rates.multiply_adds?.gpu);
        Some(self.seconds.kernels + overlapped(arithmetic, self.cold_bytes() / self.rates.upload(), EXPOSED_ON_GPU))
    }

    fn cold_bytes(&self) -> f64 {
        self.reads.cold.iter().sum()
    }
}

/// Those of one token in the layers, if no neuron is skipped.
fn multiply_adds(rules: &Rules) -> f64 {
    let top_k = rules.weights.config.most_top_k();
    let size = |matrix: &Matrix| matrix.rows * matrix.columns;
    let of_layer = |layer: &LayerWeights| {
        layer.shared_matrices().map(size).sum::<usize>() + top_k * layer.expert_matrices().map(size).sum::<usize>()
    };
    rules.weights.layers.iter().map(of_layer).sum::<usize>() as f64
}
