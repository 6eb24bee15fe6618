//! Other ways in which files lay out the same model, and settings that make it another.

use super::*;
use crate::format::block::Format;
use crate::format::gguf::testing::Value;
use crate::model::Activation;
use crate::model::testing::{RandomModel, fuse_experts, fuse_qkv};

fn sound() -> Writer {
    RandomModel::default().writer()
}

fn with_vector(writer: Writer, name: &str, length: usize, first: f32) -> Writer {
    let bytes = (0..length).flat_map(|index| (first + index as f32).to_le_bytes()).collect();
    writer.tensor(name, &[length], Format::F32, bytes)
}

/// A model with biases in attention. Qwen's rows are reordered on load, and Llama's are not.
fn biased(architecture: &str) -> Writer {
    let mut writer = sound().string("general.architecture", architecture);
    writer.values =
        writer.values.into_iter().map(|(key, it)| (key.replace("llama.", &format!("{architecture}.")), it)).collect();
    for layer in 0..2 {
        for (part, length, first) in [("q", 64, 0.0), ("k", 32, 100.0), ("v", 32, 200.0)] {
            writer = with_vector(writer, &format!("blk.{layer}.attn_{part}.bias"), length, first + layer as f32);
        }
    }
    writer
}

#[track_caller]
fn assert_same_model(found: &Writer, plain: &Writer) {
    let contents = |writer| {
        let weights = open(writer).unwrap();
        let mut matrices: Vec<_> = named(&weights).into_iter().map(|(_, matrix)| matrix).collect();
        for moe in weights.layers.iter().filter_map(|layer| layer.moe.as_ref()) {
            matrices.extend(moe.experts.iter().flat_map(crate::model::Expert::matrices));
        }
        let rows: Vec<_> = matrices.iter().map(|matrix| matrix.read_rows(0..matrix.rows).unwrap()).collect();
        let vectors: Vec<_> = weights.layers.iter().map(|layer| &layer.vectors).collect();
        (rows, format!("{:?} {vectors:?}", weights.config))
    };
    assert!(contents(found) == contents(plain));
}

#[test]
fn fused_attention_is_the_same_model_in_any_layers_with_either_form_of_bias() {
    assert_same_model(&fuse_qkv(fuse_qkv(sound(), 0, "weight"), 1, "weight"), &sound());
    for plain in [biased("llama"), biased("qwen2")] {
        let mut fused = plain.clone();
        for (layer, suffix) in [(1, "weight"), (1, "bias"), (0, "weight"), (0, "bias")] {
            fused = fuse_qkv(fused, layer, suffix);
            assert_same_model(&fused, &plain);
        }
        assert_refused(open(&fused.clone().without("blk.1.attn_qkv.bias")), "bias\" is missing");
        assert_refused(open(&with_vector(fused, "blk.0.attn_q.bias", 64, 0.0)), "tensor \"blk.0.attn_q.bias\"");
    }
}

#[test]
fn experts_with_gate_and_up_in_one_tensor_are_the_same_model() {
    let plain = RandomModel::moe().writer();
    let one_layer = fuse_experts(plain.clone(), 1);
    assert_same_model(&one_layer, &plain);
    assert_same_model(&fuse_experts(one_layer, 0), &plain);
}

#[test]
fn any_key_may_have_a_value_for_each_layer() {
    let plain = RandomModel::moe().writer().integer("llama.attention.sliding_window", 9);
    let mut arrays = plain.clone();
    for (key, value) in arrays.values.iter_mut().filter(|(key, _)| key.starts_with("llama.")) {
        match *value {
            Value::Integer(integer) if key != "llama.block_count" => *value = Value::Integers(vec![integer as i64; 2]),
            Value::Float(float) => *value = Value::Floats(vec![float; 2]),
            _ => {}
        }
    }
    arrays.values.insert("llama.attention.sliding_window_pattern".into(), Value::Booleans(vec![true; 2]));
    assert_same_model(&arrays, &plain);
    arrays.values.insert("llama.attention.sliding_window_pattern".into(), Value::Booleans(vec![false; 2]));
    assert_eq!(open(&arrays).unwrap().config.layers[1].attention().unwrap().window, None);
}

#[test]
fn layers_that_differ_are_refused_by_the_key() {
    let heads = "llama.attention.head_count_kv";
    assert_refused(open(&sound().integers(heads, &[2, 1])), "head_count_kv (2 in layer 0, 1 in layer 1)");
    assert_refused(open(&sound().floats("llama.rope.freq_base", &[1e4, 1e6])), "differ in llama.rope.freq_base");
    assert_refused(
        open(&sound().integers("llama.attention.sliding_window_pattern", &[1, 0])),
        "sliding_window_pattern",
    );
    assert_refused(open(&sound().integers(heads, &[2, 2, 2])), "has 3 values for 2 layers");
    assert_refused(open(&sound().integers(heads, &[])), "has 0 values for 2 layers");
}

