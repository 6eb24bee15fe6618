//! Sorts a reply's text, as it streams, into reasoning, the answer and tool calls.

use super::calls::Unread;
use super::{CallFormat, Function, ToolCall};

pub(super) const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Text(String),
    Reasoning(String),
    Call(ToolCall),
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Thinking {
    #[default]
    Never,
    Possible,
    /// The prompt has opened it.
    Begun,
}

/// The tools of a reply.
#[derive(Clone, Debug)]
pub(crate) struct Toolset {
    pub format: CallFormat,
    pub functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Reasoning may yet start.
    Opening,
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answering,
    /// The call's text starts at this byte of what is held.
    InCall(usize),
}

/// Drops only the markers, and the white space beside them. What is not a whole call stays text.
#[derive(Clone, Debug)]
pub(crate) struct ReplyParser {
    state: State,
    tools: Option<Toolset>,
    held: String,
    follows_call: bool,
}

impl ReplyParser {
    pub(crate) fn new(thinking: Thinking, tools: Option<Toolset>) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answering,
            Thinking::Possible => State::Opening,
            Thinking::Begun => State::BeforeReasoning,
        };
        Self { state, tools, held: String::new(), follows_call: false }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.state, State::BeforeReasoning | State::Reasoning)
    }

    /// Llama 3's template refuses a turn that has two.
    pub(crate) fn takes_one_call(&self) -> bool {
        self.tools.as_ref().is_some_and(|tools| tools.format == CallFormat::Bare)
    }

    /// Takes the next text, which is the last if `ended`. No text that it gives is empty.
    pub(crate) fn push(&mut self, text: &str, ended: bool, give: &mut dyn FnMut(Part)) {
        self.held += text;
        while let Some(state) = self.step(ended, give) {
            self.state = state;
        }
    }

    /// Returns the next state, or `None` to wait for more text.
    fn step(&mut self, ended: bool, give: &mut dyn FnMut(Part)) -> Option<State> {
        match self.state {
            State::Opening => match self.held.trim_start().strip_prefix(THINK_START) {
                Some(rest) => {
                    self.held = rest.into();
                    Some(State::BeforeReasoning)
                }
                None => (ended || !THINK_START.starts_with(self.held.trim_start())).then_some(State::Answering),
            },
            State::BeforeReasoning => self.skip_line_ends().then_some(State::Reasoning),
            State::BeforeAnswer => self.skip_line_ends().then_some(State::Answering),
            State::Reasoning => {
                self.release(self.length_before(THINK_END, ended), Part::Reasoning, give);
                self.held = self.held.trim_start().strip_prefix(THINK_END)?.into();
                Some(State::BeforeAnswer)
            }
            State::Answering => self.answer(ended, give),
            State::InCall(start) => self.call(start, ended, give),
        }
    }

    fn answer(&mut self, ended: bool, give: &mut dyn FnMut(Part)) -> Option<State> {
        let Some(format) = self.tools.as_ref().map(|tools| tools.format) else {
            self.release(self.held.len(), Part::Text, give);
            return None;
        };
        if self.held.trim().is_empty() && (self.follows_call || !ended) {
            return None;
        }
        self.release(self.length_before(format.marker(), ended), Part::Text, give);
        let rest = self.held.trim_start().strip_prefix(format.marker())?;
        Some(State::InCall(self.held.len() - rest.len()))
    }

    fn call(&mut self, start: usize, ended: bool, give: &mut dyn FnMut(Part)) -> Option<State> {
        let Toolset { format, functions } = self.tools.as_ref()?;
        match format.read(&self.held[start..], functions, ended) {
            Ok((calls, rest)) => {
                calls.into_iter().map(Part::Call).for_each(give);
                (self.held, self.follows_call) = (rest.into(), true);
            }
            Err(Unread::Unfinished) if !ended => return None,
            // With no marker, only the start of a reply can be a call.
            Err(_) if *format == CallFormat::Bare => self.tools = None,
            Err(_) => self.release(start, Part::Text, give),
        }
        Some(State::Answering)
    }

    /// Returns whether anything else has come.
    fn skip_line_ends(&mut self) -> bool {
        self.held = self.held.trim_start_matches(['\n', '\r']).into();
        !self.held.is_empty()
    }

    /// The held bytes that are sure to be neither `marker` nor white space before it.
    fn length_before(&self, marker: &str, ended: bool) -> usize {
        let held = &self.held;
        let partial = || (1..marker.len()).rev().find(|&length| held.ends_with(&marker[..length])).unwrap_or(0);
        match held.find(marker) {
            Some(start) => held[..start].trim_end().len(),
            None if ended => held.len(),
            None => held[..held.len() - partial()].trim_end().len(),
        }
    }

    fn release(&mut self, length: usize, part: fn(String) -> Part, give: &mut dyn FnMut(Part)) {
        if length > 0 {
            self.follows_call = false;
            give(part(self.held.drain(..length).collect()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::{Tool, ToolChoice};

    const SCHEMA: &str = r##"{"properties": {"city": {"type": "string"}, "days": {"type": "integer"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "hourly": {"type": "boolean"},
        "old": {"type": "string", "minLength": 1}, "id": {"$ref": "#/$defs/id"}}, "$defs": {"id": {"type": "string"}}}"##;

    /// Checks that the parts do not depend on where tokens end, and returns them as reasoning, text and calls.
    fn parse(thinking: Thinking, format: Option<CallFormat>, reply: &str) -> [String; 3] {
        let functions = Function::offered(&[Tool::new("f", "", SCHEMA)], &ToolChoice::Auto).unwrap();
        let characters: Vec<char> = reply.chars().collect();
        let mut results = (1..=characters.len()).map(|size| {
            let tools = format.map(|format| Toolset { format, functions: functions.clone() });
            let (mut parser, mut sorted) = (ReplyParser::new(thinking, tools), <[String; 3]>::default());
            let mut give = |part| match part {
                Part::Reasoning(text) => sorted[0] += &text,
                Part::Text(text) => sorted[1] += &text,
                Part::Call(call) => sorted[2] += &format!("{}({});", call.name, call.arguments),
            };
            characters.chunks(size).for_each(|piece| parser.push(&String::from_iter(piece), false, &mut give));
            parser.push("", true, &mut give);
            sorted
        });
        let first = results.next().unwrap();
        results.for_each(|other| assert_eq!(other, first));
        first
    }

    fn with_tools(format: CallFormat, reply: &str) -> [String; 3] {
        parse(Thinking::Never, Some(format), reply)
    }

    #[test]
    fn reasoning_is_only_what_opens_the_reply() {
        let reply = "<think>\né < b\n\nso\n</think>\n\n  Yes <think>x</think> ";
        assert_eq!(parse(Thinking::Possible, None, reply), ["é < b\n\nso", "  Yes <think>x</think> ", ""]);
        assert_eq!(parse(Thinking::Never, None, reply), ["", reply, ""]);
        assert_eq!(parse(Thinking::Begun, None, "hm</think>ok"), ["hm", "ok", ""]);
        assert_eq!(parse(Thinking::Possible, None, "<think>\n\n</think>\n\nok"), ["", "ok", ""]);
    }

    #[test]
    fn a_reply_that_ends_in_half_a_marker_loses_nothing() {
        assert_eq!(parse(Thinking::Possible, None, " <thi"), ["", " <thi", ""]);
        assert_eq!(parse(Thinking::Begun, None, "hm </thi"), ["hm </thi", "", ""]);
        assert_eq!(with_tools(CallFormat::Tagged, "a <tool"), ["", "a <tool", ""]);
    }

    #[test]
    fn tagged_calls_keep_their_arguments_to_the_letter() {
        let arguments = r#"{"city": "</tool_call>é", "days": -1.5e+3, "id": 123456789012345678901234}"#;
        let call = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
        let reply = format!("<think>hm</think>Let me see.\n{call}\n<tool_call>{{\"name\": \"g\"}}\n");
        let parts = parse(Thinking::Possible, Some(CallFormat::Tagged), &reply);
        assert_eq!(parts, ["hm", "Let me see.", &format!("f({arguments});g({{}});")]);
        let quoted = r#"<tool_call>{"name": "f", "arguments": "{\"days\": 2}"}</tool_call>"#;
        assert_eq!(with_tools(CallFormat::Tagged, quoted), ["", "", r#"f({"days": 2});"#]);
    }

    #[test]
    fn what_is_not_a_whole_call_stays_text() {
        for (format, reply) in [
            (CallFormat::Tagged, "a\n<tool_call>{oops}</tool_call> b "),
            (CallFormat::Tagged, r#"<tool_call>{"name": "f", "arguments": {"city": "Ro"#),
            (CallFormat::Tagged, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
            (CallFormat::Xml, "<tool_call>\n<function=f>\n<parameter=city>\nRo"),
            (CallFormat::Listed, "[TOOL_CALLS][] no"),
            (CallFormat::Bare, r#"{"name": "Ada", "parameters": {}}"#),
            (CallFormat::Bare, r#"{"name": "f"}"#),
            (CallFormat::Bare, r#" Write {"name": "f", "parameters": {}}"#),
            (CallFormat::Bare, " "),
        ] {
            assert_eq!(with_tools(format, reply), ["", reply, ""]);
        }
    }

    #[test]
    fn listed_and_bare_calls_are_read() {
        let list =
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"days": 1}, "id": "x"}, {"name": "f", "arguments": {}}]"#;
        assert_eq!(with_tools(CallFormat::Listed, list), ["", "", r#"f({"days": 1});f({});"#]);
        let bare = "\n{\"type\": \"function\", \"name\": \"f\", \"parameters\": {\"days\": 1}}\n";
        assert_eq!(with_tools(CallFormat::Bare, bare), ["", "", r#"f({"days": 1});"#]);
    }

    #[test]
    fn xml_parameters_take_their_types_from_the_schema() {
        let values = [("city", " 12\n</function>"), ("days", "12"), ("zip", "12"), ("hourly", "True")];
        let parameters = values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
        let reply = format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>");
        let call = r#"f({"city":" 12\n</function>","days":12,"zip":"12","hourly":true});"#;
        assert_eq!(with_tools(CallFormat::Xml, &reply), ["", "", call]);
    }

    #[test]
    fn xml_text_stays_as_it_is_written_whatever_it_looks_like() {
        for (parameters, arguments) in [
            ("<parameter=old>\n\"a\"\n</parameter>", r#"{"old":"\"a\""}"#),
            ("<parameter=old>\nNone\n</parameter><parameter=zip>\nNone\n</parameter>", r#"{"old":"None","zip":null}"#),
            ("<parameter=id>12</parameter>\n<parameter=days>\n3\n</parameter>", r#"{"id":"12","days":3}"#),
        ] {
            let reply = format!("<tool_call><function=f>{parameters}</function></tool_call>");
            assert_eq!(with_tools(CallFormat::Xml, &reply), ["", "", &format!("f({arguments});")]);
        }
    }
}
