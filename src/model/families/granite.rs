//! Granite, dense or with experts. It is Llama with scales on the embedding, each block's output, the scores and the logits.

use super::blocks::{self, RMS_EPSILON};
use super::family::Family;
use super::llama::LLAMA;
use super::names::FOLDER_LLAMA;
use super::role::{Names, Role};
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::gguf_keys::Keys;
use crate::model::{Config, Ffn, LayerSpec};

const FOLDER_EXPERTS: Names = &[
    (Role::Router, "model.layers.#.block_sparse_moe.router.layer.weight"),
    (Role::Router, "model.layers.#.block_sparse_moe.router.weight"),
    (Role::ExpertGateUp, "model.layers.#.block_sparse_moe.input_linear.weight"),
    (Role::ExpertGateUp, "model.layers.#.block_sparse_moe.experts.gate_up_proj"),
    (Role::ExpertDown, "model.layers.#.block_sparse_moe.output_linear.weight"),
    (Role::ExpertDown, "model.layers.#.block_sparse_moe.experts.down_proj"),
];

pub(super) const GRANITE: Family = Family {
    architecture: "granite",
    own_keys: &[
        "embedding_multiplier",
        "residual_multiplier",
        "attention_multiplier",
        "logits_scaling",
        "embedding_scale",
        "residual_scale",
        "attention.scale",
        "logit_scale",
    ],
    json_config,
    gguf_config,
    ..LLAMA
};
pub(super) const GRANITE_MOE: Family = Family { architecture: "granitemoe", json_layers: moe_layers, ..GRANITE };

pub(super) const GRANITE_FOLDER: Family = GRANITE.in_folder(&[FOLDER_LLAMA]);
pub(super) const GRANITE_MOE_FOLDER: Family = GRANITE_MOE.in_folder(&[FOLDER_LLAMA, FOLDER_EXPERTS]);

struct Scales {
    embedding: f32,
    block_output: f32,
    /// `None` leaves attention its usual scale.
    scores: Option<f32>,
    logit_divisor: f32,
}

impl Scales {
    /// No block's output is scaled. The residual stream is instead divided by that scale throughout, which its norms
    /// notice only through their epsilon.
    fn apply(self, config: &mut Config) {
        config.scalars.embedding_scale = self.embedding / self.block_output;
        config.scalars.logit_scale = self.logit_divisor.recip();
        for norm in config.layers.iter_mut().map(|layer| &mut layer.norm).chain([&mut config.output_norm]) {
            norm.epsilon /= self.block_output * self.block_output;
        }
        for (_, attention) in blocks::attention_layers(&mut config.layers) {
            attention.score_scale = self.scores.unwrap_or(attention.score_scale);
        }
    }
}

fn moe_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let moe = blocks::moe(json, blocks::gated(json, family, "intermediate_size")?, true)?;
    blocks::llama_layers(json, family, Ffn::Moe(moe), None, RMS_EPSILON)
}

fn json_config(json: &ConfigJson, config: &mut Config) -> Result<()> {
    let scales = Scales {
        embedding: json.factor("embedding_multiplier")?,
        block_output: json.factor("residual_multiplier")?,
        scores: Some(json.factor("attention_multiplier")?),
        logit_divisor: json.factor("logits_scaling")?,
    };
    scales.apply(config);
    Ok(())
}

fn gguf_config(keys: &Keys, config: &mut Config) -> Result<()> {
    let scales = Scales {
        embedding: keys.factor("embedding_scale")?.unwrap_or(1.0),
        block_output: keys.factor("residual_scale")?.unwrap_or(1.0),
        scores: keys.factor("attention.scale")?,
        logit_divisor: keys.factor("logit_scale")?.unwrap_or(1.0),
    };
    scales.apply(config);
    // In this family alone, the key says whether there is any RoPE.
    let has_rope = keys.boolean("rope.scaling.finetuned")?.unwrap_or(true);
    for (_, attention) in blocks::attention_layers(&mut config.layers) {
        attention.has_rope = has_rope;
    }
    Ok(())
}
