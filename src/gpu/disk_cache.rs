//! Small files that save time at the next launch. Losing one, or failing to write it, does no harm.

use std::path::PathBuf;

use crate::format::replacement::replace;

/// The environment variable that names a folder to use instead of the system's usual one for caches.
const FOLDER_VARIABLE: &str = "EMBERLINE_CACHE";

pub(crate) struct CacheFile(Option<PathBuf>);

impl CacheFile {
    pub(crate) fn new(name: &str) -> Self {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from);
        let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '.', "-");
        Self(folder.or_else(|| Some(dirs::cache_dir()?.join("emberline"))).map(|folder| folder.join(name)))
    }

    #[cfg(test)]
    pub(crate) fn at(path: PathBuf) -> Self {
        Self(Some(path))
    }

    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        std::fs::read(self.0.as_ref()?).ok()
    }

    /// Replaces the file atomically: another process sees the old file or the new one, never a part.
    pub(crate) fn write(&self, bytes: &[u8]) {
        let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?))) else { return };
        if let Err(error) = std::fs::create_dir_all(folder).and_then(|()| replace(path, bytes)) {
            log::warn!("{} cannot be written: {error}", path.display());
        }
    }
}
