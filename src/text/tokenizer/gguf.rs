//! The tokenizer in a GGUF's `tokenizer.ggml.*` keys.

use super::byte_level::ByteLevel;
use super::finder::Finder;
use super::published::{PUBLISHED, Published, fingerprint};
use super::sentencepiece::SentencePiece;
use super::split::Rule;
use super::vocabulary::{Kind, Piece, Spelling, Vocabulary, mark_end_tokens};
use super::{Accept, Encoder, Tokenizer};
use crate::format::gguf::Metadata;
use crate::{Error, Result};

/// Values of `tokenizer.ggml.token_type`, which are SentencePiece's. 6 is a byte.
pub(in crate::text) mod token_type {
    pub(crate) const NORMAL: i64 = 1;
    pub(crate) const UNKNOWN: i64 = 2;
    pub(crate) const CONTROL: i64 = 3;
    pub(crate) const USER_DEFINED: i64 = 4;
    pub(crate) const UNUSED: i64 = 5;
}

/// Values of `tokenizer.ggml.model`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Algorithm {
    SentencePiece,
    ByteLevel,
    /// SentencePiece's pieces, joined by a list of merges.
    Gemma4,
}

impl Algorithm {
    fn of(metadata: &Metadata) -> Result<Self> {
        match required(metadata, "tokenizer.ggml.model", Metadata::string)? {
            "llama" => Ok(Self::SentencePiece),
            "gpt2" => Ok(Self::ByteLevel),
            "gemma4" => Ok(Self::Gemma4),
            other => Err(Error::Unsupported(format!(
                "the tokenizer {other:?} is not supported: \
                 only \"llama\" (SentencePiece), \"gpt2\" (BPE) and \"gemma4\" are"
            ))),
        }
    }
}

enum Model {
    SentencePiece(SentencePiece),
    ByteLevel(ByteLevel),
}

pub(super) struct GgufEncoder {
    model: Model,
    whole_tokens: Finder,
    /// The tokens that take in any white space after them, in order.
    swallow_space: Vec<u32>,
}

impl GgufEncoder {
    pub(super) fn encode(
        &self,
        text: &str,
        vocabulary: &Vocabulary,
        adds_leading_space: bool,
        accept: Accept,
    ) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        let mut leading_space = adds_leading_space;
        let (mut done, mut from) = (0, 0);
        while let Some((token, range)) = self.whole_tokens.find(text, from) {
            if !accept(token, range.clone()) {
                from = range.start + 1;
                continue;
            }
            self.encode_plain(&text[done..range.start], leading_space, &mut tokens)?;
            tokens.push(token);
            // A control token starts a new text. A user-defined one is part of the text, which must decode back.
            leading_space = adds_leading_space && vocabulary.is_control(token);
            let swallows_space = self.swallow_space.binary_search(&token).is_ok();
            done = if swallows_space { text.len() - text[range.end..].trim_start().len() } else { range.end };
            from = done;
        }
        self.encode_plain(&text[done..], leading_space, &mut tokens)?;
        Ok(tokens)
    }

    fn encode_plain(&self, text: &str, leading_space: bool, tokens: &mut Vec<u32>) -> Result<()> {
        match &self.model {
            _ if text.is_empty() => Ok(()),
            Model::SentencePiece(model) => model.encode(text, leading_space, tokens),
            Model::ByteLevel(model) => model.encode(text, tokens),
        }
    }
}

