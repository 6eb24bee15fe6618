//! The text that `prepare` profiles a model on when it is given none. It was written for Emberline.

use crate::Result;
use crate::text::{Encode, Message, TemplateOptions, TextModel};

const PROSE: &str = include_str!("prose.txt");
const CODE: &str = include_str!("code.txt");
const NUMBERS: &str = include_str!("numbers.txt");
const LANGUAGES: &str = include_str!("languages.txt");
const CHAT: &str = include_str!("chat.txt");

/// The line between two passages of a file.
const SEPARATOR: &str = "%%";
const USER: &str = "User: ";
const ASSISTANT: &str = "Assistant: ";
const PLAIN: Encode = Encode { add_bos: false, parse_special: false };

/// The default text, with no BOS. Conversations go through the model's chat template if it has one, as they will when
/// it is used. The kinds are interleaved, so any stretch of a few thousand tokens has them all.
pub(crate) fn tokens(model: &TextModel) -> Result<Vec<u32>> {
    let (mut tokens, mut refusal) = (Vec::new(), None);
    for passage in interleaved() {
        // A vocabulary may lack a script altogether, and the model is then never given it.
        match as_chat(model, &passage).map_or_else(|| model.tokenizer.encode(&(passage + "\n\n"), PLAIN), Ok) {
            Ok(more) => tokens.extend(more),
            Err(error) => refusal = Some(error),
        }
    }
    refusal.filter(|_| tokens.is_empty()).map_or(Ok(tokens), Err)
}

/// Each file's passages, spread evenly over the whole.
fn interleaved() -> Vec<String> {
    let mut placed = Vec::new();
    for file in [PROSE, CODE, NUMBERS, CHAT, LANGUAGES] {
        // By lines, since a checkout on Windows may have changed their ends.
        let lines: Vec<_> = file.lines().collect();
        let passages: Vec<_> = lines.split(|line| *line == SEPARATOR).map(|lines| lines.join("\n")).collect();
        let count = passages.len() as f64;
        placed.extend(passages.into_iter().enumerate().map(|(index, text)| ((index as f64 + 0.5) / count, text)));
    }
    placed.sort_by(|left, right| left.0.total_cmp(&right.0));
    placed.into_iter().map(|(_, text)| text).collect()
}

/// `None` if the passage is no conversation, or the model has no template that takes it.
fn as_chat(model: &TextModel, passage: &str) -> Option<Vec<u32>> {
    let (tokenizer, messages) = (&model.tokenizer, messages(passage)?);
    let (reply, asked) = messages.split_last()?;
    let mut tokens = model.template.as_ref()?.encode(tokenizer, asked, &TemplateOptions::default()).ok()?;
    tokens.drain(..usize::from(tokens.first().copied() == tokenizer.bos()).min(tokens.len()));
    tokens.extend(tokenizer.encode(&reply.content, PLAIN).ok()?);
    tokens.extend(tokenizer.end_tokens().first());
    Some(tokens)
}

fn messages(passage: &str) -> Option<Vec<Message>> {
    let mut messages: Vec<Message> = Vec::new();
    for line in passage.lines() {
        match (line.strip_prefix(USER), line.strip_prefix(ASSISTANT)) {
            (Some(text), _) => messages.push(Message::user(text)),
            (_, Some(text)) => messages.push(Message::assistant(text)),
            _ => messages.last_mut()?.content.extend(["\n", line]),
        }
    }
    Some(messages)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::locate::Location;
    use crate::text::{ChatTemplate, Role};

    #[test]
    fn every_quarter_of_the_text_has_every_kind() {
        let passages = interleaved();
        for quarter in passages.chunks(passages.len().div_ceil(4)) {
            for file in [PROSE, CODE, NUMBERS, CHAT, LANGUAGES] {
                assert!(quarter.iter().any(|passage| file.contains(passage.lines().next().unwrap())));
            }
        }
    }

    #[test]
    fn conversations_alternate_and_end_with_a_reply() {
        let conversations: Vec<_> = interleaved().iter().filter_map(|passage| messages(passage)).collect();
        assert_eq!(conversations.len(), CHAT.matches(SEPARATOR).count() + 1);
        for pair in conversations.iter().flat_map(|messages| messages.chunks(2)) {
            assert_eq!(pair.iter().map(|message| message.role).collect::<Vec<_>>(), [Role::User, Role::Assistant]);
        }
    }

    #[test]
    fn conversations_take_the_models_template_unless_it_refuses_them() {
        let mut model = TextModel::open(&Location::Gguf("models/yardstick/dense.Q4_0.gguf".into())).unwrap();
        let mut text_with = |template: &str| {
            model.template = Some(ChatTemplate::new(template, &model.tokenizer).unwrap());
            let tokens = tokens(&model).unwrap();
            assert!(!tokens.contains(&model.tokenizer.bos().unwrap()));
            let bytes = tokens.iter().flat_map(|&token| model.tokenizer.token_bytes(token)).copied();
            String::from_utf8(bytes.collect()).unwrap()
        };
        let templated = text_with("{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}");
        assert!(templated.contains("[user]Why does bread") && !templated.contains(USER));
        assert!(text_with("{{ raise_exception('no') }}").contains("User: Why does bread"));
    }
}
