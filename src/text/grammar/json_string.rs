//! The spellings in JSON of the strings that fit a schema. A pattern or a length speaks of characters, and JSON may
//! write each as itself or as an escape.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::{Grammar, literal, one_of, too_complex};
use crate::Result;
use crate::text::schema::Strings;

const QUOTE: &str = r#""\"""#;
const NOTHING: &str = r#""""#;
/// One character, with any of JSON's escapes, but no half of a surrogate pair.
const ANY_CHARACTER: &str = concat!(
    r#"/[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|"#,
    r#"[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})/"#
);
const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', r"\/"), ('\x08', "b"), ('\x0C', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];
/// The characters that no writer of JSON escapes. A fixed text has them only as they are, which keeps an `enum` small.
const PLAIN: [(char, char); 8] =
    [(' ', '!'), ('#', '%'), ('(', '*'), (',', '.'), ('0', ';'), ('?', '['), (']', '_'), ('a', '~')];

/// How a string's characters are written.
#[derive(Clone, Copy)]
pub(super) enum Escapes {
    Json,
    /// Each character stands for itself.
    None,
}

impl Escapes {
    fn any_character(self) -> &'static str {
        match self {
            Self::Json => ANY_CHARACTER,
            Self::None => "/(?s:.)/",
        }
    }

    fn text(self, text: &str) -> String {
        match self {
            Self::Json => format!("/{}/", text_regex(text)),
            Self::None => literal(text),
        }
    }

    fn class(self, class: &ClassUnicode) -> String {
        match self {
            Self::Json => format!("/{}/", class_regex(class)),
            Self::None => format!("/{}/", raw_regex(class)),
        }
    }

    /// What stands on each side of a string, within its lexeme.
    fn quote(self) -> &'static str {
        match self {
            Self::Json => QUOTE,
            Self::None => "",
        }
    }
}

fn is_plain(character: char) -> bool {
    PLAIN.iter().any(|&(first, last)| (first..=last).contains(&character))
}

/// The string `text`, as an expression that may stand in a rule or in a lexeme.
pub(super) fn exactly(text: &str) -> String {
    if text.chars().all(is_plain) { literal(&format!("\"{text}\"")) } else { format!("/\"{}\"/", text_regex(text)) }
}

/// A lexeme for `strings`.
pub(super) fn string(grammar: &mut Grammar, strings: &Strings, escapes: Escapes) -> Result<String> {
    let mut conditions = pattern_conditions(grammar, strings, escapes)?;
    if strings.patterns.is_empty() || strings.least > 0 || strings.most.is_some() {
        let (character, quote) = (grammar.lexeme(escapes.any_character()), escapes.quote());
        conditions.push(format!("{quote} {} {quote}", repeated(&character, strings.least, strings.most)));
    }
    Ok(grammar.lexeme(&conditions.join(" & ")))
}

