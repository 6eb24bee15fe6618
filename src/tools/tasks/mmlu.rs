//! MMLU, with its authors' 5-shot prompt: the answer is the likeliest of the four letters.

use std::path::Path;

use super::files::{self, invalid};
use super::{Accuracy, OnQuestions, encode, shots_that_fit};
use crate::engine::Network;
use crate::text::Tokenizer;
use crate::{Error, Result};

const SHOTS: usize = 5;
const LETTERS: [&str; 4] = ["A", "B", "C", "D"];
const TEST_ENDING: &str = "_test.csv";
/// The question, the choices and the answer.
const COLUMNS: usize = 6;

#[derive(Debug, PartialEq)]
struct Question {
    /// With its choices, up to the colon before the answer.
    text: String,
    answer: usize,
}

struct Subject {
    name: String,
    examples: Vec<Question>,
    questions: Vec<Question>,
}

pub(crate) struct Mmlu(Vec<Subject>);

impl Mmlu {
    /// `path` is the folder that holds `dev` and `test`, the `test` folder, or one file in that.
    pub(crate) fn read(path: &Path, limit: Option<usize>) -> Result<Self> {
        let path = &path.canonicalize().map_err(|error| Error::io(path, error))?;
        let found = if path.is_dir() {
            let inner = ["test", "data/test"].map(|name| path.join(name)).into_iter().find(|inner| inner.is_dir());
            files::ending_in(inner.as_ref().unwrap_or(path), TEST_ENDING)?
        } else {
            files::start_of_name(path, TEST_ENDING).map(|name| (name, path.clone())).into_iter().collect()
        };
        if found.is_empty() {
            return Err(invalid(path, "give MMLU's folder, with dev/SUBJECT_dev.csv and test/SUBJECT_test.csv"));
        }
        let mut subjects = Vec::new();
        for (name, test) in found {
            let root = test.ancestors().nth(2).unwrap_or(path);
            let dev = files::plain_or_packed(root.join("dev").join(format!("{name}_dev.csv")));
            let (questions, examples) = (read_questions(&test)?, read_questions(&dev)?);
            if examples.len() < SHOTS {
                return Err(invalid(&dev, format_args!("it has {} of the {SHOTS} examples needed", examples.len())));
            }
            subjects.push(Subject { name: name.replace('_', " "), examples, questions });
        }

        // A limit takes from each subject in turn, so that it samples them all.
        let places = |(index, subject): (usize, &Subject)| (0..subject.questions.len()).map(move |row| (row, index));
        let mut turns: Vec<_> = subjects.iter().enumerate().flat_map(places).collect();
        turns.sort_unstable();
        for &(row, index) in turns.iter().skip(limit.unwrap_or(usize::MAX)) {
            subjects[index].questions.truncate(row);
        }
        Ok(Self(subjects))
    }

    pub(crate) fn measure(
        &self,
        network: &mut Network,
        tokenizer: &Tokenizer,
        report: OnQuestions,
    ) -> Result<Accuracy> {
        let (context, count) = (network.summary().context, self.0.iter().map(|it| it.questions.len()).sum());
        let (mut correct, mut shortened) = (Vec::new(), 0);
        for subject in &self.0 {
            for question in &subject.questions {
                report(correct.len(), count);
                let length = |shots| Ok(encode(tokenizer, &(subject.prompt(question, shots) + " A"))?.len() - 1);
                let shots = shots_that_fit(SHOTS, context, length)?;
                shortened += usize::from(shots < SHOTS);
                correct.push(choose(network, tokenizer, &subject.prompt(question, shots))? == question.answer);
            }
        }
        report(count, count);
        Ok(Accuracy::new(correct, shortened))
    }
}

impl Subject {
    fn prompt(&self, question: &Question, shots: usize) -> String {
        let solved = self.examples[..shots].iter().map(|it| format!("{} {}\n\n", it.text, LETTERS[it.answer]));
        let (name, solved) = (&self.name, solved.collect::<String>());
        format!("The following are multiple choice questions (with answers) about {name}.\n\n{solved}{}", question.text)
    }
}

fn choose(network: &mut Network, tokenizer: &Tokenizer, prompt: &str) -> Result<usize> {
    // The space may be a token of its own or part of the letter's, so each answer is tokenized in place.
    let answered = LETTERS.iter().map(|letter| encode(tokenizer, &format!("{prompt} {letter}")));
    let answered = answered.collect::<Result<Vec<_>>>()?;
    let shared = &answered[0][..answered[0].len() - 1];
    let letter = |tokens: &Vec<u32>| match tokens.strip_prefix(shared) {
        Some(&[token]) if (token as usize) < network.vocabulary() => Ok(token as usize),
        _ => Err(Error::Unsupported("MMLU needs a token for each of A, B, C and D, which this model lacks".into())),
    };
    let letters = answered.iter().map(letter).collect::<Result<Vec<_>>>()?;

    // The last token runs alone, as in decoding: a sketch skips nothing in a prompt.
    network.mark_prompt(shared.len().saturating_sub(1));
    let (last, start) = network.keep_prefix(shared).split_last().expect("a prompt has tokens");
    if !start.is_empty() {
        network.feed(start, &mut |_, _| {})?;
    }
    let logits = network.feed(&[*last], &mut |_, _| {})?;
    Ok((1..letters.len()).fold(0, |best, next| if logits[letters[next]] > logits[letters[best]] { next } else { best }))
}

