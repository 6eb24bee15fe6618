//! What a prepared file holds, and what becomes of one that is damaged.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::format::gguf::Gguf;
use crate::format::mutation::mutants;
use crate::model::testing::{RandomModel, fuse_qkv};
use crate::model::{Down, Matrix};
use crate::plan::DeviceChoice;
use crate::text::{Message, TemplateOptions};

fn prepared(model: &Location, quantisation: Quantisation, output: PathBuf) -> Location {
    let request = Request {
        name: String::new(),
        model,
        output: &output,
        page: None,
        quantisation,
        text: Some(include_str!("../bench.txt")),
        tokens: Some(256),
        refit: false,
        down_format: None,
        options: Options { device: DeviceChoice::Cpu, threads: Some(2), ..Options::default() },
    };
    prepare(&request, &|_| ()).unwrap();
    Location::Gguf(output)
}

fn open(location: &Location) -> Result<Weights> {
    Weights::open(location, Quantisation::None)
}

/// The folder, the model, and the prepared file's bytes.
fn random_model(model: &RandomModel) -> (TempDir, Weights, Vec<u8>) {
    let folder = TempDir::new().unwrap();
    let (original, output) = (Location::Gguf(model.write(folder.path())), folder.path().join("prepared.gguf"));
    prepared(&original, Quantisation::None, output.clone());
    (folder, open(&original).unwrap(), fs::read(output).unwrap())
}

fn open_bytes(folder: &TempDir, bytes: &[u8]) -> Result<Weights> {
    let file = tempfile::NamedTempFile::new_in(folder).unwrap();
    fs::write(&file, bytes).unwrap();
    open(&Location::Gguf(file.path().into()))
}

fn packed(matrix: &Matrix) -> Vec<Vec<u8>> {
    let pack = |row| {
        let mut bytes = vec![0; matrix.format.packed_bytes(matrix.columns)];
        matrix.pack_row(row, 0..matrix.columns, &mut bytes);
        bytes
    };
    (0..matrix.rows).map(pack).collect()
}

#[test]
fn each_neuron_keeps_its_rows_and_its_predictor_bit_for_bit() {
    let (folder, original, bytes) = random_model(&RandomModel::powerinfer());
    let found = open_bytes(&folder, &bytes).unwrap();
    assert_eq!(found.counted_tokens, Some(256));
    for layers in original.layers.iter().zip(&found.layers) {
        let [mut before, mut after] = <[_; 2]>::from(layers).map(|layer| {
            let Down::ByNeuron(down) = &layer.dense().down else { panic!("`down` is not by neuron") };
            let expand = &layer.dense().predictor.as_ref().unwrap().expand;
            let parts = [&layer.dense().gate, layer.dense().up.as_ref().unwrap(), down, expand].map(packed);
            (0..down.rows).map(|neuron| parts.each_ref().map(|rows| rows[neuron].clone())).collect::<Vec<_>>()
        });
        assert_ne!(before, after);
        before.sort();
        after.sort();
        assert_eq!(before, after);
        let clusters =
            layers.1.dense().firing_counts.as_ref().unwrap().chunks(crate::format::prepared::CLUSTER_NEURONS);
        assert!(clusters.map(|counts| counts.iter().sum::<f32>()).rev().is_sorted());
    }
}

#[test]
fn rows_with_a_codebook_are_kept_bit_for_bit_and_down_becomes_q4_0() {
    let shape = RandomModel { width: 256, neurons: 256, layers: 1, head_size: 64, ..RandomModel::default() };
    let model = RandomModel { format: Format::IQ2_XXS, down_format: Some(Format::IQ3_S), ..shape };
    let (folder, original, bytes) = random_model(&model);
    let found = open_bytes(&folder, &bytes).unwrap();
    let [before, after] = [&original, &found].map(|weights| {
        let dense = weights.layers[0].dense();
        let mut neurons: Vec<_> = packed(&dense.gate).into_iter().zip(packed(dense.up.as_ref().unwrap())).collect();
        neurons.sort();
        neurons
    });
    assert!(before == after);
    assert!(matches!(&found.layers[0].dense().down, Down::ByNeuron(down) if down.format == Format::Q4_0));
}

