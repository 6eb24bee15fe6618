//! Finds a model's files, and opens them.

use std::path::Path;

use super::progress::{OnProgress, on_download};
use super::{preview, thresholds};
use crate::format::locate::{Location, Needs, locate, repository_of_folder};
use crate::model::{Quantisation, Weights};
use crate::text::TextModel;
use crate::{Cancel, Result};

/// A model that is opened and checked but not loaded, so that a bad request can fail before a long load.
pub(crate) struct ModelFiles {
    /// What to call it in a message.
    pub name: String,
    pub location: Location,
    pub weights: Weights,
    pub text: TextModel,
}

impl ModelFiles {
    pub(crate) fn open(name: &Path, quantisation: Quantisation, on_progress: &OnProgress) -> Result<Self> {
        Self::named(name, &fetch(name, Needs::Everything, on_progress)?, quantisation)
    }

    /// The model that was found by this `name`.
    pub(crate) fn named(name: &Path, location: &Location, quantisation: Quantisation) -> Result<Self> {
        let files = Self::at(location, quantisation)?;
        Ok(if name.exists() { files } else { Self { name: name.display().to_string(), ..files } })
    }

    pub(super) fn at(location: &Location, quantisation: Quantisation) -> Result<Self> {
        let (mut weights, mut text) = (Weights::open(location, quantisation)?, TextModel::open(location)?);
        let path = location.path();
        text.tokenizer.limit_to(path, weights.config.vocab_size);
        weights.symbols = thresholds::symbols(&text.tokenizer, weights.config.vocab_size);
        Ok(Self { name: short_name(location), location: location.clone(), weights, text })
    }
}

/// A file's or a folder's own name. A folder in the hub's cache is named for a commit, so it goes by its repository.
fn short_name(location: &Location) -> String {
    let mut names = location.path().iter().rev().map(|name| name.to_string_lossy());
    let repository = names.clone().find_map(|name| repository_of_folder(&name));
    repository
        .filter(|_| matches!(location, Location::Folder(_)))
        .or_else(|| names.next().map(Into::into))
        .unwrap_or_default()
}

pub(crate) fn fetch(name: &Path, needs: Needs, on_progress: &OnProgress) -> Result<Location> {
    locate(name, needs, preview::check, on_download(on_progress), &Cancel::new())
}
