//! The files of a Hugging Face folder that concern text.

use std::path::Path;

use serde_json::Value;

use super::decode_text_file;
use crate::format::file;
use crate::{Error, Result};

/// Gives the text of a folder's file by its name, if there is one. A prepared model carries every file asked for.
pub(super) type ReadFile<'a> = &'a mut dyn FnMut(&str) -> Result<Option<String>>;

/// A model folder's JSON configuration files. Each is null where the folder lacks the file.
pub(super) struct Configs {
    pub tokenizer: Value,
    pub generation: Value,
    special_tokens: Value,
    added_tokens: Value,
    model: Value,
}

impl Configs {
    pub(super) fn read(folder: &Path, read_file: ReadFile) -> Result<Self> {
        let mut read = |name| {
            let path = folder.join(name);
            let Some(text) = read_file(name)? else { return Ok(Value::Null) };
            let text = if name == "config.json" { crate::format::json::without_infinity(&text) } else { text };
            serde_json::from_str(&text).map_err(|error| Error::invalid_model(&path, format!("bad JSON: {error}")))
        };
        Ok(Self {
            tokenizer: read("tokenizer_config.json")?,
            generation: read("generation_config.json")?,
            special_tokens: read("special_tokens_map.json")?,
            added_tokens: read("added_tokens.json")?,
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
        [&self.generation["eos_token_id"], &self.model["eos_token_id"], &self.model["text_config"]["eos_token_id"]]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// The tokens that were added after training: each one's id, its text, and whether it is a control token.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = (u32, &str, bool)> {
        let is_listed = |text: &str| {
            let lists =
                [&self.tokenizer, &self.special_tokens].map(|file| file["additional_special_tokens"].as_array());
            lists.into_iter().flatten().flatten().any(|token| token == text || token["content"] == text)
        };
        let plain = self.added_tokens.as_object().into_iter().flatten();
        let described = self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
        plain.filter_map(move |(text, id)| Some((id.as_u64()?.try_into().ok()?, text.as_str(), is_listed(text)))).chain(
            described.filter_map(|(id, token)| {
                Some((id.parse().ok()?, token["content"].as_str()?, token["special"] == true))
            }),
        )
    }

    pub(super) fn model_type(&self) -> Option<&str> {
        self.model["model_type"].as_str()
    }

    /// `chat_template` is a list of named templates, or only the default.
    pub(super) fn chat_template(&self, name: &str) -> Option<&str> {
        match &self.tokenizer["chat_template"] {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            template => template.as_str().filter(|_| name == "default"),
        }
    }
}

/// The one file that is not text. It is read as Latin-1, so that [`ReadFile`] can give it too.
pub(super) const SENTENCEPIECE_MODEL: &str = "tokenizer.model";

pub(super) fn latin1_bytes(text: &str) -> Vec<u8> {
    text.chars().map(|character| character as u8).collect()
}

pub(super) fn read_if_present(path: &Path) -> Result<Option<String>> {
    // Twice the size of a `tokenizer.json` with 260,000 tokens.
    const MAX_BYTES: usize = 64 << 20;
    if path.metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
        return Ok(None);
    }
    let bytes = file::read_small(path, MAX_BYTES)?;
    if path.ends_with(SENTENCEPIECE_MODEL) {
        return Ok(Some(bytes.iter().copied().map(char::from).collect()));
    }
    decode_text_file(&bytes).map(Some).map_err(|error| Error::invalid_model(path, error.to_string()))
}
