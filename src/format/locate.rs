//! From a model's name to its files on this machine.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use super::gguf::Gguf;
use super::gguf::split::PartName;
#[cfg(feature = "hub")]
use super::hub::Hub;
use super::stores::Stores;
use super::tensor::Tensors;
use super::{choice, safetensors};
use crate::{Cancel, Error, Result};

/// The short name of the model to use when none is given.
pub(crate) const DEFAULT_MODEL: &str = "smollm2-360m";

const HUB_HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];

/// Endings that mark a name as a file's, so that a mistyped one is not looked up on the hub.
const FILE_EXTENSIONS: [&str; 7] = ["gguf", "safetensors", "bin", "pt", "pth", "json", "txt"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// Any file but safetensors; opening it checks the magic.
    Gguf(PathBuf),
    Folder(PathBuf),
}

impl Location {
    pub(crate) fn path(&self) -> &Path {
        let (Self::Gguf(path) | Self::Folder(path)) = self;
        path
    }

    /// The size of the files that hold the weights.
    pub(crate) fn bytes(&self) -> u64 {
        let name = self.path().file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let files: Vec<_> = match self {
            Self::Gguf(path) => {
                let later_parts: Vec<_> = PartName::parse(name).iter().flat_map(PartName::later_parts).collect();
                later_parts.iter().map(|part| path.with_file_name(part)).chain([path.clone()]).collect()
            }
            Self::Folder(folder) => {
                let shards = safetensors::shards(folder).unwrap_or_else(|_| [safetensors::SINGLE_FILE.into()].into());
                shards.iter().map(|shard| folder.join(shard)).collect()
            }
        };
        files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }
}

/// What to download. A GGUF file is always fetched whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Needs {
    Everything,
    TokenizerOnly,
}

/// What is known of a model on the hub before its weights are downloaded. Its tensors' data cannot be read.
#[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "only a download makes one"))]
pub(crate) enum Preview<'a> {
    /// The path is where its first file would lie. Any firing counts are there already.
    Gguf(Gguf, PathBuf),
    /// `folder` holds all but the weights. `tensors` asks the hub for their headers.
    Folder { folder: &'a Path, tensors: &'a dyn Fn() -> Result<Tensors> },
}

/// Decides whether a model is worth downloading. Its error is the download's.
pub(crate) type Check = fn(Preview, Needs) -> Result<()>;

/// Called during a download, from any thread, with a file's name, its bytes so far and its size.
pub(crate) type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Finds a file or a folder, a short name from the catalogue, `org/repo[:quant]` on the hub, or a model of Ollama's or
/// LM Studio's. Only the hub's models can touch the network, and not once their files are on this machine.
pub(crate) fn locate(
    name: impl AsRef<Path>,
    needs: Needs,
    check: Check,
    progress: Progress,
    cancel: &Cancel,
) -> Result<Location> {
    match resolve(name.as_ref())? {
        Name::Local(location) => Ok(location),
        #[cfg(feature = "hub")]
        Name::Hub(model) => Hub::from_environment(cancel).fetch(&model, needs, Some(check), &progress),
        #[cfg(not(feature = "hub"))]
        Name::Hub(model) => {
            let _ = (needs, check, progress, cancel);
            Err(model.cannot_download())
        }
    }
}

/// Where a model lies, if all its files are on this machine. The hub is asked nothing.
pub(crate) fn find_at_hand(name: &Path) -> Option<Location> {
    match resolve(name).ok()? {
        Name::Local(location) => Some(location),
        #[cfg(feature = "hub")]
        Name::Hub(model) => Hub::from_environment(&Cancel::new()).find_cached(&model),
        #[cfg(not(feature = "hub"))]
        Name::Hub(_) => None,
    }
}

/// A model on this machine, or what was made of the headers of one that is not.
pub(crate) enum Found<T> {
    Local(Location),
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "only the hub has such models"))]
    Remote(T),
}

/// Turns a model's headers into what a caller wants to know.
pub(crate) type ReadPreview<'a, T> = &'a (dyn Fn(Preview) -> Result<T> + Sync);

/// As [`locate`], but it downloads no weights, and a folder's tokenizer only if the caller `reads_text`.
pub(crate) fn look<T: Send>(name: &Path, reads_text: bool, read: ReadPreview<T>, cancel: &Cancel) -> Result<Found<T>> {
    match resolve(name)? {
        Name::Local(location) => Ok(Found::Local(location)),
        #[cfg(feature = "hub")]
        Name::Hub(model) => Hub::from_environment(cancel).look(&model, reads_text, read),
        #[cfg(not(feature = "hub"))]
        Name::Hub(model) => {
            let _ = (reads_text, read, cancel);
            Err(model.cannot_download())
        }
    }
}

