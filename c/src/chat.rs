//! A reply, handed over piece by piece.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use emberline::{Error, Event, FinishReason, Message, Model, ReplyOptions, Result};

use crate::model::{EmberlineCancel, EmberlineModel};
use crate::status::{EmberlineStatus, guarded, is_null, text};

/// One turn of a conversation.
#[repr(C)]
pub struct EmberlineMessage {
    /// "system", "user" or "assistant".
    pub role: *const c_char,
    pub content: *const c_char,
}

/// How a reply is written. Start from `emberline_reply_options`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct EmberlineReplyOptions {
    /// The most tokens to write, or 0 for as many as the context holds.
    pub max_tokens: usize,
    /// 0 always takes the likeliest token. A negative one is the model's own.
    pub temperature: f32,
    /// A negative one is a fresh seed.
    pub seed: i64,
    /// A JSON Schema that the answer is held to, or null.
    pub json_schema: *const c_char,
    pub cancel: *const EmberlineCancel,
}

/// What a callback is told.
#[repr(C)]
pub enum EmberlineEvent {
    /// The next piece of the answer.
    Text = 0,
    /// The next piece of what the model thinks before it answers.
    Reasoning = 1,
    /// The model has ended its turn. The text is empty.
    Stop = 2,
    /// The reply has reached `max_tokens`, or filled the context. The text is empty.
    Length = 3,
}

/// `text` is `length` bytes of whole UTF-8 characters and then a zero, and lasts until the callback returns. Returning
/// false cancels the reply. The callback must not throw or jump out.
pub type EmberlineCallback = Option<
    unsafe extern "C" fn(user_data: *mut c_void, event: EmberlineEvent, text: *const c_char, length: usize) -> bool,
>;

/// The default options of a reply.
#[unsafe(no_mangle)]
pub extern "C" fn emberline_reply_options() -> EmberlineReplyOptions {
    EmberlineReplyOptions { max_tokens: 0, temperature: -1.0, seed: -1, json_schema: null(), cancel: null() }
}

/// Writes the model's next turn after `count` messages, and calls `callback` on this thread until it is done. Pass the
/// whole conversation each time: what the cache holds of it is not computed again.
///
/// # Safety
/// Each pointer is null or valid, and each text ends with a zero. Null `options` are the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emberline_chat(
    model: *const EmberlineModel,
    messages: *const EmberlineMessage,
    count: usize,
    options: *const EmberlineReplyOptions,
    callback: EmberlineCallback,
    user_data: *mut c_void,
) -> EmberlineStatus {
    // SAFETY: the caller's promise.
    guarded(|| unsafe {
        let EmberlineModel(model) = model.as_ref().ok_or_else(|| is_null("model"))?;
        let callback = callback.ok_or_else(|| is_null("callback"))?;
        if messages.is_null() {
            return Err(is_null("messages"));
        }
        let messages = (0..count).map(|index| message(&*messages.add(index))).collect::<Result<Vec<_>>>()?;
        let options = reply_options(model, options.as_ref().copied().unwrap_or(emberline_reply_options()))?;
        for event in model.session()?.chat(&messages, &options)? {
            let (event, mut text) = match event? {
                Event::Text(text) => (EmberlineEvent::Text, text),
                Event::Reasoning(text) => (EmberlineEvent::Reasoning, text),
                Event::Done { reason: FinishReason::Length, .. } => (EmberlineEvent::Length, String::new()),
                Event::Done { .. } => (EmberlineEvent::Stop, String::new()),
                _ => continue,
            };
            let is_last = matches!(event, EmberlineEvent::Stop | EmberlineEvent::Length);
            text.push('\0');
            if !callback(user_data, event, text.as_ptr().cast(), text.len() - 1) && !is_last {
                return Err(Error::Cancelled);
            }
        }
        Ok(())
    })
}

/// # Safety
/// As for `emberline_chat`.
unsafe fn message(&EmberlineMessage { role, content }: &EmberlineMessage) -> Result<Message> {
    // SAFETY: the caller's promise.
    let (role, content) = unsafe { (text(role, "a role")?, text(content, "a message")?) };
    let content = content.ok_or_else(|| is_null("a message"))?;
    match role.ok_or_else(|| is_null("a role"))? {
        "system" => Ok(Message::system(content)),
        "user" => Ok(Message::user(content)),
        "assistant" => Ok(Message::assistant(content)),
        other => Err(Error::InvalidInput(format!("{other:?} is no role: give system, user or assistant"))),
    }
}

/// # Safety
/// As for `emberline_chat`.
unsafe fn reply_options(model: &Model, given: EmberlineReplyOptions) -> Result<ReplyOptions> {
    let mut sampling = model.sampling();
    sampling.seed = given.seed.try_into().ok();
    // A NaN is passed on, to be refused.
    if given.temperature >= 0.0 || given.temperature.is_nan() {
        sampling.temperature = given.temperature;
    }
    let mut options = ReplyOptions::default().with_sampling(sampling);
    options.max_tokens = (given.max_tokens > 0).then_some(given.max_tokens);
    // SAFETY: the caller's promise.
    unsafe {
        options.json_schema = text(given.json_schema, "json_schema")?.map(Into::into);
        options.cancel = given.cancel.as_ref().map(|cancel| cancel.0.clone());
    }
    Ok(options)
}
