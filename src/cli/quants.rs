//! The plans of all the quants in a repository, side by side.

use std::path::Path;

use indicatif::HumanBytes;
use serde::Serialize;

use super::loading::LoadFlags;
use super::{Failure, Outcome, output};
use crate::model::Weights;
use crate::plan::Summary;

#[derive(Serialize)]
pub(super) struct Quant {
    file: String,
    /// It has a size unless its header was refused, and either a plan or an error.
    bytes: Option<u64>,
    plan: Option<Summary>,
    error: Option<String>,
    /// Whether a run of the repository would download this one, and plan it as its header does.
    #[serde(skip)]
    is_usual: bool,
}

/// The plan of the quant that a run would download, which spares reading its header again.
pub(super) fn usual_plan(quants: &[Quant]) -> Option<Summary> {
    quants.iter().find(|quant| quant.is_usual)?.plan.clone()
}

/// Fails with the smallest one's reason if none has a plan.
pub(super) fn check_any_fits(quants: &[Quant]) -> Outcome {
    match quants {
        [Quant { file, error: Some(error), .. }, ..] if quants.iter().all(|quant| quant.plan.is_none()) => {
            Err(Failure::Other(format!("{file}: {error}")))
        }
        _ => Ok(()),
    }
}

/// From the smallest up. There are none unless `name` is a repository of several, names no quant, and the hub answers.
#[cfg(feature = "hub")]
pub(super) fn plan_each(
    name: &Path,
    load: &LoadFlags,
    plan: &dyn Fn(&Weights) -> crate::Result<Summary>,
) -> Vec<Quant> {
    use crate::format::hub::Hub;
    use crate::format::locate::{Location, Name, interpret, resolve};

    let hub = Hub::from_environment(&crate::Cancel::new());
    let Ok(Name::Hub(model)) = interpret(name) else { return Vec::new() };
    if model.quant.is_some() {
        return Vec::new();
    }
    let cached = hub.find_cached(&model);
    if matches!(cached, Some(Location::Folder(_))) {
        return Vec::new();
    }
    let found = hub.look_at_quants(&model, &|preview| Weights::preview(&preview, load.quant)).unwrap_or_default();
    if found.len() < 2 {
        return Vec::new();
    }
    let mut quants = Vec::new();
    let is_local = cached.is_some() || matches!(resolve(name), Ok(Name::Local(_)));
    for quant in found {
        let (file, weights) = (quant.file, quant.read);
        // A prepared file's plan follows from its tensors too.
        let is_usual = quant.is_usual
            && !is_local
            && weights.as_ref().is_ok_and(|weights| weights.sketches.is_none() && weights.counted_tokens.is_none());
        let bytes = weights.as_ref().ok().map(|weights| weights.contents.type_bytes.values().sum());
        let plan = weights.and_then(|weights| plan(&weights));
        quants.push(Quant {
            file,
            bytes,
            error: plan.as_ref().err().map(ToString::to_string),
            plan: plan.ok(),
            is_usual,
        });
    }
    quants.sort_by_key(|quant| quant.bytes.unwrap_or(u64::MAX));
    quants
}

#[cfg(not(feature = "hub"))]
pub(super) fn plan_each(_: &Path, _: &LoadFlags, _: &dyn Fn(&Weights) -> crate::Result<Summary>) -> Vec<Quant> {
    Vec::new()
}

pub(super) fn print(quants: &[Quant]) -> Outcome {
    let size =
        |bytes: Option<u64>| bytes.filter(|&bytes| bytes > 0).map_or("-".into(), |bytes| HumanBytes(bytes).to_string());
    let mut rows = vec![["FILE", "SIZE", "VRAM", "RAM", "DISK", "SPEED"].map(String::from).to_vec()];
    for Quant { file, bytes, plan, error, .. } in quants {
        let tiers = plan.as_ref().map_or([0; 3], |plan| [plan.vram_bytes, plan.host_bytes, plan.disk_bytes]);
        let speed = plan.as_ref().and_then(|plan| plan.expected_tokens_per_second).map(output::speed);
        let mut row = vec![file.clone(), size(*bytes)];
        row.extend(tiers.map(Some).map(size));
        row.push(speed.or_else(|| error.clone()).unwrap_or_else(|| "-".into()));
        rows.push(row);
    }
    output::print_columns(&rows)
}