/// As [`interpret`], with the models that other programs have. A copy in the hub's own cache comes before those.
pub(crate) fn resolve(path: &Path) -> Result<Name> {
    let interpreted = interpret(path);
    if matches!(interpreted, Ok(Name::Local(_))) {
        return interpreted;
    }
    #[cfg(feature = "hub")]
    if let Ok(Name::Hub(model)) = &interpreted
        && Hub::from_environment(&Cancel::new()).find_cached(model).is_some()
    {
        return interpreted;
    }
    let stores = Stores::from_environment();
    let name = path.to_str().unwrap_or_default();
    let names_the_hub = HUB_HOSTS.iter().any(|host| name.starts_with(host));
    let stored = match (stores.in_ollama(name), &interpreted) {
        (Ok(None), Ok(Name::Hub(model))) => stores.in_lm_studio(model),
        (Err(_), Ok(Name::Hub(model))) if names_the_hub => stores.in_lm_studio(model),
        (in_ollama, _) => in_ollama?,
    };
    stored.map_or(interpreted, |location| Ok(Name::Local(location)))
}

#[derive(Debug, PartialEq)]
pub(crate) enum Name {
    Local(Location),
    Hub(HubModel),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HubModel {
    pub owner: String,
    pub name: String,
    /// Picks one of the repository's GGUF files.
    pub quant: Option<String>,
}

impl fmt::Display for HubModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.owner, self.name)?;
        self.quant.as_ref().map_or(Ok(()), |quant| write!(formatter, ":{quant}"))
    }
}

impl HubModel {
    #[cfg(not(feature = "hub"))]
    pub(crate) fn cannot_download(&self) -> Error {
        Error::Download(format!(
            "{self} is not a file or a folder, and this build cannot download: \
             turn on the `hub` feature, or give the path of a copy"
        ))
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        // As Ollama and a browser's address bar write it.
        let address = text.strip_prefix("https://").unwrap_or(text);
        let text = HUB_HOSTS.iter().find_map(|host| address.strip_prefix(host)).unwrap_or(text);
        let (repository, quant) = text.split_once(':').map_or((text, None), |(left, right)| (left, Some(right)));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        };
        let model = Self { owner: owner.into(), name: name.into(), quant: quant.map(Into::into) };
        [owner, name].into_iter().chain(quant).all(is_word).then_some(model)
    }
}

pub(crate) fn interpret(path: &Path) -> Result<Name> {
    let has_extension = |wanted: &str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(wanted));
    let text = path.to_str().unwrap_or_default();
    let catalogue = catalogue();
    match path.metadata() {
        Ok(found) if found.is_dir() => return in_folder(path).map(Name::Local),
        Ok(_) if has_extension("safetensors") => {
            return Ok(Name::Local(Location::Folder(safetensors::folder_of(path)?.into())));
        }
        Ok(_) => return Ok(Name::Local(Location::Gguf(path.into()))),
        // On Windows the colon of `org/repo:quant` makes an invalid name.
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename) => {}
        Err(error) => return Err(Error::io(path, error)),
    }
    let (short_name, quant) = text.split_once(':').map_or((text, None), |(name, quant)| (name, Some(quant)));
    if let Some(model) = catalogue.get(short_name.to_ascii_lowercase().as_str()).and_then(|it| HubModel::parse(it)) {
        return Ok(Name::Hub(HubModel { quant: quant.map(Into::into).or(model.quant), ..model }));
    }
    let advice = match HubModel::parse(text) {
        Some(model) if model.quant.is_some() => return Ok(Name::Hub(model)),
        _ if FILE_EXTENSIONS.into_iter().any(has_extension) => String::new(),
        Some(model) if Path::new(&model.owner).is_dir() => {
            format!(" (the hub was not asked, since {} is a folder here)", model.owner)
        }
        Some(model) => return Ok(Name::Hub(model)),
        None => {
            let names: Vec<_> = catalogue.into_keys().collect();
            format!(
                "; give a path, org/repo on the Hugging Face hub, a name from `emberline list`, or one of {}",
                names.join(", ")
            )
        }
    };
    Err(Error::Download(format!("{}: no such file or folder{advice}", path.display())))
}

/// A folder with no config.json and one GGUF model stands for that model.
fn in_folder(folder: &Path) -> Result<Location> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    files.sort();
    let models = if folder.join("config.json").exists() { Vec::new() } else { choice::gguf_models(&files) };
    match models[..] {
        [] => Ok(Location::Folder(folder.into())),
        [only] => Ok(Location::Gguf(folder.join(only))),
        _ => Err(Error::invalid_model(folder, format!("it holds several models: name one of {}", models.join(", ")))),
    }
}

