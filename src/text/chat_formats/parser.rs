//! Sorts a reply, as it streams, into reasoning, the answer and tool calls.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cursor::{Cursor, Miss, Parsed, Search};
use super::markers::{MarkedText, Marker, Markers};
use super::{ReasoningSyntax, THINK_TAGS, Toolset};
use crate::text::ToolCall;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Text(String),
    Reasoning(String),
    Call(ToolCall),
    /// Reasoning has ended. What the parser holds is the start of the answer.
    AnswerBegins,
    /// What the parser holds is the start of a call.
    CallBegins,
}

/// How a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The model ended its turn.
    Turn,
    /// A limit or a stop string ended it.
    Cut,
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::text) enum Start {
    MayReason,
    InReasoning,
    InAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Reasoning may yet open.
    Opening,
    BeforeReasoning,
    Reasoning,
    /// What is held begins as a call, for so many bytes. It is one only if the turn ends before the reasoning does.
    CallInReasoning {
        opening_bytes: usize,
    },
    BeforeAnswer,
    Answer,
    /// What is held begins as a call, for so many bytes.
    Call {
        opening_bytes: usize,
    },
}

/// What can interrupt a run of text.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Boundary {
    ReasoningOpens,
    ReasoningCloses,
    /// What stands between two messages of a reply, or around its answer.
    Framing,
    AnswerHeader,
    Call,
}

/// Drops only the markers, and the white space beside them. What is not a whole call stays text.
#[derive(Clone, Debug)]
pub(crate) struct ReplyParser {
    markers: Markers,
    reasoning: Option<&'static ReasoningSyntax>,
    tools: Option<Arc<Toolset>>,
    /// Whether any text in the answer rules out a later call.
    text_ends_calls: bool,
    state: State,
    /// The text whose meaning is not settled yet.
    held: MarkedText,
    /// How many of the held bytes are the prompt's, and so are never given.
    prompt_bytes: usize,
    has_reasoned: bool,
    follows_call: bool,
    /// Whether the model has begun its answer, in the message that it is writing.
    is_in_prose: bool,
    ending: Option<Ending>,
    ready: VecDeque<Part>,
}

impl ReplyParser {
    pub(in crate::text) fn new(
        markers: Markers,
        reasoning: Option<&'static ReasoningSyntax>,
        start: Start,
        tools: Option<Arc<Toolset>>,
    ) -> Self {
        let state = match (reasoning, start) {
            (None, _) | (_, Start::InAnswer) => State::Answer,
            (_, Start::MayReason) => State::Opening,
            (_, Start::InReasoning) => State::BeforeReasoning,
        };
        Self {
            markers,
            reasoning,
            text_ends_calls: tools.as_ref().is_some_and(|tools| tools.format.call_is_the_answer()),
            tools,
            state,
            held: MarkedText::default(),
            prompt_bytes: 0,
            has_reasoned: false,
            follows_call: false,
            is_in_prose: false,
            ending: None,
            ready: VecDeque::new(),
        }
    }

    /// Stops looking for calls once text has begun, and for more reasoning. This is for an answer in JSON, whose strings may hold anything.
    pub(in crate::text) fn find_no_call_after_text(&mut self) {
        self.text_ends_calls = true;
    }

    /// Notes that `marker` was the last token. Its spelling ends `withheld` bytes after the text that was pushed.
    pub(crate) fn mark(&mut self, marker: Marker, withheld: usize) {
        let start = (self.held.bytes.len() + withheld).saturating_sub(marker.spelling.len());
        self.held.markers.push((start, marker));
    }

    /// Takes the next text. The parts are whole characters if the texts are.
    pub(crate) fn push(&mut self, text: &[u8]) {
        self.held.bytes.extend_from_slice(text);
    }

    pub(in crate::text) fn push_token(&mut self, bytes: &[u8], marker: Option<Marker>) {
        self.push(bytes);
        if let Some(marker) = marker {
            self.mark(marker, 0);
        }
    }

    /// Treats all that was pushed as the prompt's: it decides the state, but none of it is given as text.
    pub(in crate::text) fn end_prefill(&mut self) {
        while self.next_part().is_some() {}
        self.prompt_bytes = self.held.bytes.len();
    }

