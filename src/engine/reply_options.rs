//! What a caller can ask of a reply.

use serde_json::{Map, Value};

use crate::Cancel;
use crate::text::{Sampling, Tool, ToolChoice};

/// How a reply is written, and when it ends.
///
/// ```
/// let mut options = emberline::ReplyOptions::default().with_max_tokens(200).with_stop("\n\n");
/// options.ignore_eos = true;
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ReplyOptions {
    /// The most tokens to write. Default: `None`, as many as the context has room for.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen. Default: `None`, for [`Model::sampling`](crate::Model::sampling).
    pub sampling: Option<Sampling>,
    /// The reply ends where one of these would start. They may spell out control tokens. Default: none.
    pub stop: Vec<String>,
    /// Never chooses a token that ends the model's turn. Default: `false`.
    pub ignore_eos: bool,
    /// Lets another thread end the reply, within a token or a chunk of the prompt. Default: `None`.
    pub cancel: Option<Cancel>,
    /// Asks a reasoning model to think first, or not to. Default: `None`, as its template has it.
    pub think: Option<bool>,
    /// Asks a reasoning model to think this much, such as `low`, `medium` or `high`. `none` turns reasoning off where the
    /// model allows that. Default: `None`, as its template has it.
    pub reasoning_effort: Option<String>,
    /// The functions that the model may call, in a chat. Default: none.
    pub tools: Vec<Tool>,
    /// Whether it must call one. Default: [`ToolChoice::Auto`].
    pub tool_choice: ToolChoice,
    /// A JSON Schema, as JSON text, that the answer is held to as it is sampled. The model is not shown it, so say in
    /// the prompt what you want. A reply that ends with [`FinishReason::Length`](crate::FinishReason::Length) may be
    /// incomplete. Default: `None`.
    pub json_schema: Option<String>,
    /// Goes on from the last message of a chat, which must be the assistant's, instead of starting a new turn. The
    /// reply is only what follows that message. Default: `false`.
    pub continue_final_message: bool,
    /// More variables for the chat template, such as `date_string`. Default: none.
    pub template_variables: Map<String, Value>,
    /// Keeps each token's log-probability, with those of this many of the likeliest tokens, for
    /// [`Reply::take_logprobs`](crate::Reply::take_logprobs). Default: `None`.
    pub logprobs: Option<usize>,
    pub(crate) extras: Extras,
}

impl ReplyOptions {
    /// Sets [`max_tokens`](Self::max_tokens).
    #[must_use]
    pub fn with_max_tokens(mut self, max_tokens: usize) -> Self {
        self.max_tokens = Some(max_tokens);
        self
    }

    /// Sets [`sampling`](Self::sampling).
    #[must_use]
    pub fn with_sampling(mut self, sampling: Sampling) -> Self {
        self.sampling = Some(sampling);
        self
    }

    /// Adds to [`stop`](Self::stop).
    #[must_use]
    pub fn with_stop(mut self, stop: impl Into<String>) -> Self {
        self.stop.push(stop.into());
        self
    }

    /// Sets [`ignore_eos`](Self::ignore_eos).
    #[must_use]
    pub fn with_ignore_eos(mut self, ignore_eos: bool) -> Self {
        self.ignore_eos = ignore_eos;
        self
    }

    /// Sets [`cancel`](Self::cancel).
    #[must_use]
    pub fn with_cancel(mut self, cancel: Cancel) -> Self {
        self.cancel = Some(cancel);
        self
    }

    /// Sets [`think`](Self::think).
    #[must_use]
    pub fn with_think(mut self, think: bool) -> Self {
        self.think = Some(think);
        self
    }

    /// Sets [`reasoning_effort`](Self::reasoning_effort).
    #[must_use]
    pub fn with_reasoning_effort(mut self, effort: impl Into<String>) -> Self {
        self.reasoning_effort = Some(effort.into());
        self
    }

    /// Adds to [`tools`](Self::tools).
    #[must_use]
    pub fn with_tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Sets [`tool_choice`](Self::tool_choice).
    #[must_use]
    pub fn with_tool_choice(mut self, tool_choice: ToolChoice) -> Self {
        self.tool_choice = tool_choice;
        self
    }

    /// Sets [`json_schema`](Self::json_schema).
    #[must_use]
    pub fn with_json_schema(mut self, schema: impl Into<String>) -> Self {
        self.json_schema = Some(schema.into());
        self
    }

    /// Sets [`continue_final_message`](Self::continue_final_message).
    #[must_use]
    pub fn with_continue_final_message(mut self, continues: bool) -> Self {
        self.continue_final_message = continues;
        self
    }

    /// Adds to [`template_variables`](Self::template_variables).
    #[must_use]
    pub fn with_template_variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.template_variables.insert(name.into(), value.into());
        self
    }

    /// Sets [`logprobs`](Self::logprobs).
    #[must_use]
    pub fn with_logprobs(mut self, top: usize) -> Self {
        self.logprobs = Some(top);
        self
    }
}

/// What only the server can ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Extras {
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// Ends the reply after its first tool call.
    pub single_call: bool,
}
