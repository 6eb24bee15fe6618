//! What a reply follows, and the form that it must take.

use super::reply_options::ReplyOptions;
use crate::text::{Conversation, Encode, Message, ReplyForm, ReplyReader, TextModel, effort_variables};
use crate::{Error, Result};

/// Needs no weights, so that a bad request can fail before a load or a queue.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    pub(super) reader: ReplyReader,
}

impl Prompt {
    pub(crate) fn chat(text: &TextModel, messages: &[Message], options: &ReplyOptions) -> Result<Self> {
        let mut variables = options.template_variables.clone();
        variables.extend(options.reasoning_effort.as_deref().map(effort_variables).unwrap_or_default());
        variables.extend(options.think.map(|think| ("enable_thinking".into(), think.into())));
        let conversation = Conversation { messages, variables, continues: options.continue_final_message };
        let (tokens, reader) = text.begin_chat(conversation, &reply_form(options))?;
        Ok(Self { tokens, reader })
    }

    pub(crate) fn raw(text: &TextModel, prompt: &str, options: &ReplyOptions) -> Result<Self> {
        Self::of_tokens(text, text.tokenizer.encode(prompt, Encode { add_bos: true, parse_special: true })?, options)
    }

    pub(crate) fn of_tokens(text: &TextModel, tokens: Vec<u32>, options: &ReplyOptions) -> Result<Self> {
        Ok(Self { tokens, reader: text.begin_completion(&reply_form(options))? })
    }

    pub(crate) fn check(&self, context: usize) -> Result<()> {
        match self.tokens.len() {
            0 => Err(Error::InvalidInput("the prompt is empty: give the model some text to follow".into())),
            needed if needed > context => Err(Error::ContextFull { needed, context }),
            _ => Ok(()),
        }
    }
}

fn reply_form(options: &ReplyOptions) -> ReplyForm<'_> {
    ReplyForm {
        schema: options.json_schema.as_deref(),
        tools: &options.tools,
        choice: &options.tool_choice,
        single_call: options.extras.single_call,
    }
}
