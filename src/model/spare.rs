//! Tensors that a file may carry beside its model, and that take no part in predicting the next token.

/// Modules beside the language model: layers that draft further tokens, and encoders of pictures and sound. The last two
/// are those of a GGUF from Ollama.
const SIDE_MODULES: [&str; 17] = [
    "mtp",
    "mtp_layers",
    "nextn",
    "visual",
    "vision_model",
    "vision_tower",
    "vision_adapter",
    "vision_embedder",
    "vision_projection",
    "perception_emb_norm",
    "embed_vision",
    "embed_audio",
    "audio_tower",
    "mm_projector",
    "multi_modal_projector",
    "v",
    "mm",
];

/// Buffers that follow from the model's configuration, which some programs save all the same.
const BUFFER_ENDINGS: [&str; 5] =
    [".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached", ".attn_rot_embd", ".position_ids"];

/// Whether leaving out the tensor of this name leaves the logits as they are, in a model of any family.
pub(super) fn is_spare(name: &str) -> bool {
    let mut parts = name.split('.').skip_while(|part| matches!(*part, "model" | "transformer"));
    let module = parts.next().unwrap_or_default();
    // Such as the `v_head` of reinforcement learning, or a `medusa_head`.
    let is_extra_head = module != "lm_head" && (module.ends_with("_head") || module.ends_with("_heads"));
    is_extra_head
        || SIDE_MODULES.contains(&module)
        || (module == "blk" && parts.nth(1) == Some("nextn"))
        || BUFFER_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// The layer that a tensor belongs to, which is the first number in its name.
pub(super) fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}
