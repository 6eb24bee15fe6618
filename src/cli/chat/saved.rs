//! The file of a saved conversation: JSON with a version and the messages.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::conversation::Conversation;
use crate::cli::{Failure, Outcome, input};
use crate::server::read_messages;

const VERSION: u32 = 1;

fn to_json(conversation: &Conversation) -> Value {
    json!({"version": VERSION, "messages": conversation.messages()})
}

/// Whether a file holds just what [`save`] would write for some conversation.
fn is_own(path: &Path) -> bool {
    matches!((read(path), load(path)), (Ok(found), Ok(conversation)) if found == to_json(&conversation))
}

/// It replaces only a file that it could have written, and that one whole or not at all.
pub(super) fn save(conversation: &Conversation, path: &Path) -> Outcome {
    if path.exists() && !is_own(path) {
        return Err(Failure::in_file(path, "this is not a saved conversation, so it is left alone: give another name"));
    }
    let write = || -> std::io::Result<()> {
        // A link goes on pointing at the file.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&to_json(conversation))?)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().map_err(|error| Failure::in_file(path, error))
}

/// A file that another program wrote has no version, and may be a plain list of messages.
pub(super) fn load(path: &Path) -> Outcome<Conversation> {
    let mut saved = read(path)?;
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
