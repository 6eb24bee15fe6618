//! Times prompts and decoding, as `llama-bench` does but along a real text: which neurons fire depends on the tokens.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::{OnTokens, TokenCounter};
use crate::engine::Evaluator;
use crate::plan::Lane;
use crate::runner::Profile;
use crate::text::{Encode, Sampler, Sampling, Tokenizer};
use crate::{Error, Result};

/// Prose, code and arithmetic in turn, so that even a short run meets several kinds of text.
pub(crate) const DEFAULT_TEXT: &str = include_str!("bench.txt");

/// Tokens decoded before the clock starts.
const WARM_UP_TOKENS: usize = 8;

/// A count of 0 skips that test.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Workload {
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    /// Sequences that decode at once. At least 1.
    pub parallel: usize,
    /// Tokens in the cache when each test starts.
    pub depth: usize,
    /// At least 1.
    pub repeats: usize,
    /// Runs each test once more, to time its kernels.
    #[serde(skip)]
    pub profile: bool,
}

impl Workload {
    pub(crate) fn context(&self) -> usize {
        self.depth.saturating_add(self.prompt_tokens.max(self.decode_tokens))
    }
}

/// The tokens to run along, repeated without end.
pub(crate) struct BenchText {
    bos: Option<u32>,
    body: Vec<u32>,
}

impl BenchText {
    pub(crate) fn new(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        let body = tokenizer.encode(text, Encode { add_bos: false, parse_special: false })?;
        if body.is_empty() {
            return Err(Error::InvalidInput("the text is empty: give another, or use the default".into()));
        }
        Ok(Self { bos: tokenizer.bos(), body })
    }

    /// The first `length` tokens for one of several sequences, whose starts are spread evenly over the text.
    fn take(&self, length: usize, sequence: usize, sequences: usize) -> Vec<u32> {
        let body = self.body.iter().cycle().skip(sequence * self.body.len() / sequences);
        self.bos.iter().chain(body).copied().take(length).collect()
    }
}

/// Each figure is `None` if its test was skipped. A spread is the standard deviation over the repeats.
#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub prompt_tokens_per_second: Option<f64>,
    pub prompt_spread: Option<f64>,
    pub decode_tokens_per_second: Option<f64>,
    pub decode_spread: Option<f64>,
    pub picked: Option<f64>,
    pub cold_bytes_per_token: Option<f64>,
    /// Of the lanes that moved any.
    pub lane_bytes_per_token: BTreeMap<Lane, f64>,
    /// Of the weights in VRAM, or on the CPU back end of those that count as hot.
    pub hot_bytes_per_token: Option<f64>,
    /// The share of the routed experts that were in VRAM.
    pub expert_hit_rate: Option<f64>,
    /// The share of what was wanted from disk that RAM held, and the reads for the rest.
    pub ram_hit_rate: Option<f64>,
    pub disk_reads_per_token: Option<f64>,
    pub disk_bytes_per_token: Option<f64>,
    /// The cold bytes over the lanes' measured bandwidth, and that as a share of a token's time.
    pub floor_seconds_per_token: Option<f64>,
    pub floor_share: Option<f64>,
    /// The bandwidth that decoding reached.
    pub weight_bytes_per_second: Option<f64>,
    /// On the CPU back end, the bandwidth of a plain read of the weights, and the share of it that decoding reached.
    pub read_bytes_per_second: Option<f64>,
    pub bandwidth_share: Option<f64>,
    pub vram_peak_bytes: u64,
    pub prompt_profile: Option<Profile>,
    pub decode_profile: Option<Profile>,
}

pub(crate) fn measure(
    evaluator: &mut Evaluator,
    bench_text: &BenchText,
    work: Workload,
    on_tokens: OnTokens,
) -> Result<Report> {
    if work.profile {
        // A device that cannot profile should say so before the timing, not after.
        evaluator.runner().start_profile()?;
        evaluator.runner().take_profile();
    }
    let Workload { parallel, depth, .. } = work;
    let (prompt, decode) = (Test::Prompt(work.prompt_tokens), Test::Decode(work.decode_tokens));
    let warm_up = work.decode_tokens.min(WARM_UP_TOKENS);
    let runs = work.repeats.saturating_add(work.profile.into());
    let timed = runs.saturating_mul(work.prompt_tokens + parallel * work.decode_tokens);
    let counter = TokenCounter::new(timed.saturating_add(work.prompt_tokens + parallel * (depth + warm_up)), on_tokens);
    let texts = (0..parallel).map(|sequence| bench_text.take(work.context(), sequence, parallel)).collect();
    let sampler = Sampler::new(&Sampling::default(), evaluator.vocab_size())?;
    let mut timing = Timing { evaluator, texts, depth, counter, sampler };
    timing.fill_to_depth()?;

    let mut report = Report::default();
    if work.prompt_tokens > 0 {
        timing.speed(prompt)?;
        let (mean, spread) = timing.repeat(prompt, work.repeats)?;
        (report.prompt_tokens_per_second, report.prompt_spread) = (Some(mean), spread);
    }
    if work.decode_tokens > 0 {
        timing.speed(Test::Decode(warm_up))?;
        timing.evaluator.take_traffic();
        let (mean, spread) = timing.repeat(decode, work.repeats)?;
        (report.decode_tokens_per_second, report.decode_spread) = (Some(mean), spread);

        let traffic = timing.evaluator.take_traffic();
        let bandwidth = traffic.weight_bytes_per_token * mean;
        report.picked = Some(traffic.picked);
        report.cold_bytes_per_token = Some(traffic.cold_bytes_per_token);
        report.hot_bytes_per_token = Some(traffic.weight_bytes_per_token - traffic.cold_bytes_per_token);
        report.expert_hit_rate = traffic.expert_hit_rate;
        if let Some(disk) = &traffic.disk {
            report.ram_hit_rate = Some(disk.hit_rate);
            report.disk_reads_per_token = Some(disk.reads_per_token);
            report.disk_bytes_per_token = Some(disk.bytes_per_token);
        }
        let lanes = Lane::ALL.into_iter().zip(traffic.lane_bytes_per_token);
        report.lane_bytes_per_token = lanes.filter(|&(_, bytes)| bytes > 0.0).collect();
        let cold_rate = timing.evaluator.summary().cold_bytes_per_second;
        report.floor_seconds_per_token = cold_rate.map(|rate| traffic.cold_bytes_per_token / rate);
        report.floor_share = report.floor_seconds_per_token.map(|floor| floor * mean);
        report.weight_bytes_per_second = Some(bandwidth);
        report.read_bytes_per_second = timing.evaluator.runner().read_bandwidth();
        report.bandwidth_share = report.read_bytes_per_second.map(|plain_read| bandwidth / plain_read);
    }
    report.vram_peak_bytes = timing.evaluator.runner().vram_peak_bytes();
    if work.profile {
        report.prompt_profile = timing.profile(prompt)?;
        report.decode_profile = timing.profile(decode)?;
    }
    Ok(report)
}

