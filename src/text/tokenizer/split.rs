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
const QWEN35: Pass = Pass::Words(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
));
const SEED_CODER: Pass =
    Pass::Words(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+");
/// Mistral's own. llama.cpp's version knows only ASCII's cases, and some builds cut a word at a combining mark.
const TEKKEN: Pass = Pass::Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));
const GPT4O: Pass = Pass::Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));
/// As [`GPT4O`], but Chinese characters make words of their own, and no slash joins a line end.
const KIMI_K2: Pass = Pass::Words(concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));
const DEEPSEEK_V3: Pass =
    Pass::Words(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+");
/// The letters that have a case, less those that DeepSeek's list leaves out.
const DEEPSEEK_LETTERS: Pass = Pass::Isolate(concat!(
    r"\s?[\p{LC}&&\p{Age:15.0}--[\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C88\u2D00-\u2D2D\uA790-\uAB68",
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DF2A}]]+",
));
const DEEPSEEK_MARKS: Pass = Pass::Isolate(r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+");
const DEEPSEEK_ASIAN: Pass = Pass::Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF]+");
const BLOOM: Pass = Pass::Isolate(r" ?[^()|\s.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C]+");
const LINE_END: Pass = Pass::Isolate(r"[\r\n]");
const DIGIT: Pass = Pass::Isolate(r"\p{N}");
const DIGITS: Pass = Pass::Isolate(r"\p{N}+");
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
        &[DIGIT, GPT2],
    ),
    rule(&["falcon"], &[Pass::Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS]),
    rule(&["default"], &[Pass::Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, DIGITS, THREE_DIGITS]),
    rule(
        &["qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2"],
        &[QWEN2],
    ),
    rule(&["qwen35"], &[QWEN35]),
    rule(&["seed-coder"], &[SEED_CODER]),
    rule(&["gpt-4o", "llama4", "minimax-m2", "kanana2"], &[GPT4O]),
    rule(&["kimi-k2"], &[KIMI_K2]),
    rule(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    rule(&["viking"], &[BLOOM, DIGIT]),
    rule(
        &["deepseek-llm"],
        &[LINE_END, DEEPSEEK_LETTERS, DEEPSEEK_MARKS, Pass::Isolate(r"\s+$"), DEEPSEEK_ASIAN, DIGITS],
    ),
    rule(
        &["deepseek-coder"],
        &[LINE_END, Pass::Isolate(r"\s?\p{L}+"), Pass::Isolate(r"\s?\p{P}+"), DEEPSEEK_ASIAN, DIGIT],
    ),
    rule(
        &["deepseek-v3", "hunyuan-dense", "joyai-llm"],
        &[Pass::Isolate(r"\p{N}{1,3}"), Pass::Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+"), DEEPSEEK_V3],
    ),
    rule(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    Rule { whole_words: true, ..rule(&["glm4", "glm5"], &[LLAMA3]) },
    Rule { whole_words: true, adds_bos: true, ..rule(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"],
        &[LLAMA3],
    ) },
    Rule { whole_words: true, adds_bos: true, ..rule(&["tekken", "pixtral"], &[TEKKEN]) },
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
            ("gpt-4o", "I'LL| pay| | |123|45| (|camel|Case|).\n\n| | x| "),
            ("deepseek-coder", "I|'|LL| pay|  |1|2|3|4|5| (|camelCase|).|\n|\n| | x| "),
            ("deepseek-llm", "I|'|LL| pay|  |12345| (|camelCase|).|\n|\n| | x| "),
            ("tekken", "I|'LL| pay| | |1|2|3|4|5| (|camel|Case|).\n\n| | x| "),
        ] {
            assert_eq!(words(rule, text), expected, "{rule}");
        }
    }

    #[test]
    fn chinese_is_cut_from_latin_only_where_the_rule_says_so() {
        assert_eq!(words("kimi-k2", "It's你好ok 好"), "It's|你好|ok| |好");
        assert_eq!(words("gpt-4o", "It's你好ok 好"), "It's|你好ok| 好");
    }

    #[test]
    fn wide_whitespace_is_cut_between_characters() {
        assert_eq!(words("gpt-2", "a\u{3000}\u{3000}\u{3000}b"), "a|\u{3000}\u{3000}|\u{3000}|b");
    }

    #[test]
    fn a_combining_mark_stays_with_its_letter_only_where_the_rule_says_so() {
        assert_eq!(words("tekken", "cafe\u{301}s naÏve"), "cafe\u{301}s| na|Ïve");
        assert_eq!(words("qwen35", "cafe\u{301}s"), "cafe\u{301}s");
        assert_eq!(words("qwen2", "cafe\u{301}s"), "cafe|\u{301}s");
    }

    #[test]
    fn every_rule_compiles_and_no_name_belongs_to_two() {
        assert!(RULES.iter().all(|rule| Splitter::new(rule).is_ok()));
        let mut seen = std::collections::HashSet::new();
        for name in RULES.iter().flat_map(|rule| rule.names) {
            assert!(seen.insert(name), "{name}");
        }
    }
}
