//! The work on which the variants of the kernels are timed.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Bench;
use crate::Result;
use crate::format::block::Format;
use crate::gpu::kernels::{Attention, Epilogue, FloatRows, GpuRows, Kernels, Transform};
use crate::gpu::{Call, Command, CommandList, Extent, Gpu, Parameters, Tuning};
use crate::model::{AttentionSpec, CacheType};
use crate::plan::{ALIGNMENT, PAGE_TOKENS, RowLayout};

/// The least time of one measurement, and the measurements of each variant, of which the quickest counts.
const LEAST_SECONDS: f64 = 0.01;
const ROUNDS: usize = 2;
/// The most command lists in a measurement.
const MOST_LISTS: usize = 256;
/// The rows that are made. A matrix repeats them.
const DISTINCT_ROWS: usize = 32;
/// The lengths of the rows that one token is multiplied by. A GEMV's teams depend on them.
const DECODED_COLUMNS: [usize; 3] = [4096, 8192, 14336];
/// The bytes of each such matrix, and how many there are. Together they outgrow any GPU's cache, as a model does.
const DECODED_BYTES: usize = 32 << 20;
const DECODED_MATRICES: usize = 6;
/// How often a command list goes through them, so that the cost of submitting it hides no difference.
const DECODED_PASSES: usize = 5;

/// Each about fills a large GPU, and takes a small one far less than its watchdog allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Workload {
    /// GEMVs of a few tokens by weights in the GPU's cache, so that arithmetic sets their speed.
    FewTokens,
    /// GEMVs of one token by weights of this format, which come from VRAM.
    OneToken(Format),
    /// GEMMs.
    Prompt,
    /// A prompt's attention.
    Attention,
}

pub(super) struct Stopwatch<'a> {
    gpu: &'a Gpu,
    /// How long the GPU works before the next measurements, for its clocks to rise.
    warm_up: Cell<Duration>,
}

impl<'a> Stopwatch<'a> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, warm_up: gpu.warm_up_time().into() }
    }

    /// The seconds that the `workload` takes under each tuning.
    pub(super) fn seconds(&self, workload: Workload, tunings: &[Tuning]) -> Result<Vec<f64>> {
        let (bench, is_software) = (Bench::new(self.gpu, self.gpu.tuning), self.gpu.is_software());
        let prompt = if is_software { 40 } else { 512 };
        let (position, tokens) = match workload {
            Workload::FewTokens => (0, 4),
            Workload::OneToken(_) => (0, 1),
            Workload::Prompt => (0, prompt),
            Workload::Attention => (prompt, prompt),
        };
        let kernels = bench.kernels(position, tokens)?;
        let variants: Vec<_> = tunings.iter().map(|tuning| Kernels { tuning, ..kernels.clone() }).collect();
        let calls = match workload {
            Workload::FewTokens => products(&bench, &variants, tokens, 16)?,
            Workload::OneToken(format) => decoded_products(&bench, &variants, format)?,
            Workload::Prompt => products(&bench, &variants, tokens, 2)?,
            Workload::Attention => attention(&bench, &variants, position + tokens, tokens)?,
        };
        // They are linked at once, so that they compile side by side.
        let mut parameters = Parameters::new(bench.zeros(calls.iter().flatten().count() * ALIGNMENT / 4)?);
        let commands = calls.into_iter().map(|calls| calls.into_iter().map(Command::from).collect());
        let lists = self.gpu.link(commands.collect(), &mut parameters)?;

        // The clocks fall little between two workloads.
        let (start, warm_up) = (Instant::now(), self.warm_up.replace(self.gpu.warm_up_time() / 4));
        while start.elapsed() < warm_up {
            self.seconds_of(&lists[0], tokens)?;
        }
        let mut least = vec![f64::MAX; lists.len()];
        for _ in 0..ROUNDS {
            for (least, list) in least.iter_mut().zip(&lists) {
                *least = least.min(self.seconds_of(list, tokens)?);
            }
        }
        Ok(least)
    }

    /// Runs a `list` often enough to hide the time that a submission takes.
    fn seconds_of(&self, list: &CommandList, tokens: usize) -> Result<f64> {
        let mut count = 1;
        loop {
            let encoded: Vec<_> = (0..count).map(|_| list.encode(self.gpu, &Extent::of(tokens), None)).collect();
            let start = Instant::now();
            self.gpu.poll(Some(&self.gpu.submit(encoded)?))?;
            let seconds = start.elapsed().as_secs_f64();
            if seconds >= LEAST_SECONDS || count >= MOST_LISTS {
                return Ok(seconds / count as f64);
            }
            count *= 4;
        }
    }
}

