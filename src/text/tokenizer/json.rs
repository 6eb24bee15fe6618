//! The tokenizer in a Hugging Face folder's `tokenizer.json`, run by the `tokenizers` library.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;
use tokenizers::decoders::DecoderWrapper;
use tokenizers::normalizer::Range as Slice;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{
    Encoding, Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PostProcessor, PreTokenizedString,
    PreTokenizer, Token,
};

use super::finder::Finder;
use super::json_added::add_from_configs;
use super::json_checks::{check, contain};
use super::vocabulary::{Kind, MAX_GAPS, Piece, Spelling, Vocabulary, mark_end_tokens};
use super::{Accept, Encoder, Tokenizer};
use crate::text::folder::Configs;
use crate::{Error, Result};

pub(super) struct JsonEncoder {
    library: tokenizers::Tokenizer,
}

impl JsonEncoder {
    pub(super) fn encode(&self, text: &str, accept: Accept) -> Result<Vec<u32>> {
        contain(|| self.run_stages(text, accept))
            .map_err(|error| Error::InvalidInput(format!("cannot tokenize the text: {error}")))
    }

    /// The library's own stages, less truncation, padding and the post-processor. Its `encode` can only parse every
    /// special token or none.
    fn run_stages(&self, text: &str, accept: Accept) -> tokenizers::Result<Vec<u32>> {
        let mut parts = self.library.get_added_vocabulary().extract_and_normalize(self.library.get_normalizer(), text);
        let found = parts.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let found = found.filter_map(|(_, (start, end), tokens)| Some((tokens.as_ref()?.first()?.id, start..end)));
        let (accepted, rejected): (Vec<_>, Vec<_>) = found.partition(|(token, range)| accept(*token, range.clone()));
        if !rejected.is_empty() {
            parts = self.cut_around(text, &accepted)?;
        }
        if let Some(pre_tokenizer) = self.library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }

        let mut tokens = Vec::new();
        for (word, _, added) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            match added {
                Some(added) => tokens.extend(added.iter().map(|token| token.id)),
                None => tokens.extend(self.library.get_model().tokenize(word)?.iter().map(|token| token.id)),
            }
        }
        Ok(tokens)
    }

    /// Cuts `text` at the given tokens alone, and normalises what lies between them.
    fn cut_around(&self, text: &str, tokens: &[(u32, Range<usize>)]) -> tokenizers::Result<PreTokenizedString> {
        let mut parts = PreTokenizedString::from(text);
        parts.split(|_, whole: NormalizedString| {
            let slice = |range: Range<usize>| whole.slice(Slice::Normalized(range)).ok_or("a token cuts a character");
            let mut parts = Vec::new();
            let mut done = 0;
            for (token, range) in tokens {
                if done < range.start {
                    parts.push((slice(done..range.start)?, None));
                }
                parts.push((slice(range.clone())?, Some(vec![Token::new(*token, String::new(), (0, 0))])));
                done = range.end;
            }
            if done < text.len() {
                parts.push((slice(done..text.len())?, None));
            }
            Ok(parts)
        })?;
        if let Some(normaliser) = self.library.get_normalizer() {
            parts.normalize(|part| normaliser.normalize(part))?;
        }
        Ok(parts)
    }
}

