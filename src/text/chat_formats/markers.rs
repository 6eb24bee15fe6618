//! Tells a marker that is a token of its own from the same letters in other tokens.

use std::ops::Range;
use std::sync::Arc;

use super::{FORMATS, marker_spellings};
use crate::text::Tokenizer;

/// A token that some format uses to mark reasoning or calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marker {
    pub(in crate::text) token: u32,
    pub(crate) spelling: &'static str,
    /// Whether it ends a value wherever it stands, so that no value can quote it.
    pub(in crate::text) is_delimiter: bool,
}

/// The markers that one vocabulary holds as single tokens.
#[derive(Clone, Debug, Default)]
pub(in crate::text) struct Markers(Arc<[Marker]>);

pub(in crate::text) enum Segment<'a> {
    Text(&'a str),
    Marker(Marker),
}

impl Markers {
    pub(in crate::text) fn of(tokenizer: &Tokenizer) -> Self {
        let spellings: Vec<_> = marker_spellings().collect();
        let mut markers = Vec::new();
        for token in 0..tokenizer.len() as u32 {
            let spelt = tokenizer.spelling(token);
            if let Some(spelling) = spellings.iter().find(|spelling| spelling.as_bytes() == spelt) {
                let is_delimiter = FORMATS.iter().any(|format| format.delimiters().contains(spelling));
                markers.push(Marker { token, spelling, is_delimiter });
            }
        }
        Self(markers.into())
    }

    /// The marker that `token` is. Tokens of one spelling give one marker.
    pub(in crate::text) fn of_token(&self, token: u32) -> Option<Marker> {
        self.spelt(self.0.iter().find(|marker| marker.token == token)?.spelling)
    }

    pub(in crate::text) fn spelt(&self, spelling: &str) -> Option<Marker> {
        self.0.iter().find(|marker| marker.spelling == spelling).copied()
    }

    /// Whether `text` starts with a marker.
    pub(in crate::text) fn begin(&self, text: &[u8]) -> bool {
        self.0.iter().any(|marker| text.starts_with(marker.spelling.as_bytes()))
    }

    /// Cuts a piece of a format's syntax into the markers that it holds and the text between them.
    pub(in crate::text) fn split<'a>(&self, mut text: &'a str) -> Vec<Segment<'a>> {
        let mut segments = Vec::new();
        while !text.is_empty() {
            let found = self.0.iter().filter_map(|&marker| Some((text.find(marker.spelling)?, marker)));
            let Some((start, marker)) = found.min_by_key(|&(start, _)| start) else {
                segments.push(Segment::Text(text));
                break;
            };
            if start > 0 {
                segments.push(Segment::Text(&text[..start]));
            }
            segments.push(Segment::Marker(marker));
            text = &text[start + marker.spelling.len()..];
        }
        segments
    }
}

/// Text of a reply, with its markers spelt out and their places noted.
#[derive(Clone, Debug, Default)]
pub(in crate::text) struct MarkedText {
    pub bytes: Vec<u8>,
    /// The offset of each marker, in order. The last ones may lie in text that has not arrived yet.
    pub markers: Vec<(usize, Marker)>,
}

impl MarkedText {
    pub(super) fn has_marker_at(&self, offset: usize) -> bool {
        self.markers.binary_search_by_key(&offset, |&(start, _)| start).is_ok()
    }

    pub(super) fn drop_front(&mut self, length: usize) {
        self.bytes.drain(..length);
        self.markers.retain(|&(start, _)| start >= length);
        for (start, _) in &mut self.markers {
            *start -= length;
        }
    }

    /// The text after any leading white space, cut at each marker. Every marker must have arrived whole.
    pub(in crate::text) fn pieces(&self) -> Vec<(Range<usize>, Option<Marker>)> {
        let mut done = self.bytes.len() - self.bytes.trim_ascii_start().len();
        let mut pieces = Vec::new();
        for &(start, marker) in &self.markers {
            pieces.push((done..start, None));
            done = start + marker.spelling.len();
            pieces.push((start..done, Some(marker)));
        }
        pieces.push((done..self.bytes.len(), None));
        pieces.retain(|(range, _)| !range.is_empty());
        pieces
    }
}
