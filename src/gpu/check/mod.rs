//! Holds the kernels on this GPU to plain arithmetic, and to values that PyTorch computed.

mod attention;
mod bench;
mod delta_net;
mod experts;
#[cfg(test)]
mod gemm_tests;
mod indexer;
mod listed;
mod mamba;
mod quickest;
mod recurrent;
mod reference;
mod seeded;
mod start_up;
mod streams;
#[cfg(test)]
mod tests;
pub(crate) mod twins;
mod workloads;

use serde::Serialize;

use self::attention::{Extra, Sight};
pub(super) use self::bench::{Bench, Table};
pub(crate) use self::start_up::KernelTest;
use super::{Gpu, Tuning};
use crate::Result;
use crate::format::block::Format;
use crate::model::{Activation, AttentionSpec, DenseSpec, ExpertGroups, MoeSpec, Scoring};

/// How far a result is from the right one, as a share of that one's size.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Measure {
    /// NaN if there is no telling.
    pub error: f32,
    pub allowed: f32,
    pub seconds: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

impl Measure {
    const EXACT: Self = Self::new(0.0, 0.0);
    const WRONG: Self = Self::new(f32::NAN, 0.0);

    const fn new(error: f32, allowed: f32) -> Self {
        Self { error, allowed, seconds: None, bytes_per_second: None }
    }

    /// The largest difference, over the largest value.
    pub(super) fn of_worst(actual: &[Vec<f32>], expected: &[Vec<f32>], allowed: f32) -> Self {
        let (actual, expected) = (actual.concat(), expected.concat());
        // A NaN is the greatest in this order.
        let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp);
        let worst = largest(&mut actual.iter().zip(&expected).map(|(actual, expected)| actual - expected));
        let sizes = worst.zip(largest(&mut expected.iter().copied())).filter(|_| actual.len() == expected.len());
        sizes.map_or(Self::WRONG, |(worst, largest)| Self::new(worst / largest, allowed))
    }

    /// The differences' root mean square, over the values'.
    pub(crate) fn of_all(actual: &[f32], expected: &[f32], allowed: f32) -> Self {
        let squares: f32 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
        let error = (squares / expected.iter().map(|it| it * it).sum::<f32>()).sqrt();
        if actual.len() == expected.len() { Self::new(error, allowed) } else { Self::WRONG }
    }

    pub(super) fn passes(&self) -> bool {
        self.error <= self.allowed
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub name: String,
    pub passed: bool,
    #[serde(flatten)]
    pub measure: Measure,
    /// Why it could not run.
    pub problem: Option<String>,
}

/// Runs the checks that are wanted, and keeps what they found.
pub(crate) struct Findings<'a> {
    /// Part of their names, in any case.
    only: &'a str,
    on_finding: &'a dyn Fn(&Finding),
    pub all: Vec<Finding>,
}

impl<'a> Findings<'a> {
    pub(crate) fn new(only: &'a str, on_finding: &'a dyn Fn(&Finding)) -> Self {
        Self { only, on_finding, all: Vec::new() }
    }

    pub(crate) fn check(&mut self, name: String, measure: impl FnOnce() -> Result<Measure>) {
        if name.to_lowercase().contains(&self.only.to_lowercase()) {
            let (measure, problem) =
                measure().map_or_else(|it| (Measure::WRONG, Some(it.to_string())), |it| (it, None));
            self.all.push(Finding { name, passed: measure.passes(), measure, problem });
            (self.on_finding)(&self.all[self.all.len() - 1]);
        }
    }
}

