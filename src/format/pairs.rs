//! The draft models that the catalogue pairs with its larger ones.

use std::collections::BTreeMap;
use std::path::Path;

use super::locate::{HubModel, Name, catalogue, interpret, repository_of_folder};

/// The short names of models, and of their drafters.
fn pairs() -> BTreeMap<&'static str, &'static str> {
    serde_json::from_str(include_str!("../../models/drafters.json")).expect("the pairs map names to names")
}

/// The short name of the drafter for a model of this `name`, or at this path in the hub's cache, in any quant.
pub(crate) fn paired_drafter(name: &Path) -> Option<&'static str> {
    let id = |model: HubModel| format!("{}/{}", model.owner, model.name);
    let repository = match interpret(name) {
        Ok(Name::Hub(model)) => id(model),
        _ => name.iter().rev().find_map(|part| repository_of_folder(part.to_str()?))?,
    };
    let catalogue = catalogue();
    let is_this =
        |model: &str| HubModel::parse(catalogue[model]).is_some_and(|it| id(it).eq_ignore_ascii_case(&repository));
    pairs().into_iter().find(|(model, _)| is_this(model)).map(|(_, drafter)| drafter)
}

#[test]
fn a_model_has_its_drafter_by_any_of_its_names() {
    for (model, drafter) in pairs() {
        assert!(catalogue().contains_key(drafter));
        assert_eq!(paired_drafter(model.as_ref()), Some(drafter));
    }
    for name in ["qwen/qwen3-32b-gguf:Q8_0", "/cache/models--Qwen--Qwen3-32B-GGUF/snapshots/1/m.gguf"] {
        assert_eq!(paired_drafter(name.as_ref()), Some("qwen3-0.6b"));
    }
    assert_eq!(["qwen3-0.6b", "a/b", "m.gguf"].map(|name| paired_drafter(name.as_ref())), [None; 3]);
}
