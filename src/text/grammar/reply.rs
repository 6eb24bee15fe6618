//! The grammar of the parts of a reply that are not free: its answer, or each call that it begins.

use super::{ANY_TEXT, GAP, Grammar, literal, one_of};
use crate::Result;
use crate::text::chat_formats::{CallRequest, Markers, ReasoningSyntax, THINK_TAGS, Toolset};
use crate::text::schema::Schema;
use crate::text::tools::ToolChoice;

/// What a request demands of its reply.
pub(in crate::text) struct Demand<'a> {
    pub answer: Option<&'a Schema>,
    pub choice: &'a ToolChoice,
    /// Whether the reply ends at its first call.
    pub single_call: bool,
    /// Whether the reply's first token may bring a space that is never shown.
    pub leading_space: bool,
}

/// Where in a reply the grammar is entered. One compiled grammar serves every place, and its first byte picks one.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(in crate::text) enum Entry {
    /// The start of a reply, where reasoning may yet open.
    Reply = b'1',
    /// The start of an answer that follows reasoning, or of a call in free text.
    Section = b'2',
    /// The end of reasoning that a faulty call would have ended. The reasoning must close, and a call follow.
    CallAgain = b'3',
}

/// The syntax that a model's replies have.
pub(in crate::text) struct Syntax<'a> {
    pub markers: &'a Markers,
    pub reasoning: Option<&'static ReasoningSyntax>,
    /// Whether the reply may start by opening its reasoning.
    pub may_reason: bool,
    pub tools: Option<&'a Toolset>,
}

impl Demand<'_> {
    /// Whether the whole answer is held to the grammar. Otherwise only a call is, once it has begun.
    pub(in crate::text) fn holds_the_answer(&self) -> bool {
        self.answer.is_some() || self.requires_a_call()
    }

    fn requires_a_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The grammar as Lark, or `None` if the reply is free.
    pub(in crate::text) fn grammar(&self, syntax: &Syntax) -> Result<Option<String>> {
        let mut grammar = Grammar::new(syntax.markers.clone());
        let ReasoningSyntax { framing, answer_headers, .. } = syntax.reasoning.unwrap_or(&THINK_TAGS);
        let framing = some_of(&grammar, framing, framing.len());
        let mut bodies = Vec::new();
        if let Some(answer) = self.answer.filter(|_| !self.requires_a_call()) {
            let header = some_of(&grammar, answer_headers, 1);
            bodies.push(format!("{header} {}", grammar.json_in_order(answer, &answer.root)?));
        }
        if let Some(tools) = syntax.tools {
            bodies.push(self.calls(&mut grammar, tools, &framing)?);
        }
        if bodies.is_empty() {
            return Ok(None);
        }
        let [reply, section, call_again] =
            [Entry::Reply, Entry::Section, Entry::CallAgain].map(|entry| literal(&char::from(entry as u8).to_string()));
        let body = grammar.rule(&one_of(&bodies));
        let framed = grammar.rule(&format!("{framing} {body}"));
        let after_reasoning = format!(r"/\n{{1,4}}/? {framed}");
        let start = if self.holds_the_answer() {
            let mut openings = vec![framed];
            if let Some(reasoning) = syntax.reasoning.filter(|_| syntax.may_reason) {
                for lead in ["", reasoning.lead] {
                    openings.push(format!("{} {ANY_TEXT}", grammar.marked(&[lead, reasoning.open].concat())));
                }
                openings.dedup();
            }
            let space = if self.leading_space { r#"" "?"# } else { "" };
            format!("{reply} {space} {} | {section} {after_reasoning}", one_of(&openings))
        } else {
            let mut calls = vec![format!("{section} {body}")];
            if let Some(reasoning) = syntax.reasoning {
                calls.push(format!("{call_again} {} {after_reasoning}", grammar.marked(reasoning.close)));
            }
            // The token that ends a call may run on into free text.
            format!("{} {ANY_TEXT}", one_of(&calls))
        };
        grammar.define("start", &start);
        grammar.check_size()?;
        Ok(Some(grammar.text))
    }

    /// `framing` is an expression for what may stand before each call.
    fn calls(&self, grammar: &mut Grammar, tools: &Toolset, framing: &str) -> Result<String> {
        let mut functions: Vec<_> = tools.functions.iter().collect();
        if let ToolChoice::Named(name) = self.choice {
            functions.retain(|function| function.name == *name);
        }
        let request = CallRequest { functions, single: self.single_call };
        let call = tools.format.call_grammar(grammar, &request)?;
        let call = grammar.rule(&call);
        Ok(if self.holds_the_answer() && !self.single_call {
            format!("{call} ({GAP} {framing} {call})*")
        } else {
            call
        })
    }
}

/// An expression for a row of `texts`, from none of them to `most`.
fn some_of(grammar: &Grammar, texts: &[&str], most: usize) -> String {
    let texts: Vec<_> = texts.iter().map(|text| grammar.marked(text)).collect();
    if texts.is_empty() { String::new() } else { format!("{}{{0,{most}}}", one_of(&texts)) }
}
