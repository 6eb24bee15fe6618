//! Holds what a file says to the invariants of [`Config`].

use std::path::Path;

use super::{Activation, AttentionSpec, Config, DeltaNetSpec, LayerSpec, MAX_EXPERTS, MAX_HEAD_SIZE, Mixer, MoeSpec};
use crate::format::block::GROUP;
use crate::{Error, Result};

/// The most taps of a delta rule's convolution, and the most of its heads. Both are far past any model.
const MAX_TAPS: usize = 16;
const MAX_DELTA_HEADS: usize = 1024;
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

/// Comes before the rest, since the RoPE frequencies are allocated by it.
pub(super) fn head_size(path: &Path, size: usize) -> Result<usize> {
    if size.is_multiple_of(8) && (1..=MAX_HEAD_SIZE).contains(&size) {
        Ok(size)
    } else {
        Err(unsupported(path, format_args!("heads of size {size} (supported: multiples of 8 up to {MAX_HEAD_SIZE})")))
    }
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
    if !config.rope.frequencies.iter().chain([&config.rope.scale]).all(|value| value.is_finite()) {
        return Err(Error::invalid_model(path, "the RoPE frequencies are not finite"));
    }
    first_attention(path, &config.layers)?;
    for spec in &config.layers {
        layer(path, config.hidden_size, spec)?;
    }
    Ok(())
}

fn layer(path: &Path, hidden_size: usize, spec: &LayerSpec) -> Result<()> {
    let epsilon = spec.norm.epsilon;
    let invalid = |reason| Err(Error::invalid_model(path, reason));
    let output = match spec.mixer {
        Mixer::Attention(AttentionSpec { heads, kv_heads, .. }) if !heads.is_multiple_of(kv_heads) => {
            return invalid(format!("{heads} heads cannot share {kv_heads} key and value heads evenly"));
        }
        Mixer::Attention(AttentionSpec { window: Some(_), indexer: Some(_), .. }) => {
            return Err(unsupported(path, "sparse attention within a sliding window"));
        }
        Mixer::Attention(_) => "a query",
        Mixer::DeltaNet(mixer) => {
            delta_net(path, mixer, spec.ffn.activation())?;
            "a delta rule's output"
        }
    };
    if !(epsilon >= 0.0 && epsilon.is_finite()) {
        return invalid(format!("the norms' epsilon is {epsilon}"));
    }
    let mut sizes = vec![
        ("a width", hidden_size),
        ("a feed-forward size", spec.ffn.dense_size()),
        (output, spec.mixer.output_width()),
    ];
    if let Some(MoeSpec { experts, top_k, expert, shared, .. }) = spec.ffn.moe() {
        if top_k > experts {
            return invalid(format!("a token cannot use {top_k} of {experts} experts"));
        } else if experts > MAX_EXPERTS {
            return Err(unsupported(path, format_args!("{experts} experts a layer (supported: up to {MAX_EXPERTS})")));
        } else if shared.is_some() && !experts.is_multiple_of(2) {
            // The shared expert's gate follows the router's rows, and products write in pairs.
            return Err(unsupported(path, "a shared expert beside an odd number of others"));
        }
        sizes.push(("an expert's size", expert.ffn_size));
    }
    for (what, size) in sizes {
        if !size.is_multiple_of(GROUP) {
            return Err(unsupported(path, format_args!("{what} of {size} (supported: multiples of {GROUP})")));
        }
    }
    Ok(())
}

fn delta_net(path: &Path, spec: DeltaNetSpec, activation: Activation) -> Result<()> {
    let DeltaNetSpec { key_heads, value_heads, taps, .. } = spec;
    head_size(path, spec.head_size)?;
    if !value_heads.is_multiple_of(key_heads) {
        let reason = format!("{value_heads} value heads cannot share {key_heads} key heads evenly");
        Err(Error::invalid_model(path, reason))
    } else if value_heads > MAX_DELTA_HEADS {
        Err(unsupported(path, format_args!("{value_heads} value heads (supported: up to {MAX_DELTA_HEADS})")))
    } else if !(2..=MAX_TAPS).contains(&taps) {
        Err(unsupported(path, format_args!("a convolution over {taps} tokens (supported: 2 to {MAX_TAPS})")))
    } else if activation != Activation::Silu {
        // The model's activation is the convolution's too.
        Err(unsupported(path, "the delta rule with an activation other than SiLU"))
    } else {
        Ok(())
    }
}
