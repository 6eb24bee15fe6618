//! A small template for each format, and a way to put words into a model's mouth.

use serde_json::{Map, Value, json};

use super::{Ending, FORMATS, Part};
use crate::Result;
use crate::text::testing::{ABC, CONTROL, TURN_END, byte_level_gguf_with, from_gguf};
use crate::text::{Conversation, Message, ReplyForm, ReplyReader, TextModel, Tool, ToolChoice};

/// What a template writes for an assistant's `message`, in each format.
pub(in crate::text) const HERMES: &str = r#"
    {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- "\n<tool_call>\n" ~ call.function | tojson ~ "\n</tool_call>" }}
    {%- endfor %}"#;
pub(in crate::text) const QWEN_XML: &str = r#"
    {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- "\n<tool_call>\n<function=" ~ call.function.name ~ ">\n" }}
        {%- for key, value in call.function.arguments | items %}
            {%- set is_nested = value is mapping or (value is sequence and value is not string) %}
            {{- "<parameter=" ~ key ~ ">\n" ~ (value | tojson if is_nested else value | string) ~ "\n</parameter>\n" }}
        {%- endfor %}
        {{- "</function>\n</tool_call>" }}
    {%- endfor %}"#;
pub(in crate::text) const MISTRAL: &str = r#"
    {%- if message.content is string %}{{ message.content }}
    {%- else %}[THINK]{{ message.content[0].thinking }}[/THINK]{{ message.content[1].text }}{% endif %}
    {%- for call in message.tool_calls %}
        {{- "[TOOL_CALLS]" ~ call.function.name ~ "[ARGS]" ~ call.function.arguments | tojson }}
    {%- endfor %}"#;
pub(in crate::text) const MISTRAL_WITH_IDS: &str = r#"
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {%- if call.id | length != 9 %}{{ raise_exception("an id must have nine characters") }}{% endif %}
        {{- "[TOOL_CALLS]" ~ call.function.name ~ "[CALL_ID]" ~ call.id ~ "[ARGS]" ~ call.function.arguments | tojson }}
    {%- endfor %}"#;
pub(in crate::text) const MISTRAL_LIST: &str = r#"
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ("[TOOL_CALLS] [" if loop.first else ", ") ~ (call.function | tojson)[:-1] }}
        {{- ', "id": "' ~ call.id ~ ('"}]' if loop.last else '"}') }}
    {%- endfor %}"#;
pub(in crate::text) const LLAMA3: &str = r#"
    {%- for call in message.tool_calls %}
        {%- if not loop.first %}{{ raise_exception("one call at a time") }}{% endif %}
        {{- {"name": call.function.name, "parameters": call.function.arguments} | tojson }}
    {%- else %}{{ message.content }}{% endfor %}"#;
pub(in crate::text) const HARMONY: &str = r#"
    {%- if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|><|start|>assistant{% endif %}
    {%- for call in message.tool_calls %}
        {%- if not loop.first %}{{ raise_exception("one call at a time") }}{% endif %}
        {{- " to=functions." ~ call.function.name ~ "<|channel|>commentary json<|message|>" }}
        {{- call.function.arguments | tojson }}
    {%- else %}<|channel|>final<|message|>{{ message.content }}{% endfor %}"#;
pub(in crate::text) const GEMMA4: &str = r#"
    {%- macro write(value) %}
        {%- if value is string %}<|"|>{{ value }}<|"|>
        {%- elif value is mapping %}{{ "{" }}
            {%- for key, item in value | items %}{{ "," if not loop.first }}{{ key }}:{{ write(item) }}{% endfor %}}
        {%- elif value is sequence %}[{% for item in value %}{{ "," if not loop.first }}{{ write(item) }}{% endfor %}]
        {%- else %}{{ value if value is none else value | tojson }}{% endif %}
    {%- endmacro %}
    {%- if message.reasoning_content %}{{ "<|channel>thought\n" ~ message.reasoning_content }}<channel|>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls -%}
        <|tool_call>call:{{ call.function.name ~ write(call.function.arguments) }}<tool_call|>
    {%- endfor %}"#;
