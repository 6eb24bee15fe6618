//! Reads a layer's attention from the keys that every family's GGUF has.

use super::checks::{self, unsupported};
use super::families::GgufLayer;
use super::{AttentionSpec, Mixer};
use crate::format::gguf::Value;
use crate::{Error, Result};

const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";

impl GgufLayer<'_> {
    pub(super) fn attention_mixer(layer: &GgufLayer) -> Result<Mixer> {
        layer.attention().map(Mixer::Attention)
    }

    pub(super) fn attention(&self) -> Result<AttentionSpec> {
        let (keys, path, window) = (self.keys, self.keys.metadata.path(), self.window()?);
        let heads = keys.size("attention.head_count", None)?;
        let mut head_size = keys.size("attention.key_length", Some(keys.size("embedding_length", None)? / heads))?;
        let mut value_size = keys.size("attention.value_length", Some(head_size))?;
        if window.is_some() && self.family.window_rope_base.is_some() {
            head_size = keys.size("attention.key_length_swa", Some(head_size))?;
            value_size = keys.size("attention.value_length_swa", Some(value_size))?;
        }
        if value_size != checks::attention_head_size(path, head_size)? {
            return Err(unsupported(path, "keys and values of different sizes"));
        }
        let spec = AttentionSpec::new(heads, self.kv_heads(heads)?, head_size);
        Ok(AttentionSpec { window, has_rope: self.has_rope()?, ..spec })
    }

    /// The key and value heads of the layers that have attention. Ollama gives a hybrid's other layers 0 of them.
    fn kv_heads(&self, heads: usize) -> Result<usize> {
        const NAME: &str = "attention.head_count_kv";
        let (keys, key) = (self.keys, self.keys.key(NAME));
        if let (true, Ok(Some(counts))) = (self.family.is_hybrid(), keys.metadata.integers(&key)) {
            let mut counts = counts.iter().take(keys.layers).filter(|&&count| count != 0);
            if let Some(first) = counts.next().filter(|&first| counts.all(|count| count == first)) {
                return checks::size(keys.metadata.path(), &key, first.cast_unsigned());
            }
        }
        keys.size(NAME, Some(heads))
    }

    /// Older converters write no pattern, and leave it to the family.
    fn has_rope(&self) -> Result<bool> {
        let (keys, key) = (self.keys, self.keys.key("attention.rope_pattern"));
        let Some(period) = self.family.no_rope_period else { return Ok(true) };
        let Some(pattern) = keys.metadata.value(&key) else { return Ok(!(self.index + 1).is_multiple_of(period)) };
        match pattern.items().filter(|items| items.len() >= keys.layers) {
            Some(items) => Ok(!matches!(items[self.index], Value::Boolean(false) | Value::Integer(0))),
            None => {
                Err(Error::invalid_model(keys.metadata.path(), format!("{key} does not have an entry for each layer")))
            }
        }
    }

    /// How many positions a token sees, if not all.
    fn window(&self) -> Result<Option<usize>> {
        let slides = self.slides()?;
        // Converters write zero for no window.
        let window = self.keys.integer("attention.sliding_window")?.filter(|&window| slides && window > 0);
        window.map(|window| checks::size(self.keys.metadata.path(), "the sliding window", window)).transpose()
    }

    /// An array says whether each layer has the window. A number is the period of the layers that lack it, or 0 for none.
    fn slides(&self) -> Result<bool> {
        let (keys, key, usual_period) = (self.keys, self.keys.key(WINDOW_PATTERN), self.family.window_period);
        let is_array = keys.metadata.value(&key).and_then(Value::items).is_some();
        let by_period = |period: usize| !(self.index + 1).is_multiple_of(period);
        match keys.value(WINDOW_PATTERN)? {
            None => Ok(usual_period.is_none_or(by_period)),
            Some(Value::Boolean(slides)) => Ok(slides),
            Some(Value::Integer(flag @ (0 | 1))) if is_array => Ok(flag == 1),
            Some(Value::Integer(period @ 0..)) if !is_array && (period < 2 || usual_period.is_some()) => {
                Ok(by_period(period as usize))
            }
            Some(pattern) => {
                let what = format_args!("GGUF files whose windows differ from layer to layer ({key} = {pattern})");
                Err(unsupported(keys.metadata.path(), what))
            }
        }
    }
}
