//! Holds what a file says to the invariants of [`Config`].

use std::path::Path;

use super::{
    Activation, AttentionSpec, Config, DeltaNetSpec, ExpertGroups, LatentSpec, LayerSpec, MAX_EXPERTS, MAX_HEAD_SIZE,
    MAX_KEY_SIZE, MambaSpec, Mixer, MoeSpec, Scoring, SharedJoin,
};
use crate::format::block::GROUP;
use crate::{Error, Result};

/// The most taps of a convolution, and the most heads of a recurrent or latent mixer. Both are far past any model.
const MAX_TAPS: usize = 16;
const MAX_MIXER_HEADS: usize = 1024;
const MAX_ATTENTION_HEAD: usize = 512;
/// A GPU takes a layer's embedding with one workgroup, four values to a thread.
const MAX_LAYER_EMBEDDING: usize = 1024;
/// Far past any model. A damaged count would otherwise size an allocation.
const MAX_LAYERS: usize = 4096;

/// Refuses a model that would give wrong output if `what` were ignored.
pub(super) fn unsupported(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("{}: Emberline does not support {what}", path.display()))
}

pub(super) fn layers(path: &Path, layers: usize) -> Result<usize> {
    if layers > MAX_LAYERS {
        return Err(unsupported(path, format_args!("{layers} layers (supported: up to {MAX_LAYERS})")));
    }
    Ok(layers)
}

/// A size that is not zero, and small enough that the product of two cannot overflow.
pub(super) fn size(path: &Path, key: &str, value: u64) -> Result<usize> {
    if (1..=i32::MAX as u64).contains(&value) {
        Ok(value as usize)
    } else {
        Err(Error::invalid_model(path, format!("{key} is {value}, which is out of range")))
    }
}

pub(super) fn positive(path: &Path, key: &str, value: f64) -> Result<f64> {
    if value > 0.0 && value.is_finite() {
        Ok(value)
    } else {
        Err(Error::invalid_model(path, format!("{key} is {value}, but must be a positive number")))
    }
}

/// A size that is a multiple of 8, up to `most`.
fn in_eights(path: &Path, what: &str, size: usize, most: usize) -> Result<usize> {
    if size.is_multiple_of(8) && (1..=most).contains(&size) {
        Ok(size)
    } else {
        Err(unsupported(path, format_args!("{what} of size {size} (supported: multiples of 8 up to {most})")))
    }
}

/// The head of a recurrent mixer or of an indexer.
pub(super) fn head_size(path: &Path, size: usize) -> Result<usize> {
    in_eights(path, "heads", size, MAX_HEAD_SIZE)
}

/// This check comes before the rest, since the RoPE frequencies are allocated by that size.
pub(super) fn attention_head_size(path: &Path, size: usize) -> Result<usize> {
    in_eights(path, "heads", size, MAX_ATTENTION_HEAD)
}

/// This check comes before the rest, as that of any other attention's heads does.
pub(super) fn latent(path: &Path, spec: LatentSpec) -> Result<LatentSpec> {
    for size in [spec.nope_size, spec.rope_size, spec.value_size] {
        attention_head_size(path, size)?;
    }
    in_eights(path, "latents", spec.kv_rank, MAX_ATTENTION_HEAD)?;
    in_eights(path, "latents and rotated keys", spec.attention().head_size, MAX_KEY_SIZE)?;
    if let Some(rank) = spec.query_rank {
        in_eights(path, "low-rank queries", rank, 1 << 16)?;
    }
    if spec.heads > MAX_MIXER_HEADS {
        return Err(unsupported(path, format_args!("{} heads (supported: up to {MAX_MIXER_HEADS})", spec.heads)));
    }
    Ok(spec)
}

/// How many of a head's values RoPE turns.
pub(super) fn rotated(path: &Path, rotated: usize, head_size: usize) -> Result<usize> {
    if (2..=head_size).contains(&rotated) && rotated.is_multiple_of(2) {
        Ok(rotated)
    } else {
        Err(Error::invalid_model(path, format!("RoPE cannot rotate {rotated} of a head's {head_size}")))
    }
}

/// The attention of the first layer that has any.
pub(super) fn first_attention(path: &Path, layers: &[LayerSpec]) -> Result<AttentionSpec> {
    layers.iter().find_map(LayerSpec::attention).ok_or_else(|| unsupported(path, "a model with no attention layer"))
}

pub(super) fn config(path: &Path, config: &Config) -> Result<()> {
    for rope in [&config.rope].into_iter().chain(&config.window_rope) {
        let long = rope.long.iter().flat_map(|long| &long.frequencies);
        if !rope.frequencies.iter().chain(long).chain([&rope.scale]).all(|value| value.is_finite()) {
            return Err(Error::invalid_model(path, "the RoPE frequencies are not finite"));
        }
    }
    first_attention(path, &config.layers)?;
    for (index, spec) in config.layers.iter().enumerate() {
        mixer(path, config, index)?;
        layer(path, config.hidden_size, spec)?;
    }
    let mut mixtures = config.moe_layers();
    if let Some(first) = mixtures.next() {
        moe(path, first)?;
        if mixtures.any(|other| MoeSpec { shared: first.shared, ..other } != first) {
            return Err(unsupported(path, "mixtures of experts that differ from layer to layer"));
        }
    }
    if config.layer_embedding_size > 0 {
        in_eights(path, "per-layer embeddings", config.layer_embedding_size, MAX_LAYER_EMBEDDING)?;
    }
    Ok(())
}

