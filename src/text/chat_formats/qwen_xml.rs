//! Qwen3-Coder, Qwen3.5 and Nemotron:
//! `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.
//!
//! Nothing in a value is escaped, and models leave out tags and line ends. So a value ends only where the call's syntax
//! goes on, which is at one of these:
//!
//! - `</parameter>`, and then `<parameter=`, `</function>`, `</tool_call>` or the next call's `<function=`;
//! - a line that opens a parameter that the call still lacks;
//! - a line that starts with `</function>`, and then `</tool_call>` or `<function=`.
//!
//! The grammar can never refuse such an end, since its first bytes would stay in the value. It mends the call after it
//! instead: a parameter that the tool lacks is read and dropped, and a required one may follow `</function>`.

use serde_json::Value;

use super::cursor::{Cursor, Miss, Parsed};
use super::text_arguments::{Arguments, checklist_of};
use super::text_values::Spellings;
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{ALWAYS, ANY_TEXT, GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN_CALL: &str = "<tool_call>";
const CLOSE_CALL: &str = "</tool_call>";
const OPEN_FUNCTION: &str = "<function=";
const CLOSE_FUNCTION: &str = "</function>";
const OPEN_PARAMETER: &str = "<parameter=";
const CLOSE_PARAMETER: &str = "</parameter>";

#[derive(Debug)]
pub(super) struct QwenXml;

impl ChatFormat for QwenXml {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN_CALL, CLOSE_CALL]
    }

    fn begin_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN_CALL)? {
            return if cursor.accept("\n")? { Ok(()) } else { cursor.skip_space().expect(OPEN_FUNCTION) };
        }
        // Models often leave out the opening tag. Then an offered name and the tag after it tell a call from prose.
        parse_function_tag(cursor, functions)?;
        if cursor.accept_after_space(OPEN_PARAMETER)? { Ok(()) } else { cursor.skip_space().expect(CLOSE_FUNCTION) }
    }

    fn parse_calls(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<Vec<ToolCall>> {
        let mut arguments = open_call(cursor, functions)?;
        read_parameters(cursor, &mut arguments)?;
        cursor.accept_closing(CLOSE_CALL)?;
        Ok(vec![arguments.into_call()])
    }

    fn unfinished_call(&self, mut cursor: Cursor, functions: &[Function]) -> Option<(String, String)> {
        let mut arguments = open_call(&mut cursor, functions).ok()?;
        let outcome = read_parameters(&mut cursor, &mut arguments);
        arguments.into_unfinished(outcome)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let from_name = grammar.reserve();
        let mut calls = Vec::new();
        for function in &request.functions {
            let parameters = parameters_grammar(grammar, function, &from_name)?;
            calls.push(format!(r#"{} ">" {parameters}"#, literal(&function.name)));
        }
        grammar.define(&from_name, &one_of(&calls));
        let (open, close) = (grammar.marked(OPEN_CALL), grammar.marked(CLOSE_CALL));
        Ok(format!("({open} {GAP})? {} {from_name} ({GAP} {close})?", literal(OPEN_FUNCTION)))
    }
}

/// What the tag after a value opened or closed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Parameter,
    End,
    /// The next call, whose tag is left unread.
    Call,
}

/// Reads a call up to the end of its function's tag.
fn open_call<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<Arguments<'a>> {
    cursor.accept(OPEN_CALL)?;
    parse_function_tag(cursor.skip_space(), functions).map(Arguments::new)
}

/// Reads every parameter into `arguments`.
fn read_parameters(cursor: &mut Cursor, arguments: &mut Arguments) -> Parsed<()> {
    let mut next = Next::Parameter;
    if !cursor.accept_after_space(OPEN_PARAMETER)? {
        cursor.skip_space().expect(CLOSE_FUNCTION)?;
        next = Next::End;
    }
    while next == Next::Parameter || arguments.lack_a_required_one() {
        if next == Next::Call {
            cursor.expect(OPEN_FUNCTION)?;
        }
        if next != Next::Parameter {
            cursor.skip_space().expect(OPEN_PARAMETER)?;
        }
        let (name, ()) = cursor.until(|cursor| cursor.expect(">"))?;
        next = arguments.read_value(cursor, &name, "\n", parse_end_of_value)?;
    }
    Ok(())
}

fn parse_function_tag<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<&'a Function> {
    cursor.expect(OPEN_FUNCTION)?;
    let function = cursor.function(functions)?;
    cursor.expect(">")?;
    Ok(function)
}

/// Reads the end of a value, with the line end before it. It stops before the name of a parameter that follows.
fn parse_end_of_value(cursor: &mut Cursor, arguments: &Arguments) -> Parsed<Next> {
    let starts_a_line = cursor.accept("\n")?;
    if cursor.accept(CLOSE_PARAMETER)? {
        if cursor.skip_space().accept(OPEN_PARAMETER)? {
            return Ok(Next::Parameter);
        }
        return if cursor.accept(CLOSE_FUNCTION)? { Ok(Next::End) } else { parse_end_of_call(cursor) };
    }
    if !starts_a_line {
        return Err(Miss::Mismatch);
    }
    if cursor.accept(CLOSE_FUNCTION)? {
        return parse_end_of_call(cursor.skip_space());
    }
    cursor.expect(OPEN_PARAMETER)?;
    for parameter in arguments.function.parameters.named.iter().filter(|parameter| !arguments.have(&parameter.name)) {
        let mut name = *cursor;
        if name.accept(&parameter.name)? && name.accept(">")? {
            return Ok(Next::Parameter);
        }
    }
    Err(Miss::Mismatch)
}