impl Tokenizer {
    /// `json` is what the file at `path` holds.
    pub(in crate::text) fn from_json(path: &Path, json: &str, configs: &Configs) -> Result<Self> {
        let damaged = |error| Error::invalid_model(path, format!("{error}: fetch the file again"));
        let mut library =
            check(json).and_then(|()| contain(|| tokenizers::Tokenizer::from_bytes(json))).map_err(damaged)?;
        contain(|| add_from_configs(&mut library, configs)).map_err(damaged)?;
        let (spelling, adds_leading_space) = read_decoder(path, library.get_decoder())?;

        let texts = library.get_model().get_vocab();
        let added = library.get_added_vocabulary().get_added_tokens_decoder();
        let normal = texts.iter().map(|(text, &token)| (token, Piece { text, kind: Kind::Normal }));
        let added = added.iter().map(|(&token, added)| {
            (token, Piece { text: &added.content, kind: if added.special { Kind::Control } else { Kind::UserDefined } })
        });
        let mut pieces = arrange(path, normal.chain(added).collect())?;

        let roles: Vec<_> = ["bos", "eos", "unk", "pad", "sep", "cls", "mask"]
            .into_iter()
            .filter_map(|role| Some((role, configs.token_with_role(role)?.to_owned())))
            .collect();
        let with_role = |role| library.token_to_id(configs.token_with_role(role)?);
        let declared_ends: Vec<u32> = configs.end_tokens().chain(with_role("eos")).collect();
        let end_tokens = mark_end_tokens(&mut pieces, &declared_ends);
        let bos = match *contain(|| read_prefix(&library)).map_err(damaged)? {
            [] => with_role("bos").filter(|_| configs.tokenizer["add_bos_token"] == Value::Bool(true)),
            [bos] if (bos as usize) < pieces.len() => Some(bos),
            ref prefix => {
                let reason =
                    format!("it starts each text with the ids {prefix:?}, but only one known BOS is supported");
                return Err(Error::Unsupported(format!("{}: {reason}", path.display())));
            }
        };

        let vocabulary = Vocabulary::new(&pieces, spelling);
        let control_tokens = Finder::new(path, &pieces, &[Kind::Control])?;
        let user_defined_tokens = Finder::new(path, &pieces, &[Kind::UserDefined])?;
        let encoder = Encoder::Json(Box::new(JsonEncoder { library }));
        Ok(Self {
            encoder,
            vocabulary,
            control_tokens,
            user_defined_tokens,
            bos,
            end_tokens,
            adds_leading_space,
            roles,
            model: None,
        })
    }
}

/// Puts pieces in the order of their ids; a later one replaces an earlier.
fn arrange<'a>(path: &Path, numbered: Vec<(u32, Piece<'a>)>) -> Result<Vec<Piece<'a>>> {
    let Some(last) = numbered.iter().map(|&(token, _)| token as usize).max() else {
        return Err(Error::invalid_model(path, "its vocabulary is empty: fetch the file again"));
    };
    if last > numbered.len() + MAX_GAPS {
        return Err(Error::invalid_model(path, format!("it has the id {last}, but only {} tokens", numbered.len())));
    }
    let mut pieces = vec![Piece { text: "", kind: Kind::Unused }; last + 1];
    for (token, piece) in numbered {
        pieces[token as usize] = piece;
    }
    Ok(pieces)
}

/// How pieces are spelt, and whether the first one's space is stripped. The library itself decodes only whole
/// characters, where streaming needs each token's bytes.
fn read_decoder(path: &Path, decoder: Option<&DecoderWrapper>) -> Result<(Spelling, bool)> {
    let unsupported = || {
        Error::Unsupported(format!(
            "{}: its decoder is not supported: only byte-level and SentencePiece tokenizers are",
            path.display()
        ))
    };
    let steps = match decoder.ok_or_else(unsupported)? {
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders(),
        step => std::slice::from_ref(step),
    };
    let (mut spelling, mut strips_space) = (None, false);
    for step in steps {
        match step {
            DecoderWrapper::ByteLevel(_) => spelling = Some(Spelling::ByteLevel),
            DecoderWrapper::Replace(replace) if replace.content == " " => spelling = Some(Spelling::SentencePiece),
            DecoderWrapper::Metaspace(metaspace) if metaspace.get_replacement() == '▁' => {
                spelling = Some(Spelling::SentencePiece);
                strips_space |= metaspace.prepend_scheme != PrependScheme::Never;
            }
            DecoderWrapper::Strip(strip) if strip.content == ' ' => strips_space |= strip.start > 0,
            DecoderWrapper::ByteFallback(_) | DecoderWrapper::Fuse(_) => {}
            _ => return Err(unsupported()),
        }
    }
    Ok((spelling.ok_or_else(unsupported)?, strips_space))
}

/// The tokens that the post-processor puts before a text.
fn read_prefix(library: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    const TEXT: u32 = u32::MAX;
    let Some(processor) = library.get_post_processor() else { return Ok(Vec::new()) };
    let probe = Encoding::from_tokens(vec![Token::new(TEXT, "a".into(), (0, 1))], 0);
    Ok(processor.process(probe, None, true)?.get_ids().iter().copied().take_while(|&token| token != TEXT).collect())
}
