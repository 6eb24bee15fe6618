//! The forms in which the files of Qwen's hybrids come, and those that are refused.

use safetensors::SafeTensors;
use serde_json::json;

use super::families::{fixture, open_changed, open_folder};
use super::*;
use crate::format::block::Format;
use crate::format::gguf::testing::RawTensor;
use crate::format::gguf::{Gguf, Value};
use crate::format::mutation::mutants;
use crate::model::Mixer;

/// What llama.cpp's converter wrote, open to changes.
pub(super) fn converted(name: &str) -> Writer {
    let Gguf { metadata, tensors, .. } =
        Gguf::open(&Path::new("tests/families").join(name).join("model.gguf")).unwrap();
    let mut writer = Writer::new();
    writer.values = metadata.keys().map(|key| (key.into(), metadata.value(key).unwrap().clone())).collect();
    for (name, tensor) in tensors {
        let format = tensor.format.unwrap();
        let bytes = tensor.file.read(tensor.offset..tensor.offset + format.file_bytes(tensor.shape.iter().product()));
        writer = writer.tensor(&name, &tensor.shape, format, bytes.unwrap());
    }
    writer
}

/// Replaces a tensor with two: its first so many `rows`, and the rest.
pub(super) fn unfuse(writer: &mut Writer, fused: &str, rows: usize, parts: [&str; 2]) {
    let RawTensor { shape, type_id, bytes } = writer.tensors.remove(fused).unwrap();
    let (first, rest) = bytes.split_at(bytes.len() / shape[0] * rows);
    for (name, rows, bytes) in [(parts[0], rows, first), (parts[1], shape[0] - rows, rest)] {
        writer.tensors.insert(name.into(), RawTensor { shape: vec![rows, shape[1]], type_id, bytes: bytes.into() });
    }
}

fn projections(weights: Weights) -> Vec<Vec<f32>> {
    let matrices = weights.layers.iter().flat_map(|layer| &layer.projections);
    matrices.flat_map(|matrix| (0..matrix.rows).map(|row| matrix.row(row))).collect()
}

#[test]
fn tensors_give_the_same_rows_fused_or_not() {
    let mut changed = converted("qwen35");
    unfuse(&mut changed, "blk.1.attn_qkv_gate.weight", 160, ["blk.1.attn_qkv.weight", "blk.1.attn_gate.weight"]);
    unfuse(&mut changed, "blk.2.ssm_beta_alpha.weight", 6, ["blk.2.ssm_beta.weight", "blk.2.ssm_alpha.weight"]);
    let changed = crate::model::testing::fuse_qkv(changed, 3, "weight");
    assert!(projections(open(&changed).unwrap()) == projections(open(&converted("qwen35")).unwrap()));

    // The first converter of Qwen3-Next kept this tensor as transformers has it.
    let original = fixture("qwen3-next", "model.safetensors");
    let original = SafeTensors::deserialize(&original).unwrap();
    let grouped = original.tensor("model.layers.0.linear_attn.in_proj_qkvz.weight").unwrap();
    let old = converted("qwen3-next").without("blk.0.attn_qkv.weight").without("blk.0.attn_gate.weight");
    let old = old.tensor("blk.0.ssm_in.weight", grouped.shape(), Format::F16, grouped.data().into());
    assert!(projections(open(&old).unwrap()) == projections(open(&converted("qwen3-next")).unwrap()));
}

#[test]
fn with_no_list_of_layers_the_last_of_each_interval_has_attention() {
    let attends = |weights: Result<Weights>| -> Vec<_> {
        weights.unwrap().config.layers.iter().map(|layer| layer.attention().is_some()).collect()
    };
    assert_eq!(
        attends(open(&converted("qwen35").without("qwen35.attention.recurrent_layers"))),
        [false, false, false, true]
    );
    let by_interval = open_changed("qwen3-next", json!({ "full_attention_interval": 2 }), &["layer_types"]);
    assert_eq!(attends(by_interval), [false, true, false]);
}

/// A mixture with the names and keys that Ollama's converter gives it.
fn as_from_ollama() -> Writer {
    let mut writer = converted("qwen35-moe").without("qwen35moe.attention.recurrent_layers");
    writer.tensors.retain(|name, _| !name.starts_with("blk.3."));
    for layer in [0, 2] {
        let bias = writer.tensors.remove(&format!("blk.{layer}.ssm_dt.bias")).unwrap();
        writer.tensors.insert(format!("blk.{layer}.ssm_dt"), bias);
    }
    for name in ["v.blk.0.attn_q.weight", "v.merger.norm.bias", "mm.0.weight", "mtp.layers.0.attn_q.weight"] {
        writer = writer.tensor(name, &[1], Format::F32, vec![0; 4]);
    }
    let writer = writer.without("qwen35moe.nextn_predict_layers").integer("qwen35moe.block_count", 3);
    let writer = writer.integer("qwen35moe.feed_forward_length", 0).integer("qwen35moe.vision.block_count", 1);
    let writer = writer.value("qwen35moe.ssm.v_head_reordered", Value::Boolean(true));
    writer.integers("qwen35moe.attention.head_count_kv", &[0, 1, 0])
}

