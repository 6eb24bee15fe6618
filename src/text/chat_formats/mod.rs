//! How each family of models marks reasoning and tool calls in a reply.
//!
//! A format is one module that implements [`ChatFormat`], and one entry in [`FORMATS`]. It says only what is particular
//! to it. [`ReplyParser`] does the streaming, and `probe` finds which format a template teaches.

mod cursor;
mod deepseek;
#[cfg(test)]
mod family_tests;
mod functionary;
mod gemma4;
mod gigachat;
mod glm;
mod granite;
mod harmony;
mod hermes;
mod json_call;
mod kimi;
mod llama3;
mod markers;
mod minimax;
mod mistral;
mod mistral_list;
mod muse;
mod parser;
mod probe;
#[cfg(test)]
mod properties;
mod qwen_xml;
mod reasoning;
mod solar;
mod tagged_list;
mod tagged_values;
#[cfg(test)]
pub(super) mod testing;
#[cfg(test)]
mod tests;
mod text_arguments;
mod text_values;

use std::fmt::Debug;

use self::cursor::{Cursor, Parsed};
pub(crate) use self::markers::Marker;
pub(super) use self::markers::{MarkedText, Markers, Segment};
pub(super) use self::parser::Start;
pub(crate) use self::parser::{Ending, Part, ReplyParser};
pub(super) use self::probe::{ArgumentForm, TemplateCalls, TemplateFormat};
pub(super) use self::reasoning::{ReasoningSyntax, THINK_TAGS};
use super::grammar::Grammar;
use super::tools::{Function, ToolCall};
use crate::Result;

/// Every format, in the order in which a template is tried against them.
const FORMATS: [&dyn ChatFormat; 19] = [
    &hermes::Hermes,
    &qwen_xml::QwenXml,
    &mistral::Mistral,
    &mistral_list::MistralList,
    &llama3::Llama3,
    &harmony::Harmony,
    &gemma4::Gemma4,
    &glm::Glm,
    &minimax::MiniMax,
    &muse::Muse,
    &deepseek::DeepSeek::Bare,
    &deepseek::DeepSeek::Fenced,
    &granite::Granite,
    &kimi::Kimi,
    &solar::Solar,
    &gigachat::GigaChat,
    &functionary::Functionary,
    &tagged_list::TaggedList::Apriel,
    &tagged_list::TaggedList::NemotronNano2,
];

/// One family's syntax. Its parser must read whatever its grammar allows.
///
/// The parsing methods read from a [`Cursor`], which stops them where the text has not arrived yet. So one method
/// serves a whole reply and a stream alike.
pub(super) trait ChatFormat: Debug + Sync {
    /// The strings in its calls and its reasoning that a vocabulary may hold as single tokens. Where one does, only
    /// that token counts, and the same letters in other tokens are text.
    fn markers(&self) -> &'static [&'static str];

    /// Those of its markers that end a value in which nothing is escaped. A value can hold their letters, but never their
    /// tokens.
    fn delimiters(&self) -> &'static [&'static str] {
        &[]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &THINK_TAGS
    }

    /// Reads just enough to know that a call begins at the cursor. From there on the model is held to the grammar, so
    /// prose that only mentions a marker should not pass.
    fn begin_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()>;

    /// As [`begin_call`](Self::begin_call), where no prose is under way: at the start of a message, or just after a call.
    /// Less of a call may be enough to know it there.
    fn begin_expected_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        self.begin_call(cursor, functions)
    }

    /// Reads a call from where it begins, or several where they share a marker.
    fn parse_calls(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<Vec<ToolCall>>;

    /// The name of a call that is still being written, and as much of its arguments' JSON as is settled. The whole call's
    /// arguments start with that. It is `None` while the name is unknown, or if the format cannot tell.
    fn unfinished_call(&self, _cursor: Cursor, _functions: &[Function]) -> Option<(String, String)> {
        None
    }

    /// An expression for what one use of [`parse_calls`](Self::parse_calls) reads.
    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String>;

    /// Whether a call can only be the whole of an answer, with no text or other call beside it.
    fn call_is_the_answer(&self) -> bool {
        false
    }

    /// The id of an earlier call, in a form that the family's templates accept.
    fn call_id(&self, id: &str) -> String {
        id.into()
    }

    /// Whether the family's templates want `null`, and not an empty text, beside calls.
    fn takes_null_beside_calls(&self) -> bool {
        false
    }

    /// The header of the model's turn, where the family's templates end a `prompt` without it.
    fn missing_header(&self, _prompt: &str) -> Option<&'static str> {
        None
    }

    /// A sentence that tells a model how to write a call, if the family has templates with no place for tools.
    fn instruction(&self) -> Option<&'static str> {
        None
    }

    /// How calls are written into a message's text, if the family has templates that write none.
    fn spelling(&self) -> Option<&'static CallSpelling> {
        None
    }
}

/// The text of a format whose calls are objects in JSON.
#[derive(Debug)]
pub(super) struct CallSpelling {
    /// Reads the start of the words by which a template tells a model to write the format.
    begin_description: fn(&mut Cursor) -> Parsed<()>,
    /// What stands before the first call of a turn, between two, and after the last.
    pub around_calls: [&'static str; 3],
    /// What stands before and after a result, which then goes in the user's turn. Otherwise it keeps the role `tool`.
    pub around_result: Option<[&'static str; 2]>,
}

/// The calls that a grammar is to allow.
pub(super) struct CallRequest<'a> {
    pub functions: Vec<&'a Function>,
    /// Whether at most one call may come.
    pub single: bool,
}

/// The tools that a reply may call, and the format of its calls.
#[derive(Clone, Debug)]
pub(super) struct Toolset {
    pub format: &'static dyn ChatFormat,
    pub functions: Vec<Function>,
}

/// Each syntax of reasoning, once. A template may have one with no format of call.
pub(super) fn reasoning_syntaxes() -> Vec<&'static ReasoningSyntax> {
    let mut syntaxes: Vec<&ReasoningSyntax> = Vec::new();
    for syntax in FORMATS.map(ChatFormat::reasoning) {
        if syntaxes.iter().all(|known| known.open != syntax.open) {
            syntaxes.push(syntax);
        }
    }
    syntaxes
}

/// The markers of every format. Some come more than once.
fn marker_spellings() -> impl Iterator<Item = &'static str> {
    let of_formats = FORMATS.into_iter().flat_map(|format| format.markers()).copied();
    [THINK_TAGS.open, THINK_TAGS.close].into_iter().chain(of_formats)
}

/// Texts that hold every tag that a model may write, or that may be spelt out around a result.
pub(super) fn tag_spellings() -> impl Iterator<Item = &'static str> {
    let around_results = FORMATS.into_iter().filter_map(|format| format.spelling()?.around_result);
    marker_spellings().chain(around_results.flatten())
}

/// What follows any reasoning in an earlier reply. A template may leave out the rest.
pub(crate) fn after_reasoning(mut content: &str) -> &str {
    for syntax in reasoning_syntaxes() {
        content = content.rsplit(syntax.close).next().unwrap_or(content);
    }
    content
}
