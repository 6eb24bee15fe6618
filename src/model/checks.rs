//! Holds what a file says to the invariants of [`Description`].

use std::path::Path;

use super::Description;
use super::family::unsupported;
use crate::format::block::GROUP;
use crate::{Error, Result};

const MAX_HEAD_SIZE: usize = 256;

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

pub(super) fn description(path: &Path, description: &Description) -> Result<()> {
    let &Description { width, neurons, heads, kv_heads, norm_epsilon, .. } = description;
    let invalid = |reason| Err(Error::invalid_model(path, reason));
    if !heads.is_multiple_of(kv_heads) {
        return invalid(format!("{heads} heads cannot share {kv_heads} key and value heads evenly"));
    }
    if !(norm_epsilon >= 0.0 && norm_epsilon.is_finite()) {
        return invalid(format!("the norms' epsilon is {norm_epsilon}"));
    }
    if !description.rope_frequencies.iter().chain([&description.rope_scale]).all(|value| value.is_finite()) {
        return invalid("the RoPE frequencies are not finite".into());
    }
    for (what, size) in [("a width", width), ("a feed-forward size", neurons), ("a query", description.query_width())] {
        if !size.is_multiple_of(GROUP) {
            return Err(unsupported(path, format_args!("{what} of {size} (supported: multiples of {GROUP})")));
        }
    }
    Ok(())
}
