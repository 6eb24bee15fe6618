//! Made-up sketches: what matters here is that every back end and lane skips the neurons that they say.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::*;
use crate::model::sketch::{CONTAINER, Sketch, Sketches, pack_figures, record_words, sign_words};
use crate::model::{Activation, DenseSpec, Down, Ffn, Matrix};
use crate::plan::Choice;

const NEURONS: usize = 416;

/// With `blind`, a neuron's score is its number, whatever the input.
pub(super) fn sketched(width: usize, blind: bool) -> Weights {
    let model = RandomModel { width, neurons: NEURONS, predictor_rank: None, ..RandomModel::powerinfer() };
    let mut weights = open(&floats(model));
    for layer in &mut weights.config.layers {
        layer.ffn = Ffn::Dense(DenseSpec { ffn_size: NEURONS, activation: Activation::Silu });
    }
    let mut random = Pcg64::seed_from_u64(2);
    let mut layer = || {
        let mut words: Vec<u32> = (0..NEURONS * record_words(width)).map(|_| random.random()).collect();
        for (neuron, record) in words.chunks_mut(record_words(width)).enumerate() {
            let figures = if blind {
                [[0.0; 2], [1.0, 1.02f32.powi(neuron as i32)], [0.0; 2]]
            } else {
                [0.1, 0.5, 0.3].map(|most| [(); 2].map(|()| random.random_range(0.0..most)))
            };
            record[sign_words(width)..][..3].copy_from_slice(&figures.map(pack_figures));
        }
        let records =
            Matrix::from_file_bytes(CONTAINER, NEURONS, 2 * record_words(width), bytemuck::cast_slice(&words));
        Sketch { records, input: (0..2 * width).map(|_| random.random_range(-0.3..0.3)).collect() }
    };
    let kl = [[0.4, 0.2, 0.1, 0.02]; 3];
    weights.sketches = Some(Sketches { layers: vec![layer(), layer()], layer_kl: vec![0.1; 2], kl });
    weights
}

fn outputs(evaluator: &mut Evaluator, tokens: &[u32], choices: &[Choice]) -> Vec<f32> {
    let mut trace = Trace::default();
    evaluator.capture(tokens, CaptureRequest { inputs: None, choices: Some(choices), trace: &mut trace }).unwrap();
    trace.outputs
}

fn options(hot_ratio: f64, fetch: f64) -> Options {
    Options { hot_ratio: Some(hot_ratio), fetch: Some(fetch), ..Options::default() }
}

#[test]
fn only_the_highest_scores_run_and_only_in_decoding() {
    let weights = sketched(64, true);
    let mut halved = weights.clone();
    for layer in &mut halved.layers {
        let Down::ByNeuron(down) = &mut layer.dense_mut().down else { unreachable!() };
        let mut bytes: Vec<u8> = (0..NEURONS).flat_map(|row| down.file_row(row)).collect();
        bytes[..NEURONS / 2 * 2 * 64].fill(0);
        *down = Matrix::from_file_bytes(Format::F16, NEURONS, 64, &bytes);
    }
    let [whole, half] = [&weights, &halved].map(|weights| reference::logits(weights, &tokens(), None));
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut evaluator = load(hardware, &weights, &options(0.0, 0.5));
        for (&token, expected) in tokens().iter().zip(&half).take(DECODED) {
            assert!(error(evaluator.feed(&[token]).unwrap(), expected) < FLOAT_ERROR);
        }
        // A short prompt runs a token at a time on a GPU, and must be exact all the same.
        for length in [1, 2, PROMPT] {
            evaluator.rewind(0);
            evaluator.mark_prompt(length);
            assert!(error(evaluator.feed(&tokens()[..length]).unwrap(), &whole[length - 1]) < FLOAT_ERROR);
        }
        evaluator.mark_prompt(0);
        evaluator.set_exact(true);
        check(&mut evaluator, &whole, FLOAT_ERROR);
    }
}

#[test]
fn every_lane_skips_what_the_cpu_back_end_skips_and_reads_the_share_asked_for() {
    let weights = sketched(96, false);
    let mut on_cpu = load(cpu(), &weights, &options(0.5, 0.6));
    let expected = run(&mut on_cpu);
    assert!(error(&expected[DECODED], &reference::logits(&weights, &tokens(), None)[PROMPT + DECODED - 1]) > 0.03);
    let mut exact = load(cpu(), &weights, &Options { exact: true, ..options(0.5, 0.6) });
    run(&mut exact);
    let wanted = 0.6 * exact.take_traffic().cold_bytes_per_token;
    assert!((on_cpu.take_traffic().cold_bytes_per_token / wanted - 1.0).abs() < 0.01);

    let Some(adapter) = testing::adapter() else { return };
    // Matrix units round a prompt to f16, which can tip a neuron's rank.
    let tuned = Gpu::open(&adapter).unwrap().tuning.with_float_gemm();
    for (tuning, lane_sets) in [(tuned, &LANE_SETS[..4]), (Tuning::BASELINE, &LANE_SETS[4..])] {
        let mut hardware = with_gpu(Gpu::open_with(&adapter, tuning).unwrap());
        for &lanes in lane_sets {
            let mut evaluator = load(hardware, &weights, &Options { lanes: Some(lanes.into()), ..options(0.5, 0.6) });
            check(&mut evaluator, &expected, FLOAT_ERROR);
            assert!((evaluator.take_traffic().cold_bytes_per_token / wanted - 1.0).abs() < 0.01);
            hardware = evaluator.into_hardware();
        }
    }
}

#[test]
fn a_trial_skips_in_a_batch_as_it_does_a_token_at_a_time() {
    let weights = sketched(96, false);
    let choices = [Choice { always: 100, picks: 150 }, Choice { always: 0, picks: 77 }];
    let options = Options { hot_ratio: Some(0.5), ..Options::default().for_trial() };
    let mut on_cpu = load(cpu(), &weights, &options);
    let expected: Vec<_> = tokens().iter().flat_map(|&it| outputs(&mut on_cpu, &[it], &choices)).collect();
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut evaluator = load(hardware, &weights, &options);
        let skipping = outputs(&mut evaluator, &tokens(), &choices);
        evaluator.rewind(0);
        let whole = outputs(&mut evaluator, &tokens(), &[Choice { always: NEURONS as u32, picks: 0 }; 2]);
        // Rounding may tip a few ranks, which is little beside the skipping itself.
        assert!(error(&skipping, &expected) < 0.2 * error(&whole, &expected));
    }
}

#[test]
fn the_default_is_the_least_fetch_under_the_limit_and_a_model_that_fits_is_exact() {
    let (weights, machine) = (sketched(64, false), cpu().machine);
    let plan = |options| crate::plan::plan(&weights, &machine, &options).unwrap().summary;
    let default = plan(Options::default());
    // KL falls from 0.1 to 0.02 between 0.6 and 0.8, and passes 0.05 at 0.686.
    assert_eq!((default.selector, default.fetch), ("sketch", Some(0.69)));
    assert!(default.notes.iter().any(|note| note.contains("--fetch 0.69")));
    for exact in [options(1.0, 0.3), options(0.5, 1.0), Options { exact: true, ..Options::default() }] {
        assert_eq!(plan(exact).selector, "all");
    }
}