    /// Says that no more text comes.
    pub(crate) fn end(&mut self, ending: Ending) {
        self.ending = Some(ending);
    }

    /// The reply's next part, or `None` until more text comes. No text that it gives is empty.
    pub(crate) fn next_part(&mut self) -> Option<Part> {
        while self.ready.is_empty() {
            let Some(state) = self.step() else { break };
            self.state = state;
        }
        self.ready.pop_front()
    }

    /// The name of the call that is being written, and the start of its arguments, if its format can tell them yet.
    pub(crate) fn unfinished_call(&self) -> Option<(String, String)> {
        let Toolset { format, functions } = self.tools.as_deref().filter(|_| self.is_in_call())?;
        format.unfinished_call(*self.cursor().skip_space(), functions)
    }

    pub(in crate::text) fn held(&self) -> &MarkedText {
        &self.held
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.state, State::BeforeReasoning | State::Reasoning | State::CallInReasoning { .. })
    }

    pub(in crate::text) fn is_in_call(&self) -> bool {
        matches!(self.state, State::Call { .. })
    }

    /// Returns the next state, or `None` to wait for more text.
    fn step(&mut self) -> Option<State> {
        match self.state {
            State::Opening => self.opening(),
            State::BeforeReasoning => self.skip_line_ends().then_some(State::Reasoning),
            State::Reasoning => self.reasoning(),
            State::CallInReasoning { opening_bytes } => self.call_in_reasoning(opening_bytes),
            State::BeforeAnswer => self.skip_line_ends().then_some(State::Answer),
            State::Answer => self.answer(),
            State::Call { opening_bytes } => self.call(opening_bytes),
        }
    }

    fn opening(&mut self) -> Option<State> {
        let mut cursor = self.cursor();
        if !cursor.accept_after_space(self.reasoning?.open).ok()? {
            return Some(State::Answer);
        }
        self.discard(cursor.offset);
        Some(State::BeforeReasoning)
    }

    fn reasoning(&mut self) -> Option<State> {
        let close = self.reasoning?.close;
        let tools = self.tools.as_deref().filter(|tools| !tools.format.call_is_the_answer());
        let (search, end) = self.find_boundary(&[(&[close], Boundary::ReasoningCloses)], tools);
        let text_bytes = self.text_before(&search);
        self.release(text_bytes, Part::Reasoning);
        match search.found.ok()? {
            Boundary::Call => Some(State::CallInReasoning { opening_bytes: end - text_bytes }),
            _ => Some(self.close_reasoning(end - text_bytes)),
        }
    }

    fn call_in_reasoning(&mut self, opening_bytes: usize) -> Option<State> {
        let (search, end) = self.find_boundary(&[(&[self.reasoning?.close], Boundary::ReasoningCloses)], None);
        if search.found.is_ok() {
            let text_bytes = self.text_before(&search);
            self.release(text_bytes, Part::Reasoning);
            return Some(self.close_reasoning(end - text_bytes));
        }
        match self.read_calls_to_the_end(self.tools.as_deref()?) {
            Err(Miss::Unfinished) => None,
            Ok(()) if self.ending == Some(Ending::Turn) => Some(self.close_reasoning(0)),
            Ok(()) | Err(Miss::Mismatch) => {
                self.release(opening_bytes, Part::Reasoning);
                Some(State::Reasoning)
            }
        }
    }

    fn read_calls_to_the_end(&self, Toolset { format, functions }: &Toolset) -> Parsed<()> {
        let mut cursor = self.cursor();
        while !cursor.skip_space().is_at_end()? {
            let mut opening = cursor;
            format.begin_call(&mut opening, functions)?;
            format.parse_calls(&mut cursor, functions)?;
        }
        Ok(())
    }

    fn close_reasoning(&mut self, marker_bytes: usize) -> State {
        self.discard(marker_bytes);
        self.ready.push_back(Part::AnswerBegins);
        (self.has_reasoned, self.is_in_prose) = (true, false);
        State::BeforeAnswer
    }

    fn answer(&mut self) -> Option<State> {
        let syntax = self.reasoning.unwrap_or(&THINK_TAGS);
        let reopening = (syntax.may_reopen && !self.text_ends_calls).then_some(syntax.open);
        let around_answer = if self.has_reasoned && !self.text_ends_calls { syntax.around_answer } else { &[] };
        let markers = [
            (around_answer, Boundary::Framing),
            (reopening.as_slice(), Boundary::ReasoningOpens),
            (syntax.framing, Boundary::Framing),
            (syntax.answer_headers, Boundary::AnswerHeader),
        ];
        if self.tools.is_none() && markers.iter().all(|(markers, _)| markers.is_empty()) {
            self.release(self.held.bytes.len(), Part::Text);
            return None;
        }
        if self.follows_call && self.held.bytes.trim_ascii().is_empty() {
            return None;
        }
        let (search, end) = self.find_boundary(&markers, self.tools.as_deref());
        let text_bytes = self.text_before(&search);
        if text_bytes > 0 && self.text_ends_calls && self.tools.take().is_some() {
            return Some(State::Answer);
        }
        self.release(text_bytes, Part::Text);
        let boundary = search.found.ok()?;
        if boundary == Boundary::Call {
            self.ready.push_back(Part::CallBegins);
            return Some(State::Call { opening_bytes: end - text_bytes });
        }
        self.discard(end - text_bytes);
        self.is_in_prose = boundary == Boundary::AnswerHeader;
        Some(if boundary == Boundary::ReasoningOpens { State::BeforeReasoning } else { State::Answer })
    }

    fn call(&mut self, opening_bytes: usize) -> Option<State> {
        let Toolset { format, functions } = self.tools.as_deref()?;
        let mut cursor = self.cursor();
        match format.parse_calls(cursor.skip_space(), functions) {
            Ok(calls) => {
                self.discard(cursor.offset);
                self.ready.extend(calls.into_iter().map(Part::Call));
                (self.follows_call, self.is_in_prose) = (true, false);
            }
            Err(Miss::Unfinished) => return None,
            Err(Miss::Mismatch) => self.release(opening_bytes, Part::Text),
        }
        Some(State::Answer)
    }

    fn cursor(&self) -> Cursor<'_> {
        Cursor::new(&self.held, &self.markers, self.ending.is_some())
    }

    /// Looks for the first of `markers`, or the beginning of a call of `tools`. Also returns the offset of its end.
    fn find_boundary(&self, markers: &[(&[&str], Boundary)], tools: Option<&Toolset>) -> (Search<Boundary>, usize) {
        let expects_call = self.state == State::Answer && !self.is_in_prose;
        let expected_at = expects_call.then(|| self.cursor().skip_space().offset);
        let mut cursor = self.cursor();
        let search = cursor.search(|cursor| {
            for &(spellings, boundary) in markers {
                for spelling in spellings {
                    if cursor.accept(spelling)? {
                        return Ok(boundary);
                    }
                }
            }
            let Toolset { format, functions } = tools.ok_or(Miss::Mismatch)?;
            if expected_at == Some(cursor.offset) {
                format.begin_expected_call(cursor, functions)?;
            } else {
                format.begin_call(cursor, functions)?;
            }
            Ok(Boundary::Call)
        });
        (search, cursor.offset)
    }

    /// How many of the held bytes are sure to be neither a boundary nor white space before one.
    fn text_before(&self, search: &Search<Boundary>) -> usize {
        match search.found {
            Err(Miss::Mismatch) => self.held.bytes.len(),
            _ => self.held.bytes[..search.start].trim_ascii_end().len(),
        }
    }

    /// Returns whether anything else has come.
    fn skip_line_ends(&mut self) -> bool {
        self.discard(self.held.bytes.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        !self.held.bytes.is_empty()
    }

    /// Gives the first `length` held bytes as a `part`.
    fn release(&mut self, length: usize, part: fn(String) -> Part) {
        if length > self.prompt_bytes {
            let text = String::from_utf8_lossy(&self.held.bytes[self.prompt_bytes..length]);
            self.ready.push_back(part(text.into_owned()));
            self.follows_call = false;
        }
        self.is_in_prose |= length > 0;
        self.discard(length);
    }

    fn discard(&mut self, length: usize) {
        self.held.drop_front(length);
        self.prompt_bytes = self.prompt_bytes.saturating_sub(length);
    }
}
