//! Variations on the tiny models of tests/families.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::*;
use crate::format::mutation::mutants;
use crate::model::Activation;

pub(super) fn fixture(name: &str, file: &str) -> Vec<u8> {
    fs::read(Path::new("tests/families").join(name).join(file)).unwrap()
}

pub(super) fn open_folder(config: &[u8], tensors: &[u8]) -> Result<Weights> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    fs::write(folder.path().join("model.safetensors"), tensors).unwrap();
    Weights::open(&Location::Folder(folder.path().into()), Quantisation::None)
}

/// With some keys of config.json replaced, and those that are `absent` removed.
pub(super) fn open_changed(name: &str, changes: Value, absent: &[&str]) -> Result<Weights> {
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(&fixture(name, "config.json")).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    config.retain(|key, _| !absent.contains(&key.as_str()));
    open_folder(&serde_json::to_vec(&config).unwrap(), &fixture(name, "model.safetensors"))
}

#[test]
fn windows_are_those_that_transformers_would_use() {
    for (name, changes, absent, expected) in [
        ("qwen2", json!({}), "layer_types", [None, Some(21)]),
        ("qwen2", json!({ "layer_types": ["sliding_attention", "full_attention"] }), "", [Some(21), None]),
        // As every published Qwen2.5 has it: a window that is named, and not used.
        ("qwen2", json!({ "use_sliding_window": false }), "layer_types", [None; 2]),
        ("mistral", json!({ "sliding_window": null }), "", [None; 2]),
        ("mistral", json!({}), "sliding_window", [Some(4096); 2]),
        ("llama2", json!({ "sliding_window": 5 }), "", [None; 2]),
    ] {
        let config = open_changed(name, changes, &[absent]).unwrap().config;
        assert_eq!([0, 1].map(|layer| config.layers[layer].attention().unwrap().window), expected, "{name}");
    }
    let written = crate::model::testing::RandomModel::default().writer().integer("llama.attention.sliding_window", 9);
    assert_eq!(open(&written).unwrap().config.layers[1].attention().unwrap().window, Some(9));
}

#[test]
fn values_that_share_the_keys_matrix_take_its_bias_in_the_stored_order() {
    let file = fixture("gemma4", "model.safetensors");
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    let ramp: Vec<f32> = (0..4096u16).map(f32::from).collect();
    for (name, matrix) in tensors.clone() {
        if name.contains("self_attn") && name.ends_with("_proj.weight") {
            let (rows, dtype) = (matrix.shape()[0], safetensors::Dtype::F32);
            let bias = safetensors::tensor::TensorView::new(dtype, vec![rows], bytemuck::cast_slice(&ramp[..rows]));
            tensors.push((name.replace(".weight", ".bias"), bias.unwrap()));
        }
    }
    let mut config: Value = serde_json::from_slice(&fixture("gemma4", "config.json")).unwrap();
    assert_eq!(config["attention_k_eq_v"], true);
    config["attention_bias"] = true.into();
    let weights = open_folder(&serde_json::to_vec(&config).unwrap(), &safetensors::serialize(tensors, None).unwrap());
    let weights = weights.unwrap();
    for (layer, spec) in weights.layers.iter().zip(&weights.config.layers) {
        let attention = spec.attention().unwrap();
        let values = &ramp[..attention.kv_heads * attention.head_size];
        assert!(layer.vectors.qkv_bias.as_ref().unwrap().ends_with(values));
    }
}

/// Opens a family's folder with `changes` to its config.json, and without the tensors whose names have this `ending`.
fn open_without(name: &str, ending: &str, changes: Value) -> Result<Weights> {
    let file = fixture(name, "model.safetensors");
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    let count = tensors.len();
    tensors.retain(|(name, _)| !name.ends_with(ending));
    assert!(tensors.len() < count, "{name} has no {ending}");
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(&fixture(name, "config.json")).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    open_folder(&serde_json::to_vec(&config).unwrap(), &safetensors::serialize(tensors, None).unwrap())
}

