//! What `run`, `chat` and `serve` share: the flags of a reply, the model behind it, and how it is shown.

use std::path::Path;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};

use super::bars::Bars;
use super::drafting::DraftFlags;
use super::loading::{self, LoadFlags, ModelName};
use super::template::TemplateFlags;
use super::values::{self, OrNone};
use super::{Failure, Outcome, input, output};
use crate::engine::{CONTEXT_STEP, Growth, ModelFiles, OnProgress, Prompt};
use crate::model::Weights;
use crate::plan::{Guessing, Options, Summary};
use crate::text::TextModel;
use crate::{
    Error, Event, FinishReason, Message, Model, Reply, ReplyOptions, Result, Role, Sampling, Session, Statistics,
};

#[derive(Args)]
pub(super) struct ReplyFlags {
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

    #[command(flatten)]
    template: TemplateFlags,

    #[command(flatten)]
    sampling: SamplingFlags,

    #[command(flatten)]
    pub drafting: DraftFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (the model's own settings come before these defaults)")]
struct SamplingFlags {
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, visible_alias = "temperature", value_name = "X", value_parser = values::not_negative)]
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

/// A model before its weights are loaded, with the template and the options that the flags ask for.
pub(super) struct Opened {
    name: String,
    weights: Weights,
    guessing: Guessing,
    pub text: TextModel,
    /// No prompt can be longer. The budgets may hold less, unless it was given.
    pub longest_context: usize,
    pub options: ReplyOptions,
}

impl Opened {
    pub(super) fn new(name: &ModelName, flags: &ReplyFlags, load: &LoadFlags, bars: &Bars) -> Outcome<Self> {
        Self::at(name.or_default(), flags, load, bars)
    }

    pub(super) fn at(path: &Path, flags: &ReplyFlags, load: &LoadFlags, bars: &Bars) -> Outcome<Self> {
        let request = flags.drafting.request(load.quant, bars);
        let files = ModelFiles::named(path, &request.fetch(path)?, load.quant)?;
        let guessing = request.for_load(path, &files)?;
        let ModelFiles { name, weights, mut text, .. } = files;
        text.template = flags.template.template(&text)?;
        let mut options = ReplyOptions {
            max_tokens: flags.max_tokens.0,
            sampling: Some(flags.sampling.over(text.sampling.clone())),
            stop: flags.stop.clone(),
            ignore_eos: flags.ignore_eos,
            ..ReplyOptions::default()
        };
        options.template_variables = flags.template.variables();
        let grows = load.given_context().is_none();
        let longest_context = if grows { weights.config.max_context } else { load.context(&weights.config) };
        Ok(Self { name, longest_context, weights, guessing, text, options })
    }

    pub(super) fn prompt(&self, messages: &[Message], raw: bool) -> Outcome<Prompt> {
        make_prompt(&self.text, messages, raw, &self.options, self.longest_context)
    }

