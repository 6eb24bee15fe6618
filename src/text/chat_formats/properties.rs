//! Any call that a template renders parses back to itself and fits the grammar, however the stream is cut.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg32;
use serde_json::{Map, Value, json};

use super::testing::*;
use super::{Ending, THINK_TAGS, TemplateCalls};
use crate::text::built_in_tools::spell_out;
use crate::text::schema::SchemaBudget;
use crate::text::template::as_syntax;
use crate::text::testing::TURN_END;
use crate::text::tools::Function;
use crate::text::{ChatTemplate, Message, ReplyReader, TemplateOptions, TextModel, Tool, ToolCall, ToolChoice};

const QUESTION: &str = "Question";
/// What the published templates end a turn with.
const ENDS_OF_TURN: [&str; 17] = [
    "<|im_end|>",
    "</s>",
    "<|eot_id|>",
    "<|eot|>",
    "<|end_of_text|>",
    "<|call|>",
    "<sep>",
    "<|eom_id|>",
    "<|calls|>",
    "<|message_sep|>",
    "<SPECIAL_12>",
    "<|role_end|>",
    "</assistant>",
    "<|tool_response>",
    "<turn|>",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// What strings are made of: every format's syntax, JSON's, and what looks like another type.
const FRAGMENTS: [&str; 33] = [
    "a",
    "two words",
    " ",
    "\n",
    "\r\n",
    "\t",
    "é🦀",
    "\"",
    "\\",
    "\x7F",
    "{",
    "}",
    "[1]",
    "12",
    "-0.5",
    "True",
    "null",
    "<",
    ">",
    "</",
    "<b>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "</function>",
    "<parameter=other>",
    "</parameter>",
    "[TOOL_CALLS]",
    "<|message|>",
    "<tool_call|>",
    "<arg_key>",
    "</invoke>",
];

fn random_string(random: &mut Pcg32) -> String {
    loop {
        let text: String = (0..random.random_range(0..6)).map(|_| *FRAGMENTS.choose(random).unwrap()).collect();
        // XML escapes nothing, so there a string cannot hold the tags that end one.
        let tight: String = text.split_ascii_whitespace().collect();
        let ends = ["</parameter><parameter=", "</parameter></function>", "</parameter></invoke>", "></tool_call>"];
        if !ends.iter().any(|end| tight.contains(end)) {
            return text;
        }
    }
}

/// A schema and a value that fits it.
fn random_value(random: &mut Pcg32, depth: usize) -> (Value, Value) {
    let integer = random.random_range(-1000..1000);
    match random.random_range(0..if depth < 2 { 13 } else { 11 }) {
        0..=2 => (json!({"type": "string"}), random_string(random).into()),
        3 => (json!({"type": "integer", "minimum": -1000, "maximum": 1000}), integer.into()),
        4 => (json!({"type": "number"}), (f64::from(integer) / 8.0 + 0.0625).into()),
        5 => (json!({"type": "boolean"}), (integer > 0).into()),
        6 => {
            let choices = json!(["1", 2, "True", false, "", "a b", null]);
            let choice = choices.as_array().unwrap().choose(random).unwrap().clone();
            (json!({"enum": choices}), choice)
        }
        7 => (json!({"anyOf": [{"type": "integer"}, {"type": "null"}]}), Some(integer).filter(|&it| it > 0).into()),
        8 => (json!({"$ref": "#/$defs/digits"}), integer.to_string().into()),
        9 => {
            (json!({"type": "string", "maxLength": 5}), (*["", "\na\n", "\"a\"", "12"].choose(random).unwrap()).into())
        }
        10 => (json!({"const": "null"}), "null".into()),
        11 => {
            let (items, item) = random_value(random, depth + 1);
            (json!({"type": "array", "items": items}), vec![item; random.random_range(0..3)].into())
        }
        _ => random_object(random, depth + 1),
    }
}

/// As [`random_value`]. The value has its properties in another order than the schema, and lacks some.
fn random_object(random: &mut Pcg32, depth: usize) -> (Value, Value) {
    let (mut properties, mut required, mut members) = (Map::new(), Vec::new(), Vec::new());
    for name in ["path", "path_2", "name", "année"].into_iter().take(random.random_range(0..=4)) {
        let (schema, value) = random_value(random, depth);
        properties.insert(name.into(), schema);
        let is_required = random.random_bool(0.5);
        if is_required {
            required.push(name);
        }
        if is_required || random.random_bool(0.7) {
            members.push((name, value));
        }
    }
    members.shuffle(random);
    (json!({"type": "object", "properties": properties, "required": required}), members.into_iter().collect())
}

/// Some tools, and a turn that calls them.
fn random_turn(random: &mut Pcg32, most_calls: usize) -> (Vec<Tool>, Message) {
    let (mut tools, mut turn) = (Vec::new(), Message::assistant(""));
    for name in ["get", "get_all", "fs.read-file"] {
        let (mut schema, arguments) = random_object(random, 0);
        schema["$defs"] = json!({"digits": {"type": "string", "pattern": "^-?[0-9]+$"}});
        tools.push(Tool { strict: random.random(), ..Tool::new(name, "Does it", schema.to_string()) });
        turn.tool_calls.push(ToolCall::new(format!("call{}", tools.len() + 10_000), name, arguments.to_string()));
    }
    turn.tool_calls.shuffle(random);
    turn.tool_calls.truncate(random.random_range(1..=most_calls));
    (tools, turn)
}

/// What the model would have written for `turn`, by the template's account. `None` if the template refuses it.
fn rendered(template: &ChatTemplate, tools: &[Tool], turn: &Message, variables: &Map<String, Value>) -> Option<String> {
    let calls = template.format().calls.unwrap_or(TemplateCalls::BUILT_IN);
    let functions = Function::offered(tools, &ToolChoice::Auto, &mut SchemaBudget::default()).unwrap();
    let render = |messages: &[Message]| {
        let mut variables = variables.clone();
        template.translate(&mut variables);
        variables.insert("add_generation_prompt".into(), (messages.len() == 1).into());
        let tools = (calls.shows_tools && !tools.is_empty()).then(|| functions.iter().map(Function::to_json).collect());
        let messages = spell_out(messages, &functions, calls).unwrap_or(messages.to_vec());
        let messages = messages.iter().map(|message| message.to_json(template)).collect();
        let prompt = template.render(&messages, &TemplateOptions { variables, tools }).ok()?;
        Some(prompt.rsplit(QUESTION).next()?.replace(&as_syntax("<"), "<"))
    };
    let messages = [Message::user(QUESTION), turn.clone()];
    let (prompt, whole) = (render(&messages[..1])?, render(&messages)?);
    // The prompt may have opened or closed reasoning in another way than the whole turn does.
    let syntax = template.format().reasoning.unwrap_or(&THINK_TAGS);
    let (header, opened) =
        prompt.split_at(prompt.rfind(syntax.open).or(prompt.rfind(syntax.close)).unwrap_or(prompt.len()));
    let mut written = whole.trim_start().strip_prefix(header.trim())?;
    if !opened.is_empty() {
        written = written.trim_start().strip_prefix(syntax.open).unwrap_or(written);
    }
    let has_close = written.trim_start().starts_with(syntax.close) || turn.reasoning.is_some();
    let written = match (opened.contains(syntax.close), has_close) {
        (true, true) => written.split_once(syntax.close)?.1.to_owned(),
        (false, false) if !opened.is_empty() => [syntax.close, written].concat(),
        _ => written.to_owned(),
    };
    // Apriel ends its turn with the marker that ends only a message of Harmony's.
    let ends_at_end = !syntax.framing.contains(&"<|end|>");
    let ends = ENDS_OF_TURN.into_iter().chain(ends_at_end.then_some("\n<|end|>"));
    let end = ends.filter_map(|end| written.find(end)).min().unwrap_or(written.len());
    Some(written[..end].trim_matches('\n').to_owned())
}

/// Whether the reasoning of a call's turn parses back, or `None` if the template does not show it.
fn reasoning_parses_back(model: &TextModel) -> Option<bool> {
    const THOUGHT: &str = "A first thought.\nA second.";
    let request = Request::with_tool(&schema());
    let tool_calls = vec![ToolCall::new("call10000", "f", r#"{"path":"a"}"#)];
    let turn = Message { tool_calls, reasoning: Some(THOUGHT.into()), ..Message::assistant("") };
    let variables = Map::from_iter([("enable_thinking".into(), true.into())]);
    let written = rendered(model.template.as_ref()?, &request.tools, &turn, &variables)?;
    let (_, reader) = request.begin_after(model, &[Message::user(QUESTION)], variables).ok()?;
    let sorted = recite(model, &reader, &cut(model, &written, || 3), Ending::Turn);
    let is_the_turn = |sorted: Sorted| sorted.reasoning == THOUGHT && sorted.text.is_empty() && sorted.calls.len() == 1;
    written.contains(THOUGHT).then(|| sorted.is_ok_and(is_the_turn))
}

/// Returns how many of the turns the template rendered.
fn check_random_turns(model: &TextModel, seeds: std::ops::Range<u64>, most_calls: usize) -> usize {
    let mut checked = 0;
    for seed in seeds {
        let random = &mut Pcg32::seed_from_u64(seed);
        let (tools, turn) = random_turn(random, most_calls);
        let Some(written) = rendered(model.template.as_ref().unwrap(), &tools, &turn, &Map::new()) else { continue };
        // Muse Spark's template breaks up the markers in a string, which then is another string.
        if written.contains("< |") {
            continue;
        }
        let choice = if seed % 3 == 0 { ToolChoice::Required } else { ToolChoice::Auto };
        let written = if choice == ToolChoice::Required { written.trim() } else { &written };
        let reader = Request { tools, choice, schema: None }.begin(model).unwrap();
        let expected =
            turn.tool_calls.iter().map(|call| (&call.name[..], serde_json::from_str(&call.arguments).unwrap()));
        let expected: Vec<(&str, Value)> = expected.collect();
        for longest in [1, 7, 1000] {
            let pieces = cut(model, written, || random.random_range(1..=longest));
            let sorted = recite(model, &reader, &pieces, Ending::Turn)
                .unwrap_or_else(|allowed| panic!("seed {seed}: {written:?} was refused after {allowed:?}"));
            let calls = sorted.calls.iter().map(|call| call.split_at(call.find('{').unwrap()));
            let calls: Vec<_> = calls.map(|(name, text)| (name, serde_json::from_str(text).unwrap())).collect();
            assert_eq!((&calls, &sorted.text[..]), (&expected, ""), "seed {seed}: {pieces:?}");
        }
        checked += 1;
    }
    checked
}

#[test]
fn any_call_that_a_template_renders_parses_back_to_itself() {
    let own_notations = [QWEN_XML, GEMMA4, GLM, MINIMAX, MUSE];
    let named = [MISTRAL, MISTRAL_WITH_IDS, HARMONY, DEEPSEEK, DEEPSEEK_FENCED, KIMI, SOLAR, FUNCTIONARY];
    let objects = [HERMES, MISTRAL_LIST, LLAMA3, GRANITE, GIGACHAT, APRIEL, NEMOTRON_NANO_2];
    for turn in [&own_notations[..], &named, &objects].concat() {
        let seeds = if own_notations.contains(&turn) { 30 } else { 5 };
        let most_calls = if [LLAMA3, HARMONY].contains(&turn) { 1 } else { 3 };
        assert_eq!(check_random_turns(&model_with(&template(turn), true), 0..seeds, most_calls), seeds as usize);
        assert_eq!(
            check_random_turns(&model_with(&template(turn), false), 100..100 + seeds, most_calls),
            seeds as usize
        );
    }
}

/// A reply that jumps about among the `pieces` of sound calls, wherever the grammar lets it. It is `None` if it finds no end.
fn wander<'a>(model: &TextModel, reader: &ReplyReader, pieces: &[&'a str], random: &mut Pcg32) -> Option<Vec<&'a str>> {
    let mut constraint = reader.constraint.clone()?;
    let (mut written, mut next) = (Vec::new(), 0);
    for _ in 0..8 * pieces.len() {
        if next == pieces.len() && constraint.clone().accept(model, TURN_END).unwrap() {
            return Some(written);
        }
        let mut index = if next == pieces.len() || random.random_bool(0.1) { None } else { Some(next) };
        let piece = pieces[*index.get_or_insert_with(|| random.random_range(0..pieces.len()))];
        if constraint.accept_piece(piece.as_bytes(), model.markers().spelt(piece)).unwrap() {
            written.push(piece);
            next = index? + 1;
        } else if index == Some(next) {
            next = pieces.len();
        }
    }
    None
}