fn mixer(path: &Path, config: &Config, index: usize) -> Result<()> {
    let LayerSpec { mixer, ffn, .. } = config.layers[index];
    let output = match mixer {
        Mixer::Attention(spec) => attention(path, config, index, spec).map(|()| "a query")?,
        Mixer::Latent(_) => "attention's output",
        Mixer::DeltaNet(spec) => delta_net(path, spec, ffn.activation()).map(|()| "a delta rule's output")?,
        Mixer::Mamba(spec) => mamba(path, spec).map(|()| "Mamba's output")?,
        Mixer::None => return Ok(()),
    };
    in_groups(path, output, mixer.output_width())
}

fn attention(path: &Path, config: &Config, index: usize, spec: AttentionSpec) -> Result<()> {
    let AttentionSpec { heads, kv_heads, head_size, window, .. } = spec;
    if !heads.is_multiple_of(kv_heads) {
        let reason = format!("{heads} heads cannot share {kv_heads} key and value heads evenly");
        return Err(Error::invalid_model(path, reason));
    } else if window.is_some() && spec.indexer.is_some() {
        return Err(unsupported(path, "sparse attention within a sliding window"));
    } else if 2 * config.rope_of(spec).0.frequencies.len() != head_size {
        return Err(unsupported(path, "layers of one kind whose heads differ in size"));
    }
    let owner = config.layers[spec.cache_layer(index)].attention();
    if owner.is_none_or(|it| (it.kv_heads, it.head_size, it.window) != (kv_heads, head_size, window)) {
        return Err(Error::invalid_model(path, format!("layer {index} shares the cache of a layer of another shape")));
    }
    positive(path, "the scale of attention", f64::from(spec.score_scale)).map(drop)
}

fn layer(path: &Path, hidden_size: usize, spec: &LayerSpec) -> Result<()> {
    for epsilon in [spec.norm.epsilon, spec.post_norm_epsilon] {
        if !(epsilon >= 0.0 && epsilon.is_finite()) {
            return Err(Error::invalid_model(path, format!("the norms' epsilon is {epsilon}")));
        }
    }
    in_groups(path, "a width", hidden_size)?;
    in_groups(path, "a feed-forward size", spec.ffn.dense_size())
}

fn in_groups(path: &Path, what: &str, size: usize) -> Result<()> {
    if size.is_multiple_of(GROUP) {
        return Ok(());
    }
    Err(unsupported(path, format_args!("{what} of {size} (supported: multiples of {GROUP})")))
}

fn moe(path: &Path, spec: MoeSpec) -> Result<()> {
    let MoeSpec { experts, top_k, .. } = spec;
    let invalid = |reason| Err(Error::invalid_model(path, reason));
    if top_k > experts {
        return invalid(format!("a token cannot use {top_k} of {experts} experts"));
    } else if experts > MAX_EXPERTS {
        return Err(unsupported(path, format_args!("{experts} experts a layer (supported: up to {MAX_EXPERTS})")));
    } else if spec.shared_join == SharedJoin::Gated && !experts.is_multiple_of(2) {
        // The shared expert's gate follows the router's rows, and products write in pairs.
        return Err(unsupported(path, "a shared expert beside an odd number of others"));
    }
    let least_group = if spec.scoring == Scoring::Sigmoid { 2 } else { 1 };
    if let Some(ExpertGroups { count, kept }) = spec.groups
        && (!experts.is_multiple_of(count) || experts / count < least_group || kept * (experts / count) < top_k)
    {
        return invalid(format!("a token cannot take {top_k} of {experts} experts from {kept} of {count} groups"));
    }
    in_groups(path, "an expert's size", spec.expert.ffn_size)
}

fn taps(path: &Path, taps: usize) -> Result<()> {
    if (2..=MAX_TAPS).contains(&taps) {
        return Ok(());
    }
    Err(unsupported(path, format_args!("a convolution over {taps} tokens (supported: 2 to {MAX_TAPS})")))
}

fn mamba(path: &Path, spec: MambaSpec) -> Result<()> {
    let MambaSpec { heads, groups, .. } = spec;
    head_size(path, spec.head_size)?;
    in_eights(path, "states", spec.state_size, MAX_HEAD_SIZE)?;
    if !heads.is_multiple_of(groups) {
        Err(Error::invalid_model(path, format!("{heads} heads cannot form {groups} even groups")))
    } else if heads > MAX_MIXER_HEADS {
        Err(unsupported(path, format_args!("{heads} heads (supported: up to {MAX_MIXER_HEADS})")))
    } else {
        taps(path, spec.taps)
    }
}

fn delta_net(path: &Path, spec: DeltaNetSpec, activation: Option<Activation>) -> Result<()> {
    let DeltaNetSpec { key_heads, value_heads, .. } = spec;
    head_size(path, spec.head_size)?;
    if !value_heads.is_multiple_of(key_heads) {
        let reason = format!("{value_heads} value heads cannot share {key_heads} key heads evenly");
        Err(Error::invalid_model(path, reason))
    } else if value_heads > MAX_MIXER_HEADS {
        Err(unsupported(path, format_args!("{value_heads} value heads (supported: up to {MAX_MIXER_HEADS})")))
    } else if activation != Some(Activation::Silu) {
        // The model's activation is the convolution's too.
        Err(unsupported(path, "the delta rule with an activation other than SiLU"))
    } else {
        taps(path, spec.taps)
    }
}
