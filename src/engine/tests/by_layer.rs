//! Traces of one layer at a time, against the weights and the reference.

use super::*;
use crate::engine::ByLayer;
use crate::model::{Down, Matrix};

fn times(matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    (0..matrix.rows).map(|row| matrix.row(row).iter().zip(input).map(|(a, b)| a * b).sum()).collect()
}

fn normalised(values: &[f32], norm: &[f32]) -> Vec<f32> {
    let size = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32 + 1e-5).sqrt();
    values.iter().zip(norm).map(|(value, weight)| value * weight / size).collect()
}

/// The last layer's trace must lead to the reference's logits, and every trace must agree with itself.
fn check_traces(hardware: Hardware, weights: &Weights, options: &Options) {
    let texts = [tokens(), vec![7], tokens()[5..].to_vec()];
    let expected: Vec<_> = texts.iter().flat_map(|text| reference::logits(weights, text, None)).collect();
    let (config, mut trace) = (&weights.config, Trace::default());
    let mut by_layer = ByLayer::on(hardware, weights, options, &texts).unwrap();
    for (index, layer) in weights.layers.iter().enumerate() {
        let plan = by_layer.run_next(&mut trace).unwrap();
        assert!(plan.vram_bytes <= options.vram_budget.unwrap_or(u64::MAX));
        for (token, expected) in expected.iter().enumerate() {
            let row = |values: &[f32], columns: usize| values[token * columns..][..columns].to_vec();
            let [mut residual, input] = [&trace.predictor_inputs, &trace.inputs].map(|it| row(it, config.hidden_size));
            let activations = row(&trace.activations, config.layers[index].ffn.dense_size());
            assert!(error(&input, &normalised(&residual, &layer.vectors.ffn_norm)) < FLOAT_ERROR);
            let products =
                times(&layer.dense().gate, &input).into_iter().zip(times(layer.dense().up.as_ref().unwrap(), &input));
            let outputs: Vec<_> =
                products.map(|(gate, up)| config.layers[index].ffn.activation().unwrap().output(gate, up)).collect();
            assert!(error(&activations, &outputs) < FLOAT_ERROR);
            if let (Down::ByOutput(down), true) = (&layer.dense().down, index + 1 == weights.layers.len()) {
                residual.iter_mut().zip(times(down, &activations)).for_each(|(sum, value)| *sum += value);
                let logits = times(&weights.output, &normalised(&residual, &weights.output_norm));
                assert!(error(&logits, expected) < FLOAT_ERROR, "token {token}");
            }
        }
    }
}

#[test]
fn a_trace_holds_every_neuron_in_the_files_order_on_any_device() {
    for model in [RandomModel::default(), RandomModel::powerinfer()] {
        let weights = open(&floats(RandomModel { layers: 3, ..model }));
        let options = Options { hot_ratio: Some(0.4), ..Options::default() };
        check_traces(cpu(), &weights, &options);
        let Some(adapter) = testing::adapter() else { continue };
        check_traces(with_gpu(Gpu::open(&adapter).unwrap()), &weights, &options);
        // The budget cuts each text into chunks.
        let gpu = Gpu::open_with(&adapter, Tuning::BASELINE).unwrap();
        let vram_budget = gpu.is_software().then_some(1 << 20);
        check_traces(with_gpu(gpu), &weights, &Options { vram_budget, ..options });
    }
}
