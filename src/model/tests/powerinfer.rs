use std::fs;

use super::*;
use crate::format::block::Format;
use crate::format::torch::testing::int32_file;
use crate::model::Activation;
use crate::model::testing::RandomModel;

#[test]
fn the_magic_means_relu_and_the_counts_are_optional() {
    // A rank of 40 is not whole groups.
    for predictor_rank in [None, Some(32), Some(40)] {
        let written = RandomModel { predictor_rank, ..RandomModel::powerinfer() }.writer();
        let weights = open(&written).unwrap();
        assert_holds(&weights, &written);
        assert_eq!(
            (weights.config.layers[0].ffn.activation().unwrap(), weights.predictor_threshold),
            (Activation::Relu, 0.0)
        );
        assert!(weights.layers.iter().all(|layer| layer.dense().firing_counts.is_none()));
    }
    let with_threshold = RandomModel::powerinfer().writer().float("powerinfer.sparse_threshold", -1.5);
    assert_eq!(open(&with_threshold).unwrap().predictor_threshold, -1.5);
}

#[test]
fn a_file_from_powerinfer_opens_with_counts_from_pytorch() {
    let weights = open_file(Path::new("models/yardstick/relu.Q4_0.powerinfer.gguf")).unwrap();
    let layer = &weights.layers[3];
    let (Down::ByNeuron(down), Some(predictor)) = (&layer.dense().down, &layer.dense().predictor) else {
        panic!("{layer:?}")
    };
    let shapes = [down, &predictor.reduce, &predictor.expand].map(|matrix| (matrix.rows, matrix.columns));
    assert_eq!((shapes, down.format), ([(1792, 512), (96, 512), (1792, 96)], Format::Q4_0));
    // As `torch.load` reads them.
    let last_counts: Vec<_> =
        weights.layers.iter().map(|layer| layer.dense().firing_counts.as_ref().unwrap()[1791]).collect();
    assert_eq!(last_counts, [159024.0, 40399.0, 155684.0, 196767.0]);
}

#[test]
fn counts_go_to_layers_by_number() {
    let folder = tempfile::tempdir().unwrap();
    let path = RandomModel { layers: 12, ..RandomModel::powerinfer() }.write(folder.path());
    for layer in 0..12 {
        fs::write(folder.path().join(format!("activation/activation_{layer}.pt")), int32_file(&[layer; 160])).unwrap();
    }
    for (index, layer) in open_file(&path).unwrap().layers.into_iter().enumerate() {
        assert_eq!(layer.dense().firing_counts, Some(vec![index as f32; 160]));
    }
}

#[test]
fn an_ordinary_model_ignores_the_counts_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = RandomModel { firing_counts: true, ..RandomModel::default() }.write(folder.path());
    assert_eq!(open_file(&path).unwrap().layers[0].dense().firing_counts, None);
}

#[test]
fn counts_that_do_not_fit_are_refused() {
    for (layer, content, expected) in [
        (0, None, "activation_0.pt is missing"),
        (2, Some(int32_file(&[1; 160])), "activation_2.pt is one too many"),
        (1, Some(int32_file(&[1; 128])), "128 values, where 160"),
        (1, Some(int32_file(&[-1; 160])), "-1 is not a count"),
        (1, Some(b"version https://git-lfs.github.com/spec/v1".to_vec()), "git lfs pull"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = RandomModel::powerinfer().write(folder.path());
        let file = folder.path().join(format!("activation/activation_{layer}.pt"));
        content.map_or_else(|| fs::remove_file(&file), |content| fs::write(&file, content)).unwrap();
        assert_refused(open_file(&path), expected);
    }
}

#[test]
fn predictors_must_be_whole_and_in_a_relu_model() {
    let sound = || RandomModel::powerinfer().writer();
    for (writer, expected) in [
        (sound().without("blk.0.fc1.weight").without("blk.0.fc2.weight"), "\"blk.0.fc1.weight\" is missing"),
        (sound().without("blk.1.fc2.weight"), "\"blk.1.fc2.weight\" is missing"),
        (Writer { powerinfer: false, ..sound() }, "predictors, except in ReLU models"),
        (sound().float("powerinfer.sparse_threshold", f32::NAN), "not a number"),
    ] {
        assert_refused(open(&writer), expected);
    }
}
