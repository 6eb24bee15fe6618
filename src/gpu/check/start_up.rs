//! Tries the kernels that a model needs before they are trusted, and falls back on slower ones if they are wrong.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use wgpu::Adapter;

use super::attention::{self, Extra, Sight};
use super::{Bench, delta_net, indexer, listed, mamba, streams, twins};
use crate::format::block::Format;
use crate::gpu::{CacheFile, Gpu, Tuning};
use crate::model::Mixer;
use crate::plan::GEMV_TOKENS;
use crate::{Error, Result};

/// An error far above any rounding, and far below what a fault does.
const WRONG: f32 = 0.02;
/// Tokens for each kind of product: one, a few, each width of narrow tiles, and a wide tile with the start of the next.
const TOKEN_COUNTS: [usize; 5] = [1, 3, 19, 35, 131];
/// The size of the heads in the test of the usual attention.
const USUAL_HEAD: usize = 128;

/// Some kernels that are tested together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum KernelTest {
    Attention,
    /// Attention with heads of this size, which is above the usual one.
    LargeHeads(usize),
    LatentAttention,
    DeltaRule,
    Mamba,
    SparseAttention,
    Indexer,
    Streams,
    Ngrams,
    Products(Format),
    /// Products of weights whose f16 scales are subnormal.
    Subnormals(Format),
    /// The kernels for weights that are stored by neuron.
    Neurons(Format),
}

impl KernelTest {
    /// The tests for a model with matrices in these `formats`.
    pub(crate) fn for_formats(formats: &[Format], by_neuron: &[Format]) -> Vec<Self> {
        let mut tests = vec![Self::Attention];
        for format in Format::ALL {
            if formats.contains(&format) {
                // Flushing is looked for first, since the ordinary scales of some formats are subnormal too.
                tests.extend([Self::Subnormals(format), Self::Products(format)]);
            }
            if by_neuron.contains(&format) {
                tests.push(Self::Neurons(format));
            }
        }
        tests
    }

    /// The test of a mixer's own kernels, unless it is the usual attention.
    pub(crate) fn for_mixer(mixer: Mixer) -> Option<Self> {
        match mixer {
            Mixer::Latent(_) => Some(Self::LatentAttention),
            Mixer::DeltaNet(_) => Some(Self::DeltaRule),
            Mixer::Mamba(_) => Some(Self::Mamba),
            Mixer::Attention(spec) => (spec.head_size > USUAL_HEAD).then_some(Self::LargeHeads(spec.head_size)),
            Mixer::None => None,
        }
    }

    /// Fails only for want of memory, which says nothing about the kernels.
    fn passes(self, bench: &Bench) -> Result<bool> {
        for tokens in TOKEN_COUNTS {
            let measured = match self {
                Self::Attention => attention::usual(bench, (2, 2, USUAL_HEAD), (150, tokens), Sight::All),
                Self::LargeHeads(size) => attention::usual(bench, (2, 1, size), (150, tokens), Sight::All),
                Self::SparseAttention => {
                    attention::usual(bench, (4, 1, 128), (150, tokens), Sight::Blocks(attention::SPARSE))
                }
                Self::LatentAttention => {
                    attention::of_kind(bench, attention::latent(), (150, tokens), Sight::All, Extra::None)
                }
                Self::Mamba => mamba::in_two_passes(bench, mamba::SHAPES[0], &[tokens]),
                Self::Indexer => indexer::in_passes(bench, indexer::SHAPES[0], &[tokens], true),
                Self::Streams => streams::connection(bench, streams::SHAPES[1], tokens),
                Self::Ngrams => streams::ngrams(bench, streams::SHAPES[1], &[tokens]),
                Self::DeltaRule => delta_net::in_two_passes(bench, delta_net::SHAPES[0], &[tokens]),
                Self::Products(format) => twins::gemv(bench, format, tokens),
                Self::Subnormals(format) => twins::subnormal_gemv(bench, format, tokens),
                Self::Neurons(format) if tokens <= GEMV_TOKENS => listed::neurons(bench, format, tokens),
                Self::Neurons(format) => twins::gemv_transposed(bench, format, tokens),
            };
            match measured {
                Ok(measure) if measure.error < WRONG => {}
                Err(error @ Error::OutOfMemory(_)) => return Err(error),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

impl fmt::Display for KernelTest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attention | Self::LargeHeads(_) => write!(formatter, "attention"),
            Self::DeltaRule => write!(formatter, "the delta rule"),
            Self::LatentAttention => write!(formatter, "latent attention"),
            Self::Mamba => write!(formatter, "Mamba-2"),
            Self::SparseAttention | Self::Indexer => write!(formatter, "sparse attention"),
            Self::Streams => write!(formatter, "several residual streams"),
            Self::Ngrams => write!(formatter, "n-gram embeddings"),
            Self::Products(format) | Self::Subnormals(format) | Self::Neurons(format) => {
                write!(formatter, "{format} weights")
            }
        }
    }
}

impl Gpu {
    /// Opens the device with the quickest kernels that pass the `tests`.
    pub(crate) fn open_checked(adapter: &Adapter, tests: &[KernelTest]) -> Result<Self> {
        Self::open(adapter)?.with_working_kernels(tests, |tuning| Self::open_with(adapter, tuning))
    }

