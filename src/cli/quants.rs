//! The plans of all the quants in a repository, side by side.

use std::path::Path;

use indicatif::HumanBytes;
use serde::Serialize;

use super::loading::LoadFlags;
use super::{Outcome, output};
use crate::plan::Summary;

#[derive(Serialize)]
pub(super) struct Quant {
    file: String,
    /// It has a size unless its header was refused, and either a plan or an error.
    bytes: Option<u64>,
    plan: Option<Summary>,
    error: Option<String>,
}

/// From the smallest up. There are none unless `name` is a repository of several, names no quant, and the hub answers.
#[cfg(feature = "hub")]
pub(super) fn plan_each(name: &Path, load: &LoadFlags) -> Vec<Quant> {
    use crate::engine::Engine;
    use crate::format::hub::Hub;
    use crate::format::locate::{Location, Name, interpret};
    use crate::model::Weights;

    let hub = Hub::from_environment(&crate::Cancel::new());
    let Ok(Name::Hub(model)) = interpret(name) else { return Vec::new() };
    if model.quant.is_some() || matches!(hub.find_cached(&model), Some(Location::Folder(_))) {
        return Vec::new();
    }
    let found = hub.look_at_quants(&model, &|preview| Weights::preview(&preview, load.quant)).unwrap_or_default();
    if found.len() < 2 {
        return Vec::new();
    }
    let mut quants = Vec::new();
    for (file, weights) in found {
        let bytes = weights.as_ref().ok().map(|weights| weights.contents.type_bytes.values().sum());
        let plan = weights.and_then(|weights| Engine::plan(&weights, &load.options(load.context(&weights.config))));
        quants.push(Quant { file, bytes, error: plan.as_ref().err().map(ToString::to_string), plan: plan.ok() });
    }
    quants.sort_by_key(|quant| quant.bytes.unwrap_or(u64::MAX));
    quants
}

#[cfg(not(feature = "hub"))]
pub(super) fn plan_each(_: &Path, _: &LoadFlags) -> Vec<Quant> {
    Vec::new()
}

pub(super) fn print(quants: &[Quant]) -> Outcome {
    let size =
        |bytes: Option<u64>| bytes.filter(|&bytes| bytes > 0).map_or("-".into(), |bytes| HumanBytes(bytes).to_string());
    let mut rows = vec![["FILE", "SIZE", "VRAM", "RAM", "DISK", "SPEED"].map(String::from).to_vec()];
    for Quant { file, bytes, plan, error } in quants {
        let tiers = plan.as_ref().map_or([0; 3], |plan| [plan.vram_bytes, plan.host_bytes, plan.disk_bytes]);
        let speed = plan.as_ref().and_then(|plan| plan.expected_tokens_per_second).map(output::speed);
        let mut row = vec![file.clone(), size(*bytes)];
        row.extend(tiers.map(Some).map(size));
        row.push(speed.or_else(|| error.clone()).unwrap_or_else(|| "-".into()));
        rows.push(row);
    }
    output::print_columns(&rows)
}
