//! The APIs that clients speak. Each reads its requests into one [`Job`], and writes a reply's events in its own form.

mod blocks;
mod chat_request;
mod chat_response;
mod counting;
mod logprobs;
mod messages_request;
mod messages_response;
mod request;
mod responder;
mod responses_request;
mod responses_response;
mod sampler_chain;
mod unsupported;

pub(crate) use self::chat_request::read_messages;
pub(super) use self::counting::{count_message_tokens, tokenize};
pub(super) use self::request::{Endpoint, Job};
pub(super) use self::responder::{Frame, Responder, failure_frame, responder};
pub(super) use self::responses_request::NOTHING_IS_STORED;
