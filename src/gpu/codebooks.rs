//! Codebooks as `lib/codebook.wgsl` reads them. Each is a uniform, since some kernels have no storage buffer to spare.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use wgpu::BufferUsages;

use super::{Binding, Call, Gpu};
use crate::Result;
use crate::format::block::Codebook;

/// The name of the binding that holds a call's codebook.
pub(super) const CODEBOOK: &str = "codebook";

/// The buffer of each table that a call has needed so far.
#[derive(Default)]
pub(super) struct Codebooks(Mutex<HashMap<Codebook, Binding>>);

/// The bytes of a codebook's table. They are few, because each workgroup copies them all.
fn table_bytes(codebook: Codebook) -> usize {
    if codebook.width == 4 { 4 * 256 } else { 2 * codebook.entries.len() }
}

/// Entries of four are [`Codebook::words`]. Those of eight come two to a word, the first in its low nibbles: byte `b`
/// has the digit of weight `b` below that of weight `b + 4`.
fn table(codebook: Codebook) -> Vec<u32> {
    if codebook.width == 4 {
        return codebook.words().to_vec();
    }
    let mut words = vec![0; table_bytes(codebook) / 4];
    for index in 0..codebook.entries.len() {
        for weight in 0..8 {
            let place = 8 * (weight % 4) + 4 * (index % 2) + 2 * (weight / 4);
            words[index / 2] |= (codebook.digit(index, weight) as u32) << place;
        }
    }
    words
}

impl Call {
    /// Gives the call its weights' codebook, if they have one. Each workgroup holds a copy if that fits within the
    /// `limit` of workgroup memory, of which the kernel itself takes `own_bytes`.
    pub(super) fn with_codebook(self, codebook: Option<Codebook>, own_bytes: usize, limit: usize) -> Self {
        let Some(codebook) = codebook else { return self };
        let (bytes, levels) = (table_bytes(codebook), codebook.levels);
        let is_held = own_bytes + bytes <= limit;
        Self { codebook: Some(codebook), ..self }
            .flag("HOLDS_CODEBOOK", is_held)
            .number("WORKGROUP_BYTES", if is_held { own_bytes + bytes } else { own_bytes })
            .number("CODEBOOK_CHUNKS", bytes / 16)
            .number("INDEX_BITS", codebook.index_bits())
            .number("LEAST_LEVEL", levels[0].cast_unsigned().into())
            .number("FIRST_STEP", levels[1].abs_diff(levels[0]).into())
            .number("SECOND_STEP", levels[2].abs_diff(levels[1]).into())
    }
}

impl Gpu {
    /// Uploads a codebook's table the first time that it is asked for.
    pub(super) fn codebook(&self, codebook: Codebook) -> Result<Binding> {
        let mut uploaded = self.codebooks.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(binding) = uploaded.get(&codebook) {
            return Ok(binding.clone());
        }
        // These few bytes lie within the driver's reserve, so the ledger leaves them out.
        let (size, usage) = (table_bytes(codebook) as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let binding = Binding::whole(self.device.create_buffer(&descriptor));
        self.write(&binding, bytemuck::cast_slice(&table(codebook)))?;
        uploaded.insert(codebook, binding.clone());
        Ok(binding)
    }
}