impl Tokenizer {
    pub(in crate::text) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        Self::from_gguf_knowing(metadata, PUBLISHED)
    }

    /// `published` are the vocabularies whose splitting rule need not be named.
    pub(super) fn from_gguf_knowing(metadata: &Metadata, published: &[Published]) -> Result<Self> {
        let algorithm = Algorithm::of(metadata)?;
        let is_byte_level = algorithm == Algorithm::ByteLevel;
        let is_sentencepiece = algorithm == Algorithm::SentencePiece;
        let mut pieces = read_pieces(metadata)?;

        let recognised = if is_byte_level { recognise(metadata, published)? } else { None };
        let recognised_bos = recognised.and_then(|it| pieces.iter().position(|piece| Some(piece.text) == it.bos));

        let count = pieces.len();
        // SentencePiece has fixed places for its first three tokens.
        let id = |role, usual: Option<u32>| {
            let usual = usual.filter(|&token| is_sentencepiece && (token as usize) < count);
            Ok::<_, Error>(read_id(metadata, role, count)?.or(usual))
        };
        let (bos, eos) = (id("bos", Some(1))?.or(recognised_bos.map(|token| token as u32)), id("eos", Some(2))?);
        let mut declared_ends: Vec<u32> = [eos, id("eot", None)?, id("eom", None)?].into_iter().flatten().collect();
        // Ollama's converter writes this key.
        let more_ends = metadata.integers("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
        declared_ends.extend(more_ends.iter().filter_map(|&token| u32::try_from(token).ok()));
        let mut end_tokens = mark_end_tokens(&mut pieces, &declared_ends);
        for role in ["fim_sep", "fim_pad", "fim_rep"] {
            let end_of_file = id(role, None).unwrap_or(None).filter(|token| !end_tokens.contains(token));
            end_tokens.extend(end_of_file);
        }
        // Some files write -1 for a token that they lack. Nothing is padded here, and bytes spell what is unknown.
        let (unknown, padding) = (id("unknown", Some(0)).unwrap_or(None), id("padding", None).unwrap_or(None));
        let roles = [("bos", bos), ("eos", eos), ("unk", unknown), ("pad", padding)].into_iter();
        let roles = roles.filter_map(|(role, token)| Some((role, pieces[token? as usize].text.to_owned()))).collect();

        let normal = pieces.iter().zip(0u32..).filter(|(piece, _)| piece.kind == Kind::Normal);
        let merges = || required(metadata, "tokenizer.ggml.merges", Metadata::strings);
        let (model, usually_adds_bos) = match algorithm {
            Algorithm::SentencePiece => {
                let scores = read_scores(metadata, count)?;
                let score = |token: u32| scores.map_or(0.0, |scores| scores[token as usize]);
                let normal = normal.map(|(piece, token)| (token, piece.text, score(token)));
                (Model::SentencePiece(SentencePiece::new(normal, unknown)), true)
            }
            Algorithm::Gemma4 => {
                let model = SentencePiece::new(normal.map(|(piece, token)| (token, piece.text, 0.0)), unknown);
                (Model::SentencePiece(model.with_merges(metadata.path(), merges()?)?), true)
            }
            Algorithm::ByteLevel => {
                let rule = read_rule(metadata, recognised)?;
                let adds_bos = recognised.map_or(rule.adds_bos, |it| it.bos.is_some());
                let normal = normal.map(|(piece, token)| (token, piece.text));
                (Model::ByteLevel(ByteLevel::new(metadata.path(), rule, normal, merges()?)?), adds_bos)
            }
        };
        let says_bos = metadata.boolean("tokenizer.ggml.add_bos_token")?;
        // The first files of Gemma 4 say that it takes no BOS, but it cannot work without one.
        let adds_bos = algorithm == Algorithm::Gemma4 || says_bos.unwrap_or(usually_adds_bos);
        let adds_space = metadata.boolean("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let is_phi3 = is_sentencepiece && metadata.string("general.architecture")? == Some("phi3");
        let swallow_space = if is_phi3 { swallow_space_in_phi3(&pieces) } else { Vec::new() };

        let whole_tokens = Finder::new(metadata.path(), &pieces, &[Kind::Control, Kind::UserDefined])?;
        Ok(Self {
            encoder: Encoder::Gguf(Box::new(GgufEncoder { model, whole_tokens, swallow_space })),
            vocabulary: Vocabulary::new(
                &pieces,
                if is_byte_level { Spelling::ByteLevel } else { Spelling::SentencePiece },
            ),
            control_tokens: Finder::new(metadata.path(), &pieces, &[Kind::Control])?,
            user_defined_tokens: Finder::new(metadata.path(), &pieces, &[Kind::UserDefined])?,
            bos: bos.filter(|_| adds_bos),
            end_tokens,
            adds_leading_space: is_sentencepiece && adds_space,
            roles,
            model: None,
        })
    }
}

fn read_pieces(metadata: &Metadata) -> Result<Vec<Piece<'_>>> {
    let texts = required(metadata, "tokenizer.ggml.tokens", Metadata::strings)?;
    if texts.is_empty() {
        return Err(Error::invalid_model(metadata.path(), "its vocabulary is empty: convert the model again"));
    }
    let types = per_token(metadata, "tokenizer.ggml.token_type", Metadata::integers, texts.len())?;
    let kind = |token: usize| match types.map(|types| types[token]) {
        Some(token_type::UNKNOWN | token_type::CONTROL) => Kind::Control,
        Some(token_type::USER_DEFINED) => Kind::UserDefined,
        Some(token_type::UNUSED) => Kind::Unused,
        _ => Kind::Normal,
    };
    Ok(texts.iter().enumerate().map(|(token, text)| Piece { text, kind: kind(token) }).collect())
}

