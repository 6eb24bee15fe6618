//! Gives a folder's tensors the names that published checkpoints have, however transformers saved them.

use super::MAX_EXPERTS;
use super::families::{Family, Role};
use crate::format::block::GROUP;
use crate::format::tensor::{Tensor, Tensors};

pub(super) fn as_published(tensors: Tensors, family: &Family, layers: usize) -> Tensors {
    let mut tensors = with_full_names(out_of_multimodal_model(tensors), family);
    for layer in 0..layers {
        split_experts(&mut tensors, family, layer);
    }
    tensors
}

/// A multimodal model keeps its language model one level down.
fn out_of_multimodal_model(tensors: Tensors) -> Tensors {
    let lifted = |name: String| match (name.strip_prefix("model.language_model."), name.strip_prefix("language_model."))
    {
        (Some(rest), _) => format!("model.{rest}"),
        (_, Some(rest)) => rest.into(),
        (None, None) => name,
    };
    tensors.into_iter().map(|(name, tensor)| (lifted(name), tensor)).collect()
}

/// A model that was saved without its output head, as some of OPT's were, lacks the first part of each name. Transformers 5
/// may also save that part as `model` where published files have another word.
fn with_full_names(tensors: Tensors, family: &Family) -> Tensors {
    let embedding = family.name(Role::Embedding, 0).unwrap_or_default();
    match embedding.split_once('.') {
        Some((prefix, rest)) if tensors.contains_key(rest) => {
            let full = |name: String| if name.starts_with("lm_head.") { name } else { format!("{prefix}.{name}") };
            tensors.into_iter().map(|(name, tensor)| (full(name), tensor)).collect()
        }
        Some((prefix, _)) => {
            let published =
                |name: String| name.strip_prefix("model.").map_or(name.clone(), |it| format!("{prefix}.{it}"));
            tensors.into_iter().map(|(name, tensor)| (published(name), tensor)).collect()
        }
        None => tensors,
    }
}

/// Transformers 5 keeps a layer's experts in two tensors, and may save them so. `None` if this layer's are not.
fn split_experts(tensors: &mut Tensors, family: &Family, layer: usize) -> Option<()> {
    let router_name = family.name(Role::Router, layer).filter(|_| family.has(Role::ExpertUp))?;
    let fused = |name| format!("model.layers.{layer}.mlp.{name}");
    for (name, roles) in
        [("experts.gate_up_proj", &[Role::ExpertGate, Role::ExpertUp][..]), ("experts.down_proj", &[Role::ExpertDown])]
    {
        let all = tensors.get(&fused(name))?.clone();
        let [experts @ 1..=MAX_EXPERTS, rows @ (1..), columns @ (1..)] = all.shape[..] else { return None };
        // No other sizes run, and tiny experts would take far more memory as entries than as bytes of the file.
        if !rows.is_multiple_of(GROUP * roles.len()) || !columns.is_multiple_of(GROUP) {
            return None;
        }
        let rows = rows / roles.len();
        let bytes = rows * all.format.as_ref().ok()?.file_bytes(columns);
        for index in 0..experts * roles.len() {
            let name = family.name(roles[index % roles.len()], layer)?.replace('@', &(index / roles.len()).to_string());
            let own = Tensor { shape: vec![rows, columns], offset: all.offset + index * bytes, ..all.clone() };
            tensors.insert(name, own);
        }
        tensors.remove(&fused(name));
    }
    let router = tensors.remove(&fused("gate.weight"))?;
    tensors.insert(router_name, router);
    Some(())
}
