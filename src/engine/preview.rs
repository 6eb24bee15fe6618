//! What is known of a model before its weights are downloaded or loaded.

use std::path::Path;

use super::info::ModelInfo;
use super::progress::{OnProgress, on_download};
use crate::format::locate::{Found, Location, Needs, Preview, locate, look};
use crate::format::prepared::Container;
use crate::model::{Quantisation, Weights};
use crate::text::TextModel;
use crate::{Cancel, Result};

/// Refuses a model on the hub as opening it would afterwards.
pub(crate) fn check(preview: Preview, needs: Needs) -> Result<()> {
    if needs == Needs::Everything {
        Weights::preview(&preview, Quantisation::None)?;
    }
    text(&preview).map(drop)
}

fn text(preview: &Preview) -> Result<TextModel> {
    match preview {
        Preview::Gguf(gguf, _) => TextModel::from_gguf(&gguf.metadata),
        Preview::Folder { folder, .. } => TextModel::open(&Location::Folder(folder.into())),
    }
}

/// Weights that can be planned for, but perhaps not loaded. A prepared model on the hub is downloaded, since its plan
/// follows from its tensors too.
pub(crate) fn shapes(
    name: &Path,
    quantisation: Quantisation,
    on_progress: &OnProgress,
    cancel: &Cancel,
) -> Result<Weights> {
    let read = |preview: Preview| match &preview {
        Preview::Gguf(gguf, _) if Container::of(&gguf.metadata)?.is_some() => Ok(None),
        _ => Weights::preview(&preview, quantisation).map(Some),
    };
    match look(name, false, &read, cancel)? {
        Found::Remote(Some(weights)) => Ok(weights),
        Found::Remote(None) => {
            Weights::open(&locate(name, Needs::Everything, check, on_download(on_progress), cancel)?, quantisation)
        }
        Found::Local(location) => Weights::open(&location, quantisation),
    }
}

/// Also gives where the model lies, if it is on this machine.
pub(crate) fn info(name: &Path, cancel: &Cancel) -> Result<(ModelInfo, Option<Location>)> {
    let read =
        |preview: Preview| Ok(ModelInfo::new(&Weights::preview(&preview, Quantisation::None)?, &text(&preview)?));
    match look(name, true, &read, cancel)? {
        Found::Remote(info) => Ok((info, None)),
        Found::Local(location) => {
            let info = ModelInfo::new(&Weights::open(&location, Quantisation::None)?, &TextModel::open(&location)?);
            Ok((info, Some(location)))
        }
    }
}
