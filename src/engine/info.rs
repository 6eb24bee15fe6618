//! The facts of a model, and the catalogue of short names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::locate;
use crate::model::Weights;
use crate::text::TextModel;

/// What a model is, and what it can do here. [`ModelBuilder::info`](crate::ModelBuilder::info) makes one without
/// downloading any weights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The architecture, such as `"llama"`.
    pub family: String,
    /// The values in all its tensors.
    pub parameters: u64,
    /// The bytes that those take in its files.
    pub bytes: u64,
    /// Those bytes by tensor type, such as `"Q4_K"`.
    pub types: BTreeMap<String, u64>,
    /// How many layers it has.
    pub layers: usize,
    /// The experts in a layer, or 0 if it is no mixture.
    pub experts: usize,
    /// The tokens that it was trained to attend over.
    pub trained_context: usize,
    /// Whether it has a chat template.
    pub chat: bool,
    /// Whether its template teaches it to call tools. Any other model that can chat is shown a built-in form.
    pub tools: bool,
    /// Whether its reasoning is told apart from its answer.
    pub reasoning: bool,
    /// Whether its files hold an MTP head that can guess tokens ahead for it.
    pub mtp: bool,
}

impl ModelInfo {
    pub(crate) fn new(Weights { config, contents, mtp, .. }: &Weights, text: &TextModel) -> Self {
        Self {
            family: contents.family.into(),
            parameters: contents.parameters,
            bytes: contents.type_bytes.values().sum(),
            types: contents.type_bytes.clone(),
            layers: config.layers.len(),
            experts: config.moe_layers().next().map_or(0, |moe| moe.experts),
            trained_context: config.max_context,
            chat: text.template.is_some(),
            tools: text.template.as_ref().is_some_and(|template| template.teaches_calls()),
            reasoning: text.template.as_ref().is_some_and(|template| template.marks_reasoning()),
            mtp: matches!(mtp, Some(Ok(_))),
        }
    }
}

/// The short names that [`Model::builder`](crate::Model::builder) knows, in order, each with its model on the hub.
pub fn catalogue() -> Vec<(&'static str, &'static str)> {
    locate::catalogue().into_iter().collect()
}
