//! A model's tensors, handed out by role with their shapes checked.

use std::array::from_fn;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::checks::unsupported;
use super::families::{Family, Role};
use super::matrix::RowPick;
use super::{Matrix, Norm, prepared, spare};
use crate::format::block::{Format, GROUP};
use crate::format::tensor::{Tensor, Tensors};
use crate::{Error, Result};

/// Roles outside the layers ignore their `layer` argument.
pub(super) struct TensorSource<'a> {
    pub path: &'a Path,
    pub family: &'static Family,
    /// Those not yet taken.
    pub tensors: Tensors,
}

impl TensorSource<'_> {
    pub(super) fn has(&self, role: Role, layer: usize) -> bool {
        self.tensors.contains_key(&self.name(role, layer))
    }

    /// Whether the layer has a tensor in this role, or must have one.
    pub(super) fn expects(&self, role: Role, layer: usize) -> bool {
        self.has(role, layer) || (self.family.has(role) && !self.family.may_lack.contains(&role))
    }

    pub(super) fn has_bias(&self, role: Role, layer: usize) -> bool {
        self.tensors.contains_key(&self.bias_name(role, layer))
    }

    /// The error names the tensor.
    pub(super) fn require(&self, role: Role, layer: usize) -> Result<()> {
        if self.has(role, layer) { Ok(()) } else { Err(self.missing(&self.name(role, layer))) }
    }

    pub(super) fn require_bias(&self, role: Role, layer: usize) -> Result<()> {
        if self.has_bias(role, layer) { Ok(()) } else { Err(self.missing(&self.bias_name(role, layer))) }
    }

    /// The rows of a matrix whose height no key gives.
    pub(super) fn rows(&self, role: Role, layer: usize) -> Result<usize> {
        self.rows_of(&self.name(role, layer))
    }

    fn rows_of(&self, name: &str) -> Result<usize> {
        match self.tensors.get(name).ok_or_else(|| self.missing(name))?.shape[..] {
            [rows, _] if rows > 0 => Ok(rows),
            ref shape => Err(Error::invalid_model(self.path, format!("tensor {name:?} has the shape {shape:?}"))),
        }
    }

    pub(super) fn take(&mut self, role: Role, layer: usize, rows: usize, columns: usize) -> Result<Matrix> {
        self.take_named(&self.name(role, layer), rows, columns)
    }

    /// One matrix for each expert, all in one format.
    pub(super) fn take_experts(&mut self, role: Role, layer: usize, shape: [usize; 3]) -> Result<Vec<Matrix>> {
        let [experts, rows, columns] = shape;
        let of_expert = |name: &str, expert: usize| name.replace('@', &expert.to_string());
        let present = self.family.names(role, layer).find(|name| self.tensors.contains_key(&of_expert(name, 0)));
        let name = present.or(self.family.names(role, layer).last()).unwrap_or_else(|| format!("{role:?}"));
        if !name.contains('@') {
            let all = self.take_shaped(&name, &shape)?;
            let own = |expert: usize| all.clone().pick(RowPick { first: expert * rows, ..RowPick::ALL }, rows);
            return Ok((0..experts).map(own).collect());
        }
        let matrices = (0..experts).map(|expert| self.take_named(&of_expert(&name, expert), rows, columns));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        match matrices.iter().position(|it| it.format != matrices[0].format) {
            Some(odd) => {
                Err(unsupported(self.path, format_args!("experts of mixed types, as in {:?}", of_expert(&name, odd))))
            }
            None => Ok(matrices),
        }
    }

    /// The gates and the ups of experts that have both in one tensor. `shape` is that of either alone.
    pub(super) fn take_fused_experts(&mut self, layer: usize, shape: [usize; 3]) -> Result<[Vec<Matrix>; 2]> {
        let [experts, rows, columns] = shape;
        let all = self.take_shaped(&self.name(Role::ExpertGateUp, layer), &[experts, 2 * rows, columns])?;
        let own = |first| all.clone().pick(RowPick { first, ..RowPick::ALL }, rows);
        Ok([0, rows].map(|start| (0..experts).map(|expert| own(2 * rows * expert + start)).collect()))
    }

    /// The matrices of a role whose experts are transposed or in MXFP4. Each expert has `parts` of them, whose rows alternate.
    /// `shape` is that of one part of all the experts, and the result is `[part][expert]`.
    pub(super) fn take_interleaved_experts<const PARTS: usize>(
        &mut self,
        role: Role,
        layer: usize,
        shape: [usize; 3],
    ) -> Result<[Vec<Matrix>; PARTS]> {
        let ([experts, rows, columns], name) = (shape, self.name(role, layer));
        let every_other = |first| RowPick { first, run: 1, pitch: PARTS, ..RowPick::ALL };
        if !self.tensors.contains_key(&format!("{name}_blocks")) {
            let all = self.take_shaped(&name, &[experts, columns, PARTS * rows])?;
            let own = |expert: usize, part| all.transposed(expert * columns, columns).pick(every_other(part), rows);
            return Ok(from_fn(|part| (0..experts).map(|expert| own(expert, part)).collect()));
        }
        let codes = self.take_bytes(&format!("{name}_blocks"), &[experts, PARTS * rows, columns / GROUP, GROUP / 2])?;
        let scales = self.take_bytes(&format!("{name}_scales"), &[experts, PARTS * rows, columns / GROUP])?;
        let all = Matrix::mxfp4(codes, scales, experts * PARTS * rows, columns);
        let own = |expert: usize, part: usize| all.clone().pick(every_other(expert * PARTS * rows + part), rows);
        Ok(from_fn(|part| (0..experts).map(|expert| own(expert, part)).collect()))
    }

    fn take_bytes(&mut self, name: &str, needed: &[usize]) -> Result<Tensor> {
        let tensor = self.tensors.remove(name).ok_or_else(|| self.missing(name))?;
        if tensor.shape != needed || !tensor.format.as_ref().is_err_and(|kind| kind == "U8") {
            return Err(Error::invalid_model(self.path, format!("tensor {name:?} is not {needed:?} bytes")));
        }
        Ok(tensor)
    }

    /// The biases of a role of the experts, as `[expert][row]`.
    pub(super) fn take_expert_biases(&mut self, role: Role, layer: usize, shape: [usize; 2]) -> Result<Vec<f32>> {
        self.take_shaped(&self.bias_name(role, layer), &shape)?.as_one_row().read_vector()
    }

    /// A matrix of any height, which is one tensor or is cut into several that are numbered from 0.
    pub(super) fn take_shards(&mut self, role: Role, layer: usize, columns: usize) -> Result<Vec<Matrix>> {
        let (pattern, mut shards) = (self.name(role, layer), Vec::new());
        loop {
            let name = pattern.replace('@', &shards.len().to_string());
            if !shards.is_empty() && !self.tensors.contains_key(&name) {
                return Ok(shards);
            }
            shards.push(self.take_named(&name, self.rows_of(&name)?, columns)?);
        }
    }

    /// A vector of 64-bit integers in safetensors. For a model that is checked before its download, ones stand in.
    pub(super) fn take_integers(&mut self, role: Role, layer: usize, length: usize) -> Result<Vec<i64>> {
        let name = self.name(role, layer);
        let tensor = self.tensors.remove(&name).ok_or_else(|| self.missing(&name))?;
        if tensor.shape != [length] || !tensor.format.is_err_and(|kind| kind == "I64") {
            return Err(Error::invalid_model(
                self.path,
                format!("tensor {name:?} is not {length} integers of 64 bits"),
            ));
        }
        if !tensor.file.is_present() {
            return Ok(vec![1; length]);
        }
        let bytes = tensor.file.read(tensor.offset..tensor.offset + length * size_of::<i64>())?;
        Ok(bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
    }

    /// Leaves out a tensor that does not run, if the model has it.
    pub(super) fn pass_over(&mut self, role: Role, layer: usize) {
        self.tensors.remove(&self.name(role, layer));
    }

    /// Leaves out whole layers that do not run.
    pub(super) fn drop_layers(&mut self, layers: Range<usize>) {
        self.tensors.retain(|name, _| spare::layer_of(name).is_none_or(|layer| !layers.contains(&layer)));
    }

    pub(super) fn take_vector(&mut self, role: Role, layer: usize, length: usize) -> Result<Vec<f32>> {
        self.take(role, layer, 1, length)?.read_vector()
    }

    /// As `take_vector`, for a tensor that may be cut into rows of any length.
    pub(super) fn take_flat(&mut self, role: Role, layer: usize, length: usize) -> Result<Vec<f32>> {
        let name = self.name(role, layer);
        let shape = match self.tensors.get(&name).map(|tensor| &tensor.shape[..]) {
            Some(&[rows, columns]) if rows.checked_mul(columns) == Some(length) => [rows, columns],
            _ => [1, length],
        };
        self.take_shaped(&name, &shape)?.as_one_row().read_vector()
    }

    /// The weights of a norm, which some families store less 1.
    pub(super) fn take_norm_weights(&mut self, role: Role, layer: usize, length: usize) -> Result<Vec<f32>> {
        if role == Role::OutputNorm && self.family.has_plain_output_norm {
            return self.take_vector(role, layer, length);
        }
        self.take_named_norm(&self.name(role, layer), length)
    }

    pub(super) fn take_named_norm(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        let mut weights = self.take_named(name, 1, length)?.read_vector()?;
        if self.family.centres_norms {
            for weight in &mut weights {
                *weight += 1.0;
            }
        }
        Ok(weights)
    }

    /// A convolution of each channel by itself, as `[tap][channel]`.
    pub(super) fn take_taps(&mut self, role: Role, layer: usize, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let name = self.name(role, layer);
        let has_unit_axis = self.tensors.get(&name).is_some_and(|tensor| tensor.shape.len() == 3);
        let shape: &[usize] = if has_unit_axis { &[channels, 1, taps] } else { &[channels, taps] };
        let stored = self.take_shaped(&name, shape)?.as_one_row().read_vector()?;
        Ok((0..taps * channels).map(|index| stored[index % channels * taps + index / channels]).collect())
    }

    /// Takes a tensor that stacks several matrices of these `heights`, and parts them. With several `groups`, the tensor
    /// holds the first group of each matrix, then the second of each, and so on.
    pub(super) fn take_stacked<const N: usize>(
        &mut self,
        role: Role,
        layer: usize,
        heights: [usize; N],
        groups: usize,
        columns: usize,
    ) -> Result<[Matrix; N]> {
        let all = self.take(role, layer, heights.iter().sum(), columns)?;
        let mut first = 0;
        Ok(heights.map(|height| {
            let pick = RowPick { first, run: height / groups, pitch: all.rows / groups, ..RowPick::ALL };
            first += pick.run;
            all.clone().pick(pick, height)
        }))
    }

    pub(super) fn take_bias(&mut self, role: Role, layer: usize, length: usize) -> Result<Matrix> {
        self.take_named(&self.bias_name(role, layer), 1, length)
    }

    /// Its weights, and then any biases.
    pub(super) fn take_norm(&mut self, role: Role, layer: usize, width: usize) -> Result<Arc<[f32]>> {
        let mut values = self.take_norm_weights(role, layer, width)?;
        if self.family.norm == Norm::Layer {
            values.extend(self.take_bias(role, layer, width)?.read_vector()?);
        }
        Ok(values.into())
    }

    pub(super) fn take_named(&mut self, name: &str, rows: usize, columns: usize) -> Result<Matrix> {
        self.take_shaped(name, &[rows, columns])
    }

    /// All but the last of the dimensions become rows.
    fn take_shaped(&mut self, name: &str, needed: &[usize]) -> Result<Matrix> {
        let (columns, rows) = (needed[needed.len() - 1], needed[..needed.len() - 1].iter().product());
        let tensor = self.tensors.remove(name).ok_or_else(|| self.missing(name))?;
        let format = tensor.format.map_err(|kind| {
            let known = Format::ALL.map(|format| format.to_string()).join(", ");
            unsupported(self.path, format_args!("the type {kind} of tensor {name:?} (supported: {known})"))
        })?;
        if !(tensor.shape == needed || rows == 1 && tensor.shape == [columns]) {
            let shape = tensor.shape;
            let reason = format!("tensor {name:?} has the shape {shape:?}, but the model needs {needed:?}");
            return Err(Error::invalid_model(self.path, reason));
        }
        Ok(Matrix::new(tensor.file, tensor.offset, format, rows, columns).with_stride(tensor.row_stride))
    }

    /// A tensor that nothing took is one that the forward pass would silently leave out.
    pub(super) fn finish(self) -> Result<()> {
        let is_redundant = |name: &str| self.family.redundant.iter().any(|ending| name.ends_with(ending));
        match self.tensors.keys().find(|name| !is_redundant(name) && !spare::is_spare(name)) {
            Some(name) => Err(unsupported(self.path, format_args!("the tensor {name:?} in a model like this"))),
            None => Ok(()),
        }
    }

    fn name(&self, role: Role, layer: usize) -> String {
        let names = prepared::role_name(role, layer).into_iter().chain(self.family.names(role, layer));
        self.first_present(names).unwrap_or_else(|| format!("{role:?}"))
    }

    fn bias_name(&self, role: Role, layer: usize) -> String {
        // It is the same however `down` is stored.
        let by_neuron = self.family.name(Role::DownByNeuron, layer).filter(|_| role == Role::Down);
        let of_bias = |name: String| match name.strip_suffix(".weight") {
            Some(stem) => format!("{stem}.bias"),
            None => format!("{name}_bias"),
        };
        let names = by_neuron.into_iter().chain(self.family.names(role, layer)).map(of_bias);
        self.first_present(names).unwrap_or_else(|| format!("{role:?}"))
    }

    /// Or the last, if none is.
    fn first_present(&self, names: impl Iterator<Item = String>) -> Option<String> {
        names.reduce(|first, next| if self.tensors.contains_key(&first) { first } else { next })
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid_model(self.path, format!("tensor {name:?} is missing"))
    }
}
