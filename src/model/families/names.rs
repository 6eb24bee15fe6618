//! Names of tensors that several families share.

use super::role::{Names, Role};

pub(super) const GGUF_COMMON: Names = &[
    (Role::Embedding, "token_embd.weight"),
    (Role::AttentionOutput, "blk.#.attn_output.weight"),
    (Role::Down, "blk.#.ffn_down.weight"),
    (Role::DownByNeuron, "blk.#.ffn_down_t.weight"),
    (Role::PredictorReduce, "blk.#.fc1.weight"),
    (Role::PredictorExpand, "blk.#.fc2.weight"),
    (Role::OutputNorm, "output_norm.weight"),
    (Role::Output, "output.weight"),
    (Role::RopeDivisors, "rope_freqs.weight"),
];
pub(super) const GGUF_SEQUENTIAL: Names = &[
    (Role::AttentionNorm, "blk.#.attn_norm.weight"),
    (Role::Query, "blk.#.attn_q.weight"),
    (Role::Key, "blk.#.attn_k.weight"),
    (Role::Value, "blk.#.attn_v.weight"),
    (Role::StackedQkv, "blk.#.attn_qkv.weight"),
    (Role::FfnNorm, "blk.#.ffn_norm.weight"),
];
pub(super) const GGUF_GATED: Names = &[(Role::Gate, "blk.#.ffn_gate.weight"), (Role::Up, "blk.#.ffn_up.weight")];
pub(super) const GGUF_UNGATED: Names = &[(Role::Gate, "blk.#.ffn_up.weight")];
pub(super) const GGUF_HEAD_NORMS: Names =
    &[(Role::QueryNorm, "blk.#.attn_q_norm.weight"), (Role::KeyNorm, "blk.#.attn_k_norm.weight")];
pub(super) const GGUF_EXPERTS: Names = &[
    (Role::Router, "blk.#.ffn_gate_inp.weight"),
    (Role::ExpertGate, "blk.#.ffn_gate.@.weight"),
    (Role::ExpertGate, "blk.#.ffn_gate_exps.weight"),
    (Role::ExpertUp, "blk.#.ffn_up.@.weight"),
    (Role::ExpertUp, "blk.#.ffn_up_exps.weight"),
    (Role::ExpertDown, "blk.#.ffn_down.@.weight"),
    (Role::ExpertDown, "blk.#.ffn_down_exps.weight"),
    (Role::ExpertGateUp, "blk.#.ffn_gate_up_exps.weight"),
];
pub(super) const FOLDER_LLAMA: Names = &[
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
];
pub(super) const FOLDER_HEAD_NORMS: Names = &[
    (Role::QueryNorm, "model.layers.#.self_attn.q_norm.weight"),
    (Role::KeyNorm, "model.layers.#.self_attn.k_norm.weight"),
];
/// The norm before the feed-forward block, in the families that name it so.
pub(super) const GGUF_LATE_FFN_NORM: Names = &[(Role::FfnNorm, "blk.#.post_attention_norm.weight")];
pub(super) const GGUF_POST_NORMS: Names =
    &[(Role::PostAttentionNorm, "blk.#.post_attention_norm.weight"), (Role::PostFfnNorm, "blk.#.post_ffw_norm.weight")];
/// These come before [`FOLDER_LLAMA`], whose norm before the feed-forward block has the name of one of them.
pub(super) const FOLDER_POST_NORMS: Names = &[
    (Role::PostAttentionNorm, "model.layers.#.post_attention_layernorm.weight"),
    (Role::FfnNorm, "model.layers.#.pre_feedforward_layernorm.weight"),
    (Role::PostFfnNorm, "model.layers.#.post_feedforward_layernorm.weight"),
];
