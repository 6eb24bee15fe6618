//! Qwen2 and Qwen3.

use super::blocks::{self, RMS_EPSILON};
use super::family::{Family, GgufLayer};
use super::llama::LLAMA;
use super::names::{FOLDER_HEAD_NORMS, FOLDER_LLAMA, GGUF_COMMON, GGUF_GATED, GGUF_HEAD_NORMS, GGUF_SEQUENTIAL};
use super::role::Role;
use crate::Result;
use crate::model::config_json::ConfigJson;
use crate::model::{Ffn, LayerSpec};

pub(super) const QWEN2: Family = Family {
    architecture: "qwen2",
    pairs_halves: true,
    tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED],
    json_layers,
    gguf_ffn: GgufLayer::dense_only,
    ..LLAMA
};
pub(super) const QWEN3: Family =
    Family { architecture: "qwen3", tensors: &[GGUF_COMMON, GGUF_SEQUENTIAL, GGUF_GATED, GGUF_HEAD_NORMS], ..QWEN2 };

pub(super) const QWEN2_FOLDER: Family = QWEN2.in_folder(&[FOLDER_LLAMA]);
pub(super) const QWEN3_FOLDER: Family = QWEN3.in_folder(&[FOLDER_LLAMA, FOLDER_HEAD_NORMS]);

fn json_layers(json: &ConfigJson, family: &Family) -> Result<Vec<LayerSpec>> {
    let is_qwen3 = family.has(Role::QueryNorm);
    let ffn = Ffn::Dense(blocks::gated(json, family, "intermediate_size")?);
    let mut layers = blocks::llama_layers(json, family, ffn, is_qwen3.then_some(128), RMS_EPSILON)?;
    if json.required("use_sliding_window", Some(false))? {
        let first_layer: usize = json.required("max_window_layers", Some(28))?;
        blocks::add_windows(json, &mut layers, |index| index >= first_layer)?;
    }
    Ok(layers)
}
