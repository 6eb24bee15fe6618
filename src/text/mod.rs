//! Text in and text out: the tokenizer, the chat template, sampling and streaming.

mod built_in_tools;
mod chat;
mod chat_formats;
mod constraint;
mod folder;
mod grammar;
mod infill;
mod logprobs;
mod message;
mod parting;
mod sampler;
mod sampling;
mod schema;
mod stream;
mod template;
#[cfg(test)]
mod testing;
mod text_file;
mod tokenizer;
mod tools;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

pub(crate) use self::chat::{Conversation, ReplyForm, ReplyReader};
pub(crate) use self::chat_formats::{Ending, Part, ReplyParser, after_reasoning};
use self::chat_formats::{Marker, Markers};
pub(crate) use self::constraint::Constraint;
use self::folder::{Configs, ReadFile, SENTENCEPIECE_MODEL, latin1_bytes, read_if_present};
pub use self::logprobs::Logprobs;
pub use self::message::{Message, Role};
pub(crate) use self::sampler::{Candidate, PENALTY_WINDOW, Sampler, TOP_K_LOGITS};
pub use self::sampling::Sampling;
pub(crate) use self::stream::TextStream;
pub(crate) use self::template::{ChatTemplate, TemplateOptions, effort_variables};
pub(crate) use self::text_file::decode_text_file;
pub(crate) use self::tokenizer::{Encode, Tokenizer};
pub use self::tools::{Tool, ToolCall, ToolChoice};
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
    /// The tokens that mark reasoning and calls, found for the first reply.
    markers: OnceLock<Markers>,
    /// Made for the first reply that needs a grammar.
    grammars: OnceLock<Result<llguidance::ParserFactory, String>>,
}

impl TextModel {
    /// Loads what a model's files say about text, without reading any tensors.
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

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        if Container::of(metadata)? == Some(Container::Safetensors) {
            let mut read_file = |name: &str| Ok(prepared::source_file(metadata, name)?.map(Into::into));
            return Self::from_folder(metadata.path(), &mut read_file);
        }
        let templates =
            [metadata.string("tokenizer.chat_template")?, metadata.string("tokenizer.chat_template.tool_use")?];
        Ok(Self::new(Tokenizer::from_gguf(metadata)?, templates, Sampling::from_gguf(metadata)?))
    }

    fn from_folder(folder: &Path, read_file: ReadFile) -> Result<Self> {
        let configs = Configs::read(folder, read_file)?;
        let tokenizer = read_tokenizer(folder, read_file, &configs)?;
        let files = [read_file("chat_template.jinja")?, read_file("additional_chat_templates/tool_use.jinja")?];
        let templates = match &files {
            [None, None] => ["default", "tool_use"].map(|name| configs.chat_template(name)),
            files => files.each_ref().map(Option::as_deref),
        };
        Ok(Self::new(tokenizer, templates, Sampling::from_generation_config(&configs.generation)))
    }

    /// Takes the default template, and the one for conversations with tools.
    fn new(tokenizer: Tokenizer, templates: [Option<&str>; 2], sampling: Sampling) -> Self {
        let [default, for_tools] = templates.map(|template| template.filter(|source| !source.is_empty()));
        let template = default.map(|source| ChatTemplate::unchecked(source, for_tools, &tokenizer));
        Self { tokenizer, template, sampling, markers: OnceLock::new(), grammars: OnceLock::new() }
    }

    fn markers(&self) -> &Markers {
        self.markers.get_or_init(|| Markers::of(&self.tokenizer))
    }

    /// The marker of reasoning or calls that `token` is, if it is one.
    pub(crate) fn marker(&self, token: u32) -> Option<Marker> {
        self.markers().of_token(token)
    }

    /// What a token shows, or the marker that it is. Models differ in which markers are control tokens.
    pub(crate) fn marked_bytes(&self, token: u32) -> &[u8] {
        self.marker(token).map_or_else(|| self.tokenizer.token_bytes(token), |marker| marker.spelling.as_bytes())
    }
}

fn read_tokenizer(folder: &Path, read_file: ReadFile, configs: &Configs) -> Result<Tokenizer> {
    if let Some(json) = read_file("tokenizer.json")? {
        Tokenizer::from_json(&folder.join("tokenizer.json"), &json, configs)
    } else if let Some(model) = read_file(SENTENCEPIECE_MODEL)? {
        Tokenizer::from_sentencepiece(&folder.join(SENTENCEPIECE_MODEL), &latin1_bytes(&model), configs)
    } else if let (Some(vocabulary), Some(merges)) = (read_file("vocab.json")?, read_file("merges.txt")?) {
        Tokenizer::from_vocabulary_and_merges(folder, &vocabulary, &merges, configs)
    } else {
        let reason = "it has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt: \
                      fetch the tokenizer's files too, or name a GGUF model by its file";
        Err(Error::invalid_model(folder, reason))
    }
}

#[cfg(test)]
mod tests;