fn parse_end_of_call(cursor: &mut Cursor) -> Parsed<Next> {
    let mut next_call = *cursor;
    if next_call.accept(OPEN_FUNCTION)? {
        return Ok(Next::Call);
    }
    cursor.expect_spelt(CLOSE_CALL)?;
    Ok(Next::End)
}

/// An expression for all that follows `<function=f>`, to the end of `</function>`. `next_call` is the rule for what
/// follows another `<function=`.
fn parameters_grammar(grammar: &mut Grammar, function: &Function, next_call: &str) -> Result<String> {
    let (named, checklist) = (&function.parameters.named, checklist_of(function)?);
    // Each of these rules carries the checklist's state, and is named for the place where it starts.
    let [between, after_open, after_close, in_next_call, in_free_text] = [(); 5].map(|()| grammar.reserve());
    let [open, close, open_function, close_function, close_call] =
        [OPEN_PARAMETER, CLOSE_PARAMETER, OPEN_FUNCTION, CLOSE_FUNCTION, CLOSE_CALL].map(literal);

    let mut json = JsonRules::new(&function.schema);
    let mut value = |grammar: &mut Grammar, subschema: &Value, state: &str| -> Result<String> {
        let (text, allows_json) = match Spellings::of(&function.schema, subschema) {
            Spellings::Free => return Ok(format!("{in_free_text}::{state}")),
            Spellings::Limited { text, json } => (text, json),
        };
        let mut alternatives = text.map_or_else(Vec::new, |text| limited_text(grammar, &text));
        if allows_json {
            // The first line end is a lexeme by itself, as it is before a text. In a gap it would swallow a text's own.
            let gap = format!(r#"("\n" {GAP} | /[ \t\r][ \t\r\n]{{0,15}}/?)"#);
            alternatives.push(format!("{gap} {} {GAP} {close}", json.value(grammar, subschema)?));
        }
        Ok(format!("{} {between}::{state}", one_of(&alternatives)))
    };

    let space = r"/[ \t\r\n\x0C]*/";
    let to_parameter = grammar.text_through(&format!("{close} {space} {open}"));
    let to_end = grammar.text_through(&format!(
        r#"{close} {space} ({close_function} | {close_call}) | "\n" {close_function} {space} {close_call}"#
    ));
    let to_call = grammar.text_through(&format!(r#"({close} | "\n" {close_function}) {space} {open_function}"#));
    let mut free_texts = vec![
        (format!("{to_call} {in_next_call}::_"), ALWAYS.to_owned()),
        (format!("{to_parameter} {after_open}::_"), ALWAYS.to_owned()),
        (format!("{to_end} {after_close}::_"), ALWAYS.to_owned()),
    ];
    let mut parameters = Vec::new();
    for (index, parameter) in named.iter().enumerate() {
        let name = literal(&format!("{}>", parameter.name));
        let value = value(grammar, &parameter.schema, &checklist.with(index))?;
        let to_this_parameter = grammar.text_through(&format!(r#""\n" {open} {name}"#));
        free_texts.push((format!("{to_this_parameter} {value}"), checklist.lacks(index)));
        parameters.push((format!("{name} {value}"), checklist.lacks(index)));
    }
    let any_name = r"/[^<>\n]{1,128}>/";
    let mut has_room = checklist.has_room();
    if let Some(others) = &function.parameters.others {
        let taken: String = named.iter().map(|it| format!(" & ~{}", literal(&format!("{}>", it.name)))).collect();
        let name = grammar.lexeme(&format!("{any_name}{taken}"));
        parameters.push((format!("{name} {}", value(grammar, others, "_")?), ALWAYS.into()));
        has_room = ALWAYS.into();
    }
    parameters.push((format!("{any_name} {in_free_text}::_"), format!("not({has_room})")));

    let (is_satisfied, next_parameter) = (checklist.is_satisfied(), format!("{GAP} {open} {after_open}::_"));
    let mend = (next_parameter.clone(), format!("not({is_satisfied})"));
    grammar.define_with_state(&after_close, &[(r#""""#.into(), is_satisfied.clone()), mend.clone()]);
    grammar.define_with_state(&in_next_call, &[(next_call.into(), is_satisfied.clone()), mend]);
    grammar
        .define_with_state(&between, &[(format!("{GAP} {close_function}"), is_satisfied), (next_parameter, has_room)]);
    grammar.define_with_state(&after_open, &parameters);
    grammar.define_with_state(&in_free_text, &free_texts);
    Ok(grammar.rule(&format!("{between}::0x0")))
}

/// The ways to write a value that fits the lexeme `text`, with its closing tag. One line end on each side of a value is
/// no part of it.
fn limited_text(grammar: &mut Grammar, text: &str) -> Vec<String> {
    let close = literal(CLOSE_PARAMETER);
    let value = format!(r"({text} & ~({ANY_TEXT} /<\/parameter>|\n<parameter=|\n<\/function>/ {ANY_TEXT}))");
    let mut closed =
        |value: &str| grammar.lexeme(&format!(r#"({value} "\n" | ({value} & ~({ANY_TEXT} "\n"))) {close}"#));
    vec![format!(r#""\n" {}"#, closed(&value)), closed(&format!(r#"({value} & ~("\n" {ANY_TEXT}))"#))]
}
