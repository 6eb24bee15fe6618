//! Whole forward passes on small random models, against a plain reference.

mod batches;
mod by_layer;
mod disk;
mod experts;
mod families;
mod faults;
mod gpu_batches;
mod growth;
mod guesses;
mod hybrids;
mod pages;
#[cfg(target_os = "linux")]
mod phone;
mod qwen4;
mod reference;
mod sketches;
mod skipping;
mod small_types;
mod varied_layers;

use super::{Engine, Evaluator};
use crate::Error;
use crate::format::block::Format;
use crate::format::locate::Location;
use crate::gpu::{Gpu, Tuning, testing};
use crate::model::testing::RandomModel;
use crate::model::{CacheType, Quantisation, Weights};
use crate::plan::{Capture, DirectRates, Lane, Options, Rates};
use crate::runner::{CaptureRequest, Hardware, Trace};
use crate::text::{Sampler, Sampling};

const PROMPT: usize = 19;
const DECODED: usize = 4;
/// Errors, as a share of the logits' RMS. The cache holds f16, and quantised weights take 8-bit activations.
const FLOAT_ERROR: f32 = 0.003;
const QUANTISED_ERROR: f32 = 0.04;

const LANE_SETS: [&[Lane]; 5] =
    [&[Lane::Staged], &[Lane::Direct], &[Lane::Cpu], &[Lane::Direct, Lane::Cpu], &Lane::ALL];

fn open(model: &RandomModel) -> Weights {
    let folder = tempfile::tempdir().unwrap();
    Weights::open(&Location::Gguf(model.write(folder.path())), Quantisation::None).unwrap()
}

fn tokens() -> Vec<u32> {
    (0..(PROMPT + DECODED) as u32).map(|index| index * 37 % 260).collect()
}

fn cpu() -> Hardware {
    Hardware::new(None, Some(2)).unwrap()
}

/// With made-up rates, so that every lane gets a share whatever this machine is.
fn with_gpu(gpu: Gpu) -> Hardware {
    let mut hardware = Hardware::new(Some(gpu), Some(2)).unwrap();
    let direct =
        Some(DirectRates { alone: 5e10, beside_cpu: 4e10, cpu_beside: 3e10, posts_early: true, cpu_delay: None });
    hardware.machine.rates =
        Some(Rates { vram: 1e12, staged: 3e10, cpu: 5e10, round_trip: 1e-7, direct, multiply_adds: None });
    hardware
}

fn gpu() -> Option<Hardware> {
    testing::adapter().map(|adapter| with_gpu(Gpu::open(&adapter).unwrap()))
}

fn own_gpu(hardware: &mut Hardware) -> &mut Gpu {
    std::sync::Arc::get_mut(hardware.gpu.as_mut().unwrap()).unwrap()
}

fn load(hardware: Hardware, weights: &Weights, options: &Options) -> Evaluator {
    Evaluator::new(Engine::load_on(hardware, weights.clone(), options, &|_, _| Ok(())).unwrap())
}

fn error(actual: &[f32], expected: &[f32]) -> f32 {
    crate::gpu::check::Measure::of_all(actual, expected, 0.0).error
}

/// The logits after a prompt, and after each decoded token.
fn run(evaluator: &mut Evaluator) -> Vec<Vec<f32>> {
    let vocab_size = evaluator.runner().config().vocab_size as u32;
    let tokens: Vec<_> = tokens().iter().map(|token| token % vocab_size).collect();
    evaluator.rewind(0);
    let steps = [&tokens[..PROMPT]].into_iter().chain(tokens[PROMPT..].chunks(1));
    steps.map(|step| evaluator.feed(step).unwrap().to_vec()).collect()
}

#[track_caller]
fn check(evaluator: &mut Evaluator, expected: &[Vec<f32>], allowed: f32) {
    for (step, (actual, expected)) in run(evaluator).iter().zip(&expected[expected.len() - DECODED - 1..]).enumerate() {
        let error = error(actual, expected);
        assert!(error < allowed, "step {step} is off by {error}: {:?}", evaluator.summary());
    }
    assert!(evaluator.runner().vram_peak_bytes() <= evaluator.summary().vram_bytes);
}

fn floats(model: RandomModel) -> RandomModel {
    RandomModel { format: Format::F16, output_format: Some(Format::F16), ..model }
}