/// Returns each variant's calls, which make one input of `tokens` rows and multiply it so many `times`.
fn products(bench: &Bench, variants: &[Kernels], tokens: usize, times: usize) -> Result<Vec<Vec<Call>>> {
    let (outputs, columns) = if bench.gpu.is_software() { (64, 64) } else { (4096, 2048) };
    let (few, _) = bench.matrix(Format::Q4_0, DISTINCT_ROWS, columns)?;
    let packed = &bench.gpu.read::<u8>(&few.place)?[few.layout.start..];
    let layout = RowLayout { rows: outputs, start: 0, ..few.layout };
    let rows = GpuRows { place: bench.buffer(&packed.repeat(outputs / DISTINCT_ROWS))?, layout };
    let (source, input) = (bench.source(&bench.random(tokens, columns))?, bench.input(tokens, columns)?);
    let out = FloatRows { rows: bench.zeros(tokens * outputs)?, columns: outputs, pitch: outputs };
    let calls = |kernels: &Kernels| {
        let mut calls = vec![kernels.make_input(&source, &Transform::None, &input)];
        calls.resize(1 + times, kernels.matmul(&rows, &input, Epilogue::Store(&out), 0));
        calls
    };
    Ok(variants.iter().map(calls).collect())
}

/// Returns each variant's GEMVs, one for each of several matrices. The matrices are zeros, which take as long as any weights.
fn decoded_products(bench: &Bench, variants: &[Kernels], format: Format) -> Result<Vec<Vec<Call>>> {
    let (bytes, count) = if bench.gpu.is_software() { (1 << 14, 1) } else { (DECODED_BYTES, DECODED_MATRICES) };
    let mut calls = vec![Vec::new(); variants.len()];
    for columns in DECODED_COLUMNS.into_iter().cycle().take(count) {
        let stride = format.packed_bytes(columns);
        let layout = RowLayout { format, rows: bytes / stride, columns, start: 0, stride };
        let (rows, input) = (GpuRows { place: bench.zeros(bytes / 4)?, layout }, bench.input(1, columns)?);
        let out = bench.source(&[vec![0.0; layout.rows]])?;
        for (calls, kernels) in calls.iter_mut().zip(variants) {
            calls.push(kernels.matmul(&rows, &input, Epilogue::Store(&out), 0));
        }
    }
    Ok(calls.into_iter().map(|pass| vec![pass; DECODED_PASSES].concat()).collect())
}

/// Returns each variant's calls of attention for the last `tokens` of a `context`. All its positions share one page.
fn attention(bench: &Bench, variants: &[Kernels], context: usize, tokens: usize) -> Result<Vec<Vec<Call>>> {
    let spec = if bench.gpu.is_software() { AttentionSpec::new(1, 1, 32) } else { AttentionSpec::new(32, 8, 128) };
    let width = spec.output_width();
    let attention = Attention {
        spec,
        context,
        cache_type: CacheType::F16,
        rotations: None,
        sinks: None,
        queries: bench.zeros(tokens * width)?,
        cache: bench.zeros(PAGE_TOKENS * spec.kv_heads * spec.head_size)?,
        pool: 0,
        page_tables: bench.zeros(context.div_ceil(PAGE_TOKENS))?,
        gates: None,
        attended: bench.zeros(tokens * width)?,
        split_weights: bench.zeros(1)?,
    };
    let input = bench.input(tokens, width)?;
    Ok(variants.iter().map(|kernels| kernels.attend(&attention, &input)).collect())
}
