//! Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixture with several residual streams, sparse attention and a table of n-grams.

use super::family::Family;
use super::hybrid::{self, FOLDER_HYBRID, GGUF_HYBRID};
use super::names::{FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_EXPERTS, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL};
use super::qwen_moe::{FOLDER_QWEN_EXPERTS, FOLDER_SHARED_EXPERT, GGUF_SHARED_EXPERT};
use super::qwen35::{FOLDER_DELTA, GGUF_DELTA, QWEN35_MOE};
use super::role::ConnectionPart::{Down, Inject, StackedDownInject, Up};
use super::role::{Block, Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{LayerSpec, Mixer, indexer_reader};

const GGUF_QWEN4: Names = &[
    (Role::AttentionNorm, "blk.#.hc_attn_norm.weight"),
    (Role::Connection(Block::Mixer, Down), "blk.#.hc_attn_down.weight"),
    (Role::Connection(Block::Mixer, Inject), "blk.#.hc_attn_inject.weight"),
    (Role::Connection(Block::Mixer, StackedDownInject), "blk.#.hc_attn_down_inject.weight"),
    (Role::Connection(Block::Mixer, Up), "blk.#.hc_attn_up.weight"),
    (Role::FfnNorm, "blk.#.hc_ffn_norm.weight"),
    (Role::Connection(Block::Ffn, Down), "blk.#.hc_ffn_down.weight"),
    (Role::Connection(Block::Ffn, Inject), "blk.#.hc_ffn_inject.weight"),
    (Role::Connection(Block::Ffn, StackedDownInject), "blk.#.hc_ffn_down_inject.weight"),
    (Role::Connection(Block::Ffn, Up), "blk.#.hc_ffn_up.weight"),
    (Role::OutputNorm, "output_hc_norm.weight"),
    (Role::Connection(Block::Output, Down), "output_hc_down.weight"),
    (Role::Connection(Block::Output, Up), "output_hc_up.weight"),
    (Role::IndexerQuery, "blk.#.indexer.q_proj.weight"),
    (Role::IndexerKey, "blk.#.indexer.k_proj.weight"),
    (Role::IndexerQueryNorm, "blk.#.indexer.q_norm.weight"),
    (Role::IndexerKeyNorm, "blk.#.indexer.k_norm.weight"),
    (Role::NgramTable, "per_layer_token_embd.weight"),
    (Role::NgramKey, "blk.#.ple_key.weight"),
    (Role::NgramValue, "blk.#.ple_value.weight"),
    (Role::NgramKeyNorm, "blk.#.ple_norm_key.weight"),
    (Role::NgramQueryNorm, "blk.#.ple_norm_query.weight"),
    (Role::NgramConvolutionNorm, "blk.#.ple_norm_conv.weight"),
    (Role::NgramConvolution, "blk.#.ple_conv1d.weight"),
];
const FOLDER_QWEN4: Names = &[
    (Role::AttentionNorm, "model.layers.#.attn_hyper_connection.hc_norm.weight"),
    (Role::Connection(Block::Mixer, Down), "model.layers.#.attn_hyper_connection.input_mix_weight_down.weight"),
    (Role::Connection(Block::Mixer, Inject), "model.layers.#.attn_hyper_connection.block_inject_weight.weight"),
    (Role::Connection(Block::Mixer, Up), "model.layers.#.attn_hyper_connection.input_mix_weight_up.weight"),
    (Role::FfnNorm, "model.layers.#.mlp_hyper_connection.hc_norm.weight"),
    (Role::Connection(Block::Ffn, Down), "model.layers.#.mlp_hyper_connection.input_mix_weight_down.weight"),
    (Role::Connection(Block::Ffn, Inject), "model.layers.#.mlp_hyper_connection.block_inject_weight.weight"),
    (Role::Connection(Block::Ffn, Up), "model.layers.#.mlp_hyper_connection.input_mix_weight_up.weight"),
    (Role::OutputNorm, "model.hyper_connection_mixer.hc_norm.weight"),
    (Role::Connection(Block::Output, Down), "model.hyper_connection_mixer.input_mix_weight_down.weight"),
    (Role::Connection(Block::Output, Up), "model.hyper_connection_mixer.input_mix_weight_up.weight"),
    (Role::IndexerStackedQueryKey, "model.layers.#.self_attn.indexer.index_qk_proj.weight"),
    (Role::IndexerQueryNorm, "model.layers.#.self_attn.indexer.q_layernorm.weight"),
    (Role::IndexerKeyNorm, "model.layers.#.self_attn.indexer.k_layernorm.weight"),
    (Role::NgramTable, "model.layers.#.ple.ple_embedding.ngram_embedding.weight"),
    (Role::NgramTable, "model.layers.#.ple.ple_embedding.ngram_embedding.shard_@.weight"),
    (Role::NgramKey, "model.layers.#.ple.key_proj.weight"),
    (Role::NgramValue, "model.layers.#.ple.value_proj.weight"),
    (Role::NgramKeyNorm, "model.layers.#.ple.norm_key.weight"),
    (Role::NgramQueryNorm, "model.layers.#.ple.norm_query.weight"),
    (Role::NgramConvolutionNorm, "model.layers.#.ple.norm_conv.weight"),
    (Role::NgramConvolution, "model.layers.#.ple.conv1d.weight"),
    (Role::NgramMultipliers, "model.layers.#.ple.ple_embedding.layer_multipliers"),
    (Role::NgramHeadSizes, "model.layers.#.ple.ple_embedding.ngram_heads_vocab_sizes"),
    (Role::NgramHeadOffsets, "model.layers.#.ple.ple_embedding.ngram_heads_offsets"),
];

pub(super) const QWEN4: Family = Family {
    architecture: "qwen4exp",
    rotated_share: Some(1.0),
    tensors: &[
        GGUF_COMMON,
        GGUF_SEQUENTIAL,
        GGUF_HEAD_NORMS,
        GGUF_HYBRID,
        GGUF_DELTA,
        GGUF_EXPERTS,
        GGUF_SHARED_EXPERT,
        GGUF_QWEN4,
    ],
    json_layers,
    gguf_config: |keys, config| gguf_mixers(keys, &mut config.layers),
    ..QWEN35_MOE
};

pub(super) const QWEN4_EXP_FOLDER: Family =
    Family { architecture: "qwen4_exp", related_classes: &["qwen4exp", "qwen4moe"], centres_norms: true, ..QWEN4 }
        .in_folder(&[
            FOLDER_LLAMA,
            FOLDER_HEAD_NORMS,
            FOLDER_HYBRID,
            FOLDER_DELTA,
            FOLDER_QWEN_EXPERTS,
            FOLDER_SHARED_EXPERT,
            FOLDER_QWEN4,
        ]);
pub(super) const QWEN4_MOE_FOLDER: Family = Family { architecture: "qwen4_moe", ..QWEN4_EXP_FOLDER };

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = hybrid::json_moe(json, family, json.required("norm_topk_prob", Some(true))?)?;
    let mut layers = hybrid::json_layers(json, family, moe)?;
    let indexer = indexer_reader::json_spec(json)?;
    for layer in &mut layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.indexer = Some(indexer);
        }
    }
    Ok(layers)
}

fn gguf_mixers(keys: &Keys, layers: &mut [LayerSpec]) -> Result<()> {
    // The converter reorders the value heads.
    hybrid::gguf_mixers(keys, layers, true)?;
    for (index, layer) in layers.iter_mut().enumerate() {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.indexer = indexer_reader::gguf_spec(keys, index)?;
        } else if let Mixer::DeltaNet(delta_net) = &mut layer.mixer {
            // No key says which gate it is. This is llama.cpp's, and that of the published models.
            delta_net.has_sigmoid_gate = true;
        }
    }
    Ok(())
}
