//! The small files that sit beside `tokenizer.json` in a Hugging Face folder.

use std::path::Path;

use serde_json::Value;

use super::decode_text_file;
use crate::{Error, Result};

/// Gives the text of a folder's file by its name, if there is one. A prepared model carries every file asked for.
pub(super) type ReadFile<'a> = &'a mut dyn FnMut(&str) -> Result<Option<String>>;

/// Each is null where the folder lacks the file.
pub(super) struct Configs {
    pub tokenizer: Value,
    pub generation: Value,
    special_tokens: Value,
    model: Value,
}

impl Configs {
    pub(super) fn read(folder: &Path, read_file: ReadFile) -> Result<Self> {
        let mut read = |name| {
            let path = folder.join(name);
            let Some(text) = read_file(name)? else { return Ok(Value::Null) };
            serde_json::from_str(&text).map_err(|error| Error::invalid_model(&path, format!("bad JSON: {error}")))
        };
        Ok(Self {
            tokenizer: read("tokenizer_config.json")?,
            generation: read("generation_config.json")?,
            special_tokens: read("special_tokens_map.json")?,
            model: read("config.json")?,
        })
    }

    /// How `bos_token` or the like is spelt. Files hold either the text or an object with it.
    pub(super) fn token_with_role(&self, role: &str) -> Option<&str> {
        let key = format!("{role}_token");
        let mut tokens = [&self.tokenizer[&key], &self.special_tokens[&key]].into_iter();
        tokens.find_map(|token| token.as_str().or(token["content"].as_str()))
    }

    /// `eos_token_id` is one id or a list.
    pub(super) fn end_tokens(&self) -> impl Iterator<Item = u32> {
        [&self.generation["eos_token_id"], &self.model["eos_token_id"]]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// `chat_template` is one template or a list of named ones.
    pub(super) fn chat_template(&self) -> Option<&str> {
        match &self.tokenizer["chat_template"] {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            template => template.as_str(),
        }
    }
}

pub(super) fn read_if_present(path: &Path) -> Result<Option<String>> {
    match std::fs::read(path) {
        Ok(bytes) => decode_text_file(&bytes).map(Some).map_err(|error| Error::invalid_model(path, error.to_string())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io(path, error)),
    }
}
