//! Reads the settings and the tensors of the indexer that makes a layer's attention sparse.

use std::path::Path;

use super::checks::{self, unsupported};
use super::config_json::ConfigJson;
use super::families::Role;
use super::gguf_keys::{Keys, required};
use super::matrix::{RowPick, SplitHead};
use super::source::TensorSource;
use super::{Config, IndexerSpec, IndexerWeights, LayerSpec, MAX_INDEXER_HEADS};
use crate::format::block::Format;
use crate::{Error, Result};

/// The positions in a page of the cache.
const MAX_BLOCK_TOKENS: usize = 64;
/// A GPU lists this many positions for each row of a batch.
const MAX_BUDGET: usize = 1 << 15;
/// The positions in a block of the published models.
const USUAL_BLOCK_TOKENS: usize = 4;

/// The defaults are those of `qwen4_moe`. A `qwen4_exp` has none, and does not run without these keys.
pub(super) fn json_spec(json: &ConfigJson) -> Result<IndexerSpec> {
    if json.size("indexer_kv_heads", Some(1))? != 1 {
        return Err(unsupported(json.path, "an indexer with several key heads (indexer_kv_heads)"));
    }
    let (heads, head_size) = (json.size("indexer_n_heads", Some(4))?, json.size("indexer_head_dim", Some(256))?);
    let block_tokens = json.size("indexer_compress_ratio", Some(USUAL_BLOCK_TOKENS))?;
    checked(json.path, heads, head_size, block_tokens, json.size("indexer_budget", Some(2048))?)
}

/// The indexer of a layer that has attention. A layer whose blocks have no size is dense.
pub(super) fn gguf_spec(keys: &Keys, layer: usize) -> Result<Option<IndexerSpec>> {
    let (path, key) = (keys.metadata.path(), keys.key("attention.compress_ratios"));
    let ratio = match keys.metadata.integers(&key) {
        Ok(Some(ratios)) => {
            let too_few = || Error::invalid_model(path, format!("{key} does not have an entry for each layer"));
            ratios.get(layer).ok_or_else(too_few)?.cast_unsigned()
        }
        _ => required(path, &key, keys.metadata.integer(&key)?)?,
    };
    if ratio == 0 {
        return Ok(None);
    }
    let size = |name| keys.size(&format!("attention.indexer.{name}"), None);
    checked(path, size("head_count")?, size("key_length")?, checks::size(path, &key, ratio)?, size("top_k")?).map(Some)
}

/// What the user should know of a GGUF that leaves some layers' indexers unused.
pub(super) fn gguf_note(keys: &Keys, config: &Config) -> Result<Option<String>> {
    let is_dense = config.layers.iter().filter_map(LayerSpec::attention).any(|attention| attention.indexer.is_none());
    if config.streams.is_none() || !is_dense {
        return Ok(None);
    }
    let (budget, key) = (keys.size("attention.indexer.top_k", None)?, keys.key("attention.compress_ratios"));
    Ok(Some(format!(
        "this file makes attention dense ({key} is 0), so past {budget} tokens it is not the model's own: use another file"
    )))
}

/// The `budget` is the number of positions in the whole blocks that a token sees.
fn checked(path: &Path, heads: usize, head_size: usize, block_tokens: usize, budget: usize) -> Result<IndexerSpec> {
    for (what, size, most) in [
        ("heads", heads, MAX_INDEXER_HEADS),
        ("tokens a block", block_tokens, MAX_BLOCK_TOKENS),
        ("tokens", budget, MAX_BUDGET),
    ] {
        if size > most {
            return Err(unsupported(path, format_args!("an indexer of {size} {what} (supported: up to {most})")));
        }
    }
    if !budget.is_multiple_of(block_tokens) {
        let reason = format!("the indexer's budget of {budget} tokens is not whole blocks of {block_tokens}");
        return Err(Error::invalid_model(path, reason));
    }
    let head_size = checks::head_size(path, head_size)?;
    Ok(IndexerSpec { heads, head_size, block_tokens, top_blocks: budget / block_tokens })
}

/// The indexer of a layer, if it has one. `format` is what matrices are quantised to on load.
pub(super) fn weights(
    source: &mut TensorSource,
    config: &Config,
    layer: usize,
    format: Option<Format>,
) -> Result<Option<IndexerWeights>> {
    let Some(spec) = config.layers[layer].indexer() else {
        for role in [Role::IndexerQuery, Role::IndexerKey, Role::IndexerQueryNorm, Role::IndexerKeyNorm] {
            source.pass_over(role, layer);
        }
        return Ok(None);
    };
    let (size, columns, query_rows) = (spec.head_size, config.hidden_size, spec.heads * spec.head_size);
    let rotated = checks::rotated(source.path, config.rope.rotated, size)?;
    let paired = RowPick { split_head: Some(SplitHead { size, rotated }), ..RowPick::ALL };
    let (query, key) = if source.family.has(Role::IndexerStackedQueryKey) {
        let both = source.take(Role::IndexerStackedQueryKey, layer, spec.projected_width(), columns)?;
        (both.clone().pick(paired, query_rows), both.pick(RowPick { first: query_rows, ..paired }, size))
    } else {
        let query = source.take(Role::IndexerQuery, layer, query_rows, columns)?;
        (query.pick(paired, query_rows), source.take(Role::IndexerKey, layer, size, columns)?.pick(paired, size))
    };
    let mut take = |role| source.take_norm_weights(role, layer, size);
    let stored = [take(Role::IndexerQueryNorm)?, take(Role::IndexerKeyNorm)?].concat();
    let norms = (0..2 * size).map(|index| stored[paired.stored_row(index)]).collect();
    Ok(Some(IndexerWeights { query: query.quantised(format), key: key.quantised(format), norms }))
}
