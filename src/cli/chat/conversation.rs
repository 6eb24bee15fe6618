//! The turns of a chat, kept within the context.

use crate::engine::Prompt;
use crate::text::TextModel;
use crate::{Message, ReplyOptions, Result, Role};

#[derive(Clone)]
pub(super) struct Conversation {
    pub system: Option<String>,
    /// Each question with its answer.
    turns: Vec<[Message; 2]>,
    /// How many of the oldest turns the model is no longer shown. They are still saved.
    dropped: usize,
    /// One that has no answer yet.
    question: Option<String>,
    /// Whether `question` was the last turn's, whose answer is to be replaced.
    is_again: bool,
}

impl Conversation {
    pub(super) fn new(system: Option<String>) -> Self {
        Self { system, turns: Vec::new(), dropped: 0, question: None, is_again: false }
    }

    /// `None` unless any system message comes first, and then the user and the model take turns, with no calls.
    pub(super) fn of_messages(mut messages: &[Message]) -> Option<Self> {
        let has_system = messages.first().is_some_and(|message| message.role == Role::System);
        let system = messages.split_off(..usize::from(has_system))?.first().map(|message| message.content.clone());
        let (turns, rest) = messages.as_chunks::<2>();
        let are_in_turn = turns.iter().all(|[question, answer]| {
            (question.role, answer.role) == (Role::User, Role::Assistant) && answer.tool_calls.is_empty()
        });
        let question = rest.first().map(|message| message.content.clone());
        (are_in_turn && rest.iter().all(|message| message.role == Role::User)).then(|| Self {
            system,
            turns: turns.to_vec(),
            dropped: 0,
            question,
            is_again: false,
        })
    }

    pub(super) fn messages(&self) -> Vec<Message> {
        self.messages_from(0)
    }

    fn messages_from(&self, first_turn: usize) -> Vec<Message> {
        let (system, question) = (self.system.iter().map(Message::system), self.question.iter().map(Message::user));
        system.chain(self.turns[first_turn..].concat()).chain(question).collect()
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.system.take());
    }

    pub(super) fn asking(&self, question: String) -> Self {
        Self { question: Some(question), is_again: false, ..self.clone() }
    }

    pub(super) fn asking_again(&self) -> Option<Self> {
        let mut again = self.clone();
        if again.question.is_none() {
            let [question, _] = again.turns.pop()?;
            (again.question, again.is_again) = (Some(question.content), true);
            again.dropped = again.dropped.min(again.turns.len());
        }
        Some(again)
    }

    /// Keeps the question of an `attempt` that got no answer, until another is asked.
    pub(super) fn remember_unanswered(&mut self, attempt: &Self) {
        self.question = attempt.question.clone().filter(|_| !attempt.is_again);
    }

    pub(super) fn answer(&mut self, text: &str, reasoning: &str) {
        let answer =
            Message { reasoning: (!reasoning.is_empty()).then(|| reasoning.into()), ..Message::assistant(text) };
        self.turns.extend(self.question.take().map(|question| [Message::user(question), answer]));
        self.is_again = false;
    }

    /// Drops the oldest turns if the reply would lack room. Returns the prompt, and how many were dropped this time.
    pub(super) fn fit(&mut self, text: &TextModel, options: &ReplyOptions, context: usize) -> Result<(Prompt, usize)> {
        let without = |dropped: usize| Prompt::chat(text, &self.messages_from(dropped), options);
        let most = context - options.max_tokens.unwrap_or(usize::MAX).min(context / 4);
        let whole = without(self.dropped)?;
        if whole.tokens.len() <= most {
            return Ok((whole, 0));
        }
        let (mut prompt, mut dropped) = (without(self.turns.len())?, self.turns.len());
        prompt.check(context)?;
        // All that is kept must be computed again, so this leaves room for several turns and not just one.
        let target = prompt.tokens.len().midpoint(most).min(most);
        for fewer in (self.dropped..self.turns.len()).rev() {
            let longer = without(fewer)?;
            if longer.tokens.len() > target {
                break;
            }
            (prompt, dropped) = (longer, fewer);
        }
        let before = std::mem::replace(&mut self.dropped, dropped);
        Ok((prompt, dropped - before))
    }
}