#[test]
fn a_file_with_fused_attention_and_spare_tensors_is_prepared_as_the_plain_one_is() {
    let (folder, _, plain) = random_model(&RandomModel::default());
    let path = folder.path().join("fused.gguf");
    fuse_qkv(fuse_qkv(RandomModel::default().writer(), 0, "weight"), 1, "weight")
        .integers("llama.attention.head_count_kv", &[2, 2])
        .tensor("v_head.weight", &[64], Format::F32, vec![0; 256])
        .write(&path);
    let fused = prepared(&Location::Gguf(path), Quantisation::None, folder.path().join("fused.prepared.gguf"));
    let matrices = |weights: Weights| -> Vec<_> {
        weights
            .layers
            .iter()
            .map(|it| [&it.projections[0], &it.projections[1], &it.projections[2], &it.dense().gate].map(packed))
            .collect()
    };
    assert!(matrices(open(&fused).unwrap()) == matrices(open_bytes(&folder, &plain).unwrap()));
}

#[test]
fn a_folder_is_quantised_as_it_would_be_on_load_and_keeps_its_text_settings() {
    let (folder, outputs) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(Path::new("tests/families/falcon-40b").join(name), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), "[{{ messages[0].content }}]").unwrap();
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": 0.25}"#).unwrap();
    let model = Location::Folder(folder.path().into());
    let once = prepared(&model, Quantisation::Q4_0, outputs.path().join("once.gguf"));
    let twice = prepared(&once, Quantisation::default(), outputs.path().join("twice.gguf"));

    let matrices = |weights: Weights| {
        let layer = &weights.layers[1];
        let mut gate = packed(&layer.dense().gate);
        gate.sort();
        (
            [&weights.embedding, &weights.output, &layer.projections[0], &layer.projections[1], &layer.projections[2]]
                .map(packed),
            gate,
        )
    };
    let settings = |location: &Location| {
        let TextModel { tokenizer, template, sampling, .. } = TextModel::open(location).unwrap();
        let prompt = template.unwrap().encode(&tokenizer, &[Message::user("Hi")], &TemplateOptions::default());
        (prompt.unwrap(), tokenizer.end_tokens().to_vec(), sampling)
    };
    let expected = (matrices(Weights::open(&model, Quantisation::Q4_0).unwrap()), settings(&model));
    drop(folder);
    for location in [once, twice] {
        assert!((matrices(open(&location).unwrap()), settings(&location)) == expected);
        let Location::Gguf(path) = location else { unreachable!() };
        let tensors = Gguf::open(&path).unwrap().tensors;
        assert_eq!(tensors["transformer.h.1.self_attention.query_key_value.weight"].format, Ok(Format::Q4_0));
    }
}

#[test]
fn a_newer_format_is_refused_by_its_number() {
    let (folder, _, mut bytes) = random_model(&RandomModel::default());
    let key = bytes.windows(key::VERSION.len()).position(|it| it == key::VERSION.as_bytes()).unwrap();
    bytes[key + key::VERSION.len() + 4] = 9;
    let message = open_bytes(&folder, &bytes).unwrap_err().to_string();
    assert!(message.contains("format version 9") && message.contains("update Emberline"), "{message}");
}

#[test]
fn damage_gives_an_error_or_a_model_whose_rows_can_all_be_read() {
    let (folder, _, bytes) = random_model(&RandomModel { layers: 1, ..RandomModel::default() });
    let find = |text: &[u8]| bytes.windows(text.len()).position(|it| it == text).unwrap();
    let (mut opened, mut refused) = (0, 0);
    // The new keys, and the new tensors' entries.
    for (start, length) in [(find(b"emberline."), 300), (find(b"emberline.blk.0."), 160)] {
        for tail in mutants(&bytes[start..], length, 300) {
            let Ok(weights) = open_bytes(&folder, &[&bytes[..start], &tail].concat()) else {
                refused += 1;
                continue;
            };
            let layer = &weights.layers[0];
            let (Down::ByOutput(down) | Down::ByNeuron(down)) = &layer.dense().down;
            assert!(
                layer.dense().up.iter().chain([&layer.dense().gate, down]).all(|matrix| packed(matrix).len() == 160)
            );
            opened += 1;
        }
    }
    assert!(opened > 0 && refused > opened, "{opened} opened and {refused} were refused");
    assert!(open_bytes(&folder, &bytes[..bytes.len() - 32]).is_err());
}