/// A lexeme for the `names` of properties, without the `taken` keys. It has no escapes for plain characters, since those
/// would spell a taken key in a way that is not ruled out.
pub(super) fn other_key(grammar: &mut Grammar, names: &Strings, taken: &[String]) -> Result<String> {
    let plain = ClassUnicode::new(PLAIN.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    let mut others = plain.clone();
    others.negate();
    let character = grammar.lexeme(&format!("/{}|{}/", raw_regex(&plain), class_regex(&others)));
    let mut conditions = vec![format!("{QUOTE} {character}* {QUOTE}")];
    conditions.extend(pattern_conditions(grammar, names, Escapes::Json)?);
    if !taken.is_empty() {
        conditions.push(format!("~{}", one_of(taken)));
    }
    Ok(grammar.lexeme(&conditions.join(" & ")))
}

/// The conditions that the patterns of `strings` put on a lexeme.
pub(super) fn pattern_conditions(grammar: &mut Grammar, strings: &Strings, escapes: Escapes) -> Result<Vec<String>> {
    let (mut conditions, quote) = (Vec::new(), escapes.quote());
    for (negation, patterns) in [("", &strings.patterns), ("~", &strings.absent_patterns)] {
        for pattern in patterns {
            let pattern = regex_syntax::parse(pattern).map_err(|_| too_complex())?;
            conditions.push(format!("{negation}({quote} {} {quote})", spelt(grammar, &pattern, escapes, true, true)));
            grammar.check_size()?;
        }
    }
    Ok(conditions)
}

/// A lexeme for the spellings of what `pattern` matches. Any text may come before the match if `open_start`, and after
/// it if `open_end`, unless an anchor says otherwise. A schema's patterns have anchors only at their ends.
fn spelt(grammar: &mut Grammar, pattern: &Hir, escapes: Escapes, mut open_start: bool, mut open_end: bool) -> String {
    let matched = match pattern.kind() {
        HirKind::Capture(group) => return spelt(grammar, &group.sub, escapes, open_start, open_end),
        HirKind::Alternation(branches) => {
            let branches: Vec<_> =
                branches.iter().map(|branch| spelt(grammar, branch, escapes, open_start, open_end)).collect();
            return grammar.lexeme(&branches.join(" | "));
        }
        HirKind::Concat(pieces) => {
            let mut lexemes = Vec::new();
            for (index, piece) in pieces.iter().enumerate() {
                lexemes.push(spelt(
                    grammar,
                    piece,
                    escapes,
                    open_start && index == 0,
                    open_end && index + 1 == pieces.len(),
                ));
            }
            return grammar.lexeme(&lexemes.join(" "));
        }
        HirKind::Look(anchor) => {
            open_start &= *anchor != Look::Start;
            open_end &= *anchor != Look::End;
            NOTHING.into()
        }
        HirKind::Empty => NOTHING.into(),
        HirKind::Literal(text) => escapes.text(&String::from_utf8_lossy(&text.0)),
        HirKind::Class(Class::Unicode(class)) => escapes.class(class),
        HirKind::Class(Class::Bytes(class)) => {
            escapes.class(&class.to_unicode_class().unwrap_or_else(ClassUnicode::empty))
        }
        HirKind::Repetition(repetition) => {
            let once = spelt(grammar, &repetition.sub, escapes, false, false);
            repeated(&once, repetition.min.into(), repetition.max.map(Into::into))
        }
    };
    let any_text = format!("{}*", grammar.lexeme(escapes.any_character()));
    let [before, after] = [open_start, open_end].map(|is_open| if is_open { &any_text[..] } else { "" });
    grammar.lexeme(&format!("{before} {matched} {after}"))
}

/// `atom` from `least` to `most` times, in a rule or in a lexeme.
pub(super) fn repeated(atom: &str, least: u64, most: Option<u64>) -> String {
    match (least, most) {
        (_, Some(0)) => NOTHING.into(),
        (0, None) => format!("{atom}*"),
        (least, None) => format!("{atom}{{{least},}}"),
        (least, Some(most)) => format!("{atom}{{{least},{most}}}"),
    }
}

fn text_regex(text: &str) -> String {
    let mut regex = String::new();
    for character in text.chars() {
        if is_plain(character) {
            regex_syntax::escape_into(character.encode_utf8(&mut [0; 4]), &mut regex);
        } else {
            regex += &class_regex(&ClassUnicode::new([ClassUnicodeRange::new(character, character)]));
        }
    }
    regex
}

/// Every spelling of one character of `class`.
fn class_regex(class: &ClassUnicode) -> String {
    let mut raw = class.clone();
    let must_escape = [('\0', '\x1F'), ('"', '"'), ('\\', '\\')];
    raw.difference(&ClassUnicode::new(must_escape.map(|(first, last)| ClassUnicodeRange::new(first, last))));
    let mut spellings = vec![raw_regex(&raw)];
    for (character, letter) in SHORT_ESCAPES {
        if class.iter().any(|range| (range.start()..=range.end()).contains(&character)) {
            spellings.push(format!(r"\\{letter}"));
        }
    }
    let codes: Vec<_> = class.iter().flat_map(|range| escape_codes(range.start().into(), range.end().into())).collect();
    if !codes.is_empty() {
        spellings.push(format!(r"\\u({})", codes.join("|")));
    }
    format!("({})", spellings.join("|"))
}

fn raw_regex(class: &ClassUnicode) -> String {
    let range = |range: &ClassUnicodeRange| format!(r"\x{{{:X}}}-\x{{{:X}}}", range.start() as u32, range.end() as u32);
    if class.ranges().is_empty() {
        "[a&&b]".into()
    } else {
        format!("[{}]", class.iter().map(range).collect::<String>())
    }
}

/// What follows the first `\u` in the escapes of the characters from `first` to `last`.
fn escape_codes(first: u32, last: u32) -> Vec<String> {
    let mut codes = Vec::new();
    for (start, end) in [(0, 0xD7FF), (0xE000, 0xFFFF)] {
        if first.max(start) <= last.min(end) {
            codes.push(hexadecimal(first.max(start), last.min(end), 4));
        }
    }
    if last > 0xFFFF {
        for (high, low) in split_range(first.max(0x10000) - 0x10000, last - 0x10000, 0x400) {
            let high = hexadecimal(0xD800 + high.0, 0xD800 + high.1, 4);
            codes.push(format!(r"{high}\\u{}", hexadecimal(0xDC00 + low.0, 0xDC00 + low.1, 4)));
        }
    }
    codes
}

/// The numbers from `first` to `last`, in `width` hexadecimal digits of either case.
fn hexadecimal(first: u32, last: u32, width: u32) -> String {
    if width == 0 {
        return String::new();
    }
    let mut branches = Vec::new();
    for (leading, rest) in split_range(first, last, 16_u32.pow(width - 1)) {
        let mut digits = String::new();
        for digit in (leading.0..=leading.1).filter_map(|digit| char::from_digit(digit, 16)) {
            digits.push(digit);
            digits.extend(digit.is_alphabetic().then(|| digit.to_ascii_uppercase()));
        }
        let digit = if digits.len() == 1 { digits } else { format!("[{digits}]") };
        branches.push(digit + &hexadecimal(rest.0, rest.1, width - 1));
    }
    if branches.len() == 1 { branches.concat() } else { format!("({})", branches.join("|")) }
}

/// The numbers from `first` to `last`, as ranges of quotients by `unit`, each with its range of remainders.
fn split_range(first: u32, last: u32, unit: u32) -> Vec<((u32, u32), (u32, u32))> {
    let (mut low, mut high) = (first / unit, last / unit);
    if low == high {
        return vec![((low, low), (first % unit, last % unit))];
    }
    let mut ranges = Vec::new();
    if !first.is_multiple_of(unit) {
        ranges.push(((low, low), (first % unit, unit - 1)));
        low += 1;
    }
    if last % unit != unit - 1 {
        ranges.push(((high, high), (0, last % unit)));
        high -= 1;
    }
    if low <= high {
        ranges.push(((low, high), (0, unit - 1)));
    }
    ranges
}
