use std::fs;
use std::path::PathBuf;

use super::*;
use crate::format::block::Format;
use crate::format::mutation::mutants;
use crate::model::Activation;
use crate::model::testing::RandomModel;

fn sound() -> Writer {
    RandomModel::default().writer()
}

fn with_vector(writer: Writer, name: &str, values: &[f32]) -> Writer {
    writer.tensor(name, &[values.len()], Format::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

#[test]
fn every_format_opens_with_each_tensor_in_its_role() {
    for format in Format::ALL {
        let shape = RandomModel { width: 256, neurons: 512, head_size: 64, ..RandomModel::default() };
        let written = RandomModel { format, ..shape }.writer();
        assert_holds(&open(&written).unwrap(), &written);
    }
}

#[test]
fn the_keys_describe_the_model() {
    let it = open(&RandomModel { head_size: 24, ..RandomModel::default() }.writer()).unwrap().config;
    let (layer, attention) = (it.layers[1], it.layers[1].attention().unwrap());
    assert_eq!(
        [it.layers.len(), it.hidden_size, layer.ffn.dense_size(), it.vocab_size, it.max_context],
        [2, 64, 160, 267, 256]
    );
    assert_eq!([attention.heads, attention.kv_heads, attention.head_size], [4, 2, 24]);
    assert_eq!((layer.norm.epsilon, layer.ffn.activation().unwrap()), (1e-5, Activation::Silu));

    let old = RandomModel { kv_heads: 4, ..RandomModel::default() }.writer();
    let old = ["key_length", "value_length", "head_count_kv"]
        .iter()
        .fold(old, |writer, key| writer.without(&format!("llama.attention.{key}")));
    let it = open(&old).unwrap().config.layers[0].attention().unwrap();
    assert_eq!([it.kv_heads, it.head_size], [4, 16]);
}

#[test]
fn a_file_from_llama_cpp_opens_with_its_mixed_types() {
    let weights = open_file(Path::new("models/yardstick/dense.Q4_K_M.gguf")).unwrap();
    let it = &weights.config;
    let (ffn_size, attention) = (it.layers[1].ffn.dense_size(), it.layers[1].attention().unwrap());
    assert_eq!(
        [it.layers.len(), it.hidden_size, ffn_size, attention.heads, attention.kv_heads, it.vocab_size],
        [2, 256, 1792, 2, 1, 2048]
    );
    assert_eq!([weights.layers[1].dense().gate.format, weights.output.format], [Format::Q4_K, Format::Q6_K]);
    // As the `gguf` package for Python dequantises them.
    assert_close(&weights.layers[1].dense().gate.row(1791)[253..], &[-0.05290222, 0.015533447, 0.04975128]);
    assert_close(&weights.output.row(2047)[253..], &[-0.030581951, 0.01834917, -0.1896081]);
}

#[test]
fn without_an_output_head_the_embedding_serves() {
    let weights = open(&sound().without("output.weight")).unwrap();
    assert_eq!(weights.output.row(266), weights.embedding.row(266));
}

#[test]
fn rope_follows_the_base_the_scaling_and_the_divisors() {
    let plain = || RandomModel { head_size: 8, ..RandomModel::default() }.writer();
    let scaled = || plain().float("llama.rope.scaling.factor", 4.0);
    for (writer, expected) in [
        (plain(), [1.0, 0.1, 0.01, 0.001]),
        (plain().float("llama.rope.freq_base", 16.0), [1.0, 0.5, 0.25, 0.125]),
        (plain().integer("llama.rope.dimension_count", 4), [1.0, 0.01, 0.0, 0.0]),
        (scaled().string("llama.rope.scaling.type", "linear"), [0.25, 0.025, 0.0025, 0.00025]),
        (scaled().string("llama.rope.scaling.type", "none"), [1.0, 0.1, 0.01, 0.001]),
        (with_vector(plain(), "rope_freqs.weight", &[1.0, 1.0, 2.0, 8.0]), [1.0, 0.1, 0.005, 0.000125]),
    ] {
        assert_close(&open(&writer).unwrap().config.rope.frequencies, &expected);
    }
}

#[test]
fn what_would_give_wrong_output_is_refused() {
    let with_type = |id| {
        let mut writer = sound();
        writer.tensors.get_mut("blk.1.ffn_up.weight").unwrap().type_id = id;
        writer
    };
    let shaped = |neurons, head_size| RandomModel { format: Format::F16, neurons, head_size, ..RandomModel::default() };
    for (writer, expected) in [
        (
            sound().string("general.architecture", "mamba"),
            "architecture \"mamba\" (supported: llama, qwen2, qwen3, qwen2moe, qwen3moe, qwen3next, qwen35,",
        ),
        (with_type(35), "type TQ2_0 of tensor \"blk.1.ffn_up.weight\""),
        (with_type(99), "type number 99 of tensor \"blk.1.ffn_up.weight\""),
        (sound().string("llama.rope.scaling.type", "longrope"), "RoPE scaling of the type \"longrope\""),
        (sound().float("llama.rope.scaling.attn_factor", 1.2), "attn_factor = 1.2"),
        (sound().float("llama.attention.clamp_kqv", 8.0), "clamp_kqv = 8"),
        (RandomModel::moe().writer().integer("llama.expert_gating_func", 2), "plain softmax"),
        (RandomModel::moe().writer().integer("llama.expert_count", 600), "600 experts"),
        (sound().integer("llama.attention.sliding_window_pattern", 2), "windows differ"),
        (sound().integer("llama.attention.value_length", 32), "different sizes"),
        (sound().boolean("llama.attention.causal", false), "not causal"),
        (sound().string("llama.hidden_activation", "xielu"), "activation \"xielu\""),
        (with_vector(sound(), "blk.0.ffn_gate.bias", &[0.0; 160]), "tensor \"blk.0.ffn_gate.bias\""),
        (with_vector(sound(), "blk.0.attn_q_norm.weight", &[1.0; 16]), "tensor \"blk.0.attn_q_norm.weight\""),
        (sound().integer("llama.block_count", 1), "tensor \"blk.1."),
        (shaped(100, 16).writer(), "a feed-forward size of 100"),
        (shaped(160, 20).writer(), "heads of size 20"),
    ] {
        assert!(matches!(open(&writer), Err(crate::Error::Unsupported(_))), "{expected}");
        assert_refused(open(&writer), expected);
    }
}

#[test]
fn a_file_that_contradicts_itself_is_refused() {
    for (writer, expected) in [
        (sound().without("llama.block_count"), "\"llama.block_count\" is missing"),
        (sound().without("blk.1.attn_v.weight"), "\"blk.1.attn_v.weight\" is missing"),
        (sound().integer("llama.block_count", 4096), "\"blk.2.attn_norm.weight\" is missing"),
        (sound().integer("llama.block_count", i32::MAX as u64), "2147483647 layers"),
        (sound().integer("llama.feed_forward_length", 128), "shape [160, 64], but the model needs [128, 64]"),
        (with_vector(sound(), "blk.0.attn_q.bias", &[0.0; 64]), "\"blk.1.attn_q.bias\" is missing"),
        (sound().integer("llama.attention.head_count", 0), "head_count is 0"),
        (sound().integer("llama.attention.head_count_kv", 3), "4 heads cannot share 3"),
        (sound().integer("llama.rope.dimension_count", 18), "cannot rotate 18"),
        (sound().float("llama.rope.freq_base", f32::NAN), "RoPE base is NaN"),
        (sound().float("llama.attention.layer_norm_rms_epsilon", -1.0), "epsilon is -1"),
        (with_vector(sound(), "rope_freqs.weight", &[0.0; 8]), "divisor is 0"),
    ] {
        assert_refused(open(&writer), expected);
    }
}

#[test]
fn a_damaged_header_never_causes_a_panic() {
    for model in [RandomModel::default(), RandomModel::powerinfer()] {
        let mut writer = RandomModel { layers: 1, neurons: 32, format: Format::Q4_0, ..model }.writer();
        // The vocabulary would take most of the damage.
        writer.values.retain(|key, _| !key.starts_with("tokenizer"));
        let bytes = writer.to_bytes();
        let header_bytes = bytes.len() - writer.tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>();
        assert_some_open_and_all_of_those_are_whole(mutants(&bytes, header_bytes, 2000).map(|it| open_bytes(&it)));
    }
}

/// Writes the keys into the first of three parts, and shares the tensors between the other two.
fn split(whole: &Writer, folder: &Path) -> [(PathBuf, Writer); 3] {
    let mut parts = [whole.clone(), Writer::new(), Writer::new()];
    parts[1].tensors = std::mem::take(&mut parts[0].tensors);
    parts[2].tensors = parts[1].tensors.split_off("blk.1");
    [0, 1, 2].map(|index| {
        let path = folder.join(format!("m-0000{}-of-00003.gguf", index + 1));
        let part = (parts[index].clone().integer("split.no", index as u64).integer("split.count", 3))
            .integer("split.tensors.count", whole.tensors.len() as u64);
        part.write(&path);
        (path, part)
    })
}

#[test]
fn a_split_model_opens_by_its_first_part() {
    let folder = tempfile::tempdir().unwrap();
    let [(first, _), (second, _), _] = split(&sound(), folder.path());
    assert_holds(&open_file(&first).unwrap(), &sound());
    assert_refused(open_file(&second), "name the first");
}

#[test]
fn a_split_model_needs_its_own_parts_under_their_own_names() {
    let folder = tempfile::tempdir().unwrap();
    let [(first, _), (_, second_part), (third, third_part)] = split(&sound(), folder.path());
    for (wrong, expected) in [
        (third_part.without("output.weight"), "hold 20 tensors, not 21"),
        (second_part.clone(), "not the part that its name says"),
        (second_part.integer("split.no", 2), "also in another part"),
    ] {
        wrong.write(&third);
        assert_refused(open_file(&first), expected);
    }
    fs::remove_file(third).unwrap();
    assert_refused(open_file(&first), "m-00003-of-00003.gguf: this part is missing");
    let renamed = folder.path().join("m.gguf");
    fs::rename(first, &renamed).unwrap();
    assert_refused(open_file(&renamed), "must end in -00001-of-00003.gguf");
}
