//! What a model's files hold, in sum.

use std::collections::BTreeMap;

use super::source::TensorSource;
use crate::format::block::{Format, GROUP};

#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    /// The architecture, as its file names it.
    pub family: &'static str,
    pub parameters: u64,
    /// The bytes that the tensors of each type take, by the type's name.
    pub type_bytes: BTreeMap<String, u64>,
    /// What the user should know of these files.
    pub note: Option<String>,
}

impl Contents {
    pub(super) fn of(source: &TensorSource) -> Self {
        let mut contents = Self { family: source.family.architecture, ..Self::default() };
        for (name, tensor) in &source.tensors {
            let (format, values) = match tensor.format {
                Ok(format) => (format, tensor.shape.iter().product()),
                // Safetensors hold MXFP4 as bytes of two codes each, with the scales in another tensor.
                Err(_) if name.ends_with("_blocks") => {
                    let codes = tensor.shape.iter().fold(2, |product: usize, &size| product.saturating_mul(size));
                    (Format::MXFP4, codes - codes % GROUP)
                }
                Err(_) => continue,
            };
            contents.parameters = contents.parameters.saturating_add(values as u64);
            *contents.type_bytes.entry(format.to_string()).or_default() += format.file_bytes(values) as u64;
        }
        contents
    }
}
