//! Rewrites a template's code to call [`hooks`](super::hooks) where minijinja's operators differ from Python's, or
//! have no bound on their cost. No line is added or lost, so errors point into the original.
//!
//! | Written | Becomes |
//! |---|---|
//! | `a + b + c` | `add(a, b, c)` |
//! | `a ~ b` | `text(a) ~ text(b)` |
//! | `'%s' % a` | `percent('%s', a)` |
//! | `[a, b]`, `{a: b}`, `(a, b)`, `a * b`, and what `set` stores | `checked(...)` |
//! | `a.items`, `a['items']` | `attribute(a)`, `item(a)` |
//! | `for x in a` | `for x in iterable(a)` |
//! | `set ns.x` | `set ns.fields.x` |
//! | `if a:` | `if a` |
//! | `generation`, which only marks text for training | `with` |

use std::ops::Range;

use super::hooks::Hook;
use super::tags::{self, Kind, Tag, TagTooLong, Token};

const KEYWORDS: [&str; 7] = ["and", "or", "not", "in", "if", "else", "recursive"];

pub(super) fn rewrite(source: &str) -> Result<String, TagTooLong> {
    // Jinja turns every line end into `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut writer = Writer { source: &source, done: 0, text: String::new() };
    for tag in tags::find(&source)? {
        match tag {
            Tag::Expression(tokens) => writer.expression(&tokens),
            Tag::Statement(tokens) => match &tokens[..] {
                [statement @ .., colon @ Token { text: ":", .. }] => {
                    writer.statement(statement);
                    writer.replace(colon.place.clone(), "");
                }
                statement => writer.statement(statement),
            },
        }
    }
    Ok(writer.text + &source[writer.done..])
}

/// Copies the source from left to right, with changes.
struct Writer<'a> {
    source: &'a str,
    /// Bytes of the source that have been copied or replaced.
    done: usize,
    text: String,
}

impl Writer<'_> {
    fn replace(&mut self, place: Range<usize>, text: &str) {
        self.text.extend([&self.source[self.done..place.start], text]);
        self.done = place.end;
    }

    fn insert(&mut self, at: usize, text: &str) {
        self.replace(at..at, text);
    }

    /// Makes `tokens` the arguments of `hook`, if there is one, and has `inside` rewrite them.
    fn call(&mut self, hook: Option<Hook>, tokens: &[Token], inside: impl FnOnce(&mut Self)) {
        let (Some(hook), Some(first), Some(last)) = (hook, tokens.first(), tokens.last()) else { return inside(self) };
        self.insert(first.place.start, &format!(" {}(", hook.name()));
        inside(self);
        self.insert(last.place.end, ")");
    }

    fn statement(&mut self, tokens: &[Token]) {
        let [keyword, rest @ ..] = tokens else { return };
        let cut_at = |text| rest.split_at(rest.iter().position(|token| token.text == text).unwrap_or(rest.len()));
        match (keyword.text, rest) {
            ("generation", []) => self.replace(keyword.place.clone(), "with"),
            ("endgeneration", []) => self.replace(keyword.place.clone(), "endwith"),
            ("set", _) => {
                let (targets, value) = cut_at("=");
                for dot in targets.iter().take_while(|token| token.text != "|").filter(|token| token.text == ".") {
                    self.insert(dot.place.end, &format!("{}.", Hook::Fields.name()));
                }
                let value = value.get(1..).unwrap_or_default();
                self.whole_value((value.len() > 1).then_some(Hook::Checked), value);
            }
            ("for", _) => {
                let rest = cut_at("in").1.get(1..).unwrap_or_default();
                let is_end = |&at: &usize| matches!(rest[at].text, "if" | "recursive") && is_keyword(&rest[..=at]);
                let (items, condition) = rest.split_at((0..rest.len()).find(is_end).unwrap_or(rest.len()));
                self.whole_value(Some(Hook::Iterable), items);
                self.expression(condition);
            }
            // The group is the caller's list of parameters.
            ("call", [Token { kind: Kind::Group(_), .. }, call @ ..]) => self.expression(call),
            ("if" | "elif" | "with" | "macro" | "call" | "filter", _) => self.expression(rest),
            _ => {}
        }
    }

    fn whole_value(&mut self, hook: Option<Hook>, tokens: &[Token]) {
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else { return };
        self.call(hook, tokens, |writer| {
            // It may be a tuple without brackets.
            writer.insert(first.place.start, "(");
            writer.expression(tokens);
            writer.insert(last.place.end, ")");
        });
    }

    /// Any run of expressions, such as a list of arguments.
    fn expression(&mut self, tokens: &[Token]) {
        let parts_sums = |at: usize| match tokens[at].text {
            "," | ":" | "=" | "==" | "!=" | "<" | "<=" | ">" | ">=" => true,
            // As in `f(*arguments)`.
            "*" | "**" => !ends_with_value(&tokens[..at]),
            _ => is_keyword(&tokens[..=at]) && (at == 0 || tokens[at - 1].text != "is"),
        };
        split(tokens, parts_sums).for_each(|(sum, _)| self.sum(sum));
    }

    fn sum(&mut self, tokens: &[Token]) {
        let operands: Vec<_> = split(tokens, |at| is_binary(tokens, at, &["+", "-"])).collect();
        // A sum with a minus in it is one of numbers.
        let adds = operands.len() > 1 && operands.iter().filter_map(|it| it.1).all(|sign| sign.text == "+");
        self.call(adds.then_some(Hook::Add), tokens, |writer| {
            for (operand, sign) in operands {
                writer.concatenation(operand);
                if let Some(sign) = sign.filter(|_| adds) {
                    writer.replace(sign.place.clone(), ",");
                }
            }
        });
    }

    fn concatenation(&mut self, tokens: &[Token]) {
        for (operand, _) in split(tokens, |at| tokens[at].text == "~") {
            let is_text = operand.len() == tokens.len() || matches!(operand, [Token { kind: Kind::String, .. }]);
            self.call((!is_text).then_some(Hook::Text), operand, |writer| writer.product(operand));
        }
    }

    fn product(&mut self, tokens: &[Token]) {
        if let [pattern @ Token { kind: Kind::String, .. }, percent @ Token { text: "%", .. }, values @ ..] = tokens {
            return self.call(Some(Hook::Percent), tokens, |writer| {
                writer.string(pattern);
                writer.replace(percent.place.clone(), ",");
                writer.product(values);
            });
        }
        let repeats = tokens.iter().any(|token| token.text == "*");
        self.call(repeats.then_some(Hook::Checked), tokens, |writer| writer.factors(tokens));
    }

    fn factors(&mut self, tokens: &[Token]) {
        let members: Vec<_> = (0..tokens.len()).filter_map(|at| items_member(tokens, at)).collect();
        for (at, token) in tokens.iter().enumerate() {
            for (_, hook, _) in members.iter().rev().filter(|(owner, ..)| owner.start == at) {
                self.insert(token.place.start, &format!(" {}(", hook.name()));
            }
            match (members.iter().find(|(owner, ..)| owner.end == at), &token.kind) {
                (Some((.., place)), _) => self.replace(place.clone(), ")"),
                (None, Kind::Group(inside)) => {
                    // After a value, brackets are a call or a subscript.
                    let builds = !ends_with_value(&tokens[..at]);
                    self.call(builds.then_some(Hook::Checked), &tokens[at..=at], |writer| writer.expression(inside));
                }
                (None, Kind::String) => self.string(token),
                (None, _) => {}
            }
        }
    }

    /// Spells out the escapes that minijinja reads in another way.
    fn string(&mut self, token: &Token) {
        let mut escapes = token.text.match_indices('\\').map(|(at, _)| at);
        while let Some(at) = escapes.next() {
            let rest = &token.text[at + 1..];
            let code = || char::from_u32(u32::from_str_radix(rest.get(1..9)?, 16).ok()?);
            let (length, text) = match (rest.as_bytes()[0], code()) {
                (b'\\', _) => {
                    escapes.next();
                    continue;
                }
                (b'/', _) => (2, r"\\/".into()),
                (b'a', _) => (2, r"\x07".into()),
                (b'v', _) => (2, r"\x0b".into()),
                (b'U', Some(code)) => {
                    (10, code.encode_utf16(&mut [0; 2]).iter().map(|it| format!("\\u{it:04x}")).collect::<String>())
                }
                _ => continue,
            };
            self.replace(token.place.start + at..token.place.start + at + length, &text);
        }
    }
}

