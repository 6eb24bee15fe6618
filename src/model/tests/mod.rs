mod families;
mod folder;
mod gguf;
mod hybrids;
mod layouts;
mod powerinfer;
mod qwen4;

use std::path::Path;

use super::{Down, Matrix, Quantisation, Weights};
use crate::Result;
use crate::format::gguf::testing::Writer;
use crate::format::locate::Location;

fn open_file(path: &Path) -> Result<Weights> {
    Weights::open(&Location::Gguf(path.into()), Quantisation::default())
}

fn open_bytes(bytes: &[u8]) -> Result<Weights> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, bytes).unwrap();
    open_file(&path)
}

fn open(writer: &Writer) -> Result<Weights> {
    open_bytes(&writer.to_bytes())
}

#[track_caller]
fn assert_refused(result: Result<Weights>, expected: &str) {
    let message = result.map(drop).expect_err(expected).to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-6 * expected.abs();
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_close), "{found:?} is not {expected:?}");
}

/// Every matrix under its name in GGUF, which is spelled out here so that the loader's table is put to the test.
fn named(weights: &Weights) -> Vec<(String, &Matrix)> {
    let outer = [("token_embd", &weights.embedding), ("output", &weights.output)];
    let mut all: Vec<_> = outer.map(|(name, matrix)| (format!("{name}.weight"), matrix)).into();
    for (index, layer) in weights.layers.iter().enumerate() {
        let mut own = vec![
            ("attn_q", &layer.projections[0]),
            ("attn_k", &layer.projections[1]),
            ("attn_v", &layer.projections[2]),
            ("attn_output", layer.attention_output.as_ref().unwrap()),
        ];
        if let Some(dense) = &layer.dense {
            own.push(("ffn_gate", &dense.gate));
            own.push(match &dense.down {
                Down::ByOutput(matrix) => ("ffn_down", matrix),
                Down::ByNeuron(matrix) => ("ffn_down_t", matrix),
            });
            own.extend(dense.up.iter().map(|up| ("ffn_up", up)));
            own.extend(dense.predictor.iter().flat_map(|it| [("fc1", &it.reduce), ("fc2", &it.expand)]));
        }
        all.extend(own.into_iter().map(|(name, it)| (format!("blk.{index}.{name}.weight"), it)));
    }
    all
}

fn packed_row(matrix: &Matrix, index: usize) -> Vec<u8> {
    let mut packed = vec![0xAA; matrix.format.packed_bytes(matrix.columns)];
    matrix.pack_row(index, 0..matrix.columns, &mut packed);
    packed
}

/// Holds every row to the bytes that were written under its tensor's name.
fn assert_holds(weights: &Weights, written: &Writer) {
    let matrices = named(weights);
    let mut norms = vec![("output_norm.weight".to_owned(), &weights.output_norm)];
    for (index, layer) in weights.layers.iter().enumerate() {
        norms.push((format!("blk.{index}.attn_norm.weight"), &layer.vectors.attention_norm));
        norms.push((format!("blk.{index}.ffn_norm.weight"), &layer.vectors.ffn_norm));
    }
    assert_eq!(matrices.len() + norms.len(), written.tensors.len());
    for (name, values) in norms {
        assert_eq!(bytemuck::cast_slice::<f32, u8>(values), written.tensors[&name].bytes, "{name}");
    }
    for (name, matrix) in matrices {
        let tensor = &written.tensors[&name];
        assert_eq!((matrix.format.gguf_id(), Some(&matrix.columns)), (tensor.type_id, tensor.shape.last()), "{name}");
        let expected = Matrix::from_file_bytes(matrix.format, matrix.rows, matrix.columns, &tensor.bytes);
        assert!((0..matrix.rows).all(|index| packed_row(matrix, index) == packed_row(&expected, index)), "{name}");
    }
}

fn assert_whole(weights: &Weights) {
    assert_eq!(weights.config.rope.frequencies.len(), weights.config.layers[0].attention().unwrap().head_size / 2);
    for matrix in named(weights).into_iter().map(|(_, matrix)| matrix).chain(&weights.positions) {
        assert_eq!(matrix.row(matrix.rows - 1).len(), matrix.columns);
        assert!(!packed_row(matrix, matrix.rows - 1).is_empty());
    }
}

/// Damage may leave a model that opens, but never one with a row that cannot be read.
fn assert_some_open_and_all_of_those_are_whole(results: impl Iterator<Item = Result<Weights>>) {
    let (mut opened, mut refused) = (0, 0);
    for result in results {
        let Ok(weights) = result else {
            refused += 1;
            continue;
        };
        opened += 1;
        assert_whole(&weights);
    }
    assert!(opened > 0 && refused > opened, "{opened} opened and {refused} were refused");
}
