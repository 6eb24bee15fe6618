//! `emberline check`

use std::env::consts::{ARCH, OS};

use clap::Args;

use super::output::{self, Table};
use super::{Failure, Outcome};
use crate::cpu::simd_name;
use crate::engine::check::{Report, Speeds, check};
use crate::gpu::check::{Finding, Measure};
use crate::plan::{DeviceChoice, Rates};

const EXAMPLES: &str = "\
It needs no model, and about 1 GiB each of VRAM and RAM. The exit status is 1 if any check fails.

Examples:
  emberline check
  emberline check --device 1 --only Q4_K --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Arguments {
    /// auto, or an adapter's index or name from `emberline devices`
    #[arg(long, default_value = "auto", value_parser = |text: &str| text.parse::<DeviceChoice>())]
    device: DeviceChoice,

    /// Run only the checks whose names hold this text
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let report = check(&self.device, self.only.as_deref().unwrap_or_default(), &|it| output::say(line(it)))?;
        if json { output::print_json(&report) } else { print_for_a_bug_report(&report) }?;
        match report.failed {
            0 => Ok(()),
            failed => Err(Failure::Other(format!("{failed} of the checks failed: please report it, with this output"))),
        }
    }
}

fn line(Finding { name, passed, measure, problem }: &Finding) -> String {
    let Measure { error, allowed, seconds, bytes_per_second } = *measure;
    let speed =
        seconds.zip(bytes_per_second).map(|(it, rate)| format!(", {:.1} µs, {}", it * 1e6, output::bandwidth(rate)));
    let result = match problem {
        Some(problem) => problem.clone(),
        None if error.is_nan() => "a wrong result".into(),
        None => format!("error {error:.1e} of {allowed:.0e}{}", speed.unwrap_or_default()),
    };
    format!("{:6} {name:56} {result}", if *passed { "ok" } else { "FAILED" })
}

fn lanes(Rates { vram, staged, cpu, round_trip, direct, .. }: Rates) -> String {
    let [vram, staged, cpu] = [vram, staged, cpu].map(output::bandwidth);
    let direct = direct.map_or("unavailable, so staged stood in".into(), |direct| output::bandwidth(direct.alone));
    format!("VRAM {vram}, staged {staged}, cpu {cpu}, direct {direct}; round trip {:.0} µs", round_trip * 1e6)
}

fn decode_speed(speeds: Speeds) -> String {
    let share = speeds.bandwidth_share.map(|share| format!(", {} of VRAM's speed", output::percent(share)));
    let (tokens, bytes) = (speeds.decode_tokens_per_second, speeds.decode_bytes_per_second);
    format!("{}, {}{}", output::speed(tokens), output::bandwidth(bytes), share.unwrap_or_default())
}

fn prompt_speed(speeds: Speeds) -> String {
    let (tokens, operations) = (speeds.prompt_tokens_per_second, speeds.prompt_operations_per_second);
    format!("{}, {:.2} TFLOP/s", output::speed(tokens), operations / 1e12)
}

fn print_for_a_bug_report(report: &Report) -> Outcome {
    let Report { device, backend, driver, reference, passed, failed, findings, speeds, tuning, rates } = report;
    let mut table = Table::default();
    table.row("emberline", format!("{} on {OS}, {ARCH} with {}", env!("CARGO_PKG_VERSION"), simd_name()));
    table.row("device", format!("{device} ({backend}, {driver})"));
    table.row("kernels", serde_json::json!(tuning));
    table.row_if("lanes", rates.map(lanes));
    table.row_if("decode", speeds.map(decode_speed));
    table.row_if("prompt", speeds.map(prompt_speed));
    table.row("stored values", reference);
    table.row("result", format!("{passed} passed, {failed} failed"));
    output::print("```\n")?;
    table.print("")?;
    let notable = findings.iter().filter(|it| !it.passed || it.measure.seconds.is_some());
    output::print(&(notable.map(|it| line(it) + "\n").collect::<String>() + "```\n"))
}
