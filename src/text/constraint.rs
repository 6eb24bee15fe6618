//! Holds a reply to a grammar, with llguidance.
//!
//! Each token is sampled freely and then offered here. Only a refusal costs a mask over the vocabulary, so a model that
//! keeps to the grammar pays almost nothing for it. Reasoning and free text are outside the grammar: a parser follows
//! the reply, and says where an answer or a call begins.

use std::sync::Arc;
use std::{fmt, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::TextModel;
use super::chat_formats::{Ending, MarkedText, Marker, Part, ReplyParser};
use super::grammar::{Entry, too_complex};
use crate::{Error, Result};

/// The stack for the deepest chain of references that a schema may hold. Only what is used takes memory.
const STACK_BYTES: usize = 128 << 20;
/// The longest token that a mask can allow, since llguidance's tree of tokens has a greatest depth.
const MAX_TOKEN_BYTES: usize = 255;

#[derive(Clone)]
pub(crate) struct Constraint {
    /// The compiled grammar, before its first byte.
    grammar: Matcher,
    /// Whether the whole answer is held to the grammar, and not only each call in it.
    holds_the_answer: bool,
    /// A parser of its own, since the reply's is shown no text that may yet be a stop string.
    parser: ReplyParser,
    /// The grammar as far as it has been read, while the reply is inside it.
    matcher: Option<Matcher>,
    /// Whether the model was refused a token that began a call, and is held to a call that the parser has yet to see.
    owes_a_call: bool,
    /// The id by which the grammar knows byte 0. The other bytes follow it.
    first_byte_token: u32,
}

/// What a token did to the part of the reply that the grammar holds.
enum Progress {
    /// The token began no new part.
    Continued,
    Began(Box<Matcher>),
    /// The token began a new part, and already broke the grammar.
    Refused,
}

/// Runs `compile` where llguidance's recursion has room.
pub(super) fn on_a_deep_stack<T: Send>(compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let compiler = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
        let no_thread = |error| Error::InvalidInput(format!("the JSON schema cannot be compiled now: {error}"));
        compiler.map_err(no_thread)?.join().map_err(|_| too_complex())?
    })
}

impl Constraint {
    /// Compiles `lark` for the reply that `parser` is about to read. Call it [`on_a_deep_stack`].
    pub(super) fn new(text: &TextModel, lark: String, holds_the_answer: bool, parser: ReplyParser) -> Result<Self> {
        let factory = text.grammars.get_or_init(|| factory(text)).as_ref().map_err(failed)?;
        let grammar = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(failed)?));
        let first_byte_token = text.tokenizer.len() as u32;
        let mut constraint =
            Self { grammar, holds_the_answer, parser, matcher: None, owes_a_call: false, first_byte_token };
        if holds_the_answer && !constraint.parser.is_reasoning() {
            constraint.matcher = constraint.enter(Entry::Reply, &MarkedText::default())?;
        }
        Ok(constraint)
    }

    /// Takes `token` if it may come next, and says whether it did.
    pub(crate) fn accept(&mut self, text: &TextModel, token: u32) -> Result<bool> {
        if text.tokenizer.ends_reply(token) {
            self.may_end()
        } else {
            self.accept_piece(text.marked_bytes(token), text.marker(token))
        }
    }

    pub(super) fn accept_piece(&mut self, bytes: &[u8], marker: Option<Marker>) -> Result<bool> {
        let mut input = Vec::new();
        if let Some(matcher) = &mut self.matcher {
            let Some(allowed) = input_for(matcher, self.first_byte_token, bytes, marker)? else { return Ok(false) };
            input = allowed;
        }
        let mut parser = self.parser.clone();
        parser.push_token(bytes, marker);
        let progress = self.follow(&mut parser)?;
        match progress {
            Progress::Refused => {
                self.hold_to_a_call()?;
                return Ok(false);
            }
            Progress::Began(matcher) => (self.matcher, self.owes_a_call) = (Some(*matcher), false),
            Progress::Continued => {
                if let Some(matcher) = &mut self.matcher {
                    matcher.consume_tokens(&input).map_err(failed)?;
                }
            }
        }
        let is_inside = if self.holds_the_answer { !parser.is_reasoning() } else { parser.is_in_call() };
        if !is_inside && !self.owes_a_call {
            self.matcher = None;
        }
        self.parser = parser;
        Ok(true)
    }

    /// A token that began a call badly shows that the model meant one, so what it writes instead must begin one too.
    fn hold_to_a_call(&mut self) -> Result<()> {
        if !self.holds_the_answer && self.matcher.is_none() && !self.parser.is_reasoning() {
            self.matcher = self.enter(Entry::Section, self.parser.held())?;
            self.owes_a_call = self.matcher.is_some();
        }
        Ok(())
    }

    fn may_end(&mut self) -> Result<bool> {
        if let Some(matcher) = &mut self.matcher {
            return matcher.is_accepting().map_err(failed);
        }
        // The end of the turn makes calls of those that end its reasoning.
        let mut parser = self.parser.clone();
        parser.end(Ending::Turn);
        let may_end = match self.follow(&mut parser)? {
            Progress::Continued => !self.holds_the_answer,
            Progress::Began(mut matcher) => matcher.is_accepting().map_err(failed)?,
            Progress::Refused => false,
        };
        // The model meant a call, and a faulty one stays in its reasoning. So it must make the call again.
        if !may_end && !self.holds_the_answer && self.parser.is_reasoning() {
            self.matcher = self.enter(Entry::CallAgain, &MarkedText::default())?;
            self.owes_a_call = true;
        }
        Ok(may_end)
    }

    /// Runs `parser` over what it was given, and enters the grammar at each part that begins.
    fn follow(&self, parser: &mut ReplyParser) -> Result<Progress> {
        let beginning = if self.holds_the_answer { Part::AnswerBegins } else { Part::CallBegins };
        let mut progress = Progress::Continued;
        while let Some(part) = parser.next_part() {
            if part == beginning {
                let Some(matcher) = self.enter(Entry::Section, parser.held())? else { return Ok(Progress::Refused) };
                progress = Progress::Began(Box::new(matcher));
            }
        }
        Ok(progress)
    }

    /// The grammar after `entry` and then `text`, if it allows that.
    fn enter(&self, entry: Entry, text: &MarkedText) -> Result<Option<Matcher>> {
        let mut matcher = self.grammar.clone();
        matcher.consume_token(self.first_byte_token + entry as u32).map_err(failed)?;
        for (range, marker) in text.pieces() {
            let Some(input) = input_for(&mut matcher, self.first_byte_token, &text.bytes[range], marker)? else {
                return Ok(None);
            };
            matcher.consume_tokens(&input).map_err(failed)?;
        }
        Ok(Some(matcher))
    }

    /// Adds the tokens that the grammar rules out here to `banned`, after a refusal.
    pub(crate) fn ban(&mut self, text: &TextModel, vocabulary: usize, banned: &mut Vec<u32>) -> Result<()> {
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        let may_end = matcher.is_accepting().map_err(failed)?;
        let mask = matcher.compute_mask_or_eos().map_err(failed)?;
        let may_follow = |token: u32| match text.tokenizer.ends_reply(token) {
            true => may_end,
            false => token < self.first_byte_token && mask.is_allowed(token),
        };
        // A model that is kept from what it meant to write escapes into white space, so that is its last resort.
        let is_space = |token: u32| {
            let bytes = text.tokenizer.token_bytes(token);
            !bytes.is_empty() && bytes.trim_ascii().is_empty()
        };
        let tokens = 0..vocabulary as u32;
        let has_more_than_space = tokens.clone().any(|token| may_follow(token) && !is_space(token));
        banned.extend(tokens.filter(|&token| !may_follow(token) || (has_more_than_space && is_space(token))));
        Ok(())
    }

    /// Whether the model is held to a grammar that it has not chosen, and so may well break.
    pub(crate) fn expects_refusals(&self) -> bool {
        self.holds_the_answer && self.matcher.is_some()
    }

    /// Whether nothing more can follow.
    pub(crate) fn is_complete(&self) -> bool {
        self.matcher.as_ref().is_some_and(Matcher::is_stopped)
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Constraint").finish_non_exhaustive()
    }
}