/// If `.items` or `['items']` starts at `at` and is not called: the tokens of its owner, its hook, and its place.
fn items_member(tokens: &[Token], at: usize) -> Option<(Range<usize>, Hook, Range<usize>)> {
    let (hook, last) = match &tokens[at..] {
        _ if !ends_with_value(&tokens[..at]) => return None,
        [Token { text: ".", .. }, Token { text: "items", .. }, next, ..] if next.text.starts_with('(') => return None,
        [Token { text: ".", .. }, name @ Token { text: "items", .. }, ..] => (Hook::Attribute, name),
        [key @ Token { text: "['items']" | "[\"items\"]", .. }, ..] => (Hook::Item, key),
        _ => return None,
    };
    let continues = |at: usize| match tokens[at].kind {
        Kind::Group(_) => ends_with_value(&tokens[..at]),
        _ => tokens[at].text == "." || at > 0 && tokens[at - 1].text == ".",
    };
    let start = (0..at).rfind(|&at| !continues(at))?;
    Some((start..at, hook, tokens[at].place.start..last.place.end))
}

/// The runs between the tokens that `is_cut` picks by index, each with the token that ends it.
fn split<'a, 'b>(
    tokens: &'a [Token<'b>],
    is_cut: impl Fn(usize) -> bool,
) -> impl Iterator<Item = (&'a [Token<'b>], Option<&'a Token<'b>>)> {
    let mut start = 0;
    let ends = (0..=tokens.len()).filter(move |&at| at == tokens.len() || is_cut(at));
    ends.map(move |end| (&tokens[std::mem::replace(&mut start, end + 1)..end], tokens.get(end)))
}

fn is_binary(tokens: &[Token], at: usize, operators: &[&str]) -> bool {
    operators.contains(&tokens[at].text) && ends_with_value(&tokens[..at])
}

/// Whether the last token is a keyword, and not an attribute of that name.
fn is_keyword(tokens: &[Token]) -> bool {
    match tokens {
        [.., Token { text: ".", .. }, _] | [] => false,
        [.., last] => KEYWORDS.contains(&last.text),
    }
}

fn ends_with_value(tokens: &[Token]) -> bool {
    tokens.last().is_some_and(|last| !matches!(last.kind, Kind::Operator)) && !is_keyword(tokens)
}
