//! The forms in which Qwen4's files come, and those that are refused.

use serde_json::json;

use super::families::{fixture, open_changed, open_folder};
use super::hybrids::{converted, unfuse};
use super::*;
use crate::format::block::Format;
use crate::format::mutation::mutants;
use crate::model::LayerWeights;

/// The rows of every matrix but the experts', and of the n-gram table for a short text.
fn rows(weights: Weights) -> Vec<Vec<f32>> {
    let matrices = weights.layers.iter().flat_map(LayerWeights::shared_matrices);
    let mut all: Vec<_> = matrices.flat_map(|matrix| (0..matrix.rows).map(|row| matrix.row(row))).collect();
    if let Some(table) = &weights.ngram_table {
        let mut wanted = Vec::new();
        for position in 0..40 {
            table.push_rows(position, |at| 6 * at as u32, &mut wanted);
        }
        for row in wanted {
            let mut values = vec![0.0; table.spec.row_width];
            table.read(row, &mut values).unwrap();
            all.push(values);
        }
    }
    all
}

#[test]
fn tensors_give_the_same_rows_fused_or_not() {
    let mut changed = converted("qwen4");
    for block in ["blk.0.hc_attn", "blk.2.hc_ffn"] {
        let [fused, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("{block}_{part}.weight"));
        unfuse(&mut changed, &fused, 16, [&down, &inject]);
    }
    unfuse(&mut changed, "blk.1.attn_qkv_gate.weight", 128, ["blk.1.attn_qkv.weight", "blk.1.attn_gate.weight"]);
    assert!(rows(open(&changed).unwrap()) == rows(open(&converted("qwen4")).unwrap()));
}

#[test]
fn a_model_need_not_have_n_grams() {
    let mut plain = converted("qwen4").without("qwen4exp.ple.layers");
    assert_refused(open(&plain), "the tensor \"blk.1.ple_conv1d.weight\"");
    plain.tensors.retain(|name, _| !name.contains(".ple_") && !name.starts_with("per_layer"));
    let weights = open(&plain).unwrap();
    assert!(weights.ngram_table.is_none() && weights.layers.iter().all(|layer| layer.ngrams.is_none()));
}

#[test]
fn a_layer_whose_blocks_have_no_size_is_dense_and_a_note_says_so() {
    assert_eq!(open(&converted("qwen4")).unwrap().contents.note, None);
    let weights = open(&converted("qwen4").integers("qwen4exp.attention.compress_ratios", &[4, 0, 0, 4])).unwrap();
    assert_eq!(Vec::from_iter(weights.layers.iter().map(|layer| layer.indexer.is_some())), [true, false, false]);
    assert!(weights.contents.note.unwrap().contains("past 16 tokens"));
}

#[test]
fn what_would_run_wrongly_is_refused_by_name() {
    let sound = || converted("qwen4");
    for (writer, expected) in [
        (sound().integers("qwen4exp.attention.compress_ratios", &[4, 0]), "an entry for each layer"),
        (sound().integer("qwen4exp.attention.indexer.top_k", 18), "not whole blocks of 4"),
        (sound().integer("qwen4exp.attention.sliding_window", 8), "sparse attention within a sliding window"),
        (sound().integer("qwen4exp.hyper_connection.count", 1), "1 residual streams"),
        (sound().integers("qwen4exp.ple.layers", &[0, 1]), "more than one layer"),
        (sound().integers("qwen4exp.ple.layers", &[3]), "not one of the model's 3"),
        (sound().integers("qwen4exp.ple.layer_multipliers", &[3, 5]), "fewer than 3 entries"),
        (sound().integers("qwen4exp.ple.head_vocab_sizes", &[5, 5, 5, 0]), "has 0 rows"),
        (sound().integers("qwen4exp.ple.head_offsets", &[0, 0, 0, 200]), "its heads need 267"),
        (sound().tensor("per_layer_token_embd.scale", &[1], Format::F32, vec![0; 4]), "per_layer_token_embd.scale"),
        (sound().without("per_layer_token_embd.weight"), "\"per_layer_token_embd.weight\" is missing"),
        (sound().without("blk.2.hc_ffn_norm.weight"), "\"blk.2.hc_ffn_norm.weight\" is missing"),
    ] {
        assert_refused(open(&writer), expected);
    }
    for (changes, expected) in [
        (json!({ "indexer_kv_heads": 2 }), "indexer_kv_heads"),
        (json!({ "indexer_head_dim": 8 }), "cannot rotate 16 of a head's 8"),
        (json!({ "output_gate_type": "tanh" }), "output_gate_type"),
        (json!({ "ple_layer_ids": [0] }), "not one of the model's 2"),
        (json!({ "ple_embed_dim": 16 }), "3 heads cannot share"),
        (json!({ "eos_token_id": null }), "eos_token_id"),
    ] {
        assert_refused(open_changed("qwen4-odd", changes, &[]), expected);
    }
}

#[test]
fn a_head_that_cannot_run_says_why_and_leaves_its_model_running() {
    assert!(matches!(open(&converted("qwen4")).unwrap().mtp, Some(Ok(_))));
    let single_norm = converted("qwen4").tensor("blk.3.nextn.hnorm.weight", &[32], Format::F32, vec![0; 128]);
    let blocks = vec![0; Format::Q2_0.file_bytes(32 * 64)];
    let spanning = converted("qwen4").tensor("blk.3.nextn.eh_proj.weight", &[32, 64], Format::Q2_0, blocks);
    for (writer, expected) in [
        (converted("qwen4").without("blk.3.nextn.hc_head_up.weight"), "hc_up.weight\" is missing"),
        (single_norm, "the model needs [1, 128]"),
        (spanning, "span both of its inputs"),
    ] {
        let reason = open(&writer).unwrap().mtp.unwrap().unwrap_err();
        assert!(reason.contains(expected), "{reason}");
    }
}

#[test]
fn no_size_in_a_file_makes_the_loader_panic() {
    let sound = converted("qwen4");
    let is_own =
        |key: &&String| ["hyper", "indexer.head", "indexer.key", "ple.", "per_layer"].iter().any(|it| key.contains(it));
    for key in sound.values.keys().filter(is_own).filter(|key| !key.ends_with("token_id")) {
        for size in [0, 7, 1 << 20, i32::MAX as u64, u64::MAX] {
            assert!(open(&sound.clone().integer(key, size)).is_err(), "{key} = {size}");
        }
    }
    let (config, tensors) = (fixture("qwen4", "config.json"), fixture("qwen4", "model.safetensors"));
    let opened = mutants(&config, config.len(), 300).filter_map(|config| open_folder(&config, &tensors).ok());
    assert!(opened.map(rows).count() > 0);
}
