//! Times the variants of the products that a device offers, and remembers the quickest for its driver.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use super::Bench;
use crate::Result;
use crate::format::block::Format;
use crate::gpu::kernels::{Epilogue, FloatRows, GpuRows, Input, Kernels, Transform};
use crate::gpu::{CacheFile, Command, CommandList, Extent, Gpu, Parameters, Tuning};
use crate::plan::{ALIGNMENT, RowLayout};

/// How many times as quick a variant must be to replace an earlier one, so that noise does not choose.
const LEAST_GAIN: f64 = 1.05;
/// The least time of one measurement, and the measurements of each variant, of which the quickest counts.
const LEAST_SECONDS: f64 = 0.01;
const ROUNDS: usize = 2;
/// The most command lists in a measurement.
const MOST_LISTS: usize = 256;
/// The rows that are made. The matrix repeats them.
const DISTINCT_ROWS: usize = 32;

impl Gpu {
    /// The quickest tuning among those that use no more than the device's own does.
    pub(crate) fn quickest_tuning(&self) -> Result<Tuning> {
        if !self.tuning.chooses_by_timing {
            return Ok(self.tuning);
        }
        let mut hasher = DefaultHasher::new();
        (self.pipelines.sources(), format!("{:?} {:?}", self.info, self.tuning)).hash(&mut hasher);
        let file = CacheFile::new(&format!("kernel-choice-{:016x}.json", hasher.finish()));
        let remembered = file.read().and_then(|json| self.tuning.overridden(str::from_utf8(&json).ok()?).ok());
        if let Some(tuning) = remembered {
            return Ok(tuning);
        }
        let quickest = time_variants(self)?;
        // This also frees the bench's buffers.
        self.finish()?;
        file.write(serde_json::json!(quickest).to_string().as_bytes());
        Ok(quickest)
    }
}

pub(super) fn time_variants(gpu: &Gpu) -> Result<Tuning> {
    let bench = Bench::new(gpu, gpu.tuning);
    let product = Product::new(&bench)?;
    choose(gpu.tuning, |tunings| product.seconds(tunings, 4, 16), |tunings| product.seconds(tunings, product.tokens, 2))
}

/// Chooses among what is `offered`, given the seconds that GEMVs and GEMMs take under each of some tunings.
/// The GEMMs that round less come first, and so win a tie.
fn choose(
    offered: Tuning,
    time_gemvs: impl Fn(&[Tuning]) -> Result<Vec<f64>>,
    time_gemms: impl Fn(&[Tuning]) -> Result<Vec<f64>>,
) -> Result<Tuning> {
    let mut plain = offered.with_float_gemm();
    if offered.integer_dot {
        let gemvs = [plain, Tuning { integer_dot: false, ..plain }];
        plain = quickest(&gemvs, &time_gemvs(&gemvs)?);
    }

    let mut gemms: Vec<_> = plain.with_each_tile().collect();
    if offered.half_gemm {
        gemms.extend(Tuning { half_gemm: true, ..plain }.with_each_tile());
    }
    let float_gemms = gemms.len();
    if offered.matrix_side > 0 {
        gemms.push(Tuning { matrix_side: offered.matrix_side, ..plain });
    }
    if offered.integer_gemm && plain.integer_dot {
        gemms.extend(Tuning { integer_gemm: true, ..plain }.with_each_tile());
    }
    let seconds = time_gemms(&gemms)?;
    // Beside the integer GEMM, a float one still runs what is unquantised or stored by neuron.
    Ok(Tuning { half_gemm: quickest(&gemms[..float_gemms], &seconds).half_gemm, ..quickest(&gemms, &seconds) })
}

fn quickest(tunings: &[Tuning], seconds: &[f64]) -> Tuning {
    let better = |best: usize, index: usize| if LEAST_GAIN * seconds[index] < seconds[best] { index } else { best };
    tunings[(1..tunings.len()).fold(0, better)]
}

/// A product that about fills a large GPU, and takes a small one far less than its watchdog allows.
struct Product<'a> {
    bench: &'a Bench<'a>,
    tokens: usize,
    rows: GpuRows,
    source: FloatRows,
    input: Input,
    out: FloatRows,
}

