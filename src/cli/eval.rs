//! `emberline eval`

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use indicatif::HumanBytes;

use super::bars::Bars;
use super::input::{self, TextFile};
use super::loading::{self, LoadFlags, ModelName};
use super::output::{self, Table};
use super::{Failure, Outcome, tasks, values};
use crate::Result;
use crate::engine::{Engine, Evaluator, ModelFiles};
use crate::model::{Quantisation, Weights};
use crate::plan::{Capture, Options, SideBySide};
use crate::tools::{Chunks, kl, perplexity};

const PERPLEXITY_EXAMPLES: &str = "\
The text is cut into chunks of -c tokens, and the second half of each is scored.

Example:
  emberline eval perplexity model.gguf -f wiki.test.raw -c 512 --chunks 20";

const KL_EXAMPLES: &str = "\
The text is cut into chunks of -c tokens, and the second half of each is scored.

Examples:
  emberline eval kl model.powerinfer.gguf -f wiki.test.raw -c 512 --chunks 4 --threshold 0.3
  emberline eval kl model.Q4_0.gguf --against model.Q8_0.gguf -f wiki.test.raw -c 512 --chunks 4";

#[derive(Subcommand)]
pub(super) enum Command {
    /// How well the model predicts a text, by llama.cpp's method
    #[command(after_help = PERPLEXITY_EXAMPLES, allow_negative_numbers = true)]
    Perplexity {
        /// Chunks to decode at once; the cache holds them all
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = values::parallel)]
        parallel: usize,

        #[command(flatten)]
        arguments: Arguments,
    },

    /// How far the predictions are from an exact run's, and the traffic that this saves
    #[command(after_help = KL_EXAMPLES, allow_negative_numbers = true)]
    Kl {
        /// Take the exact run from this model, such as a less quantised file
        #[arg(long, value_name = "MODEL")]
        against: Option<PathBuf>,

        #[command(flatten)]
        arguments: Arguments,
    },

    #[command(flatten)]
    Task(tasks::Command),
}

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// The text to score, in UTF-8 or UTF-16, or - for standard input
    #[arg(short, long, value_hint = ValueHint::FilePath)]
    file: TextFile,

    /// The most chunks to score [default: all]
    #[arg(long, value_name = "N", value_parser = values::count::<1>)]
    chunks: Option<usize>,

    #[command(flatten)]
    load: LoadFlags,
}

impl Command {
    pub(super) fn run(self, json: bool) -> Outcome {
        match self {
            Self::Perplexity { parallel, arguments } => arguments.perplexity(parallel, json),
            Self::Kl { against, arguments } => arguments.kl(against, json),
            Self::Task(command) => command.run(json),
        }
    }
}

impl Arguments {
    fn prepare(&self, bars: &Bars) -> Outcome<(ModelFiles, Chunks, Options)> {
        let name = self.model.required()?;
        let text = input::drop_last_newline(self.file.read()?);
        let files = ModelFiles::open(name, self.load.quant, &bars.on_progress())?;
        let size = self.load.context(&files.weights.config);
        if size < Chunks::MIN_SIZE {
            return Err(Failure::Usage(format!("-c is {size}, but a chunk needs {} tokens", Chunks::MIN_SIZE)));
        }
        let chunks = Chunks::cut(&files.text.tokenizer, &text, size, self.chunks)
            .map_err(|error| Failure::in_file(self.file.name(), error))?;
        if let Some(asked) = self.chunks.filter(|&asked| asked > chunks.count()) {
            output::say(format_args!("note: the text fills only {} of the {asked} chunks", chunks.count()));
        }
        Ok((files, chunks, self.load.options(size)))
    }

    fn perplexity(&self, parallel: usize, json: bool) -> Outcome {
        let bars = Bars::default();
        let (files, chunks, options) = self.prepare(&bars)?;
        let side_by_side = SideBySide { sequences: parallel.min(chunks.count()), tokens: chunks.size() };
        let options = Options { side_by_side, ..options };
        let mut evaluator = Evaluator::new(loading::load(&files.name, files.weights, &options, &bars)?);
        let report =
            perplexity::measure(&mut evaluator, &chunks, parallel, &|done, total| bars.tokens("scoring", done, total))?;
        if json {
            return output::print_json(&report);
        }
        let mut table = Table::default();
        table.row("perplexity", format!("{:.4}", report.perplexity));
        table.row("chunks", report.chunks);
        table.row("scored tokens", report.scored_tokens);
        table.print("")
    }

    fn kl(&self, against: Option<PathBuf>, json: bool) -> Outcome {
        let bars = Bars::default();
        let on_tokens = |done, total| bars.tokens("scoring", done, total);
        let (files, chunks, options) = self.prepare(&bars)?;
        let options = Options { capture: Some(Capture::Energy), ..options };
        let report = if let Some(name) = against {
            let exact = ModelFiles::open(&name, Quantisation::None, &bars.on_progress())?;
            kl::check_comparable(&files, &exact, &chunks)?;
            // A flag that does not suit the model under test must not wait for the whole of the other's turn.
            Engine::plan(&files.weights, &options)?;
            let exact_options = Options { exact: true, threshold: None, fetch: None, capture: None, ..options.clone() };
            let vocabulary = files.weights.config.vocab_size;
            let (tested, exact) = (
                loader(files.name, files.weights, options, &bars),
                loader(exact.name, exact.weights, exact_options, &bars),
            );
            kl::measure_against(tested, exact, vocabulary, &chunks, &on_tokens)?
        } else {
            kl::measure(
                &mut Evaluator::new(loading::load(&files.name, files.weights, &options, &bars)?),
                options.exact,
                &chunks,
                &on_tokens,
            )?
        };
        if json { output::print_json(&report) } else { kl_table(&report).print("") }
    }
}

/// Loads a model as often as it is asked to, and shows its plan the first time.
fn loader(name: String, weights: Weights, options: Options, bars: &Bars) -> impl FnMut() -> Result<Evaluator> {
    let mut shown = false;
    move || {
        let engine = if std::mem::replace(&mut shown, true) {
            loading::load_silently(weights.clone(), &options, bars)?
        } else {
            loading::load(&name, weights.clone(), &options, bars)?
        };
        Ok(Evaluator::new(engine))
    }
}

fn kl_table(report: &kl::Report) -> Table {
    let [cold, exact_cold] =
        [report.cold_bytes_per_token, report.exact_cold_bytes_per_token].map(|bytes| HumanBytes(bytes as u64));
    let mut table = Table::default();
    table.row("KL divergence", format!("{:.6}", report.kl));
    table.row("same top token", output::percent(report.top1));
    table.row("perplexity", format!("{:.4} (exact: {:.4})", report.perplexity, report.exact_perplexity));
    table.row("neurons picked", output::percent(report.picked));
    table.row_if("energy kept", report.energy_kept.map(output::percent));
    table.row("cold bytes a token", format!("{cold} (exact: {exact_cold})"));
    table.row("chunks", report.chunks);
    table.row("scored tokens", report.scored_tokens);
    table
}