/// Dense and sparse, in floats: a neuron that is lost or counted twice shows, and no choice turns on rounding.
fn float_models() -> [(Weights, Vec<Vec<f32>>); 2] {
    let sparse = RandomModel { seed: 547, predictor_rank: Some(21), ..RandomModel::powerinfer() };
    [RandomModel::default(), sparse].map(|model| {
        let weights = open(&floats(RandomModel { neurons: 416, ..model }));
        let reference::Outcome { logits: expected, margins } = reference::run(&weights, &tokens(), Some(0.0), |_| ());
        // Most seeds put some score so near the threshold that one device selects the neuron and another does not.
        assert!(margins[PROMPT - 1..].iter().all(|&margin| margin > 2e-3), "choose another seed: {margins:?}");
        (weights, expected)
    })
}

#[test]
fn the_cpu_back_end_matches_the_reference_at_any_hot_ratio() {
    for (weights, expected) in float_models() {
        for hot_ratio in [0.0, 0.5, 1.0] {
            let options = Options { hot_ratio: Some(hot_ratio), ..Options::default() };
            check(&mut load(cpu(), &weights, &options), &expected, FLOAT_ERROR);
        }
    }
}

#[test]
fn every_lane_matches_the_reference_at_any_hot_ratio() {
    for (weights, expected) in float_models() {
        let Some(adapter) = testing::adapter() else { return };
        // Matrix units round a prompt to f16, which can tip a neuron at the predictor's threshold.
        let tuned = Gpu::open(&adapter).unwrap().tuning;
        let tuning = if weights.is_by_neuron() { tuned.with_float_gemm() } else { tuned };
        let mut hardware = with_gpu(Gpu::open_with(&adapter, tuning).unwrap());
        let cold = LANE_SETS.iter().flat_map(|&lanes| [(lanes, 0.0), (lanes, 0.5)]);
        for (lanes, hot_ratio) in cold.chain([(LANE_SETS[0], 1.0)]) {
            let options = Options { hot_ratio: Some(hot_ratio), lanes: Some(lanes.into()), ..Options::default() };
            let mut evaluator = load(hardware, &weights, &options);
            check(&mut evaluator, &expected, FLOAT_ERROR);
            let moved = evaluator.take_traffic().lane_bytes_per_token.map(|bytes| bytes > 0.0);
            assert_eq!(moved, Lane::ALL.map(|lane| hot_ratio < 1.0 && lanes.contains(&lane)));
            hardware = evaluator.into_hardware();
        }
    }
}

#[test]
fn a_device_with_default_limits_and_no_feature_matches_the_reference() {
    let Some(adapter) = testing::adapter() else { return };
    let options = Options { hot_ratio: Some(0.5), ..Options::default() };
    for (weights, expected) in float_models() {
        let mut hardware = with_gpu(Gpu::open_weakest(&adapter));
        hardware.machine.rates.as_mut().unwrap().direct.as_mut().unwrap().posts_early = false;
        check(&mut load(hardware, &weights, &options), &expected, FLOAT_ERROR);
    }
}

/// With the checks, a read outside a buffer gives another value than without, and a write outside it is dropped.
#[test]
fn the_shaders_bounds_checks_change_no_bit() {
    let [(dense, _), (sparse, _)] = float_models();
    let (Some(mut unchecked), Some(mut checked)) = (gpu(), gpu()) else { return };
    own_gpu(&mut checked).check_bounds();
    let options = Options { hot_ratio: Some(0.5), lanes: Some(Lane::ALL.into()), ..Options::default() };
    let qwen4 = Weights::open(&Location::Gguf("tests/families/qwen4/model.gguf".into()), Quantisation::None).unwrap();
    for weights in [dense, sparse, open(&RandomModel::moe()), qwen4] {
        let mut evaluators = [unchecked, checked].map(|hardware| load(hardware, &weights, &options));
        assert_eq!(run(&mut evaluators[0]), run(&mut evaluators[1]));
        [unchecked, checked] = evaluators.map(Evaluator::into_hardware);
    }
}

