use serde_json::json;

use super::testing::*;
use super::*;
use crate::format::mutation::mutants;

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
fn a_template_for_tools_is_used_only_with_tools() {
    let named = json!({"chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "{{ tools }}"}]});
    let gguf = byte_level_gguf("gpt-2").string("tokenizer.chat_template", "a");
    for model in [
        from_gguf(&gguf.string("tokenizer.chat_template.tool_use", "{{ tools }}")),
        folder_with("tokenizer_config.json", &named.to_string()),
    ] {
        let template = model.unwrap().template.unwrap();
        let render =
            |tools| template.render(&json!([{"role": "user"}]), &TemplateOptions { tools, ..Default::default() });
        assert_eq!([render(None).unwrap(), render(Some(json!([{}]))).unwrap()], ["a", "[{}]"]);
    }
}

/// The files of an OPT model.
fn vocabulary_and_merges(config: &str) -> Result<TextModel> {
    let vocabulary = byte_level_json()["model"]["vocab"].to_string();
    from_files(&[
        ("vocab.json", vocabulary.as_bytes()),
        ("merges.txt", b"#version: 0.2\r\nb c\r\na b\r\n"),
        ("added_tokens.json", br#"{"<new>": 264}"#),
        ("tokenizer_config.json", config.as_bytes()),
    ])
}

#[test]
fn a_vocabulary_and_its_merges_make_a_tokenizer() {
    let config =
        r#"{"add_bos_token": true, "bos_token": {"content": "</s>"}, "eos_token": "</s>", "pad_token": "<s>"}"#;
    let tokenizer = vocabulary_and_merges(config).unwrap().tokenizer;
    let tokens = tokenizer.encode("abc ab<s><new>", Encode { add_bos: true, parse_special: true }).unwrap();
    assert_eq!(tokens, [EOS, 97, BC, 32, AB, BOS, 264]);
    assert!(tokenizer.ends_reply(EOS));
    assert_eq!(vocabulary_and_merges("{}").unwrap().tokenizer.bos(), None);
    assert_refused(vocabulary_and_merges(r#"{"tokenizer_class": "Qwen2Tokenizer"}"#), "save a tokenizer.json");
}

/// `algorithm` is 1 for unigram and 2 for BPE.
fn sentencepiece_model(algorithm: u8) -> Vec<u8> {
    let message = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁", 1), ("a", 1), ("b", 1), ("ab", 1), ("▁a", 1)];
    let pieces = pieces.iter().zip(0u8..).flat_map(|(&(text, token_type), id)| {
        let score = [&[2 << 3 | 5][..], &(-f32::from(id)).to_le_bytes()].concat();
        message(1, &[message(1, text.as_bytes()), score, vec![3 << 3, token_type]].concat())
    });
    [pieces.collect(), message(2, &[3 << 3, algorithm]), message(3, &[4 << 3, 0])].concat()
}

#[test]
fn a_sentencepiece_model_makes_a_tokenizer() {
    let open = |model: &[u8]| from_files(&[("tokenizer.model", model)]);
    let sound = sentencepiece_model(2);
    let tokenizer = open(&sound).unwrap().tokenizer;
    assert_eq!(tokenizer.encode("ab a</s>", Encode { add_bos: true, parse_special: true }).unwrap(), [1, 3, 6, 7, 2]);
    assert_eq!(tokenizer.end_tokens(), [2]);
    assert_refused(open(&sentencepiece_model(1)), "only a BPE model");
    assert_refused(open(&sound[..sound.len() - 1]), "not a SentencePiece model");
    let refused = mutants(&sound, sound.len(), 300).filter(|model| open(model).is_err()).count();
    assert!((1..300).contains(&refused), "{refused}");
}

#[test]
fn a_tokenizer_json_normalises_text_as_it_says() {
    let mut file = byte_level_json();
    file["normalizer"] = json!({"type": "NFC"});
    let tokenizer = from_json(&file).unwrap().tokenizer;
    assert_eq!(decode(&tokenizer, &plain(&tokenizer, "e\u{301}</s>e\u{301}")), "é</s>é");
}

#[test]
fn tokens_that_only_the_other_files_add_are_read_whole() {
    let read = |name, file: serde_json::Value, parse_special| {
        let tokenizer = folder_with(name, &file.to_string()).unwrap().tokenizer;
        tokenizer.encode("a<|x|> <y>", Encode { add_bos: false, parse_special }).unwrap()
    };
    assert_eq!(read("added_tokens.json", json!({"<y>": 265, "<|x|>": 264}), true), [97, 264, 32, 265]);
    let tokens = json!({"264": {"content": "<|x|>", "special": true}, "265": {"content": "<y>", "lstrip": true}});
    let config = json!({"added_tokens_decoder": tokens});
    assert_eq!(read("tokenizer_config.json", config.clone(), true), [97, 264, 265]);
    assert_eq!(read("tokenizer_config.json", config, false), [97, 60, 124, 120, 124, 62, 265]);
}

#[test]
fn the_ends_of_a_text_are_found_however_the_file_marks_them() {
    let mut file = byte_level_json();
    file["normalizer"] = json!({"type": "Prepend", "prepend": "_"});
    file["added_tokens"][1]["normalized"] = true.into();
    file["added_tokens"].as_array_mut().unwrap().remove(0);
    let model = from_files(&[
        ("tokenizer.json", file.to_string().as_bytes()),
        ("tokenizer_config.json", br#"{"bos_token": "<s>"}"#),
        ("added_tokens.json", br#"{"<end>": 264}"#),
    ]);
    let tokens = model.unwrap().tokenizer.encode("a</s><s><end>", Encode { add_bos: false, parse_special: true });
    assert_eq!(tokens.unwrap(), [95, 97, EOS, BOS, 264]);
}

#[test]
fn a_token_that_the_weights_lack_is_the_models_fault() {
    for mut tokenizer in both_tokenizers() {
        tokenizer.limit_to(Path::new("small"), BC as usize);
        assert_eq!(plain(&tokenizer, "ab"), [AB]);
        let read = tokenizer.encode("bc", Encode { add_bos: false, parse_special: false });
        assert!(matches!(read, Err(Error::InvalidModel { .. })));
    }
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
    assert_eq!(sampling(r#"{"temperature": 0, "top_p": 1.5, "repetition_penalty": 0}"#), Sampling::greedy());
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
    assert_refused(from_files(&[("tokenizer.json", b"version https://git-lfs.github.com/spec/v1")]), "git lfs pull");
    assert_refused(folder_with("tokenizer_config.json", "{"), "tokenizer_config.json");
}
