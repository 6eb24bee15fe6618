//! Turns a request into a prompt, and into what reads and holds its reply.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::built_in_tools::spell_out;
use super::chat_formats::{ReasoningSyntax, ReplyParser, Segment, Start, TemplateCalls, Toolset, reasoning_syntaxes};
use super::constraint::on_a_deep_stack;
use super::grammar::{Demand, Syntax};
use super::schema::{Schema, SchemaBudget};
use super::tools::Function;
use super::{ChatTemplate, Constraint, Message, Role, TemplateOptions, TextModel, Tool, ToolChoice};
use crate::{Error, Result};

/// A prefill is read in pieces about as long as tokens, so that none holds both the start and the end of a call.
const PREFILL_PIECE_BYTES: usize = 8;

/// The form that a reply must take.
pub(crate) struct ReplyForm<'a> {
    /// The JSON Schema of the answer, as JSON text.
    pub schema: Option<&'a str>,
    pub tools: &'a [Tool],
    pub choice: &'a ToolChoice,
    /// Whether the reply ends at its first call.
    pub single_call: bool,
}

pub(crate) struct Conversation<'a> {
    pub messages: &'a [Message],
    /// The template's extra variables.
    pub variables: Map<String, Value>,
    /// Whether the reply goes on from the last message, and is no new turn.
    pub continues: bool,
}

/// What reads one reply, and holds it to its form.
#[derive(Clone, Debug)]
pub(crate) struct ReplyReader {
    pub parser: ReplyParser,
    pub constraint: Option<Constraint>,
    /// Whether the reply ends at its first call.
    pub single_call: bool,
    /// Whether a space at the start of the reply is only the tokenizer's.
    pub drops_leading_space: bool,
    /// Whether a control token that is a marker is read as its spelling, and not passed over.
    pub reads_markers: bool,
}

impl ChatTemplate {
    /// The tokens of the prompt for the model's next turn.
    pub(crate) fn encode(
        &self,
        tokenizer: &super::Tokenizer,
        messages: &[Message],
        options: &TemplateOptions,
    ) -> Result<Vec<u32>> {
        self.encode_json(tokenizer, &self.messages_as_json(messages), options)
    }

    fn messages_as_json(&self, messages: &[Message]) -> Value {
        messages.iter().map(|message| message.to_json(self)).collect()
    }
}

/// The reasoning of a final message that has no text yet. It is what a reply continues.
fn unfinished_reasoning(message: &Message) -> Option<&str> {
    message.reasoning.as_deref().filter(|reasoning| !reasoning.is_empty() && message.content.is_empty())
}