#[test]
fn a_gemma_4_folder_that_lacks_a_layers_scalar_or_values_is_refused() {
    assert_refused(open_without("gemma4", "layers.1.layer_scalar", json!({})), "model.layers.1.layer_scalar");

    let layers = open_changed("gemma4-e", json!({}), &[]).unwrap().config.layers;
    let full = layers.iter().position(|layer| layer.attention().unwrap().window.is_none()).unwrap();
    let values = format!("layers.{full}.self_attn.v_proj.weight");
    assert_refused(open_without("gemma4-e", &values, json!({})), &values);
}

#[test]
fn a_nemotron_folder_may_lack_its_convolutions_biases_only_if_its_config_says_so() {
    let open = |changes| open_without("nemotron-h-moe", "conv1d.bias", changes);
    assert_refused(open(json!({})), "mixer.conv1d.bias");
    open(json!({ "use_conv_bias": false })).unwrap();
    open(json!({ "mamba_conv_bias": false })).unwrap();
}

/// Nemotron's published folders have it.
#[test]
fn a_config_with_pythons_infinity_is_read() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::write(folder.path().join(file), fixture("nemotron-h-moe", file)).unwrap();
    }
    let config = String::from_utf8(fixture("nemotron-h-moe", "config.json")).unwrap();
    let config = config.replacen('{', r#"{"mamba_dt_limit": [0.0, Infinity],"#, 1);
    fs::write(folder.path().join("config.json"), config).unwrap();
    let location = Location::Folder(folder.path().into());
    Weights::open(&location, Quantisation::None).unwrap();
    crate::text::TextModel::open(&location).unwrap();
    let clamped = open_changed("nemotron-h-moe", json!({ "mamba_dt_limit": [0.5, 0.8] }), &[]);
    assert_refused(clamped, "a clamped time step (mamba_dt_limit)");
}

#[test]
fn yarn_lengthens_the_context_whatever_the_config_says() {
    let weights = open_changed("qwen2", json!({ "max_position_embeddings": 32 }), &[]).unwrap();
    assert_eq!(weights.config.max_context, 128);
}

#[test]
fn older_falcon_configs_are_read() {
    let absent = ["activation", "ffn_hidden_size", "tie_word_embeddings", "rope_parameters"];
    // Transformers saves a `num_kv_heads` that a model with `multi_query` does not have.
    let weights = open_changed("falcon-7b", json!({ "hidden_act": "relu", "num_kv_heads": 3 }), &absent).unwrap();
    let it = weights.config.layers[0];
    assert_eq!(
        (it.ffn.activation().unwrap(), it.attention().unwrap().kv_heads, it.ffn.dense_size()),
        (Activation::Relu, 1, 384)
    );
}

#[test]
fn falcons_first_configs_are_read() {
    for (name, model_type) in [("falcon-7b", "RefinedWebModel"), ("falcon-40b", "RefinedWeb")] {
        let shape = |Weights { config: it, .. }| {
            (
                it.hidden_size,
                it.layers.len(),
                it.layers[0].attention().unwrap().heads,
                it.layers[0].attention().unwrap().kv_heads,
            )
        };
        let (width, layers, heads, kv_heads) = shape(open_changed(name, json!({}), &[]).unwrap());
        let old = json!({
            "model_type": model_type, "n_embed": width, "n_layer": layers, "n_head": heads, "n_head_kv": kv_heads,
        });
        let absent =
            ["hidden_size", "num_hidden_layers", "num_attention_heads", "num_kv_heads", "new_decoder_architecture"];
        assert_eq!(shape(open_changed(name, old, &absent).unwrap()), (width, layers, heads, kv_heads));
    }
}