/// Checks each kernel as it is tuned for the device, and as the baseline. Returns where the stored values come from.
pub(crate) fn check_kernels(gpu: &Gpu, findings: &mut Findings) -> String {
    let mut layer = reference::Layer::new(gpu);
    let own = Some((gpu.tuning, "tuned")).filter(|_| gpu.tuning != Tuning::BASELINE);
    for (tuning, kind) in own.into_iter().chain([(Tuning::BASELINE, "baseline")]) {
        let mut check = |name: String, measure: &dyn Fn(&Bench) -> Result<Measure>| {
            findings.check(format!("{kind} {name}"), || measure(&Bench::new(gpu, tuning)));
        };
        for format in Format::ALL {
            check(format!("row dots, {format}, one token"), &|bench| twins::gemv(bench, format, 1));
            check(format!("row dots, {format}, many tokens"), &|bench| twins::gemv(bench, format, 133));
            for (tokens, name) in [(1, "one token"), (133, "many tokens")] {
                let name = format!("subnormal scales, {format}, {name}");
                check(name, &|bench| twins::subnormal_gemv(bench, format, tokens));
            }
            check(format!("row dots, {format}, a few tokens"), &|bench| twins::batched_gemv(bench, format));
            check(format!("row sums, {format}, many tokens"), &|bench| twins::gemv_transposed(bench, format, 133));
            check(format!("listed neurons, {format}"), &|bench| listed::neurons(bench, format, 1));
            if tuning.matrix_side > 0 {
                check(format!("row dots, {format}, narrow tiles"), &|bench| twins::gemv(bench, format, 37));
                check(format!("row sums, {format}, narrow tiles"), &|bench| twins::gemv_transposed(bench, format, 37));
            }
        }
        // One format is read in whole chunks, and the other in words too.
        for format in [Format::F16, Format::Q6_K] {
            check(format!("listed neurons, {format}, a few tokens"), &|bench| listed::neurons(bench, format, 3));
        }
        for shape @ (.., size) in [(2, 2, 128), (6, 2, 80), (8, 1, 24), (2, 1, 256)] {
            for span @ (position, tokens) in [(0, 1), (1100, 1), (1100, 5), (0, 67), (150, 13)] {
                let name = format!("attention, heads of {size}, {tokens} after {position}");
                check(name, &|bench| attention::usual(bench, shape, span, Sight::All));
            }
        }
        // Within one tile, and over several splits.
        for window in [3, 333] {
            for span @ (position, tokens) in [(1, 1), (700, 1), (300, 67)] {
                let name = format!("attention, a window of {window}, {tokens} after {position}");
                check(name, &|bench| attention::usual(bench, (3, 1, 16), span, Sight::Window(window)));
            }
        }
        for spec in delta_net::SHAPES {
            let batches: [(&str, &[usize]); 4] = [
                ("one token", &[1]),
                ("a few sequences", &[1, 2, 1, 4]),
                ("a prompt", &[67]),
                ("prompts", &[9, 1, 33]),
            ];
            for (name, segments) in batches {
                let name = format!("delta rule, heads of {}, {name}", spec.head_size);
                check(name, &|bench| delta_net::in_two_passes(bench, spec, segments));
            }
        }
        check_qwen4(&mut check);
        check_other_mixers(&mut check);
        check_other_routers(&mut check);
        let routings = [(8, 2), (60, 4), (128, 8), (512, 10)].into_iter();
        for (count, used) in routings.filter(|&(count, _)| count <= gpu.memory.workgroup_threads) {
            let expert = DenseSpec { ffn_size: 0, activation: Activation::Silu };
            let routing = MoeSpec::new(count, used, count != 60, expert);
            check(format!("routes, {used} of {count} experts, one token"), &|bench| {
                experts::looked_up(bench, routing, 1)
            });
            check(format!("routes, {used} of {count} experts, a few tokens"), &|bench| {
                experts::looked_up(bench, routing, 7)
            });
            check(format!("routes, {used} of {count} experts, many tokens"), &|bench| experts::grouped(bench, routing));
        }
        check("shortlist".into(), &twins::top_k);
        check("copy".into(), &twins::copy);
        for step in reference::Step::ALL {
            findings.check(format!("{kind} 70B-sized {}", step.name()), || layer.check(step, tuning));
        }
    }
    layer.source()
}

/// Runs one check of that name on a fresh bench.
type Check<'a> = dyn FnMut(String, &dyn Fn(&Bench) -> Result<Measure>) + 'a;

