//! What each token is and shows, whichever file it came from.

use std::ops::Range;

/// Tokens that end a turn in the chat formats in use. Files often declare only one of those that their model emits.
/// `</s>` is not here: where it is not the declared EOS, it is a piece of HTML.
const END_OF_TURN: [&str; 19] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end_of_turn|>",
    "<|return|>",
    "<|call|>",
    "<|flush|>",
    "<|calls|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// Tokens that part files or pad them in the training of code models. What follows one belongs to another file.
const END_OF_FILE: [&str; 15] = [
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|plamo:file_separator|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<fim-repo>",
    "<|repo_name|>",
    "<repo_name>",
    "<reponame>",
    "<REPO>",
];

/// A file's ids may have gaps, but a wild one must not size the table.
pub(super) const MAX_GAPS: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Made by merging.
    Normal,
    /// Always matched whole, and shown.
    UserDefined,
    /// Matched whole where special tokens are parsed, and never shown.
    Control,
    /// Padding: never matched or shown.
    Unused,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Piece<'a> {
    /// The token's text, as the file spells it.
    pub text: &'a str,
    pub kind: Kind,
}

/// How a vocabulary spells bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spelling {
    SentencePiece,
    ByteLevel,
}

/// Returns the tokens that end a reply: those that end a turn, in order, and then those that end a file. It makes control
/// tokens of the first kind where they were marked otherwise.
pub(super) fn mark_end_tokens(pieces: &mut [Piece], declared: &[u32]) -> Vec<u32> {
    let has = |text| pieces.iter().any(|piece| piece.text == text);
    let (has_channels, has_observations) = (has("<|return|>") || has("<|flush|>"), has("<|observation|>"));
    let ends_a_turn = |text| match text {
        // In the formats of gpt-oss and Solar, this only closes one message of a reply.
        "<|end|>" => !has_channels,
        // GLM ends its turn by opening the user's, or a tool's.
        "<|user|>" | "<|observation|>" => has_observations,
        _ => END_OF_TURN.contains(&text),
    };
    let (mut ends, mut ends_of_files) = (Vec::new(), Vec::new());
    for (piece, token) in pieces.iter_mut().zip(0..) {
        let named = ends_a_turn(piece.text);
        if named || declared.contains(&token) {
            ends.push(token);
            // An ordinary piece that is declared an end, such as a newline, must still be usable in text.
            if named || piece.kind == Kind::UserDefined {
                piece.kind = Kind::Control;
            }
        } else if END_OF_FILE.contains(&piece.text) {
            ends_of_files.push(token);
        }
    }
    ends.extend(ends_of_files);
    ends
}

pub(super) struct Vocabulary {
    /// The spellings of all the tokens, end to end.
    bytes: Vec<u8>,
    tokens: Vec<(Range<usize>, Kind)>,
    /// The bytes of the longest token, as a text spells it; at least 1.
    pub longest: usize,
}

impl Vocabulary {
    pub(super) fn new(pieces: &[Piece], spelling: Spelling) -> Self {
        let mut bytes = Vec::new();
        let decode = |&Piece { text, kind }: &Piece| {
            let start = bytes.len();
            match (kind, spelling) {
                (Kind::Unused, _) => {}
                (Kind::Control, _) => bytes.extend(text.bytes()),
                (_, Spelling::SentencePiece) => super::sentencepiece::decode_piece(text, &mut bytes),
                (Kind::Normal, Spelling::ByteLevel) => super::byte_level::decode_piece(text, &mut bytes),
                (Kind::UserDefined, Spelling::ByteLevel) => bytes.extend(text.bytes()),
            }
            (start..bytes.len(), kind)
        };
        let tokens: Vec<_> = pieces.iter().map(decode).collect();
        Self { bytes, longest: tokens.iter().map(|(range, _)| range.len()).fold(1, usize::max), tokens }
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn bytes(&self, token: u32) -> &[u8] {
        if self.is_control(token) { &[] } else { self.spelling(token) }
    }

    pub(super) fn spelling(&self, token: u32) -> &[u8] {
        self.tokens.get(token as usize).map_or(&[], |(range, _)| &self.bytes[range.clone()])
    }

    pub(super) fn is_control(&self, token: u32) -> bool {
        self.tokens.get(token as usize).is_some_and(|&(_, kind)| kind == Kind::Control)
    }
}
