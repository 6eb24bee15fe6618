//! Measures what skipping costs, with the finished file on text that nothing was fitted to.
//!
//! The cost differs from one kind of text to another, and is least on text like the calibration text. So the KL that
//! a file promises is that of the costliest kinds among several, whatever it was calibrated on.

mod passages;

use rayon::prelude::*;

use super::report::{Curve, Report};
use crate::Result;
use crate::cpu::{Activations, Pool, Rows, Write, multiply};
use crate::engine::{Engine, Evaluator};
use crate::model::Weights;
use crate::model::sketch::{HOT_SHARES, PICKED_SHARES};
use crate::plan::{Choice, Options, Thinning, kl_curve};
use crate::runner::{CaptureRequest, Trace};
use crate::text::Tokenizer;
use crate::tools::chunks::log_sum_exp;

/// The tokens that stand for a prompt, and so run exactly.
const PROMPT: usize = 8;
/// The tokens that each layer is tried on by itself.
const LAYER_TOKENS: usize = 160;
/// What a sketched layer runs when it is tried by itself: so little that its KL stands clear of rounding.
const LAYER_SHARE: f64 = 0.25;
/// The most tokens of a passage on which all layers skip.
const PASSAGE_TOKENS: usize = 256;
/// The shares of hot and of picked neurons at which the passages are ranked by their KL. They are near the defaults'.
const RANKING_HOT_SHARE: f64 = 0.35;
const RANKING_PICKED_SHARE: f64 = 0.6;
/// So many of the costliest passages are measured at every pair of shares.
const MEASURED_PASSAGES: usize = 2;
/// A passage is a small sample of its kind, so its mean KL is raised by this many standard errors.
const STANDARD_ERRORS: f64 = 2.0;
const REPORTED_HOT_RATIOS: [f64; 3] = [0.25, 0.5, 0.75];
/// Tokens whose logits are computed at once.
const LOGIT_TOKENS: usize = 64;

/// Fills in the KL of `report` and of the model's sketches. `held_out` are passages of the calibration text, and
/// `on_trial` gets the trials done and their number.
pub(super) fn run(
    weights: &mut Weights,
    tokenizer: &Tokenizer,
    options: &Options,
    held_out: &[Vec<u32>],
    report: &mut Report,
    on_trial: &dyn Fn(usize, usize),
) -> Result<()> {
    let layers = weights.layers.len();
    let context = PASSAGE_TOKENS.min(weights.config.max_context);
    let mut bench = Bench::new(weights, &Options { context: Some(context), ..options.for_trial() })?;
    let mut passages = passages::unfamiliar(tokenizer, context);
    passages.push(passages::join(held_out, context));

    let curve_trials = passages.len() + MEASURED_PASSAGES.min(passages.len()) * HOT_SHARES.len() * PICKED_SHARES.len();
    let (total, mut done) = (layers + if weights.sketches.is_some() { curve_trials } else { 0 }, 0);
    on_trial(0, total);
    let mut count_trial = || {
        done += 1;
        on_trial(done, total);
    };

    let short = passages::join(held_out, LAYER_TOKENS.min(context));
    let exact = bench.start(&short)?;
    for (layer, report) in report.layers.iter_mut().enumerate() {
        let mut choices = bench.exact.clone();
        choices[layer] = Choice { always: 0, picks: (LAYER_SHARE * f64::from(choices[layer].always)) as u32 };
        report.kl = Some(bench.kl(&short, &choices, &exact)?.mean);
        count_trial();
    }

    let Some(mut sketches) = weights.sketches.clone() else { return Ok(()) };
    sketches.layer_kl = report.layers.iter().flat_map(|layer| layer.kl).map(|kl| kl as f32).collect();
    let choices = |hot_share: f64, picked_share: f64| {
        let thinning = Thinning::with_hot_share(weights, &sketches, hot_share);
        thinning.choices(picked_share * thinning.cold_bytes() as f64)
    };

    let mut ranked = Vec::new();
    for passage in &passages {
        let exact = bench.start(passage)?;
        let kl = bench.kl(passage, &choices(RANKING_HOT_SHARE, RANKING_PICKED_SHARE), &exact)?;
        ranked.push((kl.upper_bound(), passage));
        count_trial();
    }
    log::debug!("the KL of each passage: {:.4?}", ranked.iter().map(|(kl, _)| kl).collect::<Vec<_>>());
    ranked.sort_by(|left, right| right.0.total_cmp(&left.0));

    let mut worst = [[0.0_f32; PICKED_SHARES.len()]; HOT_SHARES.len()];
    for (_, passage) in ranked.into_iter().take(MEASURED_PASSAGES) {
        let exact = bench.start(passage)?;
        for (row, hot_share) in worst.iter_mut().zip(HOT_SHARES) {
            for (kl, picked_share) in row.iter_mut().zip(PICKED_SHARES) {
                *kl = kl.max(bench.kl(passage, &choices(hot_share, picked_share), &exact)?.upper_bound() as f32);
                count_trial();
            }
        }
    }
    sketches.kl = worst;
    weights.sketches = Some(sketches);
    report.curves =
        REPORTED_HOT_RATIOS.map(|hot_ratio| Curve { hot_ratio, points: kl_curve(weights, hot_ratio) }).into();
    Ok(())
}