fn read_scores(metadata: &Metadata, count: usize) -> Result<Option<&[f32]>> {
    let scores = per_token(metadata, "tokenizer.ggml.scores", Metadata::floats, count)?;
    if scores.is_some_and(|scores| scores.iter().any(|score| score.is_nan())) {
        let reason = "a score in its tokenizer is not a number: convert the model again";
        return Err(Error::invalid_model(metadata.path(), reason));
    }
    Ok(scores)
}

/// The tokens that Phi-3's `tokenizer.json` marks with `rstrip`. A GGUF has no place for that flag.
fn swallow_space_in_phi3(pieces: &[Piece]) -> Vec<u32> {
    let swallows = |piece: &Piece| {
        matches!(piece.kind, Kind::Control | Kind::UserDefined)
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&piece.text)
    };
    pieces.iter().zip(0..).filter(|(piece, _)| swallows(piece)).map(|(_, token)| token).collect()
}

fn read_id(metadata: &Metadata, role: &str, count: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    let Some(id) = metadata.integer(&key)? else { return Ok(None) };
    match u32::try_from(id) {
        Ok(id) if (id as usize) < count => Ok(Some(id)),
        _ => Err(Error::invalid_model(metadata.path(), format!("{key} is {id}, but there are only {count} tokens"))),
    }
}

/// The name of the file's splitting rule. PowerInfer's files, and llama.cpp's before May 2024, have none.
fn rule_name(metadata: &Metadata) -> Result<Option<&str>> {
    Ok(metadata.string("tokenizer.ggml.pre")?.filter(|name| !name.is_empty()))
}

/// Finds the file's vocabulary among the `published`, if it names no rule or only the one that stands for unknown.
fn recognise<'a>(metadata: &Metadata, published: &'a [Published]) -> Result<Option<&'a Published>> {
    if rule_name(metadata)?.is_some_and(|name| name != "default") {
        return Ok(None);
    }
    let own = fingerprint(required(metadata, "tokenizer.ggml.merges", Metadata::strings)?);
    Ok(published.iter().find(|vocabulary| vocabulary.fingerprint == own))
}

fn read_rule(metadata: &Metadata, recognised: Option<&Published>) -> Result<&'static Rule> {
    let name = recognised.map(|vocabulary| vocabulary.rule).or(rule_name(metadata)?);
    match (name, metadata.string("general.architecture")?) {
        (Some(name), _) => Rule::named(name),
        // PowerInfer's converter names no rule, and each of these families has only one.
        (None, Some("falcon")) => Rule::named("falcon"),
        (None, Some("opt")) => Rule::named("gpt-2"),
        (None, _) => Err(Error::Unsupported(format!(
            "{}: its tokenizer names no splitting rule (tokenizer.ggml.pre), and its vocabulary is not a known one: \
             convert the model again with a current llama.cpp, or load it from its Hugging Face folder",
            metadata.path().display()
        ))),
    }
}

type Getter<'a, T> = fn(&'a Metadata, &str) -> Result<Option<T>>;

fn required<'a, T>(metadata: &'a Metadata, key: &str, get: Getter<'a, T>) -> Result<T> {
    let missing = || format!("its tokenizer lacks the key {key:?}: convert the model again");
    get(metadata, key)?.ok_or_else(|| Error::invalid_model(metadata.path(), missing()))
}

/// An optional array with an item for each of `count` tokens.
fn per_token<'a, T>(
    metadata: &'a Metadata,
    key: &str,
    get: Getter<'a, &'a [T]>,
    count: usize,
) -> Result<Option<&'a [T]>> {
    match get(metadata, key)? {
        Some(items) if items.len() < count => {
            Err(Error::invalid_model(metadata.path(), format!("{key} has {} items for {count} tokens", items.len())))
        }
        items => Ok(items),
    }
}
