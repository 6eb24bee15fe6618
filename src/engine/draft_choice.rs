//! From what a user asks to guess ahead, to the files that do it.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use super::files::ModelFiles;
use super::preview;
use super::progress::{OnProgress, on_download};
use crate::format::locate::{Location, Needs, find_at_hand, locate};
use crate::format::pairs::paired_drafter;
use crate::model::{Quantisation, Weights, mtp};
use crate::plan::{Drafter, Guessing};
use crate::text::TextModel;
use crate::{Cancel, Error, Result};

/// What guesses a reply's next tokens, so that one pass of the model can verify several. The text is the same with each.
///
/// It parses from `auto`, `none`, `lookup`, `mtp`, or a model's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// The model's MTP head, or else the draft model that the catalogue pairs with it, if that makes replies faster. Look-up
    /// runs beside either.
    #[default]
    Auto,
    /// Each pass writes one token.
    None,
    /// What followed the text's last tokens when they came before, in the prompt or the reply.
    Lookup,
    /// The model's own head for multi-token prediction, in its files or in an `mtp-*.gguf` beside them.
    Mtp,
    /// A small model with the same vocabulary, named as for [`Model::builder`](crate::Model::builder), or an MTP head's file.
    Model(PathBuf),
}

impl FromStr for Draft {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "none" => Self::None,
            "lookup" => Self::Lookup,
            "mtp" => Self::Mtp,
            _ => Self::Model(text.into()),
        })
    }
}

/// All that is needed to find a drafter.
#[derive(Clone)]
pub(crate) struct DraftRequest {
    pub draft: Draft,
    pub rows: Option<usize>,
    pub quantisation: Quantisation,
    pub on_progress: OnProgress,
    pub cancel: Cancel,
}

/// The model that guesses are for.
struct Target<'a> {
    name: &'a Path,
    weights: &'a Weights,
    /// `None` if it is on the hub.
    location: Option<Location>,
    /// `None` for a plan, which downloads no weights.
    text: Option<&'a TextModel>,
}

impl DraftRequest {
    /// Finds a model, and downloads it if it must. Only then is a paired drafter downloaded too.
    pub(crate) fn fetch(&self, name: &Path) -> Result<Location> {
        let is_missing = find_at_hand(name).is_none();
        let location = self.download(name)?;
        if is_missing {
            self.fetch_paired(name)?;
        }
        Ok(location)
    }

    /// Fails only if it is cancelled, since the model runs without its drafter.
    pub(crate) fn fetch_paired(&self, name: &Path) -> Result<()> {
        let Some(drafter) = paired_drafter(name).filter(|_| self.draft == Draft::Auto) else { return Ok(()) };
        match self.download(drafter.as_ref()) {
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Err(error) => log::warn!("the draft model {drafter} could not be downloaded: {error}"),
            Ok(_) => {}
        }
        Ok(())
    }

    fn download(&self, name: &Path) -> Result<Location> {
        self.cancel.check()?;
        locate(name, Needs::Everything, preview::check, on_download(&self.on_progress), &self.cancel)
    }

    /// For the model of this `name`, which is about to be loaded from these `files`.
    pub(crate) fn for_load(&self, name: &Path, files: &ModelFiles) -> Result<Guessing> {
        let ModelFiles { weights, text, location, .. } = files;
        self.guessing(&Target { name, weights, location: Some(location.clone()), text: Some(text) })
    }

    /// As `for_load`, but a drafter on the hub is only looked at.
    pub(crate) fn for_plan(&self, name: &Path, weights: &Weights) -> Result<Guessing> {
        self.guessing(&Target { name, weights, location: find_at_hand(name), text: None })
    }

    fn guessing(&self, target: &Target) -> Result<Guessing> {
        let mut guessing = Guessing { rows: self.rows, is_named: self.draft != Draft::Auto, ..Guessing::default() };
        match &self.draft {
            Draft::None => {}
            Draft::Lookup => guessing.looks_up = true,
            Draft::Mtp => {
                let none = || Error::Unsupported("the model has no MTP head: choose another source of guesses".into());
                let head = mtp_head(target).map_err(Error::Unsupported)?.ok_or_else(none)?;
                guessing.drafter = Some(head);
            }
            Draft::Model(name) => guessing.drafter = Some(self.model(name, target)?),
            Draft::Auto => {
                guessing.looks_up = true;
                match self.usual_drafter(target) {
                    Ok(drafter) => guessing.drafter = drafter,
                    Err(note) => guessing.note = Some(note),
                }
            }
        }
        Ok(guessing)
    }

    /// The error is a note for the user.
    fn usual_drafter(&self, target: &Target) -> Result<Option<Drafter>, String> {
        if let Some(head) = mtp_head(target)? {
            return Ok(Some(head));
        }
        let Some(name) = paired_drafter(target.name) else { return Ok(None) };
        if target.location.is_some() && find_at_hand(name.as_ref()).is_none() {
            return Err(format!("the draft model {name} can make replies faster: get it with `emberline pull {name}`"));
        }
        match self.model(name.as_ref(), target) {
            Ok(drafter) => Ok(Some(drafter)),
            Err(error) => Err(format!("{name} does not guess ahead: {error}")),
        }
    }

    fn model(&self, name: &Path, target: &Target) -> Result<Drafter> {
        if target.text.is_none() && find_at_hand(name).is_none() {
            let weights = preview::shapes(name, self.quantisation, &self.on_progress, &self.cancel)?;
            return Ok(Drafter { name: name.display().to_string(), weights: Arc::new(weights) });
        }
        let location = self.download(name)?;
        if let Location::Gguf(path) = &location
            && let Some(head) = mtp::open(path, target.weights)?
        {
            return Ok(as_head(Arc::new(head)));
        }
        let drafter = ModelFiles::named(name, &location, self.quantisation)?;
        match (target.text, &target.location) {
            (Some(text), _) => check_vocabulary(&drafter, text)?,
            (None, Some(location)) => check_vocabulary(&drafter, &TextModel::open(location)?)?,
            (None, None) => {}
        }
        Ok(Drafter { name: drafter.name, weights: Arc::new(drafter.weights) })
    }
}

fn as_head(weights: Arc<Weights>) -> Drafter {
    Drafter { name: "mtp".into(), weights }
}

/// The head in the model's own files, or beside them. The error says why one that is there cannot run.
fn mtp_head(target: &Target) -> Result<Option<Drafter>, String> {
    let explain = |reason: &dyn ToString| format!("the MTP head cannot guess ahead: {}", reason.to_string());
    if let Some(own) = &target.weights.mtp {
        return own.clone().map(|head| Some(as_head(head))).map_err(|reason| explain(&reason));
    }
    let Some(Location::Gguf(path)) = &target.location else { return Ok(None) };
    let Some(file) = mtp::beside(path).into_iter().next() else { return Ok(None) };
    let head = mtp::open(&file, target.weights).map_err(|error| explain(&error))?;
    Ok(head.map(|head| as_head(Arc::new(head))))
}

fn check_vocabulary(drafter: &ModelFiles, model: &TextModel) -> Result<()> {
    let Some(token) = model.tokenizer.first_difference(&drafter.text.tokenizer) else { return Ok(()) };
    let [own, theirs] = [model, &drafter.text].map(|text| match text.tokenizer.spelling(token) {
        [] => "missing".into(),
        bytes => format!("\"{}\"", bytes.escape_ascii()),
    });
    Err(Error::Unsupported(format!(
        "{} has another vocabulary: token {token} is {theirs} there, and {own} in the model. Choose a drafter of the same family",
        drafter.name
    )))
}
