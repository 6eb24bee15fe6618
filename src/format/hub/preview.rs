//! Reads the headers of a model's files on the hub by range requests, so that it is known before its weights come.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;

use super::Listed;
use super::shared_header::SharedHeader;
use crate::Result;
use crate::format::choice::Weights;
use crate::format::file::ModelFile;
use crate::format::gguf::Gguf;
use crate::format::locate::{Needs, Preview};
use crate::format::safetensors;
use crate::format::tensor::Tensors;

pub(super) struct Previewer<'a> {
    listed: &'a Listed<'a>,
    /// That of the first GGUF model that was read. A repository's other quants repeat most of it.
    first_header: RefCell<Option<SharedHeader>>,
}

impl<'a> Previewer<'a> {
    pub(super) fn new(listed: &'a Listed<'a>) -> Self {
        Self { listed, first_header: RefCell::default() }
    }

    /// The snapshot must hold the small files of a model that is a folder.
    pub(super) fn read<T>(&self, weights: Weights, needs: Needs, read: &dyn Fn(Preview) -> Result<T>) -> Result<T> {
        let folder = &self.listed.snapshot;
        match weights {
            Weights::Gguf(parts) => read(Preview::Gguf(self.gguf(parts, needs)?, folder.join(&parts[0]))),
            Weights::Safetensors(shards) => read(Preview::Folder { folder, tensors: &|| self.safetensors(shards) }),
        }
    }

    /// `parts` are in order.
    fn gguf(&self, parts: &[String], needs: Needs) -> Result<Gguf> {
        let first = self.first_part(&parts[0])?.into_first_part()?;
        if needs == Needs::TokenizerOnly {
            return Ok(first);
        }
        // The other parts are asked for only if the first one's name gives their number, as it gave `parts`.
        first.with_parts(|index, _| {
            let (part, file) = (&parts[index], ModelFile::header_only(self.size(&parts[index])?));
            Gguf::read_header(&self.label(part), &file, &|range| self.fetch(part, range))
        })
    }

    fn first_part(&self, part: &str) -> Result<Gguf> {
        let (label, file) = (self.label(part), ModelFile::header_only(self.size(part)?));
        if let Some(shared) = &*self.first_header.borrow()
            && let Some(gguf) = shared.read_sibling(&label, &file, &|range| self.fetch(part, range))?
        {
            return Ok(gguf);
        }
        let header = RefCell::new(Vec::new());
        let gguf = Gguf::read_header(&label, &file, &|range| {
            let bytes = self.fetch(part, range.clone())?;
            header.borrow_mut().splice(range.start.., bytes.iter().copied());
            Ok(bytes)
        })?;
        self.first_header.replace(SharedHeader::new(header.take(), &gguf));
        Ok(gguf)
    }

    fn safetensors(&self, shards: &[String]) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for shard in shards {
            let file = ModelFile::header_only(self.size(shard)?);
            safetensors::add_tensors(&self.label(shard), &file, &|range| self.fetch(shard, range), &mut tensors)?;
        }
        Ok(tensors)
    }

    /// What messages call a file.
    fn label(&self, file: &str) -> PathBuf {
        format!("{}/{file}", self.listed.remote.id()).into()
    }

    fn size(&self, file: &str) -> Result<usize> {
        let Listed { remote, commit, .. } = self.listed;
        Ok(remote.persist(|| remote.describe(commit, file))?.size as usize)
    }

    fn fetch(&self, file: &str, range: Range<usize>) -> Result<Vec<u8>> {
        self.listed.remote.read_range(&self.listed.commit, file, range.start as u64..range.end as u64)
    }
}