#[test]
fn whatever_a_grammar_allows_is_read_as_calls_that_fit_their_tool() {
    let mut parameters = schema();
    parameters["properties"]["text"] = json!({"type": "string", "minLength": 2, "maxLength": 9});
    let request = Request { choice: ToolChoice::Required, ..Request::with_tool(&parameters) };
    let call = ToolCall::new("call10000", "f", r#"{"days":12,"path":"a b","text":"xyz"}"#);
    let turn = Message { tool_calls: vec![call; 2], ..Message::assistant("") };
    for source in [GEMMA4, GLM, MINIMAX, MUSE, DEEPSEEK_FENCED, KIMI, SOLAR, FUNCTIONARY, GRANITE, APRIEL] {
        for has_markers in [true, false] {
            let model = model_with(&template(source), has_markers);
            let sound = rendered(model.template.as_ref().unwrap(), &request.tools, &turn, &Map::new()).unwrap();
            let (reader, mut ended) = (request.begin(&model).unwrap(), 0);
            for seed in 0..12 {
                let random = &mut Pcg32::seed_from_u64(seed);
                let pieces = cut(&model, sound.trim(), || random.random_range(1..=6));
                let Some(written) = wander(&model, &reader, &pieces, random) else { continue };
                let sorted = recite(&model, &reader, &written, Ending::Turn).unwrap();
                assert!(sorted.text.is_empty() && !sorted.calls.is_empty(), "{:?}: {sorted:?}", written.concat());
                for call in &sorted.calls {
                    let arguments: Value = serde_json::from_str(&call[1..]).unwrap();
                    let text_fits =
                        |text: &Value| text.as_str().is_some_and(|it| (2..=9).contains(&it.chars().count()));
                    let fits = arguments["path"].is_string()
                        && arguments.get("days").is_none_or(Value::is_number)
                        && arguments.get("text").is_none_or(text_fits);
                    assert!(fits, "{:?}: {call}", written.concat());
                }
                ended += 1;
            }
            assert!(ended > 0, "{source}");
        }
    }
}

#[test]
fn the_reasoning_that_a_template_renders_parses_back() {
    for turn in [HERMES, QWEN_XML, MISTRAL, HARMONY, GEMMA4, GLM, MINIMAX, MUSE, SOLAR, APRIEL] {
        for has_markers in [true, false] {
            assert_eq!(reasoning_parses_back(&model_with(&template(turn), has_markers)), Some(true), "{turn}");
        }
    }
}

/// Prints the format of each template in the folder `EMBERLINE_TEMPLATES`, and checks those that have one.
#[test]
#[ignore = "needs a folder of published templates"]
fn published_templates_parse_back_too() {
    let folder = std::env::var("EMBERLINE_TEMPLATES").expect("name a folder of .jinja files in EMBERLINE_TEMPLATES");
    let mut paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();
    let mut failed = Vec::new();
    println!("| Template | Calls | Reasoning | Turns with calls that parse back | Whether reasoning does |");
    for path in paths {
        let model = model_with(&std::fs::read_to_string(&path).unwrap(), true);
        let format = model.template.as_ref().unwrap().format();
        let (calls, reasoning) = (format.calls.map(|calls| calls.format), format.reasoning.map(|syntax| syntax.open));
        let check = std::panic::AssertUnwindSafe(|| calls.map(|_| check_random_turns(&model, 0..12, 1)));
        let (checked, name) =
            (std::panic::catch_unwind(check).unwrap_or(Some(0)), path.file_name().unwrap().to_owned());
        let reasons = calls.and_then(|_| reasoning_parses_back(&model));
        println!("| {} | {calls:?} | {reasoning:?} | {checked:?} | {reasons:?} |", name.display());
        if checked == Some(0) || reasons == Some(false) {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "{failed:?}");
}
