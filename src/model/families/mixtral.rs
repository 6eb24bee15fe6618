//! Mixtral and TurboSparse, as transformers saves them.

use super::blocks;
use super::family::Family;
use super::llama::LLAMA;
use super::names::FOLDER_LLAMA;
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Activation, Ffn, LayerSpec};

pub(super) const FOLDER_MIXTRAL: Names = &[
    (Role::Router, "model.layers.#.block_sparse_moe.gate.weight"),
    (Role::ExpertGate, "model.layers.#.block_sparse_moe.experts.@.w1.weight"),
    (Role::ExpertUp, "model.layers.#.block_sparse_moe.experts.@.w3.weight"),
    (Role::ExpertDown, "model.layers.#.block_sparse_moe.experts.@.w2.weight"),
];

pub(super) const MIXTRAL_FOLDER: Family =
    Family { architecture: "mixtral", rope_base: 1e6, related_classes: &["mixtral"], json_layers, ..LLAMA }
        .in_folder(&[FOLDER_LLAMA, FOLDER_MIXTRAL]);

/// Every neuron of a routed expert runs, so the predictors inside the experts go unused.
pub(super) const TURBO_SPARSE_FOLDER: Family = Family {
    architecture: "turbosparsemixtral",
    activation: Activation::ReluOnBoth,
    redundant: &[".predictor.fc1.weight", ".predictor.fc2.weight"],
    ..MIXTRAL_FOLDER
};

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = blocks::moe(json, blocks::gated(json, family, "intermediate_size")?, true)?;
    let mut layers = blocks::llama_layers(json, family, Ffn::Moe(moe), None, 1e-5)?;
    if json.values.contains_key("sliding_window") {
        blocks::add_windows(json, &mut layers, |_| true)?;
    }
    Ok(layers)
}
