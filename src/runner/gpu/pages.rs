//! Moves pages of the KV cache, and recurrent states, within VRAM, and between VRAM and RAM.

use super::buffers::Buffers;
use crate::Result;
use crate::cpu::Pool;
use crate::gpu::{Binding, Gpu, MappedBuffer};
use crate::lanes::{copy_in_parallel, stage};
use crate::plan::{BufferId, CacheLayout, Workspace, WorkspaceShape};

/// The most bytes of a page that come back in one submission, unless one layer's part is larger.
const MOST_UPLOAD_BYTES: usize = 8 << 20;

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { cache, slot_bytes, .. }: &WorkspaceShape) {
    workspace.need(BufferId::PageUpload, cache.page_bytes().min(slot_bytes).min(MOST_UPLOAD_BYTES));
    for (index, layer) in cache.layers.iter().enumerate().filter(|(_, layer)| layer.page_bytes > 0) {
        workspace.need(BufferId::Cache(index), cache.layer_bytes(index));
        workspace.need(BufferId::PageUpload, layer.page_bytes);
        workspace.need(BufferId::PageCopy, layer.page_bytes);
    }
}

pub(super) struct PageMover {
    cache: CacheLayout,
    /// It is made when the first page leaves VRAM.
    read_back: Option<MappedBuffer>,
}

impl PageMover {
    pub(super) fn new(cache: &CacheLayout) -> Self {
        Self { cache: cache.clone(), read_back: None }
    }

    /// Each layer's part of a page.
    pub(super) fn parts(&self, buffers: &Buffers, pool: usize, page: u32) -> Vec<Binding> {
        let layers =
            self.cache.layers.iter().enumerate().filter(|(_, layer)| layer.pool == pool && layer.page_bytes > 0);
        layers
            .map(|(index, it)| buffers.get(BufferId::Cache(index)).slice(page as usize * it.page_bytes, it.page_bytes))
            .collect()
    }

    pub(super) fn read(&mut self, gpu: &Gpu, parts: &[Binding], bytes: &mut Vec<u8>, threads: &Pool) -> Result<()> {
        let read_back = match &self.read_back {
            Some(read_back) => read_back,
            None => self.read_back.insert(MappedBuffer::for_download(gpu, self.cache.read_back_bytes())?),
        };
        let length = parts.iter().map(|part| part.bytes).sum();
        if bytes.len() != length {
            // Unlike `resize`, this leaves the first touch of the memory to the threads.
            *bytes = vec![0; length];
        }
        let mut rest = &mut bytes[..];
        for parts in groups_for(read_back, parts) {
            read_back.claim(gpu.submit([gpu.encode_copies(parts.iter().zip(&side_by_side(read_back, parts)))])?);
            gpu.finish()?;
            let length: usize = parts.iter().map(|part| part.bytes).sum();
            let own = rest.split_off_mut(..length).expect("the bytes have room for every part");
            read_back.read(gpu, |all| copy_in_parallel(threads, own, &all[..length]))?;
        }
        Ok(())
    }
}

pub(super) fn copy(gpu: &Gpu, buffers: &Buffers, from: &[Binding], to: &[Binding]) -> Result<()> {
    // WebGPU copies only from one buffer to another.
    let between: Vec<_> = from.iter().map(|part| buffers.get(BufferId::PageCopy).slice(0, part.bytes)).collect();
    let copies = from.iter().zip(&between).zip(to).flat_map(|((from, between), to)| [(from, between), (between, to)]);
    gpu.submit([gpu.encode_copies(copies)])?;
    Ok(())
}

pub(super) fn write(gpu: &Gpu, buffers: &Buffers, parts: &[Binding], mut bytes: &[u8], threads: &Pool) -> Result<()> {
    let upload = buffers.mapped_buffer(BufferId::PageUpload);
    for parts in groups_for(upload, parts) {
        let length: usize = parts.iter().map(|part| part.bytes).sum();
        let own = bytes.split_off(..length).expect("the bytes are those of a page of this pool");
        upload.write(gpu, |out| stage(threads, out, own, &mut || ()))?;
        upload.claim(gpu.submit([gpu.encode_copies(side_by_side(upload, parts).iter().zip(parts))])?);
    }
    Ok(())
}

/// Cuts `parts` into groups that each fit in a buffer.
fn groups_for<'a>(buffer: &MappedBuffer, parts: &'a [Binding]) -> std::slice::Chunks<'a, Binding> {
    let largest = parts.iter().map(|part| part.bytes).max().unwrap_or(1);
    parts.chunks(buffer.binding().bytes / largest)
}

/// A place for each of the `parts`, from the start of a buffer.
fn side_by_side(buffer: &MappedBuffer, parts: &[Binding]) -> Vec<Binding> {
    let (mut places, mut offset) = (Vec::new(), 0);
    for part in parts {
        places.push(buffer.binding().slice(offset, part.bytes));
        offset += part.bytes;
    }
    places
}
