//! The ways to write the strings and the keys of a JSON value.

use super::json_string::{self, Escapes, exactly, pattern_conditions};
use super::{ANY_TEXT, Grammar, literal, one_of};
use crate::Result;
use crate::text::schema::Strings;

/// The characters that a key cannot hold unless it is delimited, beside white space other than single spaces inside it.
const NOT_IN_BARE_KEYS: &str = r#":,{}[]<"'"#;

#[derive(Clone, Copy)]
pub(in crate::text) enum Notation {
    Json,
    /// A string stands between two of this marker, with no escapes. A key may go without them, and `null` may be `None`.
    Delimited(&'static str),
}

impl Notation {
    /// An expression for `null`, which may stand in a rule or in a lexeme.
    pub(super) fn null(self) -> String {
        match self {
            Self::Json => literal("null"),
            Self::Delimited(_) => "/null|None/".into(),
        }
    }

    pub(super) fn string(self, grammar: &mut Grammar, strings: &Strings) -> Result<String> {
        let Self::Delimited(marker) = self else { return json_string::string(grammar, strings, Escapes::Json) };
        let text = json_string::string(grammar, strings, Escapes::None)?;
        Ok(delimited(grammar, marker, &text))
    }

    /// An expression for any one of `texts`, as a string.
    pub(super) fn one_string_of(self, grammar: &mut Grammar, texts: &[&str]) -> String {
        match self {
            Self::Json => grammar.lexeme(&any_of(texts, exactly)),
            Self::Delimited(marker) => delimited(grammar, marker, &any_of(texts, literal)),
        }
    }

    pub(super) fn key(self, grammar: &mut Grammar, name: &str) -> String {
        let Self::Delimited(marker) = self else { return exactly(name) };
        let is_bare_word = |word: &str| {
            !word.is_empty()
                && !word.contains(|letter: char| letter.is_whitespace() || NOT_IN_BARE_KEYS.contains(letter))
        };
        let mut spellings = vec![delimited(grammar, marker, &literal(name))];
        spellings.extend(name.split(' ').all(is_bare_word).then(|| literal(name)));
        one_of(&spellings)
    }

    /// An expression for the `names` of properties, less those that are `taken`.
    pub(super) fn other_key(self, grammar: &mut Grammar, names: &Strings, taken: &[&str]) -> Result<String> {
        let Self::Delimited(marker) = self else {
            let taken: Vec<_> = taken.iter().map(|name| exactly(name)).collect();
            return json_string::other_key(grammar, names, &taken);
        };
        let mut conditions = vec![ANY_TEXT.to_owned()];
        conditions.extend(pattern_conditions(grammar, names, Escapes::None)?);
        if !taken.is_empty() {
            conditions.push(format!("~{}", any_of(taken, literal)));
        }
        let name = grammar.lexeme(&conditions.join(" & "));
        let word = format!(r"[^\s{}]+", regex_syntax::escape(NOT_IN_BARE_KEYS));
        let bare = grammar.lexeme(&format!("{name} & /{word}( {word})*/"));
        Ok(one_of(&[bare, delimited(grammar, marker, &name)]))
    }
}

fn any_of(texts: &[&str], spell: fn(&str) -> String) -> String {
    one_of(&texts.iter().map(|text| spell(text)).collect::<Vec<_>>())
}

/// An expression for the lexeme `text` between two of `marker`.
fn delimited(grammar: &mut Grammar, marker: &str, text: &str) -> String {
    let delimiter = grammar.marked(marker);
    if grammar.has_token(marker) {
        let text = grammar.lexeme(text);
        grammar.rule(&format!("{delimiter} {text} {delimiter}"))
    } else {
        grammar.lexeme(&format!("{delimiter} ({text} & ~({ANY_TEXT} {delimiter} {ANY_TEXT})) {delimiter}"))
    }
}
