//! How the KV cache is stored.

use std::fmt;
use std::str::FromStr;

use crate::format::block::GROUP;
use crate::{Error, Result};

/// How the KV cache holds keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// 16-bit floats.
    #[default]
    F16,
    /// 8-bit integers, with a scale for each 32: little more than half the size.
    Q8_0,
}

impl CacheType {
    /// The size of one head's key, or its value, at one position.
    pub(crate) fn head_bytes(self, head_size: usize) -> usize {
        match self {
            Self::F16 => 2 * head_size,
            Self::Q8_0 => head_size + 2 * head_size.div_ceil(GROUP),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
        }
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::F16, Self::Q8_0].into_iter().find(|it| it.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| Error::InvalidInput(format!("unknown cache type {text:?}: use f16 or q8_0")))
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::CacheType;

    #[test]
    fn names_are_read_back_and_others_get_the_choices() {
        for cache_type in [CacheType::F16, CacheType::Q8_0] {
            assert_eq!(cache_type.to_string().to_uppercase().parse::<CacheType>().unwrap(), cache_type);
        }
        assert!("q4_0".parse::<CacheType>().unwrap_err().to_string().contains("f16 or q8_0"));
    }

    #[test]
    fn a_short_last_group_has_a_scale_too() {
        assert_eq!([128, 40].map(|size| CacheType::Q8_0.head_bytes(size)), [136, 44]);
    }
}
