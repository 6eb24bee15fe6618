//! What is refused before its weights are downloaded.

use serde_json::{Value, json};

use super::*;
use crate::format::block::Format;
use crate::format::gguf::testing::Writer;
use crate::model::testing::RandomModel;

pub(super) fn serving(files: Vec<(&str, Vec<u8>)>) -> Setup {
    let setup = Setup { check: Some(crate::engine::preview::check), ..Setup::new(&[]) };
    setup.server.state().files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
    setup
}

/// A model whose header is longer than one request, and far shorter than its weights.
pub(super) fn large() -> Writer {
    let padded = RandomModel::default().writer().tensor("v_head.weight", &[1 << 20], Format::F32, vec![0; 4 << 20]);
    padded.string("general.description", &"x".repeat(300_000))
}

fn with_unknown_type(mut writer: Writer) -> Writer {
    writer.tensors.get_mut("blk.1.ffn_up.weight").unwrap().type_id = 35;
    writer
}

/// The files of a tiny model's folder, with some keys of its config.json replaced.
pub(super) fn folder(changes: Value) -> Vec<(&'static str, Vec<u8>)> {
    let read = |name| fs::read(Path::new("tests/families/qwen2").join(name)).unwrap();
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(&read("config.json")).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    let mut files: Vec<_> = FOLDER_FILES[1..].iter().map(|&name| (name, read(name))).collect();
    files.push(("config.json", serde_json::to_vec(&config).unwrap()));
    files
}

#[test]
fn a_folder_is_refused_by_its_config_with_no_request_for_weights() {
    for (changes, expected) in [
        (json!({ "model_type": "inkling2_loop" }), "inkling2_loop"),
        (json!({ "quantization_config": { "quant_method": "fp8" } }), "already quantised"),
        (json!({ "architectures": ["Qwen2ForRewardModel"] }), "Qwen2ForRewardModel"),
        (json!({ "scale_emb": 12 }), "scale_emb"),
        (json!({ "head_dim": 100 }), "heads of size 100"),
    ] {
        let setup = serving(folder(changes));
        assert!(setup.refusal("org/repo", &[]).contains(expected), "{expected}");
        assert!(!setup.downloads().contains(&"model.safetensors".into()));
    }
}

#[test]
fn a_folder_of_rotated_weights_is_refused_before_they_come() {
    let setup = serving([folder(json!({})), vec![(choice::HADAMARD_MANIFEST, b"{}".to_vec())]].concat());
    assert!(setup.refusal("org/repo", &[]).contains("Hadamard"));
    assert!(!setup.snapshot().join("model.safetensors").exists());
}

#[test]
fn a_folder_is_refused_by_the_header_of_its_weights() {
    let setup = serving(folder(json!({ "model_type": "qwen3", "architectures": null, "head_dim": 16 })));
    assert!(setup.refusal("org/repo", &[]).contains("tensor \"model.layers.0."));
    assert!(!setup.snapshot().join("model.safetensors").exists());
}

#[test]
fn a_gguf_is_refused_by_its_header() {
    for (writer, expected) in [
        (
            large().string("general.architecture", "mamba"),
            "org/repo/m.gguf: Emberline does not support the architecture",
        ),
        (with_unknown_type(large()), "type TQ2_0"),
        (large().float("llama.logit_scale", 8.0), "logit_scale"),
        (large().string("tokenizer.ggml.model", "bert"), "bert"),
    ] {
        let setup = serving(vec![("m.gguf", writer.to_bytes())]);
        assert!(setup.refusal("org/repo", &[]).contains(expected), "{expected}");
        assert!(setup.server.state().bytes_asked < 1 << 20 && !setup.repository().exists());
    }
}

#[test]
fn a_split_gguf_is_refused_by_the_header_of_any_part() {
    let parts = |mut first: Writer| {
        let second = Writer { tensors: first.tensors.split_off("blk.1"), ..Writer::new() };
        let bytes = |part: Writer, index| part.integer("split.no", index).integer("split.count", 2).to_bytes();
        vec![("Q/m-00001-of-00002.gguf", bytes(first, 0)), ("Q/m-00002-of-00002.gguf", bytes(second, 1))]
    };
    let setup = serving(parts(with_unknown_type(large())));
    assert!(setup.refusal("org/repo", &[]).contains("type TQ2_0"));
    assert!(!setup.repository().exists());
    serving(parts(large())).fetch("org/repo").unwrap();
}

#[test]
fn the_tokenizer_of_a_model_that_cannot_run_is_still_fetched() {
    let setup = serving(vec![("m.gguf", with_unknown_type(RandomModel::default().writer()).to_bytes())]);
    setup.fetch_with("org/repo", Needs::TokenizerOnly, &[]).unwrap();
}

#[test]
fn every_kind_of_model_that_runs_is_downloaded() {
    serving(folder(json!({}))).fetch("org/repo").unwrap();
    for path in [
        "families/llama3/model.gguf",
        "families/powerinfer-opt/model.gguf",
        "prepared/llama2.v1.gguf",
        "prepared/opt.v1.gguf",
    ] {
        serving(vec![("m.gguf", fs::read(Path::new("tests").join(path)).unwrap())]).fetch("org/repo").unwrap();
    }
}

#[test]
fn a_header_comes_whole_over_a_broken_connection_and_without_ranges() {
    let bytes = large().to_bytes();
    let setup = serving(vec![("m.gguf", bytes.clone())]);
    setup.server.state().faults.extend([Fault::CutShort, Fault::IgnoreRange, Fault::IgnoreRange]);
    setup.fetch("org/repo").unwrap();
    assert!(fs::read(setup.snapshot().join("m.gguf")).unwrap() == bytes);
}
