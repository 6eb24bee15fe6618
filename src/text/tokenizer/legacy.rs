//! The files that came before `tokenizer.json`: GPT-2's `vocab.json` and `merges.txt`, and SentencePiece's
//! `tokenizer.model`. They hold what a GGUF holds, so they are put into its keys.

use std::collections::HashMap;
use std::path::Path;

use super::Tokenizer;
use super::gguf::token_type::{CONTROL, NORMAL, UNUSED, USER_DEFINED};
use super::protobuf::{self, Field};
use super::vocabulary::MAX_GAPS;
use crate::format::gguf::{Metadata, Value};
use crate::text::folder::Configs;
use crate::{Error, Result};

#[derive(Clone)]
struct Entry {
    text: String,
    score: f32,
    token_type: i64,
}

impl Entry {
    const GAP: Self = Self { text: String::new(), score: 0.0, token_type: UNUSED };
}

impl Tokenizer {
    pub(in crate::text) fn from_vocabulary_and_merges(
        folder: &Path,
        vocabulary: &str,
        merges: &str,
        configs: &Configs,
    ) -> Result<Self> {
        let path = folder.join("vocab.json");
        let class = configs.tokenizer["tokenizer_class"].as_str().or(configs.model_type()).unwrap_or("gpt2");
        if !["gpt2", "opt"].iter().any(|name| class.to_lowercase().starts_with(name))
            || configs.tokenizer["add_prefix_space"] == true
        {
            return Err(unsupported(&path, "only GPT-2's own rules can be read from this file"));
        }
        let ids: HashMap<String, u32> = serde_json::from_str(vocabulary)
            .map_err(|error| Error::invalid_model(&path, format!("bad JSON: {error}")))?;
        let numbered = ids.into_iter().map(|(text, id)| (id, Entry { text, score: 0.0, token_type: NORMAL }));
        let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        let keys = vec![
            ("model", Value::String("gpt2".into())),
            ("pre", Value::String("gpt-2".into())),
            ("merges", Value::Strings(merges.map(Into::into).collect())),
        ];
        assemble(&path, numbered.collect(), keys, configs, "<|endoftext|>")
    }

    pub(in crate::text) fn from_sentencepiece(path: &Path, model: &[u8], configs: &Configs) -> Result<Self> {
        let damaged = || Error::invalid_model(path, "this is not a SentencePiece model: fetch the file again");
        let model = SentencePieceModel::parse(model).ok_or_else(damaged)?;
        if !model.merges_pairs || model.rewrites_text {
            return Err(unsupported(path, "only a BPE model that keeps its text as it is can be read from this file"));
        }
        let adds_space = configs.tokenizer["add_prefix_space"].as_bool().unwrap_or(model.adds_space);
        let keys = vec![("model", Value::String("llama".into())), ("add_space_prefix", Value::Boolean(adds_space))];
        assemble(path, (0..).zip(model.entries).collect(), keys, configs, "")
    }
}

fn unsupported(path: &Path, reason: &str) -> Error {
    Error::Unsupported(format!("{}: {reason}: save a tokenizer.json with `transformers`", path.display()))
}

/// Adds what the configs say to `keys`, which lack their common prefix. `usual` is the token for a role that they
/// leave open.
fn assemble(
    path: &Path,
    mut numbered: Vec<(u32, Entry)>,
    mut keys: Vec<(&str, Value)>,
    configs: &Configs,
    usual: &str,
) -> Result<Tokenizer> {
    numbered.extend(configs.added_tokens().map(|(id, text, is_special)| {
        (id, Entry { text: text.into(), score: 0.0, token_type: if is_special { CONTROL } else { USER_DEFINED } })
    }));
    let count = numbered.iter().map(|&(id, _)| id as usize + 1).max().unwrap_or(0);
    if count > numbered.len() + MAX_GAPS {
        return Err(Error::invalid_model(
            path,
            format!("it has the id {}, but only {} tokens", count - 1, numbered.len()),
        ));
    }
    let mut entries = vec![Entry::GAP; count];
    for (id, entry) in numbered {
        entries[id as usize] = entry;
    }

    for (role, key) in
        [("bos", "bos_token_id"), ("eos", "eos_token_id"), ("unk", "unknown_token_id"), ("pad", "padding_token_id")]
    {
        let text = configs.token_with_role(role).or((role != "pad").then_some(usual)).filter(|text| !text.is_empty());
        if let Some(id) = entries.iter().position(|entry| Some(entry.text.as_str()) == text) {
            entries[id].token_type = CONTROL;
            keys.push((key, Value::Integer(id as i128)));
        }
    }
    keys.extend(configs.tokenizer["add_bos_token"].as_bool().map(|adds| ("add_bos_token", Value::Boolean(adds))));
    let (texts, scores, types) = entries.into_iter().map(|entry| (entry.text, entry.score, entry.token_type)).collect();
    keys.extend([
        ("tokens", Value::Strings(texts)),
        ("scores", Value::Floats(scores)),
        ("token_type", Value::Integers(types)),
        ("eos_token_ids", Value::Integers(configs.end_tokens().map(Into::into).collect())),
    ]);
    let keys = keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    Tokenizer::from_gguf(&Metadata::from_values(path, keys.collect()))
}

/// The field numbers and defaults are those of `sentencepiece_model.proto`.
struct SentencePieceModel {
    entries: Vec<Entry>,
    merges_pairs: bool,
    rewrites_text: bool,
    adds_space: bool,
}

impl SentencePieceModel {
    fn parse(bytes: &[u8]) -> Option<Self> {
        const BPE: u64 = 2;
        let mut model = Self { entries: Vec::new(), merges_pairs: false, rewrites_text: false, adds_space: true };
        let mut joins_spaces = true;
        for (part, message) in protobuf::fields(bytes)? {
            let Field::Bytes(message) = message else { continue };
            let mut entry = Entry { token_type: NORMAL, ..Entry::GAP };
            // The parts are 1, a piece; 2, how it was trained; and 3, its normaliser.
            for (number, field) in protobuf::fields(message)? {
                match (part, number, field) {
                    (1, 1, Field::Bytes(text)) => entry.text = String::from_utf8_lossy(text).into(),
                    (1, 2, Field::Float(score)) => entry.score = score,
                    (1, 3, Field::Integer(token_type)) => entry.token_type = token_type.try_into().ok()?,
                    (2, 3, Field::Integer(algorithm)) => model.merges_pairs = algorithm == BPE,
                    (3, 2, Field::Bytes(replacements)) => model.rewrites_text = !replacements.is_empty(),
                    (3, 3, Field::Integer(flag)) => model.adds_space = flag != 0,
                    (3, 4, Field::Integer(flag)) => joins_spaces = flag != 0,
                    _ => {}
                }
            }
            model.entries.extend((part == 1).then_some(entry));
        }
        model.rewrites_text |= joins_spaces;
        (!model.entries.is_empty()).then_some(model)
    }
}
