//! Reads a reply whose end may not have arrived yet.

use std::borrow::Cow;
use std::slice::SliceIndex;

use serde::Deserialize;
use serde_json::Deserializer;

use super::markers::{MarkedText, Markers, Segment};
use crate::text::tools::{Function, is_name_character};

/// Why a piece of syntax was not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::text) enum Miss {
    /// The text so far fits it, and the rest may yet come.
    Unfinished,
    /// The text is something else.
    Mismatch,
}

pub(in crate::text) type Parsed<T> = Result<T, Miss>;

#[derive(Clone, Copy)]
pub(in crate::text) struct Cursor<'a> {
    text: &'a MarkedText,
    markers: &'a Markers,
    /// Whether the reply is over, so that nothing is unfinished.
    has_ended: bool,
    pub(super) offset: usize,
}

/// The outcome of [`Cursor::search`].
pub(super) struct Search<T> {
    /// The offset of the match, or else of the first place where one may yet start.
    pub start: usize,
    pub found: Parsed<T>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a MarkedText, markers: &'a Markers, has_ended: bool) -> Self {
        Self { text, markers, has_ended, offset: 0 }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.bytes[self.offset..]
    }

    /// What it means that the text ran out.
    fn out_of_text(&self) -> Miss {
        if self.has_ended { Miss::Mismatch } else { Miss::Unfinished }
    }

    pub(super) fn is_at_end(&self) -> Parsed<bool> {
        if self.rest().is_empty() && !self.has_ended { Err(Miss::Unfinished) } else { Ok(self.rest().is_empty()) }
    }

    pub(super) fn skip_space(&mut self) -> &mut Self {
        self.offset = self.text.bytes.len() - self.rest().trim_ascii_start().len();
        self
    }

    /// Reads `syntax`, in which a marker that the vocabulary has must be that token. It stays put on a miss.
    pub(super) fn expect(&mut self, syntax: &str) -> Parsed<()> {
        let mut after = *self;
        let spelt = after.expect_spelt(syntax);
        if spelt == Err(Miss::Mismatch) || self.rest().is_empty() {
            return spelt;
        }
        let mut offset = self.offset;
        for segment in self.markers.split(syntax) {
            match segment {
                Segment::Text(text) => offset += text.len(),
                Segment::Marker(_) if offset >= self.text.bytes.len() => break,
                Segment::Marker(marker) if self.text.has_marker_at(offset) => offset += marker.spelling.len(),
                Segment::Marker(_) => return Err(Miss::Mismatch),
            }
        }
        spelt.inspect(|()| *self = after)
    }

    /// Reads the letters of `syntax`, in whatever tokens.
    pub(super) fn expect_spelt(&mut self, syntax: &str) -> Parsed<()> {
        if self.rest().starts_with(syntax.as_bytes()) {
            self.offset += syntax.len();
            Ok(())
        } else if syntax.as_bytes().starts_with(self.rest()) {
            Err(self.out_of_text())
        } else {
            Err(Miss::Mismatch)
        }
    }

    /// Runs `parse`, and stays put if the text is something else.
    pub(super) fn optional<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        let mut after = *self;
        match parse(&mut after) {
            Ok(value) => {
                *self = after;
                Ok(Some(value))
            }
            Err(Miss::Mismatch) => Ok(None),
            Err(Miss::Unfinished) => Err(Miss::Unfinished),
        }
    }

    /// Reads `syntax` if it comes next, and says whether it did.
    pub(super) fn accept(&mut self, syntax: &str) -> Parsed<bool> {
        Ok(self.optional(|cursor| cursor.expect(syntax))?.is_some())
    }

    /// Reads white space and then `syntax` if that comes next, and says whether it did.
    pub(super) fn accept_after_space(&mut self, syntax: &str) -> Parsed<bool> {
        Ok(self.optional(|cursor| cursor.skip_space().expect(syntax))?.is_some())
    }

    /// Reads a tag that closes a whole call, if the model has not forgotten it.
    pub(super) fn accept_closing(&mut self, tag: &str) -> Parsed<()> {
        let rest = self.rest().trim_ascii_start();
        if !self.accept_after_space(tag)? && self.has_ended && tag.as_bytes().starts_with(rest) {
            self.offset = self.text.bytes.len();
        }
        Ok(())
    }

    /// Tries `parse` at each offset in turn. The cursor ends up after the first match.
    pub(super) fn search<T>(&mut self, mut parse: impl FnMut(&mut Self) -> Parsed<T>) -> Search<T> {
        let end = self.text.bytes.len();
        for start in self.offset..end {
            let mut after = Self { offset: start, ..*self };
            match parse(&mut after) {
                Err(Miss::Mismatch) => {}
                found => {
                    *self = after;
                    return Search { start, found };
                }
            }
        }
        Search { start: end, found: Err(self.out_of_text()) }
    }

    /// Reads text up to the first match of `end`, and then that match.
    pub(super) fn until<T>(&mut self, end: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<(Cow<'a, str>, T)> {
        let from = self.offset;
        let Search { start, found } = self.search(end);
        let found = found?;
        Ok((self.text(from..start), found))
    }

    /// The text at these `offsets`.
    pub(super) fn text(&self, offsets: impl SliceIndex<[u8], Output = [u8]>) -> Cow<'a, str> {
        String::from_utf8_lossy(&self.text.bytes[offsets])
    }

    /// The next byte, which is left unread.
    pub(super) fn peek(&self) -> Parsed<u8> {
        self.rest().first().copied().ok_or(self.out_of_text())
    }

    /// Checks that a name starts here, and reads none of it.
    pub(super) fn begin_name(&self) -> Parsed<()> {
        if is_in_name(self.peek()?) { Ok(()) } else { Err(Miss::Mismatch) }
    }

    /// Reads the name of one of `functions`.
    pub(super) fn function<'f>(&mut self, functions: &'f [Function]) -> Parsed<&'f Function> {
        let name = self.name()?;
        functions.iter().find(|function| function.name == name).ok_or(Miss::Mismatch)
    }

    /// Reads the name of a function.
    pub(super) fn name(&mut self) -> Parsed<String> {
        match self.rest().iter().position(|&byte| !is_in_name(byte)) {
            None => Err(self.out_of_text()),
            Some(0) => Err(Miss::Mismatch),
            Some(length) => {
                let name = String::from_utf8_lossy(&self.rest()[..length]).into_owned();
                self.offset += length;
                Ok(name)
            }
        }
    }

    /// Reads a JSON string, array or object, after any white space.
    pub(super) fn json<T: Deserialize<'a>>(&mut self) -> Parsed<T> {
        let rest = self.rest();
        let mut values = Deserializer::from_slice(rest).into_iter();
        match values.next() {
            Some(Ok(value)) => {
                self.offset += values.byte_offset();
                Ok(value)
            }
            // A number that is cut after its sign or its point is a fault of syntax, at the very end.
            Some(Err(error)) if !error.is_eof() && !rest.last().is_some_and(|byte| b"-+.eE".contains(byte)) => {
                Err(Miss::Mismatch)
            }
            _ => Err(self.out_of_text()),
        }
    }
}

fn is_in_name(byte: u8) -> bool {
    !byte.is_ascii() || is_name_character(char::from(byte))
}
