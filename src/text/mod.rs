//! Text in and text out: the tokenizer, the chat template, sampling and streaming.

mod folder;
mod message;
mod sampler;
mod sampling;
mod stream;
mod template;
#[cfg(test)]
mod testing;
mod text_file;
mod tokenizer;

use std::collections::BTreeMap;
use std::path::Path;

use self::folder::{Configs, ReadFile, read_if_present};
pub use self::message::{Message, Role};
pub(crate) use self::sampler::{Candidate, SHORTLIST, Sampler};
pub use self::sampling::Sampling;
pub(crate) use self::stream::TextStream;
pub(crate) use self::template::{ChatTemplate, TemplateOptions};
pub(crate) use self::text_file::decode_text_file;
pub(crate) use self::tokenizer::{Encode, Tokenizer};
use crate::format::gguf::{Gguf, Metadata};
use crate::format::locate::Location;
use crate::format::prepared::{self, Container};
use crate::{Error, Result};

/// All that a model's files say about text.
pub(crate) struct TextModel {
    pub tokenizer: Tokenizer,
    /// A fault in it is reported only when it is used.
    pub template: Option<ChatTemplate>,
    /// The model's own settings, over the defaults.
    pub sampling: Sampling,
}

impl TextModel {
    /// Reads no tensors.
    pub(crate) fn open(location: &Location) -> Result<Self> {
        match location {
            Location::Gguf(path) => Self::from_gguf(&Gguf::open(path)?.metadata),
            Location::Folder(folder) => Self::from_folder(folder, &mut |name| read_if_present(&folder.join(name))),
        }
    }

    /// The files that [`Self::open`] reads in a folder, by name.
    pub(crate) fn files_in(folder: &Path) -> Result<BTreeMap<String, String>> {
        let mut files = BTreeMap::new();
        Self::from_folder(folder, &mut |name| {
            Ok(read_if_present(&folder.join(name))?.inspect(|text| drop(files.insert(name.into(), text.clone()))))
        })?;
        Ok(files)
    }

    fn from_gguf(metadata: &Metadata) -> Result<Self> {
        if Container::of(metadata)? == Some(Container::Safetensors) {
            let mut read_file = |name: &str| Ok(prepared::source_file(metadata, name)?.map(Into::into));
            return Self::from_folder(metadata.path(), &mut read_file);
        }
        let template = metadata.string("tokenizer.chat_template")?;
        Ok(Self::new(Tokenizer::from_gguf(metadata)?, template, Sampling::from_gguf(metadata)?))
    }

    fn from_folder(folder: &Path, read_file: ReadFile) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let Some(json) = read_file("tokenizer.json")? else {
            let reason = "it has no tokenizer.json: save one with `transformers`, or use a GGUF of the model";
            return Err(Error::invalid_model(folder, reason));
        };
        let configs = Configs::read(folder, read_file)?;
        let tokenizer = Tokenizer::from_json(&path, &json, &configs)?;
        let template_file = read_file("chat_template.jinja")?;
        let template = template_file.as_deref().or(configs.chat_template());
        Ok(Self::new(tokenizer, template, Sampling::from_generation_config(&configs.generation)))
    }

    fn new(tokenizer: Tokenizer, template: Option<&str>, sampling: Sampling) -> Self {
        let template = template.filter(|source| !source.is_empty());
        Self { template: template.map(|source| ChatTemplate::unchecked(source, &tokenizer)), tokenizer, sampling }
    }
}

#[cfg(test)]
mod tests;