#[test]
fn experts_open_from_the_two_tensors_that_transformers_5_keeps() {
    for (name, block, parts) in [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3-moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ] {
        let (config, bytes) = (fixture(name, "config.json"), fixture(name, "model.safetensors"));
        let (published, tensors) = (open_folder(&config, &bytes).unwrap(), SafeTensors::deserialize(&bytes).unwrap());
        let experts = published.config.layers[0].ffn.moe().unwrap().experts;
        let mut fused = Vec::new();
        for layer in 0..published.layers.len() {
            for (whole, parts) in [("gate_up_proj", &parts[..2]), ("down_proj", &parts[2..])] {
                let name = |expert, part| format!("model.layers.{layer}.{block}.experts.{expert}.{part}.weight");
                let names = (0..experts).flat_map(|expert| parts.iter().map(move |part| name(expert, part)));
                let views: Vec<_> = names.map(|name| tensors.tensor(&name).unwrap()).collect();
                let shape = vec![experts, parts.len() * views[0].shape()[0], views[0].shape()[1]];
                let data: Vec<u8> = views.iter().flat_map(|view| view.data()).copied().collect();
                fused.push((format!("model.layers.{layer}.mlp.experts.{whole}"), views[0].dtype(), shape, data));
            }
        }
        let fused = fused.iter().map(|(name, dtype, shape, data)| {
            (name.clone(), safetensors::tensor::TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        let others = tensors.iter().filter(|it| !it.0.contains("experts")).map(|it| (it.0.replace(block, "mlp"), it.1));
        let fused = open_folder(&config, &safetensors::serialize(others.chain(fused), None).unwrap()).unwrap();
        let rows = |weights: &Weights| -> Vec<_> {
            let experts = weights.layers.iter().flat_map(|layer| layer.moe.as_ref().unwrap().experts.iter());
            experts.flat_map(crate::model::Expert::matrices).map(|matrix| matrix.row(matrix.rows - 1)).collect()
        };
        assert_eq!(rows(&fused), rows(&published), "{name}");
    }
}

#[test]
fn experts_too_small_to_run_are_not_split() {
    use crate::model::families::{Family, SAFETENSORS_FAMILIES};

    let (folder, data) = (tempfile::tempdir().unwrap(), [0; 256 * 2 * 2]);
    let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F16, vec![256, 2, 1], &data).unwrap();
    let file = safetensors::serialize([("model.layers.0.mlp.experts.gate_up_proj", view)], None).unwrap();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    let tensors = crate::format::safetensors::open(folder.path()).unwrap();
    let layout = Family::find(SAFETENSORS_FAMILIES, "mixtral", folder.path()).unwrap();
    assert_eq!(crate::model::tensor_names::as_published(tensors, layout, 1).len(), 1);
}

#[test]
fn opt_opens_without_the_prefix_of_its_names() {
    let (config, bytes) = (fixture("opt", "config.json"), fixture("opt", "model.safetensors"));
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let bare = tensors.iter().map(|(name, tensor)| (name.strip_prefix("model.").unwrap(), tensor));
    let [bare, full] =
        [&safetensors::serialize(bare, None).unwrap(), &bytes].map(|it| open_folder(&config, it).unwrap());
    assert_eq!(bare.layers[1].dense().gate.row(5), full.layers[1].dense().gate.row(5));
}

#[test]
fn damage_to_any_family_never_causes_a_panic() {
    for name in ["qwen2", "qwen3", "falcon-40b", "opt"] {
        let (config, tensors) = (fixture(name, "config.json"), fixture(name, "model.safetensors"));
        assert_some_open_and_all_of_those_are_whole(
            mutants(&config, config.len(), 300).map(|it| open_folder(&it, &tensors)),
        );
        for (key, _) in serde_json::from_slice::<serde_json::Map<_, _>>(&config).unwrap() {
            for value in [json!(0), json!(1), json!(i32::MAX), json!(-1), json!(true)] {
                open_changed(name, json!({ &key: value }), &[]).iter().for_each(assert_whole);
            }
        }
    }
    for name in ["qwen3", "powerinfer-falcon", "powerinfer-opt"] {
        let bytes = fixture(name, "model.gguf");
        mutants(&bytes, 8 << 10, 500).flat_map(|it| open_bytes(&it)).for_each(|weights| assert_whole(&weights));
    }
}
