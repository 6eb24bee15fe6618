//! The models on this machine: in the hub's cache, and in the stores of Ollama and LM Studio. The hub is asked nothing.

use serde::Serialize;

use super::locate::{HubModel, Location, Name, catalogue, resolve};
use super::stores::Stores;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Source {
    HuggingFace,
    Ollama,
    LmStudio,
}

pub(crate) struct LocalModel {
    /// The shortest name that finds it.
    pub name: String,
    pub source: Source,
    pub location: Location,
}

pub(crate) fn models() -> Vec<LocalModel> {
    let mut found: Vec<LocalModel> = Vec::new();
    let mut add = |name, source, location: Option<Location>| {
        let Some(location) = location else { return };
        // Ollama's tags of one blob are each a model to its users. Elsewhere a file has one name.
        if source == Source::Ollama || found.iter().all(|known| known.location != location) {
            found.push(LocalModel { name, source, location });
        }
    };
    let short = || catalogue().into_iter().filter_map(|(name, model)| Some((name.to_owned(), HubModel::parse(model)?)));
    let named = |model: HubModel| (model.to_string(), model);
    #[cfg(feature = "hub")]
    {
        let hub = super::hub::Hub::from_environment(&crate::Cancel::new());
        for (name, model) in short().chain(hub.cached_models().map(named)) {
            add(name, Source::HuggingFace, hub.find_cached(&model));
        }
    }
    let stores = Stores::from_environment();
    for (name, location) in stores.ollama_models() {
        add(name, Source::Ollama, Some(location));
    }
    for (name, model) in stores.lm_studio_models().into_iter().map(named).chain(short()) {
        // Another store's model may have the first claim to the name.
        let is_its_name =
            |location: &Location| resolve(name.as_ref()).is_ok_and(|it| it == Name::Local(location.clone()));
        let location = stores.in_lm_studio(&model).filter(is_its_name);
        add(name, Source::LmStudio, location);
    }
    found
}
