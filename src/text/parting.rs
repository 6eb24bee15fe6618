//! Where later prompts are likely to part from a prompt.

use super::TextModel;
use super::chat_formats::reasoning_syntaxes;

/// A first message with fewer tokens is computed again more quickly than a state is saved.
const LEAST_FIRST_MESSAGE: usize = 64;
/// Enough for an empty block of reasoning that is spelt a byte at a time.
const TAIL_TOKENS: usize = 32;

impl TextModel {
    /// At most two lengths, both short of the `prompt`'s own.
    ///
    /// Other conversations share the first message, which holds the system prompt and the tools. The next turn shares all
    /// but any reasoning that the prompt opens, since templates leave out that of earlier turns.
    pub(crate) fn parting_points(&self, prompt: &[u32]) -> impl Iterator<Item = usize> {
        // The last token that is shared may be joined to what follows it, and a prompt's own last is always computed.
        let end = self.start_of_opened_reasoning(prompt).unwrap_or(prompt.len()).saturating_sub(1);
        let first_message = prompt.iter().position(|&token| self.tokenizer.ends_reply(token)).map(|last| last + 1);
        first_message.filter(|length| (LEAST_FIRST_MESSAGE..end).contains(length)).into_iter().chain([end])
    }

    /// The token at which reasoning begins, if the prompt ends with a block of it that is empty, whether open or closed.
    fn start_of_opened_reasoning(&self, prompt: &[u32]) -> Option<usize> {
        let mut tail = Vec::new();
        for (index, &token) in prompt.iter().enumerate().rev().take(TAIL_TOKENS) {
            tail.splice(..0, self.marked_bytes(token).iter().copied());
            for syntax in reasoning_syntaxes() {
                let inside = tail.trim_ascii().strip_prefix(syntax.open.as_bytes()).map(<[u8]>::trim_ascii);
                if inside.is_some_and(|inside| inside.is_empty() || inside == syntax.close.as_bytes()) {
                    return Some(index);
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use crate::text::Encode;
    use crate::text::testing::{USER_DEFINED, byte_level_gguf_with, from_gguf};

    #[test]
    fn a_prompt_parts_after_a_long_first_message_and_before_the_reasoning_that_it_opens() {
        let markers = [("<think>", USER_DEFINED), ("</think>", USER_DEFINED)];
        for markers in [&markers[..], &[]] {
            let model = from_gguf(&byte_level_gguf_with("qwen35", markers)).unwrap();
            let encode =
                |text: &str| model.tokenizer.encode(text, Encode { add_bos: false, parse_special: true }).unwrap();
            let points = |text: String| model.parting_points(&encode(&text)).collect::<Vec<_>>();
            let system = format!("<|im_start|>system\n{}<|im_end|>", "x".repeat(64));
            let turn = "<|im_start|>user\nHi<|im_end|><|im_start|>assistant";
            let expected = [encode(&system).len(), encode(&format!("{system}{turn}")).len()];
            for ending in ["\n", "\n<think>\n", "\n<think>\n\n</think>\n\n"] {
                assert_eq!(points(format!("{system}{turn}{ending}")), expected, "{ending:?}");
            }
            let begun = format!("{turn}\n<think>\nSo");
            assert_eq!(points(begun.clone()), [encode(&begun).len() - 1]);
        }
    }
}
