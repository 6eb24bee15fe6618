//! What sets one family of models apart: its names in each container.

use std::path::Path;

use super::Activation;
use crate::{Error, Result};

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Embedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOutput,
    FfnNorm,
    Gate,
    Up,
    Down,
    DownByNeuron,
    PredictorReduce,
    PredictorExpand,
    OutputNorm,
    Output,
    /// What each RoPE frequency is divided by.
    RopeDivisors,
}

/// How one container lays out a family.
pub(super) struct Layout {
    /// The values of GGUF's `general.architecture`, or of config.json's `model_type`.
    pub architectures: &'static [&'static str],
    /// `#` stands for the layer.
    pub tensors: &'static [(Role, &'static str)],
    /// The endings of tensors that the description already accounts for.
    pub redundant: &'static [&'static str],
    /// Whether RoPE pairs the two halves of a head, rather than neighbours.
    pub pairs_halves: bool,
}

pub(super) const GGUF_LAYOUTS: &[Layout] = &[Layout {
    architectures: &["llama"],
    tensors: &[
        (Role::Embedding, "token_embd.weight"),
        (Role::AttentionNorm, "blk.#.attn_norm.weight"),
        (Role::Query, "blk.#.attn_q.weight"),
        (Role::Key, "blk.#.attn_k.weight"),
        (Role::Value, "blk.#.attn_v.weight"),
        (Role::AttentionOutput, "blk.#.attn_output.weight"),
        (Role::FfnNorm, "blk.#.ffn_norm.weight"),
        (Role::Gate, "blk.#.ffn_gate.weight"),
        (Role::Up, "blk.#.ffn_up.weight"),
        (Role::Down, "blk.#.ffn_down.weight"),
        (Role::DownByNeuron, "blk.#.ffn_down_t.weight"),
        (Role::PredictorReduce, "blk.#.fc1.weight"),
        (Role::PredictorExpand, "blk.#.fc2.weight"),
        (Role::OutputNorm, "output_norm.weight"),
        (Role::Output, "output.weight"),
        (Role::RopeDivisors, "rope_freqs.weight"),
    ],
    redundant: &[],
    pairs_halves: false,
}];

pub(super) const SAFETENSORS_LAYOUTS: &[Layout] = &[Layout {
    architectures: &["llama", "mistral"],
    tensors: &[
        (Role::Embedding, "model.embed_tokens.weight"),
        (Role::AttentionNorm, "model.layers.#.input_layernorm.weight"),
        (Role::Query, "model.layers.#.self_attn.q_proj.weight"),
        (Role::Key, "model.layers.#.self_attn.k_proj.weight"),
        (Role::Value, "model.layers.#.self_attn.v_proj.weight"),
        (Role::AttentionOutput, "model.layers.#.self_attn.o_proj.weight"),
        (Role::FfnNorm, "model.layers.#.post_attention_layernorm.weight"),
        (Role::Gate, "model.layers.#.mlp.gate_proj.weight"),
        (Role::Up, "model.layers.#.mlp.up_proj.weight"),
        (Role::Down, "model.layers.#.mlp.down_proj.weight"),
        (Role::OutputNorm, "model.norm.weight"),
        (Role::Output, "lm_head.weight"),
    ],
    redundant: &[".rotary_emb.inv_freq"],
    pairs_halves: true,
}];

impl Layout {
    pub(super) fn find(layouts: &'static [Self], architecture: &str, path: &Path) -> Result<&'static Self> {
        layouts.iter().find(|layout| layout.architectures.contains(&architecture)).ok_or_else(|| {
            let known: Vec<_> = layouts.iter().flat_map(|layout| layout.architectures).copied().collect();
            unsupported(path, format_args!("the architecture {architecture:?} (supported: {})", known.join(", ")))
        })
    }

    pub(super) fn name(&self, role: Role, layer: usize) -> Option<String> {
        let (_, pattern) = self.tensors.iter().find(|(candidate, _)| *candidate == role)?;
        Some(pattern.replace('#', &layer.to_string()))
    }
}

pub(super) fn activation(name: &str, path: &Path) -> Result<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "relu" => Ok(Activation::Relu),
        _ => Err(unsupported(path, format_args!("the activation {name:?} (supported: silu, relu)"))),
    }
}

/// Refuses a model that would give wrong output if `what` were ignored.
pub(super) fn unsupported(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("{}: Emberline does not support {what}", path.display()))
}
