//! The choice of how safetensors weights are quantised on load.

use std::fmt;
use std::str::FromStr;

use crate::format::block::Format;
use crate::{Error, Result};

/// How the weights of a safetensors model are quantised as they load. A GGUF file is used as it is.
///
/// Parses from, and displays as, `q8_0`, `q4_0` or `none`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantisation {
    /// 8.5 bits a weight, with almost no loss.
    #[default]
    Q8_0,
    /// 4.5 bits a weight, with some loss. The output head keeps 8.5 bits.
    Q4_0,
    /// The file's own floats.
    None,
}

impl Quantisation {
    /// The format of a layer's matrices, unless it is the file's own.
    pub(super) fn layer_format(self) -> Option<Format> {
        match self {
            Self::Q8_0 => Some(Format::Q8_0),
            Self::Q4_0 => Some(Format::Q4_0),
            Self::None => None,
        }
    }

    /// The head's rounding errors go straight into the logits, so it never has fewer than 8 bits.
    pub(super) fn output_format(self) -> Option<Format> {
        self.layer_format().map(|_| Format::Q8_0)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::None => "none",
        }
    }
}

impl FromStr for Quantisation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Q8_0, Self::Q4_0, Self::None].into_iter().find(|it| it.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| Error::InvalidInput(format!("unknown quantisation {text:?}: use q8_0, q4_0 or none")))
    }
}

impl fmt::Display for Quantisation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
