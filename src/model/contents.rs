//! What a model's files hold, in sum.

use std::collections::BTreeMap;

use super::source::TensorSource;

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
        for tensor in source.tensors.values() {
            if let Ok(format) = &tensor.format {
                let values = tensor.shape.iter().product();
                contents.parameters += values as u64;
                *contents.type_bytes.entry(format.to_string()).or_default() += format.file_bytes(values) as u64;
            }
        }
        contents
    }
}