#[test]
fn quantised_and_mixed_formats_match_the_reference() {
    let wide = RandomModel { width: 256, neurons: 768, layers: 1, head_size: 64, ..RandomModel::default() };
    let models = [
        RandomModel { format: Format::Q4_K, down_format: Some(Format::Q6_K), output_format: None, ..wide },
        RandomModel { format: Format::Q4_0, down_format: Some(Format::Q5_0), ..RandomModel::powerinfer() },
        RandomModel { format: Format::Q5_K, down_format: Some(Format::Q3_K), output_format: None, ..wide },
        // What a "Q4_K_M" file holds when only the rows of `down` are a multiple of 256.
        RandomModel {
            width: 192,
            format: Format::Q5_0,
            down_format: Some(Format::Q6_K),
            output_format: Some(Format::Q8_0),
            ..wide
        },
        RandomModel { format: Format::Q5_1, down_format: Some(Format::MXFP4), ..RandomModel::powerinfer() },
    ];
    let options = Options { hot_ratio: Some(0.4), exact: true, lanes: Some(Lane::ALL.into()), ..Options::default() };
    for weights in models.iter().map(open) {
        let expected = reference::logits(&weights, &tokens(), None);
        for hardware in [cpu()].into_iter().chain(gpu()) {
            check(&mut load(hardware, &weights, &options), &expected, QUANTISED_ERROR);
        }
    }
}

#[test]
fn the_least_budget_that_is_named_runs_the_model_exactly() {
    for model in [RandomModel::default(), RandomModel::powerinfer()] {
        let weights = open(&floats(RandomModel { width: 512, head_size: 128, neurons: 256, layers: 3, ..model }));
        let expected = reference::logits(&weights, &tokens(), Some(0.0));
        for lane in [Lane::Direct, Lane::Cpu] {
            let options =
                Options { vram_budget: Some(1), context: Some(32), lanes: Some(vec![lane]), ..Options::default() };
            let Some(hardware) = gpu() else { return };
            let Err(Error::Budget { needed, .. }) = crate::plan::plan(&weights, &hardware.machine, &options) else {
                panic!("one byte is too little");
            };
            let mut evaluator = load(hardware, &weights, &Options { vram_budget: Some(needed), ..options });
            check(&mut evaluator, &expected, FLOAT_ERROR);
            assert!(evaluator.runner().vram_peak_bytes() <= needed);
            assert!(evaluator.summary().notes.iter().any(|note| note.contains("attention does not fit")));
        }
    }
}

#[test]
fn tensors_larger_than_a_binding_are_split_and_only_some_are_pinned() {
    for model in [RandomModel::default(), RandomModel::powerinfer()] {
        // Each matrix of the feed-forward layer is 3 MiB, and the output head is more.
        let sizes = RandomModel { width: 256, neurons: 6144, vocabulary: 6201, layers: 1, ..model };
        let weights = open(&floats(sizes));
        let Some(mut hardware) = gpu() else { return };
        hardware.machine.gpu.as_mut().unwrap().binding_limit = 1 << 20;
        hardware.machine.pinned_limit = 2 << 20;
        let mut evaluator = load(hardware, &weights, &Options { hot_ratio: Some(0.5), ..Options::default() });
        // Among so many neurons some lie at the threshold, where the reference's finer cache would decide otherwise.
        check(&mut evaluator, &run(&mut load(cpu(), &weights, &Options::default())), FLOAT_ERROR);
        assert!((1 << 20..=2 << 20).contains(&evaluator.summary().pinned_bytes));
    }
}

#[test]
fn both_back_ends_count_the_same_traffic_and_energy() {
    let [_, (weights, _)] = float_models();
    let exact = reference::logits(&weights, &tokens(), None);
    let options = Options { hot_ratio: Some(0.5), capture: Some(Capture::Energy), ..Options::default() };
    let mut counted = Vec::new();
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut evaluator = load(hardware, &weights, &options);
        run(&mut evaluator);
        let predicted = evaluator.take_traffic();
        evaluator.set_exact(true);
        check(&mut evaluator, &exact, FLOAT_ERROR);
        let all = evaluator.take_traffic();
        assert_eq!((predicted.tokens, all.picked, all.energy_kept), (DECODED as u64, 1.0, Some(1.0)));
        assert!(predicted.picked < 0.8 && predicted.cold_bytes_per_token < 0.8 * all.cold_bytes_per_token);
        counted.push([predicted.picked, predicted.cold_bytes_per_token, predicted.energy_kept.unwrap()]);
    }
    for (cpu, gpu) in counted[0].iter().zip(counted.last().unwrap()) {
        assert!((cpu / gpu - 1.0).abs() < 0.01, "{counted:?}");
    }
}