/// Attention with sinks, with the largest heads, over latents, over a quantised cache and in a tree, and Mamba-2.
fn check_other_mixers(check: &mut Check) {
    let kinds = [
        ("with sinks", AttentionSpec::new(4, 2, 64), Extra::Sinks),
        ("heads of 512", AttentionSpec::new(2, 1, 512), Extra::None),
        ("over latents", attention::latent(), Extra::None),
    ];
    for (kind, spec, extra) in kinds {
        for span @ (position, tokens) in [(300, 1), (0, 67), (150, 13)] {
            let name = format!("attention, {kind}, {tokens} after {position}");
            check(name, &|bench| attention::of_kind(bench, spec, span, Sight::All, extra));
        }
    }
    // Four heads share their keys, and the rows start within a page.
    let (shared, span) = (AttentionSpec::new(4, 1, 96), (100, 41));
    check("attention, a quantised cache, 41 after 100".into(), &|bench| {
        attention::of_kind(bench, shared, span, Sight::All, Extra::QuantisedCache)
    });
    check("attention, a tree, 41 after 100".into(), &|bench| {
        attention::of_kind(bench, shared, span, Sight::Tree { root: span.0 }, Extra::None)
    });
    for spec in mamba::SHAPES {
        for (name, segments) in [("one token", &[1][..]), ("prompts", &[9, 1, 33])] {
            let name = format!("Mamba-2, states of {}, {name}", spec.state_size);
            check(name, &|bench| mamba::in_two_passes(bench, spec, segments));
        }
    }
}

/// Routers whose scores are sigmoids, or whose experts form groups.
fn check_other_routers(check: &mut Check) {
    let expert = DenseSpec { ffn_size: 0, activation: Activation::Silu };
    let groups = Some(ExpertGroups { count: 8, kept: 3 });
    let kinds = [
        ("sigmoids in groups", MoeSpec { scoring: Scoring::Sigmoid, groups, ..MoeSpec::new(256, 8, true, expert) }),
        ("sigmoids as they are", MoeSpec { scoring: Scoring::Sigmoid, ..MoeSpec::new(60, 4, false, expert) }),
        ("a softmax in groups", MoeSpec { groups, ..MoeSpec::new(160, 6, false, expert) }),
    ];
    for (kind, spec) in kinds {
        check(format!("routes, {kind}, a few tokens"), &|bench| experts::looked_up(bench, spec, 7));
        check(format!("routes, {kind}, many tokens"), &|bench| experts::grouped(bench, spec));
    }
}

/// The kernels of several streams, of n-grams and of sparse attention.
fn check_qwen4(check: &mut Check) {
    let batches: [(&str, &[usize]); 3] =
        [("one token", &[1]), ("a few sequences", &[1, 5, 2]), ("prompts", &[9, 1, 33])];
    for (shape @ (_, size), (name, segments)) in
        streams::SHAPES.into_iter().flat_map(|it| batches.map(|batch| (it, batch)))
    {
        check(format!("streams of {size}, {name}"), &|bench| streams::connection(bench, shape, segments.iter().sum()));
        check(format!("n-grams in streams of {size}, {name}"), &|bench| streams::ngrams(bench, shape, segments));
    }
    for spec in indexer::SHAPES {
        let batches: [(&str, &[usize], bool); 4] = [
            ("a few sequences", &[1, 7], false),
            ("prompts", &[9, 1, 70], false),
            ("prompts in two rounds", &[9, 1, 70], true),
            ("more blocks than threads", &[401], false),
        ];
        for (name, segments, in_parts) in batches {
            let name = format!("indexer, heads of {}, {name}", spec.head_size);
            check(name, &|bench| indexer::in_passes(bench, spec, segments, in_parts));
        }
    }
    for span @ (position, tokens) in [(0, 1), (1100, 1), (1100, 5), (150, 67)] {
        let name = format!("sparse attention, {tokens} after {position}");
        check(name, &|bench| attention::usual(bench, (6, 2, 256), span, Sight::Blocks(attention::SPARSE)));
    }
}
