//! Finds the code in a template, and cuts it into tokens and bracketed groups. minijinja's own lexer is not public.

use std::ops::Range;

use super::limits::MAX_TAG_BYTES;

#[derive(Debug)]
pub(super) enum Kind<'a> {
    /// A name, a keyword or a number.
    Word,
    String,
    Operator,
    /// What lies between a pair of brackets.
    Group(Vec<Token<'a>>),
}

#[derive(Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind<'a>,
    /// As the source has it, with any quotes or brackets.
    pub text: &'a str,
    pub place: Range<usize>,
}

#[derive(Debug)]
pub(super) enum Tag<'a> {
    /// `{{ ... }}`
    Expression(Vec<Token<'a>>),
    /// `{% ... %}`
    Statement(Vec<Token<'a>>),
}

/// A tag holds over `MAX_TAG_BYTES` of code, less strings and whitespace.
#[derive(Debug)]
pub(super) struct TagTooLong;

/// The tags up to the first that is malformed, which is left for minijinja to explain.
pub(super) fn find(source: &str) -> Result<Vec<Tag<'_>>, TagTooLong> {
    let mut lexer = Lexer { source, position: 0, code_bytes: 0 };
    let mut tags = Vec::new();
    while lexer.skip_past("{") {
        let closer = match lexer.rest().bytes().next() {
            Some(b'{') => "}}",
            Some(b'%') => "%}",
            Some(b'#') if lexer.skip_past("#}") => continue,
            _ => continue,
        };
        lexer.position += 1 + usize::from(lexer.rest()[1..].starts_with(['-', '+']));
        lexer.code_bytes = 0;
        match (lexer.tokens(closer), closer) {
            (None, _) if lexer.code_bytes > MAX_TAG_BYTES => return Err(TagTooLong),
            (None, _) => break,
            (Some(tokens), "}}") => tags.push(Tag::Expression(tokens)),
            (Some(tokens), _) if matches!(tokens[..], [Token { text: "raw", .. }]) => lexer.skip_raw_text(),
            (Some(tokens), _) => tags.push(Tag::Statement(tokens)),
        }
    }
    Ok(tags)
}

struct Lexer<'a> {
    source: &'a str,
    position: usize,
    /// In this tag so far. Its limit also bounds the recursion into groups.
    code_bytes: usize,
}

impl<'a> Lexer<'a> {
    fn rest(&self) -> &'a str {
        &self.source[self.position..]
    }

    fn skip_past(&mut self, text: &str) -> bool {
        let found = self.rest().find(text);
        self.position = found.map_or(self.source.len(), |at| self.position + at + text.len());
        found.is_some()
    }

    fn skip_raw_text(&mut self) {
        while self.skip_past("{%") && !self.rest().trim_start_matches(['-', '+']).trim_start().starts_with("endraw") {}
    }

    /// Reads up to `closer`, and past it.
    fn tokens(&mut self, closer: &str) -> Option<Vec<Token<'a>>> {
        let mut tokens = Vec::new();
        loop {
            let rest = self.rest().trim_start();
            if let Some(after) = rest.strip_prefix(['-', '+']).unwrap_or(rest).strip_prefix(closer) {
                self.position = self.source.len() - after.len();
                return Some(tokens);
            }
            let start = self.source.len() - rest.len();
            self.position = start;
            let kind = self.token()?;
            tokens.push(Token { kind, text: &self.source[start..self.position], place: start..self.position });
        }
    }

    fn token(&mut self) -> Option<Kind<'a>> {
        let rest = self.rest();
        let first = rest.chars().next()?;
        let is_word = |character: char| character.is_alphanumeric() || character == '_';
        let length = match first {
            '"' | '\'' => {
                self.position += string_length(rest)?;
                return Some(Kind::String);
            }
            '0'..='9' => number_length(rest),
            _ if is_word(first) => rest.find(|character| !is_word(character)).unwrap_or(rest.len()),
            _ if ["**", "//", "==", "!=", "<=", ">="].iter().any(|operator| rest.starts_with(operator)) => 2,
            _ => first.len_utf8(),
        };
        self.position += length;
        self.code_bytes += length;
        match first {
            _ if self.code_bytes > MAX_TAG_BYTES => None,
            '(' => self.tokens(")").map(Kind::Group),
            '[' => self.tokens("]").map(Kind::Group),
            '{' => self.tokens("}").map(Kind::Group),
            ')' | ']' | '}' => None,
            _ if is_word(first) => Some(Kind::Word),
            _ => Some(Kind::Operator),
        }
    }
}

/// With both quotes. `text` starts with one.
fn string_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut at = 1;
    while *bytes.get(at)? != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

/// Stops at a decimal point, which then passes for an attribute's dot, but takes in an exponent's sign.
fn number_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let continues = |&at: &usize| match bytes[at] {
        b'+' | b'-' => bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'_',
    };
    (0..bytes.len()).take_while(continues).count()
}
