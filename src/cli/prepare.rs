//! `emberline prepare`

use std::path::PathBuf;
use std::time::Instant;

use clap::{Arg, Args, ValueHint};
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use serde_json::json;

use super::bars::Bars;
use super::input::TextFile;
use super::loading::{self, LoadFlags, ModelName};
use super::output::{self, Table};
use super::verdict::Verdict;
use super::{Failure, Outcome, report, values};
use crate::engine::fetch;
use crate::format::block::Format;
use crate::format::locate::Needs;
use crate::plan::Options;
use crate::tools::destination::is_same_file;
use crate::tools::prepare::{self, DOWN_FORMATS, Request, Step, Storage};

const EXAMPLES: &str = "\
The profile loads a layer at a time. The finished file is then loaded whole, to measure what skipping costs.

Examples:
  emberline prepare model.gguf -o model.prepared.gguf
  emberline prepare model.powerinfer.gguf -o model.prepared.gguf --refit --text notes.txt --report report.html";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(mut_arg("context", |it| it.help("The tokens in each passage of the text [default: 512]")))]
#[command(mut_args(hide_if_it_steers_skipping))]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// The prepared file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// The text to profile on, in UTF-8 or UTF-16, or - for standard input [default: a mix of prose, code, numbers
    /// and chat]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    text: Option<TextFile>,

    /// The most tokens of it to use [default: 8192, or up to 65536 to train predictors]
    #[arg(long, value_name = "N", value_parser = values::count::<256>)]
    tokens: Option<usize>,

    /// Replace the model's own predictors
    #[arg(long)]
    refit: bool,

    /// Also write the findings as a web page, with charts
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// How `down` is stored by neuron: q4_0, q5_0, q6_k or q8_0 [default: chosen to lose little]
    #[arg(long, value_name = "TYPE", value_parser = down_format)]
    down_type: Option<Format>,

    #[command(flatten)]
    load: LoadFlags,
}

/// Hides from the help the flags that `prepare` refuses. They are still parsed, so that the refusal can say when to give them.
fn hide_if_it_steers_skipping(flag: Arg) -> Arg {
    let steers_skipping = ["exact", "threshold", "adaptive_threshold", "fetch"].contains(&flag.get_id().as_str());
    flag.hide(steers_skipping)
}

fn down_format(text: &str) -> Result<Format, String> {
    let found = DOWN_FORMATS.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(text));
    found.ok_or_else(|| "give q4_0, q5_0, q6_k or q8_0".into())
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let (name, bars) = (self.model.required()?, Bars::default());
        if self.load.steers_skipping() {
            return Err(Failure::Usage(
                "a prepared file suits any --exact, --fetch or threshold: give them when it is run".into(),
            ));
        }
        let text = self.text.as_ref().map(TextFile::read).transpose()?;
        let text_path = self.text.as_ref().and_then(TextFile::path);
        let files: Vec<_> =
            [Some(self.output.as_path()), self.report.as_deref(), text_path].into_iter().flatten().collect();
        for (index, file) in files.iter().enumerate() {
            if files[..index].iter().any(|other| is_same_file(file, other)) {
                let file = file.display();
                return Err(Failure::Usage(format!("{file} is named twice: give -o, --report and --text a file each")));
            }
        }
        let request = Request {
            name: name.display().to_string(),
            model: &fetch(name, Needs::Everything, &bars.on_progress())?,
            output: &self.output,
            page: self.report.as_deref(),
            quantisation: self.load.quant,
            text: text.as_deref(),
            tokens: self.tokens,
            refit: self.refit,
            down_format: self.down_type,
            options: Options { context: self.load.given_context(), ..self.load.options(1) },
        };
        let start = Instant::now();
        let outcome = prepare::prepare(&request, &|step| match step {
            Step::Started { plan, tokens } => {
                output::say(format_args!("{}: profiling {} tokens", plan.device, HumanCount(tokens as u64)));
                loading::say_notes(plan);
            }
            Step::Layers { done, total } => bars.steps("preparing", "layers", done, total),
            Step::Trials { done, total } => bars.steps("measuring the cost of skipping", "trials", done, total),
        })?;
        let (size, time) = (HumanBytes(outcome.file_bytes), HumanDuration(start.elapsed()));
        output::say(format_args!("wrote {} ({size}) in {time}", self.output.display()));
        let verdict = Verdict::of(request.model, &self.output, &self.load);
        if json {
            let mut fields = json!(outcome);
            fields["verdict"] = json!(verdict);
            return output::print_json(&fields);
        }
        report::print(&outcome.report)?;
        output::print("\n")?;
        table(&outcome).print("")?;
        output::print(&format!("\n{}\n", verdict.in_words()))
    }
}

fn table(outcome: &prepare::Outcome) -> Table {
    let sum = |value: fn(&Storage) -> f64| outcome.storage.iter().map(value).sum::<f64>();
    let [original, prepared] = [sum(|it| it.original_bytes as f64), sum(|it| it.prepared_bytes as f64)];
    let [clustered, by_heat] = [sum(|it| it.clusters_touched.clustered), sum(|it| it.clusters_touched.by_heat)]
        .map(|sum| output::percent(sum / outcome.storage.len() as f64));
    let mut table = Table::default();
    table.row("neurons", format!("{} (original: {})", HumanBytes(prepared as u64), HumanBytes(original as u64)));
    table.row("clusters a token touches", format!("{clustered} (by heat alone: {by_heat})"));
    table
}
