//! The file of a saved conversation: JSON with a version and the messages.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::conversation::Conversation;
use crate::Message;
use crate::cli::{Failure, Outcome, input};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    /// A file that another program wrote has none.
    version: Option<u32>,
    messages: Vec<Message>,
}

/// It replaces only a file that it could have written, and that one whole or not at all.
pub(super) fn save(conversation: &Conversation, path: &Path) -> Outcome {
    if path.exists() && !read(path).is_ok_and(|saved| saved.version == Some(VERSION)) {
        return Err(Failure::in_file(path, "this is not a saved conversation, so it is left alone: give another name"));
    }
    let write = || -> std::io::Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&Saved {
            version: Some(VERSION),
            messages: conversation.messages(),
        })?)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(|error| Failure::in_file(path, error))
}

pub(super) fn load(path: &Path) -> Outcome<Conversation> {
    let Saved { version, messages } = read(path)?;
    if let Some(version) = version.filter(|&version| version != VERSION) {
        return Err(Failure::in_file(path, format_args!("it has version {version}: open it with a newer Emberline")));
    }
    let out_of_turn = "its messages must be any system message, and then the user's and the model's in turn";
    Conversation::of_messages(&messages).ok_or_else(|| Failure::in_file(path, out_of_turn))
}

fn read(path: &Path) -> Outcome<Saved> {
    serde_json::from_str(&input::read_prompt_file(path)?)
        .map_err(|error| Failure::in_file(path, format_args!("this is not a saved conversation: {error}")))
}