#[test]
fn a_file_from_ollama_is_the_same_model() {
    let (own, usual) = (open(&as_from_ollama()).unwrap(), open(&converted("qwen35-moe")).unwrap());
    assert_eq!(own.config, usual.config);
    let decay = |weights: &Weights| weights.layers[2].vectors.recurrent.clone().unwrap().decay;
    assert_eq!(decay(&own), decay(&usual));
    assert!(projections(own) == projections(usual));

    let grouped = as_from_ollama().value("qwen35moe.ssm.v_head_reordered", Value::Boolean(false));
    let grouped = open(&grouped.value("qwen35moe.norm_top_k_prob", Value::Boolean(false))).unwrap().config.layers[0];
    assert!(matches!(grouped.mixer, Mixer::DeltaNet(spec) if !spec.cycles_key_heads));
    assert!(!grouped.ffn.moe().unwrap().renormalises);
    assert_refused(
        open(&as_from_ollama().integers("qwen35moe.attention.head_count_kv", &[0, 1, 2])),
        "layers that differ",
    );
}

#[test]
fn what_would_run_wrongly_is_refused_by_name() {
    let sound = || converted("qwen35");
    for (writer, expected) in [
        (sound().integer("prism.hadamard.block_size", 128), "Hadamard transform (prism.hadamard.block_size)"),
        (sound().string("general.architecture", "clip").string("general.type", "mmproj"), "mmproj"),
        (sound().string("general.architecture", "clip").without("general.type"), "mmproj"),
        (sound().integer("qwen35.ssm.inner_size", 192), "keys and values differ in size"),
        (sound().integer("qwen35.ssm.group_count", 4), "6 value heads cannot share 4 key heads"),
        (sound().integer("qwen35.ssm.conv_kernel", 1), "a convolution over 1 tokens"),
        (sound().integers("qwen35.attention.recurrent_layers", &[1, 1]), "an entry for each layer"),
        (sound().integers("qwen35.attention.recurrent_layers", &[1; 5]), "no attention layer"),
        (sound().tensor("blk.3.attn_k.bias", &[32], Format::F32, vec![0; 128]), "biases"),
        (sound().without("blk.0.ssm_a"), "blk.0.ssm_a"),
    ] {
        assert_refused(open(&writer), expected);
    }
    for (changes, expected) in [
        (json!({ "model_type": "qwen4_text" }), "qwen4_text"),
        (json!({ "architectures": ["Qwen3_5MoeForSequenceClassification"] }), "SequenceClassification"),
        (json!({ "attn_output_gate": false }), "attn_output_gate"),
        (json!({ "output_gate_type": "sigmoid" }), "output_gate_type"),
        (json!({ "hidden_act": "gelu" }), "other than SiLU"),
        (json!({ "linear_value_head_dim": 32 }), "keys and values differ in size"),
        (json!({ "layer_types": ["linear_attention", "sliding_attention", "full_attention"] }), "sliding_attention"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.1 } }), "cannot rotate 3 of a head's 32"),
        (json!({ "num_experts": 514 }), "514 experts"),
    ] {
        assert_refused(open_changed("qwen35-moe", changes, &[]), expected);
    }

    let rotated = tempfile::tempdir().unwrap();
    for name in ["config.json", "hadamard_packing.json"] {
        std::fs::write(rotated.path().join(name), "{}").unwrap();
    }
    assert_refused(Weights::open(&Location::Folder(rotated.path().into()), Quantisation::None), "Hadamard");
}

#[test]
fn no_size_in_a_file_makes_the_loader_panic() {
    let sound = converted("qwen3-next");
    for key in sound.values.keys().filter(|key| key.contains(".ssm.") || key.contains("dimension_count")) {
        for size in [0, 3, 1 << 20, i32::MAX as u64, u64::MAX] {
            assert!(open(&sound.clone().integer(key, size)).is_err(), "{key} = {size}");
        }
    }
    let (config, tensors) = (fixture("qwen35", "config.json"), fixture("qwen35", "model.safetensors"));
    let opened = mutants(&config, config.len(), 300).filter_map(|config| open_folder(&config, &tensors).ok());
    assert!(opened.map(projections).count() > 0);
}
