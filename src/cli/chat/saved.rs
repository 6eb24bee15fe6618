//! The file of a saved conversation: JSON with a version and the messages.

use std::path::Path;

use serde_json::{Value, json};

use super::conversation::Conversation;
use crate::cli::{Failure, Outcome, input};
use crate::format::replacement::replace;
use crate::server::read_messages;

const VERSION: u32 = 1;

fn to_json(conversation: &Conversation) -> Value {
    json!({"version": VERSION, "messages": conversation.messages()})
}

/// Whether a file holds just what [`save`] would write for some conversation.
fn is_own(path: &Path) -> bool {
    let Ok(found) = read(path) else { return false };
    from_json(found.clone(), path).is_ok_and(|conversation| found == to_json(&conversation))
}

/// It replaces only a file that it could have written, and that one whole or not at all.
pub(super) fn save(conversation: &Conversation, path: &Path) -> Outcome {
    if path.exists() && !is_own(path) {
        return Err(Failure::in_file(path, "this is not a saved conversation, so it is left alone: give another name"));
    }
    let json = format!("{:#}", to_json(conversation));
    replace(path, json.as_bytes()).map_err(|error| Failure::in_file(path, error))
}

pub(super) fn load(path: &Path) -> Outcome<Conversation> {
    from_json(read(path)?, path)
}

/// A file that another program wrote has no version, and may be a plain list of messages.
fn from_json(mut saved: Value, path: &Path) -> Outcome<Conversation> {
    if saved.is_array() {
        saved = json!({"messages": saved});
    }
    if let Some(version) = saved.get("version").filter(|&version| *version != VERSION) {
        return Err(Failure::in_file(path, format_args!("it has version {version}: open it with a newer Emberline")));
    }
    let messages = read_messages(&saved).map_err(|reason| Failure::in_file(path, reason))?;
    let out_of_turn =
        "its messages must be any system message, and then the user's and the model's in turn, with no calls";
    Conversation::of_messages(&messages).ok_or_else(|| Failure::in_file(path, out_of_turn))
}

fn read(path: &Path) -> Outcome<Value> {
    serde_json::from_str(&input::read_prompt_file(path)?)
        .map_err(|error| Failure::in_file(path, format_args!("this is not a saved conversation: {error}")))
}