fn read_questions(path: &Path) -> Result<Vec<Question>> {
    parse(&files::read_text(path)?).map_err(|reason| invalid(path, reason))
}

/// The authors' files have no header and answers from A to D. Other copies have a header and answers from 0 to 3.
fn parse(text: &str) -> Result<Vec<Question>, String> {
    let rows = |delimiter| {
        let mut reader = csv::ReaderBuilder::new();
        let records = reader.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes());
        records.into_records().filter(|row| !row.as_ref().is_ok_and(|row| row.as_slice().trim().is_empty()))
    };
    let is_header = |row: &csv::StringRecord| row[COLUMNS - 1].trim().eq_ignore_ascii_case("answer");
    let starts_well = |row: csv::StringRecord| row.len() >= COLUMNS && (is_header(&row) || answer(&row).is_some());
    // A spreadsheet may have saved it with another delimiter.
    let suits = |&delimiter: &u8| rows(delimiter).next().is_some_and(|row| row.is_ok_and(starts_well));
    let delimiter = [b',', b';', b'\t'].into_iter().find(suits).unwrap_or(b',');

    let mut questions = Vec::new();
    for (index, row) in rows(delimiter).enumerate() {
        let row = row.map_err(|error| error.to_string())?;
        let line = row.position().map_or(0, csv::Position::line);
        if row.len() < COLUMNS || row.iter().skip(COLUMNS).any(|cell| !cell.trim().is_empty()) {
            let cells = row.len();
            return Err(format!(
                "line {line} has {cells} cells: each row must be a question, four choices and an answer"
            ));
        } else if index == 0 && is_header(&row) {
            continue;
        }
        let wrong = || format!("line {line} has the answer {:?}: it must be A to D, or 0 to 3", &row[COLUMNS - 1]);
        let choices = LETTERS.iter().zip(row.iter().skip(1)).map(|(letter, it)| format!("\n{letter}. {}", it.trim()));
        let text = format!("{}{}\nAnswer:", row[0].trim(), choices.collect::<String>());
        questions.push(Question { text, answer: answer(&row).ok_or_else(wrong)? });
    }
    if questions.is_empty() { Err("it holds no questions".into()) } else { Ok(questions) }
}

fn answer(row: &csv::StringRecord) -> Option<usize> {
    let cell = row[COLUMNS - 1].trim();
    let as_letter = LETTERS.iter().position(|letter| letter.eq_ignore_ascii_case(cell));
    as_letter.or_else(|| cell.parse().ok().filter(|&index| index < LETTERS.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_layouts_give_the_authors_prompt() {
        let authors = "\"Two, \"\"doubled\"\"?\",3,4,5,None,B\nOdd?,2,4,6,7,D\n";
        let copy = "question;choice0;choice1;choice2;choice3;answer\n\"Two, \"\"doubled\"\"?\";3;4;5;None;1\n;;;;;\n\
                    Odd?;2;4;6;7;3";
        assert_eq!(parse(authors), parse(copy));
        let subject = Subject { name: "easy sums".into(), examples: parse(authors).unwrap(), questions: Vec::new() };
        let expected = "The following are multiple choice questions (with answers) about easy sums.\n\n\
                        Two, \"doubled\"?\nA. 3\nB. 4\nC. 5\nD. None\nAnswer: B\n\nOdd?\nA. 2\nB. 4\nC. 6\nD. 7\nAnswer:";
        assert_eq!(subject.prompt(&subject.examples[1], 1), expected);
    }

    #[test]
    fn a_bad_row_is_named() {
        for (text, fault) in [
            ("q,a,b,c,d,A\nq,a,b,c,d,4", "line 2 has the answer \"4\""),
            ("q,a,b,c,d,E", "line 1 has the answer \"E\""),
            ("q,a,b,c,d,A\nq,a,b,c,A", "line 2 has 5 cells"),
            ("0,q,a,b,c,1,A", "line 1 has 7 cells"),
            ("question,a,b,c,d,answer\n", "no questions"),
        ] {
            assert!(parse(text).unwrap_err().contains(fault), "{:?}", parse(text));
        }
    }

    #[test]
    fn a_limit_is_spread_over_the_subjects() {
        let folder = tempfile::tempdir().unwrap();
        for (subject, questions) in [("a", 4), ("b", 1), ("c", 4)] {
            for (split, rows) in [("dev", SHOTS), ("test", questions)] {
                std::fs::create_dir_all(folder.path().join(split)).unwrap();
                let path = folder.path().join(format!("{split}/{subject}_{split}.csv"));
                std::fs::write(path, "q,a,b,c,d,A\n".repeat(rows)).unwrap();
            }
        }
        let counts = |path: &str, limit| {
            let subjects = Mmlu::read(&folder.path().join(path), limit).unwrap().0;
            subjects.iter().map(|subject| subject.questions.len()).collect::<Vec<_>>()
        };
        assert_eq!(counts("", Some(6)), [3, 1, 2]);
        assert_eq!(counts("test", None), [4, 1, 4]);
        assert_eq!(counts("test/c_test.csv", Some(9)), [4]);
    }
}