/// The KL of a text's tokens, in nats.
struct Estimate {
    mean: f64,
    standard_error: f64,
}

impl Estimate {
    fn of(tokens: &[f64]) -> Self {
        let count = tokens.len() as f64;
        let mean = (tokens.iter().sum::<f64>() / count).max(0.0);
        let variance = tokens.iter().map(|kl| (kl - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        Self { mean, standard_error: (variance / count).sqrt() }
    }

    fn upper_bound(&self) -> f64 {
        self.mean + STANDARD_ERRORS * self.standard_error
    }
}

struct Bench {
    evaluator: Evaluator,
    head: Head,
    exact: Vec<Choice>,
}

impl Bench {
    fn new(weights: &Weights, options: &Options) -> Result<Self> {
        let evaluator = Evaluator::new(Engine::load(weights.clone(), options, &|_, _| Ok(()))?);
        let exact = weights
            .config
            .layers
            .iter()
            .map(|layer| Choice { always: layer.ffn.dense_size() as u32, picks: 0 })
            .collect();
        Ok(Self { head: Head::new(weights, evaluator.summary().threads)?, evaluator, exact })
    }

    /// Runs the prompt of a text, and returns the rest's exact log-probabilities.
    fn start(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (prompt, rest) = tokens.split_at(PROMPT.min(tokens.len() / 2));
        self.evaluator.rewind(0);
        outputs(&mut self.evaluator, prompt, &self.exact)?;
        // This saves any recurrent state, which `kl` comes back to.
        self.evaluator.rewind(prompt.len());
        Ok(self.head.log_probabilities(&outputs(&mut self.evaluator, rest, &self.exact)?))
    }

    /// Runs the rest of the text that was last started.
    fn kl(&mut self, tokens: &[u32], choices: &[Choice], exact: &[f32]) -> Result<Estimate> {
        let prompt = PROMPT.min(tokens.len() / 2);
        self.evaluator.rewind(prompt);
        let tested = self.head.log_probabilities(&outputs(&mut self.evaluator, &tokens[prompt..], choices)?);
        let vocabulary = self.evaluator.vocab_size();
        let of_token = |(exact, tested): (&[f32], &[f32])| -> f64 {
            exact.iter().zip(tested).map(|(exact, tested)| f64::from(exact.exp() * (exact - tested))).sum()
        };
        let each: Vec<_> = exact.par_chunks(vocabulary).zip(tested.par_chunks(vocabulary)).map(of_token).collect();
        Ok(Estimate::of(&each))
    }
}

/// Appends `tokens`, with each layer running its choice, and returns their last residual: `[token][hidden_size]`.
fn outputs(evaluator: &mut Evaluator, tokens: &[u32], choices: &[Choice]) -> Result<Vec<f32>> {
    let mut trace = Trace::default();
    evaluator.capture(tokens, CaptureRequest { inputs: None, choices: Some(choices), trace: &mut trace })?;
    Ok(trace.outputs)
}

/// The output head on the CPU, since the engine gives only a batch's last logits.
struct Head {
    model: Weights,
    packed: Vec<u8>,
    pool: Pool,
}

impl Head {
    fn new(weights: &Weights, threads: usize) -> Result<Self> {
        const ROWS_PER_JOB: usize = 256;
        let output = &weights.output;
        let stride = output.format.packed_bytes(output.columns);
        let mut packed = vec![0; output.rows * stride];
        packed.par_chunks_mut(ROWS_PER_JOB * stride).enumerate().try_for_each(|(job, out)| {
            let rows = (job * ROWS_PER_JOB..).take(out.len() / stride);
            output.for_rows(rows, |index, bytes| output.pack(bytes, &mut out[index * stride..][..stride]))
        })?;
        Ok(Self { model: weights.clone(), packed, pool: Pool::new(threads)? })
    }

    /// From `[token][width]` to `[token][vocabulary]`.
    fn log_probabilities(&self, residual: &[f32]) -> Vec<f32> {
        let Weights { config, output, output_norm, .. } = &self.model;
        let (format, columns, rows) = (output.format, output.columns, output.rows);
        let head = Rows { bytes: &self.packed, format, columns, rows, stride: format.packed_bytes(columns) };
        let (mut input, mut logits) =
            (Activations::new(LOGIT_TOKENS, columns), vec![0.0; residual.len() / columns * rows]);
        for (residual, out) in residual.chunks(LOGIT_TOKENS * columns).zip(logits.chunks_mut(LOGIT_TOKENS * rows)) {
            input.set_normalised(residual, columns, output_norm, config.output_norm);
            multiply(&self.pool, &[head], &input, out, rows, Write::Store);
        }
        logits.par_chunks_mut(rows).for_each(|logits| {
            let log_sum = log_sum_exp(logits) as f32;
            logits.iter_mut().for_each(|logit| *logit -= log_sum);
        });
        logits
    }
}
