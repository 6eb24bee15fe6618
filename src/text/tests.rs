use super::testing::*;
use super::*;

fn folder_with(name: &str, contents: &str) -> Result<TextModel> {
    from_files(&[("tokenizer.json", byte_level_json().to_string().as_bytes()), (name, contents.as_bytes())])
}

fn prompt(model: &TextModel) -> Result<String> {
    let tokens = model.template.as_ref().unwrap().encode(&model.tokenizer, &[Message::user("x")], &Default::default());
    Ok(decode(&model.tokenizer, &tokens?))
}

#[test]
fn the_template_is_found_wherever_it_is_kept() {
    let named = r#"{"chat_template": [{"name": "rag", "template": "no"}, {"name": "default", "template": "yes"}]}"#;
    for model in [
        from_gguf(&byte_level_gguf("gpt-2").string("tokenizer.chat_template", "yes")),
        folder_with("tokenizer_config.json", r#"{"chat_template": "yes"}"#),
        folder_with("tokenizer_config.json", named),
        folder_with("chat_template.jinja", "\u{FEFF}yes\r\n"),
    ] {
        assert_eq!(prompt(&model.unwrap()).unwrap(), "yes");
    }
    assert!(folder_with("tokenizer_config.json", r#"{"chat_template": ""}"#).unwrap().template.is_none());
}

#[test]
fn a_damaged_template_fails_only_when_it_is_used() {
    let model = folder_with("chat_template.jinja", "{% if %}").unwrap();
    assert_refused(prompt(&model), "syntax error");
}

#[test]
fn a_model_brings_its_own_sampling_settings() {
    let expected = Sampling { temperature: 0.5, top_k: 20, repeat_penalty: 1.25, ..Sampling::default() };
    let gguf = byte_level_gguf("gpt-2")
        .float("general.sampling.temp", 0.5)
        .integer("general.sampling.top_k", 20)
        .float("general.sampling.penalty_repeat", 1.25);
    assert_eq!(from_gguf(&gguf).unwrap().sampling, expected);
    let sampling = |config| folder_with("generation_config.json", config).unwrap().sampling;
    assert_eq!(sampling(r#"{"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}"#), expected);
    assert_eq!(sampling(r#"{"do_sample": false, "temperature": 0.5}"#), Sampling::greedy());
    assert_eq!(sampling(r#"{"top_k": -1}"#).top_k, 0);
}

#[test]
fn every_declared_end_stops_a_reply() {
    let tokenizer = folder_with("generation_config.json", r#"{"eos_token_id": [10, 257]}"#).unwrap().tokenizer;
    assert_eq!(tokenizer.end_tokens(), [10, EOS, TURN_END]);
    assert_eq!(plain(&tokenizer, "\n"), [10]);
}

#[test]
fn a_faulty_folder_is_refused_with_the_file_named() {
    assert_refused(from_files(&[]), "no tokenizer.json");
    assert_refused(folder_with("tokenizer_config.json", "{"), "tokenizer_config.json");
}