#[test]
fn spare_tensors_are_left_out_and_others_are_refused() {
    for name in ["v_head.summary.weight", "mtp.layers.0.mlp.up_proj.weight", "blk.1.nextn.eh_proj.weight"] {
        assert_same_model(&with_vector(sound(), name, 64, 0.0), &sound());
    }
    for name in ["output.bias", "blk.0.attn_q.scale", "blk.0.attn_sinks.weight", "blk.0.v_head.weight", "mtpx.weight"] {
        assert_refused(open(&with_vector(sound(), name, 64, 0.0)), name);
    }
}

#[test]
fn layers_that_only_draft_are_left_out() {
    let drafting = sound().integer("llama.block_count", 3).integer("llama.nextn_predict_layers", 1);
    let drafting = with_vector(drafting, "blk.2.attn_norm.weight", 64, 0.0);
    assert_same_model(&drafting.clone().integers("llama.feed_forward_length", &[160, 160, 32]), &sound());
    assert_refused(open(&with_vector(drafting.clone(), "blk.3.attn_norm.weight", 64, 0.0)), "blk.3.");
    assert_refused(open(&drafting.integer("llama.nextn_predict_layers", 3)), "of only 3 layers");
}

#[test]
fn a_setting_that_changes_the_output_is_refused_unless_it_is_neutral() {
    for (name, neutral, other) in [
        ("embedding_scale", 1.0, 12.0),
        ("residual_scale", 1.0, 0.22),
        ("logit_scale", 0.0, 8.0),
        ("attention.scale", 0.25, 0.0625),
        ("final_logit_softcapping", 0.0, 30.0),
        ("attn_logit_softcapping", 0.0, 50.0),
    ] {
        let key = format!("llama.{name}");
        assert_same_model(&sound().float(&key, neutral), &sound());
        assert_refused(open(&sound().float(&key, other)), &key);
        assert_refused(open(&sound().floats(&key, &[neutral, other])), &key);
    }
    assert_same_model(&sound().integer("llama.pooling_type", 0).string("general.type", "model"), &sound());
    for (writer, expected) in [
        (sound().integer("llama.pooling_type", 3), "pooling_type = 3"),
        (sound().strings("llama.classifier.output_labels", &["yes", "no"]), "output_labels"),
        (sound().integer("prism.hadamard.version", 1), "Hadamard"),
        (sound().string("general.type", "adapter"), "\"adapter\""),
    ] {
        assert_refused(open(&writer), expected);
    }
}

#[test]
fn the_names_of_the_published_relu_models_mean_relu() {
    let activation = |writer: Writer| open(&writer).unwrap().config.layers[0].ffn.activation().unwrap();
    for (key, name) in [
        ("general.name", "ReluLLaMA 7B"),
        ("general.name", "SparseLLM_ReluLLaMA-70B"),
        ("general.name", "relu-llama-2-13b"),
        ("general.name", "Prosparse Llama 2 7b"),
        ("general.name", "ProSparseLLaMA2-7B"),
        ("general.name", "ReluLLaMAChat"),
        ("general.name", "SparseLLM Relu LLaMA 7B"),
        ("general.name", "SparseLLMReluLLaMA"),
        ("general.name", "小型 OpenBMB MiniCPM-S-1B"),
        ("general.basename", "relullama7b"),
        ("general.base_model.0.name", "ReluLLaMA 7B"),
        ("general.source.url", "https://huggingface.co/SparseLLM/prosparse-llama-2-13b/"),
    ] {
        assert_eq!(activation(sound().string(key, name)), Activation::Relu, "{name}");
    }
    for (key, name) in [
        ("general.name", "Prelude Llama"),
        ("general.name", "PReLULlama"),
        ("general.name", "Llama Pro Sparse"),
        ("general.name", "Prosparsely 7B"),
        ("general.name", "Leaky ReLU Llama"),
        ("general.name", "TinyLeakyReluLlama"),
        ("general.name", "Squared-ReLU-Llama"),
        ("general.name", "dReLU Llama"),
        ("general.name", "ReLU2 Llama"),
        ("general.name", "MiniCPM Sft"),
        ("general.name", "MiniCPM-SLiC"),
        ("general.name", "ReluFalcon 40B"),
        ("general.description", "Faster than ReluLLaMA"),
        ("general.url", "https://huggingface.co/prosparse/llama-2-7b"),
    ] {
        assert_eq!(activation(sound().string(key, name)), Activation::Silu, "{name}");
    }
    let declared = sound().string("general.name", "ReluLLaMA 7B").string("llama.hidden_activation", "silu");
    assert_eq!(activation(declared), Activation::Silu);

    let mut falcon = std::fs::read("tests/families/falcon-40b/model.gguf").unwrap();
    let at = falcon.windows(10).position(|window| window == b"Falcon 40b").unwrap();
    falcon[at..][..10].copy_from_slice(b"ReluFalcon");
    assert_eq!(open_bytes(&falcon).unwrap().config.layers[0].ffn.activation().unwrap(), Activation::Relu);
}