impl TextModel {
    /// The tokens of a chat's prompt, and the reader of its reply.
    pub(crate) fn begin_chat(&self, conversation: Conversation, form: &ReplyForm) -> Result<(Vec<u32>, ReplyReader)> {
        let Some(template) = &self.template else {
            return Err(Error::Template("this model has none: give it one, or plain text to complete".into()));
        };
        let mut budget = SchemaBudget::default();
        let functions = Function::offered(form.tools, form.choice, &mut budget)?;
        let answer = form.schema.map(|text| Schema::of_answer(text, &mut budget)).transpose()?;

        let Conversation { messages, mut variables, continues } = conversation;
        template.translate(&mut variables);
        let calls = template.format().calls.unwrap_or(TemplateCalls::BUILT_IN);
        let spelt_out = spell_out(messages, &functions, calls);
        let messages = spelt_out.as_deref().unwrap_or(messages);
        let shows_tools = calls.shows_tools && !functions.is_empty();
        let tools = shows_tools.then(|| functions.iter().map(Function::to_json).collect());
        let options = TemplateOptions { variables, tools };
        let (prompt, literal) = if continues {
            self.render_unfinished(template, messages, options)?
        } else {
            let (mut prompt, literal) =
                template.render_masked(&self.tokenizer, &template.messages_as_json(messages), &options)?;
            if options.variables.get("add_generation_prompt").is_none_or(|adds| adds != false) {
                prompt.extend(calls.format.missing_header(&prompt));
            }
            (prompt, literal)
        };
        let tools = (!functions.is_empty()).then_some(Toolset { format: calls.format, functions });
        let tokens = self.tokenizer.encode_prompt(&prompt, &literal)?;

        let reasoning = self.reasoning_syntax(prompt.as_bytes());
        let prefill = match (messages.last().filter(|_| continues), reasoning) {
            (Some(last), Some(syntax)) if let Some(thought) = unfinished_reasoning(last) => {
                [syntax.open, thought].concat()
            }
            (Some(last), _) => last.content.clone(),
            (None, _) => String::new(),
        };
        let start = match reasoning {
            Some(syntax) if prefill.is_empty() && prompt.trim_end().ends_with(syntax.open) => Start::InReasoning,
            Some(syntax) if prefill.is_empty() && prompt.trim_end().ends_with(syntax.close) => Start::InAnswer,
            Some(_) => Start::MayReason,
            None => Start::InAnswer,
        };
        let is_one_call = tools.as_ref().is_some_and(|tools| tools.format.call_is_the_answer());
        let demand = Demand {
            answer: answer.as_ref(),
            choice: form.choice,
            single_call: form.single_call || is_one_call || matches!(form.choice, ToolChoice::Named(_)),
            leading_space: self.tokenizer.adds_leading_space(),
        };
        let mut reader = self.reader(&demand, reasoning, start, tools)?;
        reader.reads_markers = true;
        if !prefill.is_empty() {
            self.read_prefill(&mut reader, &prefill)?;
        }
        Ok((tokens, reader))
    }

    /// The reader of a reply that continues plain text.
    pub(crate) fn begin_completion(&self, form: &ReplyForm) -> Result<ReplyReader> {
        let mut budget = SchemaBudget::default();
        if !Function::offered(form.tools, form.choice, &mut budget)?.is_empty() {
            return Err(Error::InvalidInput("plain text has no place for tools: use a chat".into()));
        }
        let answer = form.schema.map(|text| Schema::of_answer(text, &mut budget)).transpose()?;
        let demand =
            Demand { answer: answer.as_ref(), choice: &ToolChoice::None, single_call: false, leading_space: false };
        self.reader(&demand, None, Start::InAnswer, None)
    }