/// With its number of tokens. The first sequence reads a prompt, and all decode.
#[derive(Clone, Copy)]
enum Test {
    Prompt(usize),
    Decode(usize),
}

struct Timing<'a> {
    evaluator: &'a mut Evaluator,
    /// What each sequence runs along.
    texts: Vec<Vec<u32>>,
    /// Tokens that stay in the cache from run to run.
    depth: usize,
    counter: TokenCounter<'a>,
    /// Its choices are dropped, but a reply would pay for them.
    sampler: Sampler,
}

impl Timing<'_> {
    fn fill_to_depth(&mut self) -> Result<()> {
        if self.depth == 0 {
            return Ok(());
        }
        for (sequence, text) in self.texts.iter().enumerate() {
            self.evaluator.select(sequence);
            self.evaluator.feed(&text[..self.depth])?;
            self.counter.add(self.depth);
        }
        Ok(())
    }

    /// Tokens a second, over all sequences.
    fn speed(&mut self, test: Test) -> Result<f64> {
        let Self { evaluator, texts, depth, counter, sampler } = self;
        for sequence in 0..texts.len() {
            evaluator.select(sequence);
            evaluator.rewind(*depth);
            evaluator.catch_up()?;
        }
        let start = Instant::now();
        let tokens = match test {
            Test::Prompt(length) => {
                evaluator.select(0);
                evaluator.feed_and_sample(&texts[0][*depth..][..length], sampler, &[])?;
                length
            }
            Test::Decode(length) => {
                for position in *depth..*depth + length {
                    let tokens: Vec<_> = texts.iter().map(|text| text[position]).collect();
                    let top_k_suffices = sampler.top_k_suffices(&[]);
                    evaluator.feed_each(&tokens, top_k_suffices, |_, scores| scores.sample(sampler, &[]).map(drop))?;
                }
                length * texts.len()
            }
        };
        let seconds = start.elapsed().as_secs_f64();
        counter.add(tokens);
        Ok(tokens as f64 / seconds)
    }

    fn repeat(&mut self, test: Test, repeats: usize) -> Result<(f64, Option<f64>)> {
        let speeds = (0..repeats).map(|_| self.speed(test)).collect::<Result<Vec<_>>>()?;
        Ok(mean_and_spread(&speeds))
    }

    fn profile(&mut self, test: Test) -> Result<Option<Profile>> {
        if let Test::Prompt(0) | Test::Decode(0) = test {
            return Ok(None);
        }
        self.evaluator.runner().start_profile()?;
        self.speed(test)?;
        Ok(Some(self.evaluator.runner().take_profile()))
    }
}

/// One sample has no spread.
fn mean_and_spread(samples: &[f64]) -> (f64, Option<f64>) {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
    (mean, (samples.len() > 1).then(|| (squares / (count - 1.0)).sqrt()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_text_is_repeated_after_one_bos() {
        assert_eq!(BenchText { bos: Some(1), body: vec![7, 8] }.take(6, 0, 1), [1, 7, 8, 7, 8, 7]);
        assert_eq!(BenchText { bos: None, body: vec![7, 8, 9] }.take(2, 0, 1), [7, 8]);
    }

    #[test]
    fn each_sequence_starts_at_its_own_part_of_the_text() {
        let text = BenchText { bos: Some(1), body: vec![4, 5, 6, 7, 8, 9] };
        assert_eq!([0, 1, 2].map(|sequence| text.take(4, sequence, 3)), [[1, 4, 5, 6], [1, 6, 7, 8], [1, 8, 9, 4]]);
    }

    #[test]
    fn the_spread_is_the_standard_deviation_of_a_sample() {
        assert_eq!(mean_and_spread(&[8.0, 10.0, 12.0]), (10.0, Some(2.0)));
        assert_eq!(mean_and_spread(&[8.0]), (8.0, None));
    }
}
