//! `emberline eval mmlu`, `gsm8k` and `humaneval`

use std::io::Write;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::bars::Bars;
use super::loading::{self, LoadFlags, ModelName};
use super::output::{self, Table};
use super::{Failure, Outcome, values};
use crate::engine::{Evaluator, ModelFiles, fetch};
use crate::format::locate::Needs;
use crate::text::Tokenizer;
use crate::tools::destination::{Destination, check_output, is_same_file};
use crate::tools::tasks::Accuracy;
use crate::tools::tasks::gsm8k::Gsm8k;
use crate::tools::tasks::humaneval::HumanEval;
use crate::tools::tasks::mmlu::Mmlu;

const MMLU_EXAMPLES: &str = "\
--data is the folder that holds dev/ and test/, or one subject's file in test/.

Example:
  emberline eval mmlu model.gguf --data mmlu/data --limit 570";

const GSM8K_EXAMPLES: &str = "\
--data is test.jsonl, or its folder.

Example:
  emberline eval gsm8k model.gguf --data grade_school_math/data --limit 100";

const HUMANEVAL_EXAMPLES: &str = "\
--data is HumanEval.jsonl.gz, or its folder. Emberline never runs the code: score it with the official harness, in a
sandbox.

Example:
  emberline eval humaneval model.gguf --data HumanEval.jsonl.gz -o samples.jsonl";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Accuracy on MMLU's multiple-choice questions, 5-shot
    #[command(after_help = MMLU_EXAMPLES, allow_negative_numbers = true)]
    Mmlu(Arguments),

    /// Accuracy on GSM8K's word problems, 8-shot
    #[command(after_help = GSM8K_EXAMPLES, allow_negative_numbers = true)]
    Gsm8k {
        /// The file whose first 8 rows are the examples [default: the training set beside the test set]
        #[arg(long, value_name = "FILE")]
        examples: Option<PathBuf>,

        /// The most tokens in a solution
        #[arg(short = 'n', long, value_name = "N", default_value_t = 256, value_parser = values::count::<1>)]
        n_predict: usize,

        #[command(flatten)]
        arguments: Arguments,
    },

    /// Write completions of HumanEval's functions, for the official harness to score
    #[command(after_help = HUMANEVAL_EXAMPLES, allow_negative_numbers = true)]
    Humaneval {
        /// The samples file to write
        #[arg(short, long, value_name = "SAMPLES")]
        output: PathBuf,

        /// The most tokens in a completion
        #[arg(short = 'n', long, value_name = "N", default_value_t = 512, value_parser = values::count::<1>)]
        n_predict: usize,

        #[command(flatten)]
        arguments: Arguments,
    },
}

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// The data set, as it is published
    #[arg(long, value_name = "PATH")]
    data: PathBuf,

    /// The most questions to ask [default: all]
    #[arg(long, value_name = "N", value_parser = values::count::<1>)]
    limit: Option<usize>,

    #[command(flatten)]
    load: LoadFlags,
}

impl Command {
    pub(super) fn run(self, json: bool) -> Outcome {
        let (Self::Mmlu(arguments) | Self::Gsm8k { arguments, .. } | Self::Humaneval { arguments, .. }) = &self;
        let (Arguments { model, data, limit, load }, bars) = (arguments, Bars::default());
        let (name, report) = (model.required()?, |done, total| bars.questions(done, total));
        // Called after the data is read, so that a fault in that does not wait for a long load.
        let load = || -> Outcome<(Evaluator, Tokenizer)> {
            let ModelFiles { name, weights, text, .. } = ModelFiles::open(name, load.quant, &bars.on_progress())?;
            let options = load.options(load.context(&weights.config));
            Ok((Evaluator::new(loading::load(&name, weights, &options, &bars)?), text.tokenizer))
        };
        match &self {
            Self::Mmlu(_) => {
                let (task, (mut evaluator, tokenizer)) = (Mmlu::read(data, *limit)?, load()?);
                print(&task.measure(&mut evaluator, &tokenizer, &report)?, json)
            }
            Self::Gsm8k { examples, n_predict, .. } => {
                let (task, (mut evaluator, tokenizer)) = (Gsm8k::read(data, examples.as_deref(), *limit)?, load()?);
                print(&task.measure(&mut evaluator, &tokenizer, *n_predict, &report)?, json)
            }
            Self::Humaneval { output: path, n_predict, .. } => {
                let task = HumanEval::read(data, *limit)?;
                if is_same_file(path, &task.file) {
                    return Err(Failure::Usage(format!("{} is an input: give -o another name", path.display())));
                }
                check_output(path, &fetch(name, Needs::Everything, &bars.on_progress())?)?;
                // Making the file first shows whether the result can be saved.
                let (mut draft, (mut evaluator, tokenizer)) = (Destination::create(path)?, load()?);
                let samples = task.complete(&mut evaluator, &tokenizer, *n_predict, &report)?;
                let lines: String = samples.iter().map(|sample| format!("{}\n", json!(sample))).collect();
                draft.file.write_all(lines.as_bytes()).map_err(|error| draft.error(error))?;
                draft.commit()?;
                if json {
                    return output::print_json(&json!({ "count": samples.len() }));
                }
                output::print(&format!("wrote {} completions to {}\n", samples.len(), path.display()))
            }
        }
    }
}

fn print(found: &Accuracy, json: bool) -> Outcome {
    if found.shortened > 0 {
        let Accuracy { shortened, count, .. } = found;
        output::say(format_args!("note: {shortened} of {count} questions had fewer examples, to fit the context (-c)"));
    }
    if json {
        return output::print_json(found);
    }
    let mut table = Table::default();
    table.row("accuracy", output::percent(found.accuracy));
    table.row_if("standard error", found.standard_error.map(output::percent));
    table.row("questions", found.count);
    table.print("")
}