/// The `org/repo` that a folder of this `name` holds in the hub's cache.
pub(crate) fn repository_of_folder(name: &str) -> Option<String> {
    Some(name.strip_prefix("models--")?.replacen("--", "/", 1))
}

/// Short names, and their repositories.
pub(crate) fn catalogue() -> BTreeMap<&'static str, &'static str> {
    serde_json::from_str(include_str!("../../models/catalogue.json")).expect("the catalogue maps names to names")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(owner: &str, name: &str, quant: Option<&str>) -> Name {
        Name::Hub(HubModel { owner: owner.into(), name: name.into(), quant: quant.map(Into::into) })
    }

    #[test]
    fn what_exists_is_local() {
        let folder = tempfile::tempdir().unwrap();
        let [gguf, shard] = ["no-extension", "model-1.safetensors"].map(|name| folder.path().join(name));
        for file in [&gguf, &shard] {
            std::fs::write(file, "x").unwrap();
        }
        assert_eq!(interpret(&gguf).unwrap(), Name::Local(Location::Gguf(gguf)));
        let index = |shard| {
            let json = serde_json::json!({"weight_map": {"a": shard}}).to_string();
            std::fs::write(folder.path().join(safetensors::INDEX), json).unwrap();
        };
        assert!(interpret(&shard).unwrap_err().to_string().contains("rename this file"));
        index("another.safetensors");
        assert!(interpret(&shard).unwrap_err().to_string().contains("rename this file"));
        index("model-1.safetensors");
        for path in [&shard, folder.path()] {
            assert_eq!(interpret(path).unwrap(), Name::Local(Location::Folder(folder.path().into())));
        }
    }

    #[test]
    fn a_folder_that_holds_one_gguf_model_stands_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let with = |file: &str| {
            std::fs::write(folder.path().join(file), "x").unwrap();
            in_folder(folder.path())
        };
        let first = Location::Gguf(folder.path().join("m-00001-of-00002.gguf"));
        for file in ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-F16.gguf"] {
            assert_eq!(with(file).unwrap(), first);
        }
        assert_eq!(first.bytes(), 2);
        assert!(with("other.gguf").unwrap_err().to_string().contains("m-00001-of-00002.gguf, other.gguf"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_path_need_not_be_utf8() {
        use std::os::unix::ffi::OsStrExt;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9.gguf"));
        assert!(interpret(&path).unwrap_err().to_string().contains("no such file"));
        std::fs::write(&path, "x").unwrap();
        assert_eq!(interpret(&path).unwrap(), Name::Local(Location::Gguf(path)));
    }

    #[test]
    fn short_names_and_repositories_are_on_the_hub() {
        for (name, expected) in [
            (DEFAULT_MODEL, hub("HuggingFaceTB", "SmolLM2-360M-Instruct", None)),
            ("SmolLM2-1.7B", hub("HuggingFaceTB", "SmolLM2-1.7B-Instruct", None)),
            ("qwen3-8b", hub("Qwen", "Qwen3-8B-GGUF", Some("Q4_K_M"))),
            ("qwen3-8b:Q8_0", hub("Qwen", "Qwen3-8B-GGUF", Some("Q8_0"))),
            ("org/model-v0.1", hub("org", "model-v0.1", None)),
            ("org/model:Q4_K_M", hub("org", "model", Some("Q4_K_M"))),
            ("hf.co/org/model:Q8_0", hub("org", "model", Some("Q8_0"))),
            ("https://huggingface.co/org/model", hub("org", "model", None)),
            ("org/model:model.Q4_0.gguf", hub("org", "model", Some("model.Q4_0.gguf"))),
        ] {
            assert_eq!(interpret(Path::new(name)).unwrap(), expected);
        }
        assert!(catalogue().into_keys().all(|name| matches!(interpret(Path::new(name)), Ok(Name::Hub(_)))));
    }

    #[test]
    fn a_mistyped_path_is_not_taken_for_a_repository() {
        // Tests run in the crate's root, where `models` is a folder.
        for name in
            ["org/typo.gguf", "models/typo", "./typo", "../typo", "/typo", "~/typo", "a/b/c", "a/b/", "a/..", ""]
        {
            assert!(interpret(Path::new(name)).unwrap_err().to_string().contains("no such file"), "{name}");
        }
        assert!(interpret(Path::new("smollm2")).unwrap_err().to_string().contains("smollm2-135m"));
    }
}