pub(in crate::text) const GLM: &str = r#"
    {%- if message.reasoning_content %}{{ "\n<think>" ~ message.reasoning_content ~ "</think>" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- "<tool_call>" ~ call.function.name }}
        {%- for key, value in call.function.arguments | items -%}
            <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
        {%- endfor -%}
        </tool_call>
    {%- endfor %}"#;
pub(in crate::text) const MINIMAX: &str = r#"
    {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ("\n<minimax:tool_call>" if loop.first) ~ '\n<invoke name="' ~ call.function.name ~ '">' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '\n<parameter name="' ~ key ~ '">' ~ (value if value is string else value | tojson) ~ "</parameter>" }}
        {%- endfor %}
        {{- "\n</invoke>" ~ ("\n</minimax:tool_call>" if loop.last) }}
    {%- endfor %}"#;
pub(in crate::text) const MUSE: &str = r#"
    {%- if message.reasoning_content %} to=self<|message|>{{ message.reasoning_content }}<|eom|><|start|>assistant{% endif %}
    {%- for call in message.tool_calls %}
        {{- ("<|eom|><|start|>assistant" if not loop.first) ~ " to=" ~ call.function.name ~ "<|message|>" }}
        {{- '<atem:function_calls>\n<atem:invoke name="' ~ call.function.name ~ '">\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<atem:parameter name="' ~ key ~ '">' ~ (value if value is string else value | tojson) }}
            {{- "</atem:parameter>\n" }}
        {%- endfor %}
        {{- "</atem:invoke>\n</atem:function_calls>" }}
    {%- else %} to=user<|message|>{{ message.content }}{% endfor %}"#;
pub(in crate::text) const DEEPSEEK: &str = r#"
    {{- message.content or "" }}
    {%- for call in message.tool_calls %}
        {{- ("<｜tool▁calls▁begin｜>" if loop.first) ~ "<｜tool▁call▁begin｜>" ~ call.function.name ~ "<｜tool▁sep｜>" }}
        {{- call.function.arguments | tojson ~ "<｜tool▁call▁end｜>" ~ ("<｜tool▁calls▁end｜>" if loop.last) }}
    {%- endfor %}"#;
/// It writes calls only beside `null`, and takes their arguments only as a string.
pub(in crate::text) const DEEPSEEK_FENCED: &str = r#"
    {%- if message.content is not none %}{{ message.content }}{% else %}<｜tool▁calls▁begin｜>
        {%- for call in message.tool_calls %}
            {{- "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" + call.function.name + "\n```json\n" + call.function.arguments }}
            {{- "\n```<｜tool▁call▁end｜>" + ("<｜tool▁calls▁end｜>" if loop.last else "\n") }}
        {%- endfor %}
    {%- endif %}"#;
pub(in crate::text) const GRANITE: &str = "{# Only the start of its template tells of calls. #}{{ message.content }}";
pub(in crate::text) const KIMI: &str = r#"
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ("<|tool_calls_section_begin|>" if loop.first) ~ "<|tool_call_begin|>functions." ~ call.function.name }}
        {{- ":" ~ loop.index0 ~ "<|tool_call_argument_begin|>" ~ call.function.arguments | tojson }}
        {{- "<|tool_call_end|>" ~ ("<|tool_calls_section_end|>" if loop.last) }}
    {%- endfor %}"#;
pub(in crate::text) const SOLAR: &str = r#"
    {%- if message.reasoning %}<|think|>{{ message.reasoning }}<|end|><|begin|>assistant{% endif %}
    {%- for call in message.tool_calls %}
        {{- ("<|tool_calls|>" if loop.first) ~ "<|tool_call:begin|>" ~ call.id ~ "<|tool_call:name|>" }}
        {{- call.function.name ~ "<|tool_call:args|>" ~ call.function.arguments | tojson ~ "<|tool_call:end|>" }}
    {%- else %}<|content|>{{ message.content }}{% endfor %}"#;
pub(in crate::text) const GIGACHAT: &str = "{{ message.content }}{% for call in message.tool_calls %}<|function_call|>{{ call.function | tojson }}{% endfor %}";
pub(in crate::text) const FUNCTIONARY: &str = r#"
    {{- message.content }}
    {%- for call in message.tool_calls -%}
        <function={{ call.function.name }}>{{ call.function.arguments | tojson }}</function>
    {%- endfor %}"#;
