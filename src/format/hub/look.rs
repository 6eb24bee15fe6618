//! What a model on the hub is, without its weights.

use std::cell::RefCell;
use std::sync::Arc;

use super::preview::Previewer;
use super::{Hub, Listed, Reach, download, on_own_thread};
use crate::Result;
use crate::format::choice::{self, Weights, is_about_text, is_weights};
use crate::format::locate::{Found, HubModel, Needs, Progress, ReadPreview};

/// One of a repository's GGUF models.
#[cfg(feature = "cli")]
pub(crate) struct Quant<T> {
    /// The name of its first file.
    pub file: String,
    /// Whether the repository's own name means this one.
    pub is_usual: bool,
    /// What was made of its header.
    pub read: Result<T>,
}

impl Hub {
    pub(in crate::format) fn look<T: Send>(
        &self,
        model: &HubModel,
        reads_text: bool,
        read: ReadPreview<T>,
    ) -> Result<Found<T>> {
        if let Some(location) = self.find_cached(model) {
            return Ok(Found::Local(location));
        }
        on_own_thread(|| match self.cached_or_listed(model, Needs::Everything)? {
            Reach::Cached(location) => Ok(Found::Local(location)),
            Reach::Listed(listed) => {
                preview(&listed, &Previewer::new(&listed), model, reads_text, read).map(Found::Remote)
            }
        })
    }

    /// Reads each GGUF model of a repository.
    #[cfg(feature = "cli")]
    pub(crate) fn look_at_quants<T: Send>(&self, model: &HubModel, read: ReadPreview<T>) -> Result<Vec<Quant<T>>> {
        on_own_thread(|| {
            let listed = self.list(model, std::time::Duration::ZERO)?;
            let previewer = Previewer::new(&listed);
            let usual =
                choice::gather(model, Needs::Everything, &listed.files, &listed.snapshot, |_| Ok(()), |_| Ok(()));
            let look = |file: &str| {
                let name = file.rsplit('/').next().unwrap_or(file);
                let quant = HubModel { quant: Some(name.into()), ..model.clone() };
                let is_usual = usual.as_ref().is_ok_and(|usual| usual.path() == listed.snapshot.join(file));
                Quant { file: name.into(), is_usual, read: preview(&listed, &previewer, &quant, false, read) }
            };
            Ok(choice::gguf_models(&listed.files).into_iter().map(look).collect())
        })
    }
}

/// Downloads the model's small files, and then reads the headers of the large ones.
fn preview<T>(
    listed: &Listed,
    previewer: &Previewer,
    model: &HubModel,
    reads_text: bool,
    read: ReadPreview<T>,
) -> Result<T> {
    let Listed { remote, cached, commit, files, snapshot } = listed;
    let progress: Progress = Arc::new(|_, _, _| ());
    let obtain = |file: &str| {
        let is_wanted = !is_weights(file) && (reads_text || !is_about_text(file));
        if is_wanted { download::download(remote, cached, commit, file, &progress) } else { Ok(()) }
    };
    let parts = RefCell::new(Vec::new());
    choice::gather(
        model,
        Needs::Everything,
        files,
        snapshot,
        obtain,
        |(Weights::Gguf(own) | Weights::Safetensors(own))| {
            parts.replace(own.to_vec());
            Ok(())
        },
    )?;
    let parts = parts.take();
    let is_gguf = parts.first().is_some_and(|part| part.ends_with(".gguf"));
    previewer.read(if is_gguf { Weights::Gguf(&parts) } else { Weights::Safetensors(&parts) }, Needs::Everything, read)
}
