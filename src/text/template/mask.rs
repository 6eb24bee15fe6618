//! Follows control tokens and tags that are spelt out in a message through the template, so that they can be kept as text.
//!
//! A template trims, cuts and quotes what it is given, so where a message ends up cannot be worked out. Instead a mark
//! is put after the first character of each such token, and found again in what the template wrote.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use serde_json::Value;

use crate::text::Tokenizer;
use crate::text::chat_formats::tag_spellings;

/// A hash of `input`, so no input holds it. It is all digits, which filters leave alone.
pub(super) fn unique_mark(input: &Value) -> String {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    format!("{:020}", hasher.finish())
}

/// What [`as_syntax`] puts inside tags, so that no token is found there until the prompt is whole.
static SEAM: LazyLock<String> = LazyLock::new(|| format!("{:020}", rand::random::<u64>()));

/// `text` in a form that can be put into a message, and whose tags become tokens like the template's own.
pub(in crate::text) fn as_syntax(text: &str) -> String {
    text.replace('<', &format!("<{}", *SEAM))
}

pub(super) struct Mask<'a> {
    mark: String,
    tokenizer: &'a Tokenizer,
    /// The tokens that shape a conversation although they are no control tokens, such as Qwen's `<tool_call>`.
    tags: HashSet<u32>,
}

impl<'a> Mask<'a> {
    /// `input` is all that the template is given, and `sources` are the template's own texts.
    pub(super) fn new<'s>(input: &Value, tokenizer: &'a Tokenizer, sources: impl Iterator<Item = &'s String>) -> Self {
        let mut syntax: Vec<&str> = sources.map(String::as_str).collect();
        for spelling in tag_spellings() {
            syntax.push(spelling);
        }
        let mut tags = HashSet::new();
        for text in syntax {
            // Runs of white space and whole words may be added tokens too.
            let found =
                tokenizer.find_user_defined(text).filter(|&(_, start)| text[start..].starts_with(['<', '[', ']']));
            tags.extend(found.map(|(token, _)| token));
        }
        Self { mark: unique_mark(input), tokenizer, tags }
    }

    /// Marks the control tokens and the tags in every string of `value`.
    pub(super) fn apply(&self, value: &Value) -> Value {
        self.mark_value(value, true)
    }

    /// As [`apply`](Self::apply), but it leaves the tags in the words of the system and of the assistant. The one may teach
    /// the model to write them, and templates look for reasoning in the other.
    pub(super) fn apply_to_messages(&self, messages: &Value) -> Value {
        let mark_message = |message: &Value| -> Value {
            let may_hold_tags = matches!(message["role"].as_str(), Some("system" | "developer" | "assistant"));
            let fields = message.as_object().into_iter().flatten();
            let mark = |key, field| self.mark_value(field, !may_hold_tags || key == "tool_calls");
            fields.map(|(key, field)| (self.mark_text(key, true), mark(key, field))).collect()
        };
        messages.as_array().into_iter().flatten().map(mark_message).collect()
    }

    fn mark_value(&self, value: &Value, marks_tags: bool) -> Value {
        let (text, item) = (|text| self.mark_text(text, marks_tags), |item| self.mark_value(item, marks_tags));
        match value {
            Value::String(string) => text(string).into(),
            Value::Array(items) => items.iter().map(item).collect(),
            Value::Object(fields) => fields.iter().map(|(key, field)| (text(key), item(field))).collect(),
            _ => value.clone(),
        }
    }

    fn mark_text(&self, text: &str, marks_tags: bool) -> String {
        let mut found: Vec<_> = self.tokenizer.find_controls(text).collect();
        if marks_tags && !self.tags.is_empty() {
            found.extend(self.tokenizer.find_user_defined(text).filter(|(token, _)| self.tags.contains(token)));
            found.sort_by_key(|&(_, start)| start);
        }
        let mut marked = String::with_capacity(text.len());
        let mut done = 0;
        for (_, start) in found {
            let end = text.ceil_char_boundary(start + 1);
            marked.extend([&text[done..end], &self.mark]);
            done = end;
        }
        marked + &text[done..]
    }

    /// Returns the prompt without marks, and the offset of the byte before each mark, in order.
    pub(super) fn remove(&self, marked: &str) -> (String, Vec<usize>) {
        let mut prompt = String::with_capacity(marked.len());
        let mut offsets = Vec::new();
        for (index, part) in marked.replace(&*SEAM, "").split(&self.mark).enumerate() {
            if index > 0 {
                offsets.extend(prompt.len().checked_sub(1));
            }
            prompt += part;
        }
        (prompt, offsets)
    }
}