pub(in crate::text) const APRIEL: &str = r#"
    {%- if message.reasoning_content -%}
        Here are my reasoning steps:{{ "\n" ~ message.reasoning_content }}[BEGIN FINAL RESPONSE]
    {%- endif %}
    {{- message.content }}
    {%- if message.tool_calls -%}
        <tool_calls>{{ message.tool_calls | map(attribute="function") | list | tojson }}</tool_calls>
    {%- endif %}"#;
pub(in crate::text) const NEMOTRON_NANO_2: &str = r#"
    {{- message.content }}
    {%- if message.tool_calls -%}
        <TOOLCALL>{{ message.tool_calls | map(attribute="function") | list | tojson }}</TOOLCALL>
    {%- endif %}"#;

/// A whole template, in which the assistant's turns are written by `turn`.
pub(in crate::text) fn template(turn: &str) -> String {
    let start = "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}\
                 <|im_start|>{{ message.role }}:{% if message.role == 'assistant' %}";
    let end = "{% else %}{{ message.content }}{% endif %}<|im_end|>{% endfor %}\
               {% if add_generation_prompt %}<|im_start|>assistant:{% endif %}";
    let description = if turn == GRANITE { "To call tools, write <|tool_call|> and a list." } else { "" };
    [description, start, turn, end].concat()
}

/// A model with a token for each byte, and for each marker if `has_markers`.
pub(in crate::text) fn model_with(template: &str, has_markers: bool) -> TextModel {
    let mut markers = vec![("<think>", CONTROL), ("</think>", CONTROL), ("<|return|>", CONTROL)];
    for marker in FORMATS.iter().flat_map(|format| format.markers()) {
        if !markers.contains(&(marker, CONTROL)) {
            markers.push((marker, CONTROL));
        }
    }
    let file = byte_level_gguf_with("gpt-2", if has_markers { &markers } else { &[] });
    from_gguf(&file.string("tokenizer.chat_template", template)).unwrap()
}

/// A request for the reply to one question.
#[derive(Clone, Default)]
pub(in crate::text) struct Request {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub schema: Option<String>,
}

impl Request {
    /// Offers one tool, `f`.
    pub(in crate::text) fn with_tool(schema: &Value) -> Self {
        Self { tools: vec![Tool::new("f", "", schema.to_string())], ..Self::default() }
    }

    pub(in crate::text) fn begin(&self, model: &TextModel) -> Result<ReplyReader> {
        Ok(self.begin_after(model, &[Message::user("Hi")], Map::new())?.1)
    }

    /// The prompt for the reply to `messages`, with a bar on each side of a token that the test has added.
    pub(in crate::text) fn prompt(&self, model: &TextModel, messages: &[Message], variables: &Value) -> String {
        let (tokens, _) =
            self.begin_after(model, messages, variables.as_object().cloned().unwrap_or_default()).unwrap();
        let spell = |&token: &u32| match model.tokenizer.spelling(token) {
            spelling if token > ABC => [b"|", spelling, b"|"].concat(),
            spelling => spelling.to_vec(),
        };
        String::from_utf8(tokens.iter().flat_map(spell).collect()).unwrap()
    }

    pub(in crate::text) fn begin_after(
        &self,
        model: &TextModel,
        messages: &[Message],
        variables: Map<String, Value>,
    ) -> Result<(Vec<u32>, ReplyReader)> {
        let conversation = Conversation { messages, variables, continues: false };
        let form =
            ReplyForm { schema: self.schema.as_deref(), tools: &self.tools, choice: &self.choice, single_call: false };
        model.begin_chat(conversation, &form)
    }
}

/// A reply, sorted.
#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::text) struct Sorted {
    pub reasoning: String,
    pub text: String,
    /// Each as its name and then its arguments.
    pub calls: Vec<String>,
}