impl<'a> Product<'a> {
    fn new(bench: &'a Bench<'a>) -> Result<Self> {
        let (outputs, columns, tokens) = if bench.gpu.is_software() { (64, 64, 16) } else { (4096, 2048, 512) };
        let (few, _) = bench.matrix(Format::Q4_0, DISTINCT_ROWS, columns)?;
        let packed = &bench.gpu.read::<u8>(&few.place)?[few.layout.start..];
        let layout = RowLayout { rows: outputs, start: 0, ..few.layout };
        Ok(Self {
            bench,
            tokens,
            rows: GpuRows { place: bench.buffer(&packed.repeat(outputs / DISTINCT_ROWS))?, layout },
            source: bench.source(&bench.random(tokens, columns))?,
            input: bench.input(tokens, columns)?,
            out: FloatRows { rows: bench.zeros(tokens * outputs)?, columns: outputs, pitch: outputs },
        })
    }

    /// The seconds that each tuning takes to make one input of `tokens` rows and run `times` products on it.
    fn seconds(&self, tunings: &[Tuning], tokens: usize, times: usize) -> Result<Vec<f64>> {
        let (gpu, kernels) = (self.bench.gpu, self.bench.kernels(0, tokens)?);
        let commands = |tuning| {
            let kernels = Kernels { tuning, ..kernels.clone() };
            let mut calls = vec![kernels.make_input(&self.source, &Transform::None, &self.input)];
            calls.resize(1 + times, kernels.matmul(&self.rows, &self.input, Epilogue::Store(&self.out), 0));
            calls.into_iter().map(Command::from).collect()
        };
        // They are linked at once, so that they compile side by side.
        let mut parameters = Parameters::new(self.bench.zeros(tunings.len() * (1 + times) * ALIGNMENT / 4)?);
        let lists = gpu.link(tunings.iter().map(commands).collect(), &mut parameters)?;

        let start = Instant::now();
        while start.elapsed() < gpu.warm_up_time() {
            seconds_of(gpu, &lists[0], tokens)?;
        }
        let mut least = vec![f64::MAX; lists.len()];
        for _ in 0..ROUNDS {
            for (least, list) in least.iter_mut().zip(&lists) {
                *least = least.min(seconds_of(gpu, list, tokens)?);
            }
        }
        Ok(least)
    }
}

/// Runs a `list` often enough to hide the time that a submission takes.
fn seconds_of(gpu: &Gpu, list: &CommandList, tokens: usize) -> Result<f64> {
    let mut count = 1;
    loop {
        let encoded: Vec<_> = (0..count).map(|_| list.encode(gpu, &Extent::of(tokens), None)).collect();
        let start = Instant::now();
        gpu.poll(Some(&gpu.submit(encoded)?))?;
        let seconds = start.elapsed().as_secs_f64();
        if seconds >= LEAST_SECONDS || count >= MOST_LISTS {
            return Ok(seconds / count as f64);
        }
        count *= 4;
    }
}

#[test]
fn a_feature_is_used_only_where_it_is_clearly_faster() {
    let offered = Tuning { integer_dot: true, integer_gemm: true, half_gemm: true, matrix_side: 8, ..Tuning::BASELINE };
    // The seconds are those of integer GEMVs, and of GEMMs in f16, in integers and on matrix units. f32 takes 1.
    let chosen = |[gemv, halves, bytes, matrices]: [f64; 4]| {
        let time_gemv = |it: &Tuning| if it.integer_dot { gemv } else { 1.0 };
        let time_gemm = |it: &Tuning| {
            let kinds = [(it.matrix_side > 0, matrices), (it.integer_gemm, bytes), (it.half_gemm, halves)];
            kinds.into_iter().find(|kind| kind.0).map_or(1.0, |kind| kind.1)
        };
        let time_gemvs = |all: &[Tuning]| Ok(all.iter().map(time_gemv).collect());
        let it = choose(offered, time_gemvs, |all| Ok(all.iter().map(time_gemm).collect())).unwrap();
        [it.integer_dot, it.sums_in_halves(), it.has_byte_inputs(), it.matrix_side > 0]
    };
    assert_eq!(chosen([0.5, 0.7, 0.4, 0.2]), [true, false, false, true]);
    assert_eq!(chosen([0.5, 0.7, 0.4, 0.9]), [true, true, true, false]);
    assert_eq!(chosen([0.5, 9.0, 0.4, 0.9]), [true, false, true, false]);
    assert_eq!(chosen([2.0, 0.7, 0.4, 0.9]), [false, true, false, false]);
    assert_eq!(chosen([0.9, 0.98, 0.98, 0.98]), [true, false, false, false]);
}
