//! `emberline run`

use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use clap::{Args, ValueHint};

use super::bars::Bars;
use super::input::{self, TextFile, TextSource};
use super::loading::{LoadFlags, ModelName};
use super::replying::{Opened, ReplyFlags, Transcript};
use super::{Failure, Outcome, batch, output, values};
use crate::text::Message;

const EXAMPLES: &str = "\
With no MODEL, smollm2-360m is downloaded and used. With no -f, piped input is added to the prompt, after
a blank line.

Examples:
  emberline run -p \"Why is the sky blue?\"
  emberline run qwen3:8b \"Why is the sky blue?\"
  emberline run model.gguf --batch questions.jsonl > answers.jsonl
  git diff | emberline run smollm2-1.7b -p \"Describe this change.\"
  emberline run -p \"Summarise this.\" -f notes.txt
  emberline run -p \"Name three planets.\" --json-schema '{\"type\": \"array\", \"items\": {\"type\": \"string\"}}'
  emberline run model.gguf --vram-budget 8GiB --raw -p \"Once upon a time\" -n 100 --temp 0";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
// After -m, the first argument is the prompt.
#[command(mut_arg("model", |model| model.conflicts_with(Resettable::<clap::Id>::Reset)))]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// The prompt, as with -p
    #[arg(value_name = "TEXT", conflicts_with = "prompt")]
    words: Option<String>,

    #[command(flatten)]
    text: TextSource,

    /// Answer each line of this file, or of standard input for -: a prompt or a conversation in JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with_all = ["words", "prompt", "file"])]
    batch: Option<TextFile>,

    /// The most lines of a batch that are answered at once [default: 32]
    #[arg(long, value_name = "N", value_parser = values::parallel, requires = "batch")]
    parallel: Option<usize>,

    /// Write nothing to standard error but errors
    #[arg(short, long)]
    quiet: bool,

    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "TemplateFlags"])]
    raw: bool,

    /// Instructions that come before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Hold the reply to a JSON Schema: the schema itself, or a file that holds it
    #[arg(short, long, value_name = "SCHEMA", visible_alias = "json-schema-file")]
    json_schema: Option<PathBuf>,

    #[command(flatten)]
    reply: ReplyFlags,

    #[command(flatten)]
    load: LoadFlags,
}

impl Arguments {
    pub(super) fn run(mut self, json: bool) -> Outcome {
        if let Some(words) = self.model.take_spare_argument() {
            if self.words.is_some() || self.text.has_prompt() || self.batch.is_some() {
                return Err(Failure::Usage("give the model once, and the prompt once".into()));
            }
            let not_utf8 = |_| Failure::Usage("the prompt is not UTF-8".into());
            self.words = Some(words.into_os_string().into_string().map_err(not_utf8)?);
        }
        self.load.replies = self.parallel;
        if self.quiet {
            output::be_quiet();
        }
        let schema = self.json_schema.as_deref().map(read_schema).transpose()?;
        let bars = Bars::default();
        let open = || -> Outcome<Opened> {
            let mut opened = Opened::new(&self.model, &self.reply, &self.load, &bars)?;
            opened.options.json_schema = schema;
            Ok(opened)
        };
        let system = self.system.iter().map(Message::system);
        if let Some(file) = &self.batch {
            let lines = batch::read(file)?;
            let settings =
                batch::Settings { system: system.collect(), raw: self.raw, parallel: self.parallel.unwrap_or(32) };
            return batch::answer(&lines, open()?, &settings, &self.load, &bars);
        }

        let request = self.text.after(self.words.clone()).read_prompt()?;
        let opened = open()?;
        let messages: Vec<_> = system.chain([Message::user(request)]).collect();
        let (prompt, options) = (opened.prompt(&messages, self.raw)?, opened.options.clone());
        let model = opened.load(&self.load, prompt.tokens.len(), &bars, bars.on_progress())?;
        let mut session = model.session()?;
        let (transcript, ending) = Transcript::of(session.reply(prompt, &options)?, &bars, json)?;
        transcript.report(ending?, &session, &options, model.plan().context, json)
    }
}

fn read_schema(given: &Path) -> Outcome<String> {
    match given.to_str().filter(|text| text.trim_start().starts_with('{')) {
        Some(schema) => Ok(schema.into()),
        None => input::read_prompt_file(given),
    }
}