    /// Unless the context is given, it starts with room for a `first_prompt` of so many tokens, and grows as it is needed.
    pub(super) fn load(
        self,
        load: &LoadFlags,
        first_prompt: usize,
        bars: &Bars,
        on_prompt: OnProgress,
    ) -> Result<Model> {
        let Self { name, weights, guessing, text, longest_context, .. } = self;
        let start = load.context(&weights.config).max(first_prompt.next_multiple_of(CONTEXT_STEP)).min(longest_context);
        let options = Options { context_grows: start < longest_context, guessing, ..load.options(start) };
        let mut engine = loading::load_silently(weights.clone(), &options, bars)?;
        let speed = if output::is_quiet() { None } else { engine.expected_speed() };
        loading::say_loaded(&name, engine.summary(), speed);
        let growth = options.context_grows.then(|| Growth::new(&engine, weights.clone(), options, say_grown));
        if let Some(limit) = growth.as_ref().map(Growth::limit).filter(|&limit| limit < longest_context) {
            output::say(format_args!(
                "note: the memory holds a context of at most {limit} of the model's {longest_context} tokens"
            ));
        }
        Model::new(engine, growth, &weights, text, on_prompt)
    }
}

/// Renders `messages` through the model's template. If there is none, or `raw` is set, the prompt is the text of a
/// single user message.
pub(super) fn make_prompt(
    text: &TextModel,
    messages: &[Message],
    raw: bool,
    options: &ReplyOptions,
    longest_context: usize,
) -> Outcome<Prompt> {
    for message in messages {
        input::check_length(&message.content, &text.tokenizer, longest_context)?;
    }
    let prompt = match messages {
        _ if !raw && text.template.is_some() => Prompt::chat(text, messages, options)?,
        [Message { role: Role::User, content, .. }] if options.template_variables.is_empty() => {
            Prompt::raw(text, content, options)?
        }
        _ if raw => return Err(Failure::Other("--raw takes a prompt, and no conversation".into())),
        _ => {
            let message = "the model has no chat template: give one with --chat-template-file, \
                               or leave out --system, --think and --template-var";
            return Err(Failure::Other(message.into()));
        }
    };
    prompt.check(longest_context)?;
    Ok(prompt)
}

fn say_grown(summary: &Summary) {
    output::say(format_args!(
        "note: the context has grown: {}",
        loading::in_words(summary, summary.expected_tokens_per_second)
    ));
    loading::say_notes(summary);
}

type Ending = (FinishReason, Statistics);

/// As much of a reply as was written.
#[derive(Default)]
pub(super) struct Transcript {
    pub text: String,
    pub reasoning: String,
}

impl Transcript {
    /// Unless the result is to be `json`, streams the answer to standard output and any reasoning to standard error.
    pub(super) fn of(reply: Reply, bars: &Bars, json: bool) -> Outcome<(Self, Result<Ending>)> {
        let (mut transcript, mut ending, mut is_reasoning) = (Self::default(), Err(Error::Cancelled), false);
        for event in reply {
            bars.clear();
            let was_reasoning = std::mem::replace(&mut is_reasoning, matches!(event, Ok(Event::Reasoning(_))));
            if was_reasoning && !is_reasoning && !json {
                output::say("\n");
            }
            match event {
                Ok(Event::Text(piece)) if json => transcript.text += &piece,
                Ok(Event::Text(piece)) => output::print(&piece).map(|()| transcript.text += &piece)?,
                Ok(Event::Reasoning(piece)) => {
                    if !json {
                        output::murmur(&piece);
                    }
                    transcript.reasoning += &piece;
                }
                Ok(Event::ToolCall(_)) => unreachable!("no command offers tools"),
                Ok(Event::Done { reason, statistics }) => ending = Ok((reason, statistics)),
                Err(error) => ending = Err(error),
            }
        }
        // An error's message must start on a line of its own too.
        if !json && !transcript.text.is_empty() && !transcript.text.ends_with('\n') {
            output::print("\n")?;
        }
        Ok((transcript, ending))
    }

    /// What `--json` prints.
    pub(super) fn to_json(&self, (reason, statistics): Ending, session: &Session) -> Value {
        let (prompt_tokens, tokens) = session.tokens().split_at(statistics.prompt_tokens);
        json!({
            "text": self.text,
            "reasoning": self.reasoning,
            "tokens": tokens,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": statistics.cached_tokens,
            "finish_reason": reason.to_string(),
            "timings": statistics.timings(),
        })
    }

    pub(super) fn report(
        &self,
        (reason, statistics): Ending,
        session: &Session,
        options: &ReplyOptions,
        context: usize,
        json: bool,
    ) -> Outcome {
        if json {
            output::print_json(&self.to_json((reason, statistics), session))?;
        }
        if reason == FinishReason::Length && options.max_tokens != Some(statistics.reply_tokens) {
            output::say(format_args!("note: the reply was cut short by the context of {context}: enlarge it with -c"));
        } else if reason == FinishReason::Length && options.json_schema.is_some() {
            output::say("note: the JSON was cut short by -n");
        }
        output::say(statistics.summary());
        Ok(())
    }
}