#[test]
fn runs_repeat_and_a_common_prefix_is_not_computed_again() {
    let [_, (weights, expected)] = float_models();
    let options = Options { hot_ratio: Some(0.3), lanes: Some(Lane::ALL.into()), ..Options::default() };
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut evaluator = load(hardware, &weights, &options);
        assert_eq!(run(&mut evaluator), run(&mut evaluator));

        let mut other = tokens()[..=PROMPT].to_vec();
        other[PROMPT] += 1;
        let fresh = evaluator.keep_prefix(&other);
        evaluator.feed(fresh).unwrap();
        let wanted = &tokens()[..=PROMPT];
        assert_eq!(evaluator.keep_prefix(wanted), &wanted[PROMPT..]);
        let logits = evaluator.feed(&wanted[PROMPT..]).unwrap();
        assert!(error(logits, &expected[PROMPT]) < FLOAT_ERROR);
    }
}

#[test]
fn bad_tokens_are_refused_and_change_nothing() {
    let mut evaluator =
        load(cpu(), &open(&RandomModel::default()), &Options { context: Some(16), ..Options::default() });
    let mut feed = |tokens: &[u32]| evaluator.feed(tokens).map(drop);
    assert!(matches!(feed(&[1; 17]), Err(Error::ContextFull { needed: 17, context: 16 })));
    assert!(matches!(feed(&[]), Err(Error::InvalidInput(_))));
    assert!(matches!(feed(&[1, 267]), Err(Error::InvalidInput(_))));
    feed(&[1; 16]).unwrap();
}

#[test]
fn a_nan_weight_is_an_error() {
    for model in [RandomModel::default(), RandomModel::powerinfer()] {
        let mut weights = open(&model);
        let up = weights.layers[0].dense_mut().up.as_mut().unwrap();
        let nan_scales = vec![0xff; up.rows * up.format.file_bytes(up.columns)];
        *up = crate::model::Matrix::from_file_bytes(up.format, up.rows, up.columns, &nan_scales);
        for hardware in [cpu()].into_iter().chain(gpu()) {
            let mut evaluator = load(hardware, &weights, &Options::default());
            for length in [1, PROMPT] {
                assert!(matches!(evaluator.feed(&tokens()[..length]), Err(Error::NotFinite)));
            }
        }
    }
}

#[test]
fn a_profile_times_every_lane_and_changes_no_result() {
    let [_, (weights, _)] = float_models();
    let Some(hardware) = gpu() else { return };
    let options = Options { hot_ratio: Some(0.5), lanes: Some(Lane::ALL.into()), ..Options::default() };
    let mut evaluator = load(hardware, &weights, &options);
    let plain = run(&mut evaluator);
    evaluator.runner().start_profile().unwrap();
    assert_eq!(run(&mut evaluator), plain);
    let profile = evaluator.runner().take_profile();
    for name in ["qkv", "attention", "direct neurons", "staged down", "logits"] {
        assert!(profile.kernels.iter().any(|kernel| kernel.name == name && kernel.calls > 0), "{name}");
    }
    assert_eq!(run(&mut evaluator), plain);
}

#[test]
fn an_eight_bit_cache_is_smaller_and_close_to_the_reference() {
    for head_size in [40, 128, 256] {
        let weights = open(&floats(RandomModel { head_size, ..RandomModel::default() }));
        let expected = reference::logits(&weights, &tokens(), None);
        // Which way a value rounds turns on its last bits, so only the size of the error can be expected.
        let rounded = reference::run(&weights, &tokens(), None, reference::round_to_bytes).logits;
        let explained = rounded.iter().zip(&expected).map(|(rounded, exact)| error(rounded, exact)).fold(0.0, f32::max);
        let options = Options { cache_type: CacheType::Q8_0, ..Options::default() };
        for hardware in [cpu()].into_iter().chain(gpu()) {
            let whole =
                crate::plan::plan(&weights, &hardware.machine, &Options::default()).unwrap().summary.cache_bytes;
            let mut evaluator = load(hardware, &weights, &options);
            check(&mut evaluator, &expected, explained + FLOAT_ERROR);
            assert!(evaluator.summary().cache_bytes <= whole * 3 / 5);
        }
    }
}

