//! The rules that cut text into words before byte-level BPE. A GGUF holds only a rule's name.

use regex_automata::Input;
use regex_automata::meta::Regex;

use crate::{Error, Result};

/// One pass over the words so far. Each match becomes a word, and so does the text between two matches.
#[derive(Debug)]
enum Pass {
    Isolate(&'static str),
    /// The pattern followed by `|\s+(?!\S)|\s+`. That look-ahead is done by hand, since an engine that has it
    /// backtracks and is not linear in time.
    Words(&'static str),
}

#[derive(Debug)]
pub(super) struct Rule {
    /// Values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    passes: &'static [Pass],
    /// A word that is in the vocabulary is one token, whatever the merges say.
    pub whole_words: bool,
    /// Whether texts start with a BOS when the file does not say.
    pub adds_bos: bool,
}

const GPT2: Pass = Pass::Words(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
const LLAMA3: Pass = Pass::Words(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
);
const QWEN2: Pass =
    Pass::Words(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const TEKKEN: Pass = Pass::Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));
const THREE_DIGITS: Pass = Pass::Isolate("[0-9]{3}");

const fn rule(names: &'static [&'static str], passes: &'static [Pass]) -> Rule {
    Rule { names, passes, whole_words: false, adds_bos: false }
}

#[rustfmt::skip]
const RULES: &[Rule] = &[
    rule(&[
        "gpt-2", "mpt", "olmo", "phi-2", "jais", "trillion", "granite-docling", "exaone4", "gigachat", "mellum",
        "a.x-4.0",
    ], &[GPT2]),
    rule(
        &["starcoder", "smollm", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        &[Pass::Isolate(r"\p{N}"), GPT2],
    ),
    rule(&["falcon"], &[Pass::Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS]),
    rule(&["default"], &[Pass::Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, Pass::Isolate(r"\p{N}+"), THREE_DIGITS]),
    rule(
        &["qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2"],
        &[QWEN2],
    ),
    rule(&["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], &[LLAMA3]),
    Rule { whole_words: true, adds_bos: true, ..rule(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"],
        &[LLAMA3],
    ) },
    Rule { whole_words: true, adds_bos: true, ..rule(&["tekken"], &[TEKKEN]) },
];

impl Rule {
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            Error::Unsupported(format!(
                "the tokenizer's splitting rule {name:?} (tokenizer.ggml.pre) is not supported: \
                 load the model from its Hugging Face folder, whose tokenizer.json spells the rule out"
            ))
        })
    }
}

/// A compiled rule.
pub(super) struct Splitter {
    passes: Vec<Regex>,
}

/// The index of `\s+` among the patterns of a `Pass::Words`.
const WHITESPACE: usize = 1;

impl Splitter {
    pub(super) fn new(rule: &Rule) -> Result<Self> {
        let compile = |pass: &Pass| {
            match *pass {
                Pass::Isolate(pattern) => Regex::new(pattern),
                Pass::Words(pattern) => Regex::new_many(&[pattern, r"\s+"]),
            }
            .map_err(|error| Error::Unsupported(format!("the splitting rule {:?}: {error}", rule.names[0])))
        };
        Ok(Self { passes: rule.passes.iter().map(compile).collect::<Result<_>>()? })
    }

    /// Calls `each_word` with non-empty words that together are `text`.
    pub(super) fn split<'a>(&self, text: &'a str, each_word: &mut impl FnMut(&'a str)) {
        split(&self.passes, text, each_word);
    }
}

fn split<'a>(passes: &[Regex], text: &'a str, each_word: &mut impl FnMut(&'a str)) {
    if text.is_empty() {
        return;
    }
    let [pass, later @ ..] = passes else { return each_word(text) };
    let mut done = 0;
    while let Some(found) = pass.search(&Input::new(text).range(done..)) {
        let mut end = found.end();
        // A run of whitespace leaves its last character to the word that follows, unless that is all it has.
        if found.pattern().as_usize() == WHITESPACE && end < text.len() {
            let last = text.floor_char_boundary(end - 1);
            if last > found.start() {
                end = last;
            }
        }
        split(later, &text[done..found.start()], each_word);
        split(later, &text[found.start()..end], each_word);
        done = end;
    }
    split(later, &text[done..], each_word);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(rule: &str, text: &str) -> String {
        let mut words = Vec::new();
        Splitter::new(Rule::named(rule).unwrap()).unwrap().split(text, &mut |word| words.push(word));
        words.join("|")
    }

    #[test]
    fn each_rule_cuts_in_its_own_places() {
        let text = "I'LL pay  12345 (camelCase).\n\n  x ";
        for (rule, expected) in [
            ("gpt-2", "I|'|LL| pay| | 12345| (|camelCase|).|\n\n | x| "),
            ("smollm", "I|'|LL| pay|  |1|2|3|4|5| (|camelCase|).|\n\n | x| "),
            ("falcon", "I|'|LL| pay| | |123|45| |(|camelCase|).|\n\n | x| "),
            ("default", "I|'|LL| pay| | |123|45| |(|camelCase|).|\n\n | x| "),
            ("qwen2", "I|'LL| pay| | |1|2|3|4|5| (|camelCase|).\n\n| | x| "),
            ("llama-bpe", "I|'LL| pay| | |123|45| (|camelCase|).\n\n| | x| "),
            ("tekken", "I|'LL| pay| | |1|2|3|4|5| (|camel|Case|).\n\n| | x| "),
        ] {
            assert_eq!(words(rule, text), expected, "{rule}");
        }
    }

    #[test]
    fn wide_whitespace_is_cut_between_characters() {
        assert_eq!(words("gpt-2", "a\u{3000}\u{3000}\u{3000}b"), "a|\u{3000}\u{3000}|\u{3000}|b");
    }

    #[test]
    fn no_name_belongs_to_two_rules() {
        let mut seen = std::collections::HashSet::new();
        for name in RULES.iter().flat_map(|rule| rule.names) {
            assert!(seen.insert(name), "{name}");
        }
    }
}
