//! Reads the settings of a model's n-grams, the constants of their hash, and the tensors that add them to the streams.

use std::path::Path;

use super::checks::unsupported;
use super::config_json::ConfigJson;
use super::families::Role;
use super::gguf_keys::{Keys, required};
use super::ngram_table::NgramHash;
use super::source::TensorSource;
use super::{Config, MAX_NGRAM_ROW, NgramSpec, NgramWeights};
use crate::format::block::Format;
use crate::{Error, Result};

/// The most tokens of an n-gram, taps of the convolution, and heads for each length. All are far past any model.
const MAX_LENGTH: usize = 16;
const MAX_TAPS: usize = 16;
const MAX_HEADS_PER_LENGTH: usize = 256;

pub(super) fn json_spec(json: &ConfigJson, layers: usize) -> Result<Option<NgramSpec>> {
    // These count from 1.
    let numbers = json.optional::<Vec<i64>>("ple_layer_ids")?.unwrap_or_default();
    let indices: Vec<_> = numbers.iter().map(|number| number.saturating_sub(1)).collect();
    let Some(layer) = only_layer(json.path, &indices, layers)? else { return Ok(None) };
    let end_token = match json.optional::<Vec<u32>>("eos_token_id") {
        Ok(Some(tokens)) if !tokens.is_empty() => tokens[0],
        _ => json.required("eos_token_id", None)?,
    };
    let spec = NgramSpec {
        layer,
        longest: json.size("ngram_size", Some(3))?,
        heads_per_length: json.size("heads_per_ngram", Some(8))?,
        row_width: 1,
        taps: json.size("ple_conv_kernel_size", Some(4))?,
        end_token,
    };
    let heads = checked(json.path, spec)?.heads();
    let width = json.size("ple_embed_dim", Some(json.size("hidden_size", None)?))?;
    if !width.is_multiple_of(heads) {
        return Err(Error::invalid_model(json.path, format!("{heads} heads cannot share a ple_embed_dim of {width}")));
    }
    checked(json.path, NgramSpec { row_width: width / heads, ..spec }).map(Some)
}

pub(super) fn gguf_spec(keys: &Keys) -> Result<Option<NgramSpec>> {
    let path = keys.metadata.path();
    let indices = keys.metadata.integers(&keys.key("ple.layers"))?.unwrap_or_default();
    let Some(layer) = only_layer(path, indices, keys.layers)? else { return Ok(None) };
    let end_key = keys.key("ple.eos_token_id");
    let end_token = required(path, &end_key, keys.metadata.integer(&end_key)?)?;
    let spec = NgramSpec {
        layer,
        longest: keys.size("ple.ngram_size", None)?,
        heads_per_length: keys.size("ple.heads_per_ngram", None)?,
        row_width: keys.size("embedding_length_per_layer_input", None)?,
        taps: keys.size("ple.conv_kernel", None)?,
        end_token: u32::try_from(end_token)
            .map_err(|_| Error::invalid_model(path, format!("{end_key} is {end_token}, which is out of range")))?,
    };
    checked(path, spec).map(Some)
}

/// The one layer that has n-grams, if any of the model's `layers` has.
fn only_layer(path: &Path, indices: &[i64], layers: usize) -> Result<Option<usize>> {
    match *indices {
        [] => Ok(None),
        [index] if (0..layers as i64).contains(&index) => Ok(Some(index as usize)),
        [_] => Err(Error::invalid_model(path, format!("the layer with n-grams is not one of the model's {layers}"))),
        _ => Err(unsupported(path, "n-gram tables in more than one layer")),
    }
}

fn checked(path: &Path, spec: NgramSpec) -> Result<NgramSpec> {
    for (what, size, supported) in [
        ("tokens", spec.longest, 2..=MAX_LENGTH),
        ("taps in their convolution", spec.taps, 2..=MAX_TAPS),
        ("heads for each length", spec.heads_per_length, 1..=MAX_HEADS_PER_LENGTH),
        ("values in a row", spec.row_width, 1..=MAX_NGRAM_ROW),
    ] {
        if !supported.contains(&size) {
            let (least, most) = supported.into_inner();
            return Err(unsupported(path, format_args!("n-grams with {size} {what} (supported: {least} to {most})")));
        }
    }
    Ok(spec)
}

pub(super) fn gguf_hash(keys: &Keys, spec: NgramSpec) -> Result<NgramHash> {
    let path = keys.metadata.path();
    let list = |name, length: usize| {
        let key = keys.key(name);
        let values = required(path, &key, keys.metadata.integers(&key)?)?;
        values.get(..length).ok_or_else(|| Error::invalid_model(path, format!("{key} has fewer than {length} entries")))
    };
    let (offsets, sizes) = (list("ple.head_offsets", spec.heads())?, list("ple.head_vocab_sizes", spec.heads())?);
    NgramHash::new(path, list("ple.layer_multipliers", spec.longest)?, offsets, sizes)
}

pub(super) fn folder_hash(source: &mut TensorSource, spec: NgramSpec) -> Result<NgramHash> {
    let path = source.path;
    let mut list = |role, length| source.take_integers(role, spec.layer, length);
    let (offsets, sizes) = (list(Role::NgramHeadOffsets, spec.heads())?, list(Role::NgramHeadSizes, spec.heads())?);
    NgramHash::new(path, &list(Role::NgramMultipliers, spec.longest)?, &offsets, &sizes)
}

/// What adds the n-grams to the streams, if this is their layer. `format` is what matrices are quantised to on load.
pub(super) fn weights(
    source: &mut TensorSource,
    config: &Config,
    layer: usize,
    format: Option<Format>,
) -> Result<Option<NgramWeights>> {
    let Some(spec) = config.ngrams.filter(|spec| spec.layer == layer) else { return Ok(None) };
    let (width, mut norms) = (config.streams_width(), Vec::new());
    for role in [Role::NgramKeyNorm, Role::NgramQueryNorm, Role::NgramConvolutionNorm] {
        norms.extend(source.take_norm_weights(role, layer, width)?);
    }
    Ok(Some(NgramWeights {
        key: source.take(Role::NgramKey, layer, width, spec.width())?.quantised(format),
        value: source.take(Role::NgramValue, layer, config.hidden_size, spec.width())?.quantised(format),
        norms: norms.into(),
        convolution: source.take_taps(Role::NgramConvolution, layer, width, spec.taps)?.into(),
    }))
}