/// The tokens by which `matcher` can read a piece of a reply next, if it can. A marker is syntax where the grammar has
/// it, and elsewhere its letters, as in a string that quotes it, unless it is a delimiter.
fn input_for(
    matcher: &mut Matcher,
    first_byte_token: u32,
    bytes: &[u8],
    marker: Option<Marker>,
) -> Result<Option<Vec<u32>>> {
    if bytes.is_empty() || matcher.is_stopped() {
        return Ok(None);
    }
    let as_marker = marker.map(|marker| vec![marker.token]);
    let may_be_quoted = !marker.is_some_and(|marker| marker.is_delimiter);
    let as_letters = may_be_quoted.then(|| bytes.iter().map(|&byte| first_byte_token + u32::from(byte)).collect());
    for input in as_marker.into_iter().chain(as_letters) {
        if matcher.validate_tokens(&input).map_err(failed)? == input.len() {
            return Ok(Some(input));
        }
    }
    Ok(None)
}

/// llguidance's vocabulary is the model's, then a token for each byte, then an end. A model may have many tokens that
/// end a reply, or none, and may lack tokens for single bytes.
fn factory(text: &TextModel) -> Result<ParserFactory, String> {
    let special = |name: &str| [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat();
    let mut words = Vec::new();
    for token in 0..text.tokenizer.len() as u32 {
        let bytes = text.tokenizer.token_bytes(token);
        words.push(match text.marker(token) {
            _ if text.tokenizer.ends_reply(token) || bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
            Some(marker) => special(marker.spelling),
            None => bytes.to_vec(),
        });
    }
    words.extend((0..=u8::MAX).map(|byte| vec![byte]));
    words.push(special("<end>"));
    let count = words.len() as u32;
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(count, count - 1), &words)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // Every property of every tool may be possible at once. The limits on schemas bound how many that is.
    (limits.max_items_in_row, limits.step_max_items) = (100_000, 5_000_000);
    (limits.initial_lexer_fuel, limits.step_lexer_fuel, limits.max_grammar_size) = (5_000_000, 2_000_000, 2_000_000);
    Ok(factory)
}

/// llguidance's own message quotes a grammar that the user never wrote.
fn failed(reason: impl fmt::Display) -> Error {
    log::debug!("llguidance failed: {reason}");
    too_complex()
}
