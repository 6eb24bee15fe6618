//! A model's tensors, handed out by role with their shapes checked.

use std::path::Path;

use super::family::{Layout, Role, unsupported};
use super::{Matrix, prepared};
use crate::format::block::Format;
use crate::format::tensor::Tensors;
use crate::{Error, Result};

/// Roles outside the layers ignore their `layer` argument.
pub(super) struct Source<'a> {
    pub path: &'a Path,
    pub layout: &'static Layout,
    /// Those not yet taken.
    pub tensors: Tensors,
}

impl Source<'_> {
    pub(super) fn has(&self, role: Role, layer: usize) -> bool {
        self.tensors.contains_key(&self.name(role, layer))
    }

    /// The rows of a matrix whose height no key gives.
    pub(super) fn rows(&self, role: Role, layer: usize) -> Result<usize> {
        let name = self.name(role, layer);
        match self.tensors.get(&name).ok_or_else(|| self.missing(&name))?.shape[..] {
            [rows, _] if rows > 0 => Ok(rows),
            ref shape => Err(Error::invalid_model(self.path, format!("tensor {name:?} has the shape {shape:?}"))),
        }
    }

    pub(super) fn take(&mut self, role: Role, layer: usize, rows: usize, columns: usize) -> Result<Matrix> {
        let name = self.name(role, layer);
        let tensor = self.tensors.remove(&name).ok_or_else(|| self.missing(&name))?;
        let format = tensor.format.map_err(|kind| {
            let known = Format::ALL.map(|format| format.to_string()).join(", ");
            unsupported(self.path, format_args!("the type {kind} of tensor {name:?} (supported: {known})"))
        })?;
        if !(tensor.shape == [rows, columns] || rows == 1 && tensor.shape == [columns]) {
            let shape = tensor.shape;
            let reason = format!("tensor {name:?} has the shape {shape:?}, but the model needs [{rows}, {columns}]");
            return Err(Error::invalid_model(self.path, reason));
        }
        Ok(Matrix::new(tensor.map, tensor.offset, format, rows, columns).with_stride(tensor.row_stride))
    }

    /// A tensor that nothing took is one that the forward pass would silently leave out.
    pub(super) fn finish(self) -> Result<()> {
        let is_redundant = |name: &str| self.layout.redundant.iter().any(|ending| name.ends_with(ending));
        match self.tensors.keys().find(|name| !is_redundant(name)) {
            Some(name) if name.ends_with(".bias") => Err(unsupported(self.path, format_args!("biases ({name:?})"))),
            Some(name) => Err(unsupported(self.path, format_args!("the tensor {name:?} in a model like this"))),
            None => Ok(()),
        }
    }

    fn name(&self, role: Role, layer: usize) -> String {
        let prepared = prepared::role_name(role, layer).filter(|name| self.tensors.contains_key(name));
        prepared.or_else(|| self.layout.name(role, layer)).unwrap_or_else(|| format!("{role:?}"))
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid_model(self.path, format!("tensor {name:?} is missing"))
    }
}
