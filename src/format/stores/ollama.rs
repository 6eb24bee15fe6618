//! Ollama's store: a manifest at `HOST/NAMESPACE/MODEL/TAG` names the blobs of each model.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::format::choice::files_under;
use crate::format::json;
use crate::{Error, Result};

/// The folders of manifests, the newer first. Each has its own name for Ollama's registry.
const LAYOUTS: [(&str, &str); 2] = [("manifests-v2", "ollama.com"), ("manifests", "registry.ollama.ai")];
const DEFAULT_NAMESPACE: &str = "library";
const DEFAULT_TAG: &str = "latest";
const WEIGHTS: &str = "application/vnd.ollama.image.model";
const ADAPTER: &str = "application/vnd.ollama.image.adapter";
const MOST_MANIFEST_BYTES: usize = 4 << 20;

/// It has layers, or else lists a manifest for each form that the model comes in.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    layers: Vec<Entry>,
    manifests: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    media_type: String,
    digest: String,
    format: String,
}

impl Entry {
    /// `None` for a digest that could name another file.
    fn blob(&self, store: &Path) -> Option<PathBuf> {
        let hex = self.digest.strip_prefix("sha256:").filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        Some(store.join("blobs").join(format!("sha256-{hex}")))
    }
}

/// Each model's name as `ollama list` prints it, with its manifest.
fn manifests(store: &Path) -> Vec<(String, PathBuf)> {
    let mut found = Vec::new();
    for (layout, registry) in LAYOUTS {
        for file in files_under(&store.join(layout)) {
            let name = match file.split('/').collect::<Vec<_>>()[..] {
                [host, DEFAULT_NAMESPACE, model, tag] if host == registry => format!("{model}:{tag}"),
                [host, namespace, model, tag] if host == registry => format!("{namespace}/{model}:{tag}"),
                [host, namespace, model, tag] => format!("{host}/{namespace}/{model}:{tag}"),
                _ => continue,
            };
            found.push((name, store.join(layout).join(file)));
        }
    }
    found
}

pub(super) fn names(store: &Path) -> Vec<String> {
    manifests(store).into_iter().map(|(name, _)| name).collect()
}

/// The GGUF file of the model with this name, in any case. It fails if Ollama has the model and it cannot run here.
pub(super) fn find(store: &Path, name: &str) -> Result<Option<PathBuf>> {
    let tagged = if name.contains(':') { name.into() } else { format!("{name}:{DEFAULT_TAG}") };
    let Some((_, path)) = manifests(store).into_iter().find(|(own, _)| own.eq_ignore_ascii_case(&tagged)) else {
        return Ok(None);
    };
    let mut manifest: Manifest = json::read(&path, MOST_MANIFEST_BYTES)?;
    if let Some(listed) = manifest.manifests.iter().find(|it| it.format == "gguf").and_then(|it| it.blob(store)) {
        manifest = json::read(&listed, MOST_MANIFEST_BYTES)?;
    }
    let refuse =
        |what: &str| Err(Error::Unsupported(format!("Ollama's {tagged} {what}: use a GGUF file from the hub")));
    if manifest.layers.iter().any(|layer| layer.media_type == ADAPTER) {
        return refuse("has an adapter, which Emberline cannot apply");
    }
    let weights: Vec<_> = manifest.layers.iter().filter(|layer| layer.media_type == WEIGHTS).collect();
    match weights[..] {
        [layer] => match layer.blob(store).filter(|blob| blob.is_file()) {
            Some(blob) => Ok(Some(blob)),
            None => Err(Error::invalid_model(&path, format!("its weights are missing: run `ollama pull {tagged}`"))),
        },
        _ => refuse("is not one GGUF file"),
    }
}