    /// Renders `messages` up to the end of the last one's text, as [`ChatTemplate::render_masked`] would.
    fn render_unfinished(
        &self,
        template: &ChatTemplate,
        messages: &[Message],
        mut options: TemplateOptions,
    ) -> Result<(String, Vec<usize>)> {
        let mut messages = messages.to_vec();
        let Some(last) = messages.last_mut().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty())
        else {
            let fault = "to continue the final message, it must be the assistant's, and hold no tool call";
            return Err(Error::InvalidInput(fault.into()));
        };
        // A template may trim and wrap a text, so a mark at its end shows where to cut. Filters leave digits alone.
        let mark = format!("{:020}", rand::random::<u64>());
        let unfinished = match unfinished_reasoning(last) {
            Some(_) => last.reasoning.get_or_insert_default(),
            None => &mut last.content,
        };
        let prefill_bytes = unfinished.len();
        *unfinished += &mark;
        options.variables.insert("add_generation_prompt".into(), false.into());
        let messages = template.messages_as_json(&messages);
        let (mut prompt, mut literal) = template.render_masked(&self.tokenizer, &messages, &options)?;
        let Some(end) = prompt.rfind(&mark) else {
            return Err(Error::Template("it leaves out the final message, so that cannot be continued".into()));
        };
        prompt.truncate(end);
        // The text is read as the model's own, so the markers of reasoning and calls in it are tokens.
        let is_marker =
            |offset: usize| offset + prefill_bytes >= end && self.markers().begin(&prompt.as_bytes()[offset..]);
        literal.retain(|&offset| offset < end && !is_marker(offset));
        Ok((prompt, literal))
    }

    /// Whether the reply to `prompt` may hold reasoning.
    pub(crate) fn may_reason_after(&self, prompt: &[u32]) -> bool {
        // Enough for a marker that is spelt a byte at a time.
        const TAIL_TOKENS: usize = 64;
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        let tail: Vec<u8> = tail.iter().flat_map(|&token| self.marked_bytes(token)).copied().collect();
        self.reasoning_syntax(&tail).is_some_and(|syntax| !tail.trim_ascii_end().ends_with(syntax.close.as_bytes()))
    }

    fn reasoning_syntax(&self, prompt: &[u8]) -> Option<&'static ReasoningSyntax> {
        let has_token = |spelling| self.markers().spelt(spelling).is_some();
        let is_evident = |syntax: &&ReasoningSyntax| {
            prompt.trim_ascii_end().ends_with(syntax.open.as_bytes())
                || (syntax.is_told_by_vocabulary && has_token(syntax.open) && has_token(syntax.close))
        };
        let of_template = self.template.as_ref().and_then(|template| template.format().reasoning);
        of_template.or_else(|| reasoning_syntaxes().into_iter().find(is_evident))
    }

    fn reader(
        &self,
        demand: &Demand,
        reasoning: Option<&'static ReasoningSyntax>,
        start: Start,
        tools: Option<Toolset>,
    ) -> Result<ReplyReader> {
        let build = |tools: Option<Arc<Toolset>>| {
            let may_reason = start == Start::MayReason;
            let syntax = Syntax { markers: self.markers(), reasoning, may_reason, tools: tools.as_deref() };
            let grammar = demand.grammar(&syntax)?;
            let mut parser = ReplyParser::new(self.markers().clone(), reasoning, start, tools);
            if demand.answer.is_some() {
                parser.find_no_call_after_text();
            }
            let compile = |grammar| Constraint::new(self, grammar, demand.holds_the_answer(), parser.clone());
            let constraint = grammar.map(compile).transpose()?;
            Ok(ReplyReader {
                reads_markers: constraint.is_some(),
                parser,
                constraint,
                single_call: demand.single_call,
                drops_leading_space: demand.leading_space,
            })
        };
        if demand.answer.is_none() && tools.is_none() {
            return build(None);
        }
        on_a_deep_stack(|| {
            let tools = tools.map(Arc::new);
            let error = match build(tools.clone()) {
                Ok(reader) => return Ok(reader),
                Err(error) => error,
            };
            if let Some(fault) = demand.answer.and_then(Schema::find_fault) {
                return Err(fault);
            }
            let mut tools = Arc::unwrap_or_clone(tools.ok_or(error)?);
            Function::outline_what_fails(&mut tools.functions)?;
            build(Some(Arc::new(tools)))
        })
    }

    /// Brings `reader` to where it would be had the model written `prefill`.
    fn read_prefill(&self, reader: &mut ReplyReader, prefill: &str) -> Result<()> {
        let mut pieces = Vec::new();
        for segment in self.markers().split(prefill) {
            match segment {
                Segment::Marker(marker) => pieces.push((marker.spelling.as_bytes(), Some(marker))),
                Segment::Text(text) => pieces.extend(text.as_bytes().chunks(PREFILL_PIECE_BYTES).map(|it| (it, None))),
            }
        }
        for (bytes, marker) in pieces {
            if let Some(constraint) = &mut reader.constraint
                && !constraint.accept_piece(bytes, marker)?
            {
                let fault = "the final message cannot be continued, since it is no start of the JSON or the tool call \
                             that is asked for";
                return Err(Error::InvalidInput(fault.into()));
            }
            reader.parser.push_token(bytes, marker);
        }
        reader.parser.end_prefill();
        reader.drops_leading_space = false;
        Ok(())
    }
}
