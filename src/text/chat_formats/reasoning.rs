//! How a family marks reasoning in a reply, and how its templates are asked for it.

use serde_json::{Map, Value};

/// How reasoning is marked. It comes first in a reply.
#[derive(Debug)]
pub(in crate::text) struct ReasoningSyntax {
    /// White space that the model may write before it opens its reasoning.
    pub lead: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// Whether the model may open its reasoning again, later in the reply.
    pub may_reopen: bool,
    /// What may stand between a reply's messages, before the answer or a call. It is never shown.
    pub framing: &'static [&'static str],
    /// The headers that may stand before the answer, but before no call. They are never shown.
    pub answer_headers: &'static [&'static str],
    /// Tags around an answer that follows reasoning, which are never shown. In any other answer they are text.
    pub around_answer: &'static [&'static str],
    /// Puts earlier reasoning into an assistant's message, calls included, where the family's templates look for it.
    pub attach: fn(message: &mut Value, reasoning: &str),
    /// Puts `enable_thinking` and `reasoning_effort` into the variables and the words that the family's templates know.
    pub translate: fn(variables: &mut Map<String, Value>),
    /// Whether a vocabulary that has both markers shows that the model reasons, although its template is silent.
    pub is_told_by_vocabulary: bool,
}

/// The syntax of Qwen, DeepSeek and most others.
pub(in crate::text) const THINK_TAGS: ReasoningSyntax = ReasoningSyntax {
    lead: "",
    open: "<think>",
    close: "</think>",
    may_reopen: false,
    framing: &[],
    answer_headers: &[],
    around_answer: &[],
    attach: |message, reasoning| message["reasoning_content"] = reasoning.into(),
    translate: name_the_switch_thinking,
    is_told_by_vocabulary: false,
};

/// DeepSeek's and Granite's templates know `enable_thinking` as `thinking`.
fn name_the_switch_thinking(variables: &mut Map<String, Value>) {
    if let Some(thinks) = variables.get("enable_thinking").cloned() {
        variables.entry("thinking").or_insert(thinks);
    }
}

/// For a template that takes any word as the effort, although its model has learnt only `low`, `medium` and `high`.
pub(super) fn limit_effort_to_high(variables: &mut Map<String, Value>) {
    if let Some(effort) = effort_up_to("high", variables) {
        variables.insert("reasoning_effort".into(), effort);
    }
}

/// The effort that `variables` ask for, on the scale of a model that always reasons, from `low` to `highest`.
pub(super) fn effort_up_to(highest: &str, variables: &Map<String, Value>) -> Option<Value> {
    let Some(effort) = variables.get("reasoning_effort") else {
        return (variables.get("enable_thinking")? == false).then(|| "low".into());
    };
    Some(match effort.as_str() {
        Some("none" | "minimal") => "low".into(),
        Some("xhigh" | "max") => highest.into(),
        _ => effort.clone(),
    })
}