    /// A fault may leave the device unusable, so each fall back starts from `reopen`.
    pub(crate) fn with_working_kernels(
        mut self,
        tests: &[KernelTest],
        reopen: impl Fn(Tuning) -> Result<Self>,
    ) -> Result<Self> {
        loop {
            let offered = self.tuning;
            let failure = match self.quickest_tuning() {
                Ok(quickest) => {
                    self.tuning = quickest;
                    self.first_failure(tests)?
                }
                // The tests need less memory than the timings.
                Err(Error::OutOfMemory(_)) => self.first_failure(tests)?,
                // The timings do not say which kernel failed, so the smallest loss is tried first.
                Err(_) if offered.attends_on_matrices() => Some(KernelTest::Attention),
                Err(_) => Some(KernelTest::Products(Format::Q4_0)),
            };
            let Some(failed) = failure else { return Ok(self) };
            let (tuning, fallback) = self.after_failing(failed, offered)?;
            drop(self);
            self = reopen(tuning)?;
            self.fallback = fallback;
        }
    }

    fn first_failure(&self, tests: &[KernelTest]) -> Result<Option<KernelTest>> {
        for &test in tests {
            if !self.passes(test)? {
                return Ok(Some(test));
            }
        }
        Ok(None)
    }

    /// What is left of the `offered` tuning without the likeliest culprit, and a note if that is much slower.
    fn after_failing(&self, test: KernelTest, offered: Tuning) -> Result<(Tuning, Option<String>)> {
        let note = |what| Some(format!("this GPU's {what} failed a test, so slower ones run: see `emberline check`"));
        let is_of_attention =
            matches!(test, KernelTest::Attention | KernelTest::LargeHeads(_) | KernelTest::LatentAttention);
        if matches!(test, KernelTest::Subnormals(_)) && !self.tuning.emulates_subnormals {
            Ok((Tuning { emulates_subnormals: true, ..offered }, self.fallback.clone()))
        } else if is_of_attention && self.tuning.attends_on_matrices() {
            Ok((Tuning { matrix_attention: false, ..offered }, note("attention kernels for matrix units")))
        } else if self.tuning.matrix_side > 0 {
            Ok((Tuning { matrix_side: 0, emulates_subnormals: false, ..offered }, note("matrix units")))
        } else if self.tuning.sums_in_halves() {
            Ok((Tuning { half_gemm: false, ..offered }, note("f16 kernels for prompts")))
        } else if self.tuning.has_byte_inputs() {
            Ok((Tuning { integer_gemm: false, ..offered }, note("integer kernels for prompts")))
        } else if self.tuning != Tuning::BASELINE {
            Ok((Tuning::BASELINE, note("fast kernels")))
        } else {
            // A device that has failed outright says why.
            self.check()?;
            Err(Error::Device(format!(
                "{} gives wrong results for {test}: update its driver, or use the CPU with --device cpu",
                self.info.name
            )))
        }
    }

    /// A pass is remembered, for this driver and these shaders. A failure is not.
    fn passes(&self, test: KernelTest) -> Result<bool> {
        let mut hasher = DefaultHasher::new();
        (self.pipelines.sources(), format!("{:?} {:?}", self.info, self.tuning), test).hash(&mut hasher);
        let passed = CacheFile::new(&format!("kernel-test-{:016x}", hasher.finish()));
        if passed.read().is_some() {
            return Ok(true);
        }
        let is_right = test.passes(&Bench::new(self, self.tuning))?;
        // This also frees the bench's buffers.
        let passes = is_right && self.finish().is_ok();
        if passes {
            passed.write(&[]);
        }
        Ok(passes)
    }
}