/// Reads `pieces` as tokens of a reply that then has this `ending`. If the grammar refuses one, or the end of the turn,
/// the error is the text that it had allowed.
pub(in crate::text) fn recite(
    model: &TextModel,
    reader: &ReplyReader,
    pieces: &[&str],
    ending: Ending,
) -> Result<Sorted, String> {
    let ReplyReader { mut parser, mut constraint, .. } = reader.clone();
    let (mut parts, mut glimpses) = (Vec::new(), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        let marker = model.markers().spelt(piece);
        if constraint.as_mut().is_some_and(|it| !it.accept_piece(piece.as_bytes(), marker).unwrap()) {
            return Err(pieces[..index].concat());
        }
        parser.push_token(piece.as_bytes(), marker);
        parts.extend(std::iter::from_fn(|| parser.next_part()));
        if let Some((name, arguments)) = parser.unfinished_call() {
            glimpses.push((parts.iter().filter(|part| matches!(part, Part::Call(_))).count(), name + &arguments));
        }
    }
    if ending == Ending::Turn && constraint.is_some_and(|mut it| !it.accept(model, TURN_END).unwrap()) {
        return Err(pieces.concat());
    }
    parser.end(ending);
    parts.extend(std::iter::from_fn(|| parser.next_part()));

    let mut sorted = Sorted::default();
    for part in parts {
        match part {
            Part::Reasoning(text) => sorted.reasoning += &text,
            Part::Text(text) => sorted.text += &text,
            Part::Call(call) => sorted.calls.push(call.name + &call.arguments),
            Part::AnswerBegins | Part::CallBegins => {}
        }
    }
    for (index, glimpse) in glimpses {
        let call = sorted.calls.get(index);
        assert!(call.is_none_or(|call| call.starts_with(&glimpse)), "{glimpse:?} is no start of {call:?}");
    }
    Ok(sorted)
}

/// Cuts `text` into the markers that `model` has, and runs of as many characters as `next_length` says.
pub(in crate::text) fn cut<'a>(
    model: &TextModel,
    text: &'a str,
    mut next_length: impl FnMut() -> usize,
) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    for segment in model.markers().split(text) {
        match segment {
            super::Segment::Marker(marker) => pieces.push(marker.spelling),
            super::Segment::Text(mut run) => {
                while !run.is_empty() {
                    let length = run.char_indices().nth(next_length()).map_or(run.len(), |(offset, _)| offset);
                    pieces.push(&run[..length]);
                    run = &run[length..];
                }
            }
        }
    }
    pieces
}

/// The parameters of the tool that most tests offer.
pub(super) fn schema() -> Value {
    let properties = json!({"path": {"type": "string"}, "text": {"type": "string"}, "days": {"type": "integer"}});
    json!({"type": "object", "properties": properties, "required": ["path"]})
}

/// Reads replies in one format, with markers as tokens and without, and cut in several ways.
pub(super) struct Listener(pub [(TextModel, ReplyReader); 2]);

impl Listener {
    pub(super) fn new(turn: &str, request: &Request) -> Self {
        Self([true, false].map(|has_markers| {
            let model = model_with(&template(turn), has_markers);
            let reader = request.begin(&model).unwrap();
            (model, reader)
        }))
    }

    /// The reasoning, the text and the calls, or `None` if the grammar refuses the reply.
    #[track_caller]
    pub(super) fn read(&self, reply: &str, ending: Ending) -> Option<[String; 3]> {
        let mut outcomes = Vec::new();
        for (model, reader) in &self.0 {
            for length in [1, 3, 1000] {
                let sorted = recite(model, reader, &cut(model, reply, || length), ending).ok();
                outcomes.push(sorted.map(|sorted| [sorted.reasoning, sorted.text, sorted.calls.join(";")]));
            }
        }
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{reply:?}: {outcomes:#?}");
        outcomes.swap_remove(0)
    }

    #[track_caller]
    pub(super) fn gives(&self, reply: &str, expected: [&str; 3]) {
        assert_eq!(self.read(reply, Ending::Turn), Some(expected.map(String::from)), "{reply:?}");
    }

    #[track_caller]
    pub(super) fn refuses(&self, replies: &[&str]) {
        for reply in replies {
            assert_eq!(self.read(reply, Ending::Turn), None, "{reply:?}");
        }
    }
}

pub(super) fn with_tool(turn: &str) -> Listener {
    Listener::new(turn, &Request::with_tool(&schema()))
}