#[test]
fn sampling_from_the_gpus_top_k_gives_the_same_tokens() {
    let Some(hardware) = gpu() else { return };
    let mut evaluator =
        load(hardware, &open(&RandomModel { vocabulary: 3001, ..RandomModel::default() }), &Options::default());
    let varied = Sampling { temperature: 2.0, seed: Some(1), ..Sampling::default() };
    let cases = [
        (Sampling { temperature: 0.0, presence_penalty: 3.0, ..varied.clone() }, true),
        (Sampling { repeat_penalty: 1.5, ..varied.clone() }, true),
        (Sampling { presence_penalty: -3.0, ..varied.clone() }, false),
        (Sampling { top_k: 200, ..varied.clone() }, false),
        (Sampling { top_k: 0, ..varied }, false),
    ];
    for (settings, top_k_suffices) in cases {
        let [mut from_all, mut from_top_k] = [(); 2].map(|()| Sampler::new(&settings, 3001).unwrap());
        let mut banned = Vec::new();
        for &token in &tokens()[..8] {
            evaluator.rewind(0);
            let expected = from_all.sample(evaluator.feed(&[token]).unwrap(), &banned).unwrap();
            evaluator.rewind(0);
            assert_eq!(from_top_k.top_k_suffices(&banned), top_k_suffices);
            assert_eq!(evaluator.feed_and_sample(&[token], &mut from_top_k, &banned).unwrap(), expected);
            for sampler in [&mut from_all, &mut from_top_k] {
                sampler.observe(expected);
            }
            banned = vec![expected];
        }
    }
}

#[test]
fn a_refused_allocation_leads_to_a_smaller_plan_that_says_so() {
    let weights = open(&floats(RandomModel { width: 256, neurons: 4096, ..RandomModel::default() }));
    let Some(hardware) = gpu() else { return };
    let options = Options { context: Some(32), ..Options::default() };
    let wanted = crate::plan::plan(&weights, &hardware.machine, &options).unwrap().summary.vram_bytes as usize;
    let gpu = hardware.gpu.as_ref().unwrap();
    // Such a small model would vanish within a real driver's reserve.
    if gpu.is_software() {
        gpu.refuse_past(wanted / 2);
        let mut evaluator = load(hardware, &weights, &options);
        assert!(
            evaluator.summary().hot_ratio < 1.0 && evaluator.summary().notes.iter().any(|it| it.contains("made again"))
        );
        check(&mut evaluator, &reference::logits(&weights, &tokens(), None), FLOAT_ERROR);
    }
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(hardware) = gpu() else { return };
    let lose = hardware.gpu.as_ref().unwrap().loser();
    let mut evaluator = load(hardware, &open(&RandomModel::default()), &Options::default());
    run(&mut evaluator);
    lose();
    for _ in 0..2 {
        assert!(matches!(evaluator.feed(&[1]), Err(Error::Device(_))));
    }
}

#[test]
fn a_dense_models_long_chunk_runs_a_quarter_of_the_neurons_at_a_time() {
    let weights = open(&floats(RandomModel { neurons: 256, layers: 1, max_context: 528, ..RandomModel::default() }));
    let prompt: Vec<_> = (0..520).map(|index| 50 + index * 7 % 90).collect();
    let expected = load(cpu(), &weights, &Options::default()).feed(&prompt).unwrap().to_vec();
    let Some(mut hardware) = gpu() else { return };
    hardware.machine.rates.as_mut().unwrap().multiply_adds = Some(crate::plan::MultiplyAdds { gpu: 1e15, cpu: 1e9 });
    let mut evaluator = load(hardware, &weights, &Options { hot_ratio: Some(0.5), ..Options::default() });
    let plan = evaluator.runner().plan();
    assert_eq!((plan.pace.chunk, plan.layout.units().map(|units| units.neurons()).max()), (528, Some(64)));
    let error = error(evaluator.feed(&prompt).unwrap(), &expected);
    assert!(error < FLOAT_ERROR, "{error}");
}
