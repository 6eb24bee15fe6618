//! `emberline bench`

use std::time::Instant;

use clap::{Args, ValueHint};
use indicatif::HumanBytes;
use serde::Serialize;

use super::bars::Bars;
use super::input::TextFile;
use super::loading::{self, LoadFlags, ModelName};
use super::output::{self, Table};
use super::{Failure, Outcome, values};
use crate::engine::{Evaluator, ModelFiles};
use crate::plan::SideBySide;
use crate::runner::Profile;
use crate::tools::bench::{self, BenchText, Report, Workload};

const EXAMPLES: &str = "\
The context grows to hold --depth and the longer test, and the cache to hold that for each sequence.

Examples:
  emberline bench model.gguf
  emberline bench model.gguf --vram-budget 22GiB --prompt-tokens 0 -n 64 --depth 2048 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// The text to run along, repeated if it is too short, or - for standard input [default: a mix of prose, code and
    /// arithmetic]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    text: Option<TextFile>,

    /// Tokens in the timed prompt; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = values::count::<0>)]
    prompt_tokens: usize,

    /// Tokens to decode one at a time; 0 skips them
    #[arg(short = 'n', long = "n-gen", value_name = "N", default_value_t = 128, value_parser = values::count::<0>)]
    decode_tokens: usize,

    /// Sequences to decode at once, each along its own part of the text; the speed is their sum
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = values::parallel)]
    parallel: usize,

    /// Tokens in the cache when each test starts
    #[arg(short, long, value_name = "N", default_value_t = 0, value_parser = values::count::<0>)]
    depth: usize,

    /// Times to run each test, after a warm-up
    #[arg(short, long = "repetitions", value_name = "N", default_value_t = 3, value_parser = values::count::<1>)]
    repeats: usize,

    /// Run each test once more, and show the time of each GPU kernel
    #[arg(long)]
    profile: bool,

    #[command(flatten)]
    load: LoadFlags,
}

#[derive(Serialize)]
struct Results<'a> {
    device: &'a str,
    load_seconds: f64,
    #[serde(flatten)]
    work: Workload,
    #[serde(flatten)]
    report: Report,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let &Self { prompt_tokens, decode_tokens, parallel, depth, repeats, profile, .. } = self;
        if prompt_tokens == 0 && decode_tokens == 0 {
            return Err(Failure::Usage("there is nothing to time: set --prompt-tokens or -n above 0".into()));
        }
        let work = Workload { prompt_tokens, decode_tokens, parallel, depth, repeats, profile };
        let name = self.model.required()?;
        let own_text = self.text.as_ref().map(TextFile::read).transpose()?;
        let bars = Bars::default();
        let ModelFiles { name: shown_name, weights, text, .. } =
            ModelFiles::open(name, self.load.quant, &bars.on_progress())?;
        let bench_text = BenchText::new(&text.tokenizer, own_text.as_deref().unwrap_or(bench::DEFAULT_TEXT))
            .map_err(|error| Failure::in_file(self.text.as_ref().map_or(name, TextFile::name), error))?;

        let mut options = self.load.options(self.load.context(&weights.config).max(work.context()));
        options.side_by_side = SideBySide { sequences: parallel, tokens: work.context() };
        let start = Instant::now();
        let mut evaluator = Evaluator::new(loading::load(&shown_name, weights, &options, &bars)?);
        let load_seconds = start.elapsed().as_secs_f64();
        let report =
            bench::measure(&mut evaluator, &bench_text, work, &|done, total| bars.tokens("timing", done, total))?;
        let results = Results { device: &evaluator.summary().device, load_seconds, work, report };
        if json {
            return output::print_json(&results);
        }
        results.table().print("")?;
        print_profile("prompt", results.report.prompt_profile.as_ref(), 1)?;
        print_profile("decoded token", results.report.decode_profile.as_ref(), decode_tokens * parallel)
    }
}

impl Results<'_> {
    fn table(&self) -> Table {
        let Self { work, report, .. } = self;
        let speed = |mean: Option<f64>, spread: Option<f64>, tokens: String| {
            let spread = spread.map(|spread| format!(" ± {spread:.2}")).unwrap_or_default();
            mean.map(|mean| format!("{mean:.2}{spread} tokens/s ({tokens} tokens at depth {})", work.depth))
        };
        let plain_read = report.read_bytes_per_second.zip(report.bandwidth_share).map(|(read, share)| {
            format!("{}, of which decoding reaches {}", output::bandwidth(read), output::percent(share))
        });
        let decoded = match work.parallel {
            1 => work.decode_tokens.to_string(),
            parallel => format!("{parallel} × {}", work.decode_tokens),
        };
        let mut table = Table::default();
        table.row("device", self.device);
        table.row("load", format!("{:.2} s", self.load_seconds));
        table.row_if(
            "prompt",
            speed(report.prompt_tokens_per_second, report.prompt_spread, work.prompt_tokens.to_string()),
        );
        table.row_if("decode", speed(report.decode_tokens_per_second, report.decode_spread, decoded));
        table.row_if("weights read", report.weight_bytes_per_second.map(output::bandwidth));
        table.row_if("plain read", plain_read);
        table.row_if("neurons picked", report.picked.map(output::percent));
        table.row_if("experts found in VRAM", report.expert_hit_rate.map(output::percent));
        table.row_if("hot bytes a token", report.hot_bytes_per_token.map(|bytes| HumanBytes(bytes as u64)));
        table.row_if("cold bytes a token", report.cold_bytes_per_token.map(|bytes| HumanBytes(bytes as u64)));
        for (lane, &bytes) in &report.lane_bytes_per_token {
            table.row(format!("  {lane}"), HumanBytes(bytes as u64));
        }
        let disk = report.disk_bytes_per_token.zip(report.disk_reads_per_token);
        table.row_if("found in RAM, not on disk", report.ram_hit_rate.map(output::percent));
        table.row_if(
            "disk bytes a token",
            disk.map(|(bytes, reads)| format!("{} in {reads:.0} reads", HumanBytes(bytes as u64))),
        );
        let floor = report.floor_seconds_per_token.zip(report.floor_share).map(|(seconds, share)| {
            format!("{:.2} ms a token at the lanes' speed, {} of its time", seconds * 1e3, output::percent(share))
        });
        table.row_if("floor", floor);
        table.row("peak VRAM", HumanBytes(report.vram_peak_bytes));
        table
    }
}

/// `profile` covers `passes` of the thing that is named.
fn print_profile(name: &str, profile: Option<&Profile>, passes: usize) -> Outcome {
    let Some(Profile { kernels, host }) = profile else { return Ok(()) };
    let time = |seconds: f64| format!("{:12.1} µs", seconds * 1e6 / passes as f64);
    let mut table = Table::default();
    for kernel in kernels {
        let reads_weights = kernel.weight_bytes > 0 && kernel.seconds > 0.0;
        let speed =
            reads_weights.then(|| format!(", {}", output::bandwidth(kernel.weight_bytes as f64 / kernel.seconds)));
        let calls = kernel.calls / passes as u64;
        table.row(kernel.name, format!("{} in {calls} calls{}", time(kernel.seconds), speed.unwrap_or_default()));
    }
    table.row("host: cpu lane", time(host.cpu_lane));
    table.row("host: staging", time(host.staging));
    table.row("host: submitting", time(host.submitting));
    table.row("host: waiting for layers", time(host.waiting_for_layers));
    table.row("host: waiting for logits", time(host.waiting_for_logits));
    output::print(&format!("\nfor each {name}\n"))?;
    table.print("  ")
}
