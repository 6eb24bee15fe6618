//! `emberline run`

use std::path::Path;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use super::bars::Bars;
use super::input::{self, TextSource};
use super::loading::{self, LoadFlags, ModelName};
use super::template::TemplateFlags;
use super::values::{self, OrNone};
use super::{Failure, Outcome, output};
use crate::engine::{Event, FinishReason, Model, ModelFiles, Prompt, ReplyOptions, Statistics};
use crate::format::locate::DEFAULT_MODEL;
use crate::text::{Message, Sampling, TemplateOptions, TextModel};

const EXAMPLES: &str = "\
With no MODEL, smollm2-360m is downloaded and used. Piped input is added to the prompt, after a blank line.

Examples:
  emberline run -p \"Why is the sky blue?\"
  git diff | emberline run smollm2-1.7b -p \"Describe this change.\"
  emberline run model.gguf --vram-budget 8GiB --raw -p \"Once upon a time\" -n 100 --temp 0";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    #[command(flatten)]
    text: TextSource,

    /// The most tokens to write; -1 is to the end of the reply
    #[arg(short = 'n', long = "n-predict", value_name = "N", default_value = "-1")]
    #[arg(value_parser = values::or_none::<usize>)]
    max_tokens: OrNone<usize>,

    /// End the reply where this text would start; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,

    /// Never end the turn: write until -n, a stop string or the end of the context
    #[arg(long)]
    ignore_eos: bool,

    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "TemplateFlags"])]
    raw: bool,

    #[command(flatten)]
    chat: ChatFlags,

    #[command(flatten)]
    sampling: SamplingFlags,

    #[command(flatten)]
    load: LoadFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Chat template")]
struct ChatFlags {
    /// Instructions that come before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    template: TemplateFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (the model's own settings come before these defaults)")]
struct SamplingFlags {
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, value_name = "X", value_parser = values::not_negative)]
    temp: Option<f32>,

    /// Keep this many of the likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "N", value_parser = values::count::<0>)]
    top_k: Option<usize>,

    /// Keep the fewest tokens whose probabilities add up to this [default: 0.95]
    #[arg(long, value_name = "SHARE", value_parser = values::share::<f32>)]
    top_p: Option<f32>,

    /// Drop tokens less likely than this share of the likeliest [default: 0.05]
    #[arg(long, value_name = "SHARE", value_parser = values::share::<f32>)]
    min_p: Option<f32>,

    /// Scale down the logits of the last 64 tokens by this [default: 1]
    #[arg(long, value_name = "X", value_parser = values::positive)]
    repeat_penalty: Option<f32>,

    /// Subtract this from the logits of the last 64 tokens [default: 0]
    #[arg(long, value_name = "X", value_parser = values::finite)]
    presence_penalty: Option<f32>,

    /// The same, for each time that a token is among them [default: 0]
    #[arg(long, value_name = "X", value_parser = values::finite)]
    frequency_penalty: Option<f32>,

    /// The same seed and flags give the same text; -1 is a fresh seed
    #[arg(short, long, value_name = "N", default_value = "-1", value_parser = values::or_none::<u64>)]
    seed: OrNone<u64>,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let request = self.read_request()?;
        let bars = Bars::default();
        let name = self.model.given().unwrap_or(Path::new(DEFAULT_MODEL));
        let ModelFiles { weights, text } = ModelFiles::open(name, self.load.quant, &bars.on_progress())?;
        let context = self.load.context(&weights.description);
        input::check_length(&request, &text.tokenizer, context)?;
        let prompt =
            if self.raw { Prompt::raw(&text.tokenizer, &request)? } else { self.chat.prompt(&text, request)? };
        prompt.check(context)?;

        let network = loading::load(weights, &self.load.options(context), &bars)?;
        let model = Model::new(network, text, bars.on_progress(), None);
        let options = ReplyOptions {
            max_tokens: self.max_tokens.0,
            sampling: Some(self.sampling.over(model.sampling())),
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            cancel: None,
        };
        let mut session = model.session()?;
        let (mut reply, mut ending) = (String::new(), None);
        let streamed = session.reply(&prompt, &options)?.try_for_each(|event| -> Outcome {
            bars.clear();
            match event? {
                Event::Text(piece) if json => reply += &piece,
                Event::Text(piece) => output::print(&piece).map(|()| reply += &piece)?,
                Event::Done { reason, statistics } => ending = Some((reason, statistics)),
            }
            Ok(())
        });
        // An error's message must start on a line of its own too.
        if !json && !reply.is_empty() && !reply.ends_with('\n') {
            output::print("\n")?;
        }
        let Some((reason, statistics)) = ending else { return streamed };

        if json {
            let (prompt_tokens, tokens) = session.tokens().split_at(statistics.prompt_tokens);
            output::print_json(&json!({
                "text": reply,
                "tokens": tokens,
                "prompt_tokens": prompt_tokens,
                "finish_reason": reason.to_string(),
            }))?;
        }
        if reason == FinishReason::Length && options.max_tokens != Some(statistics.reply_tokens) {
            output::say(format_args!("note: the reply was cut short by the context of {context}: enlarge it with -c"));
        }
        output::say(speeds(&statistics));
        Ok(())
    }

    fn read_request(&self) -> Outcome<String> {
        let file = self.text.file.as_deref().map(input::read_prompt_file).transpose()?;
        let given = self.text.prompt.clone().or(file.map(input::drop_last_newline));
        match (given, input::read_prompt_pipe()?.map(input::drop_last_newline)) {
            (Some(given), Some(piped)) if !given.is_empty() => Ok(format!("{given}\n\n{piped}")),
            (_, Some(text)) | (Some(text), None) => Ok(text),
            (None, None) => Err(TextSource::missing()),
        }
    }
}

impl ChatFlags {
    fn prompt(&self, text: &TextModel, request: String) -> Outcome<Prompt> {
        let options = TemplateOptions { variables: self.template.variables(), tools: None };
        let Some(template) = &self.template.template(text)? else {
            if self.system.is_some() || !options.variables.is_empty() {
                let message = "the model has no chat template: give one with --chat-template-file, \
                               or leave out --system, --think and --template-var";
                return Err(Failure::Other(message.into()));
            }
            return Ok(Prompt::raw(&text.tokenizer, &request)?);
        };
        let messages: Vec<_> = self.system.iter().map(Message::system).chain([Message::user(request)]).collect();
        Ok(Prompt::chat(&text.tokenizer, template, &messages, &options)?)
    }
}

impl SamplingFlags {
    fn over(&self, own: Sampling) -> Sampling {
        Sampling {
            temperature: self.temp.unwrap_or(own.temperature),
            top_k: self.top_k.unwrap_or(own.top_k),
            top_p: self.top_p.unwrap_or(own.top_p),
            min_p: self.min_p.unwrap_or(own.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(own.repeat_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(own.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(own.frequency_penalty),
            seed: self.seed.0,
        }
    }
}

fn speeds(statistics: &Statistics) -> String {
    let speed = |tokens: usize, time: Duration| match time {
        Duration::ZERO => String::new(),
        _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
    };
    let &Statistics { prompt_tokens, cached_tokens, reply_tokens, prompt_time, decode_time } = statistics;
    let reading = speed(prompt_tokens - cached_tokens, prompt_time);
    // The first token comes with the prompt.
    let writing = speed(reply_tokens.saturating_sub(1), decode_time);
    format!("prompt: {prompt_tokens} tokens{reading}; reply: {reply_tokens} tokens{writing}")
}
