//! The cache of experts. Random experts all differ, so a stale one shows.

use super::*;
use crate::model::{Expert, Ffn, Matrix};
use crate::plan::{BufferId, MultiplyAdds};
use crate::runner::Traffic;

/// `change` gets each value with its row.
pub(super) fn as_floats(matrix: &Matrix, change: impl Fn(usize, f32) -> f32) -> Matrix {
    let rows = (0..matrix.rows).flat_map(|row| matrix.row(row).into_iter().map(move |value| (row, value)));
    let values: Vec<_> = rows.map(|(row, value)| change(row, value)).collect();
    Matrix::from_file_bytes(Format::F32, matrix.rows, matrix.columns, bytemuck::cast_slice(&values))
}

/// A mixture in floats, in which no choice of an expert turns on rounding, and its logits.
pub(super) fn firm_mixture() -> (Weights, Vec<Vec<f32>>) {
    let firm = (0..).find_map(|seed| {
        let mut weights = open(&floats(RandomModel { seed, ..RandomModel::moe() }));
        // Or attention, which gives every token much the same, would do the routing.
        weights.embedding = as_floats(&weights.embedding, |_, value| 4.0 * value);
        let reference::Outcome { logits, margins } = reference::run(&weights, &tokens(), None, |_| ());
        margins.iter().all(|&margin| margin > 0.01).then_some((weights, logits))
    });
    firm.unwrap()
}

fn cached(hot_ratio: f64, lanes: &[Lane]) -> Options {
    Options { hot_ratio: Some(hot_ratio), lanes: Some(lanes.into()), ..Options::default() }
}

/// Decodes the tokens of `run` one by one from the start.
fn decode(evaluator: &mut Evaluator) -> Traffic {
    evaluator.rewind(0);
    evaluator.take_traffic();
    tokens().chunks(1).for_each(|token| evaluator.feed(token).map(drop).unwrap());
    evaluator.take_traffic()
}

#[test]
fn every_lane_matches_the_reference_at_every_cache_size() {
    let (weights, expected) = firm_mixture();
    check(&mut load(cpu(), &weights, &Options::default()), &expected, FLOAT_ERROR);
    let Some(mut hardware) = gpu() else { return };
    for (lanes, hot_ratio) in LANE_SETS.iter().flat_map(|&lanes| [0.0, 0.15, 0.25, 0.6, 1.0].map(|it| (lanes, it))) {
        let mut evaluator = load(hardware, &weights, &cached(hot_ratio, lanes));
        // The second run finds the cache as the first left it.
        (0..2).for_each(|_| check(&mut evaluator, &expected, FLOAT_ERROR));
        let moved = decode(&mut evaluator).lane_bytes_per_token.map(|bytes| bytes > 0.0);
        assert_eq!(moved, Lane::ALL.map(|lane| hot_ratio < 1.0 && lanes.contains(&lane)), "{lanes:?} at {hot_ratio}");
        hardware = evaluator.into_hardware();
    }
}

#[test]
fn with_the_gpus_lanes_alone_the_caches_state_changes_no_bit() {
    let weights = open(&RandomModel { format: Format::Q4_0, down_format: Some(Format::Q5_1), ..RandomModel::moe() });
    let Some(mut hardware) = gpu() else { return };
    for lane in [Lane::Direct, Lane::Staged] {
        let mut evaluator = load(hardware, &weights, &cached(0.4, &[lane]));
        let first = run(&mut evaluator);
        let mut rates = vec![evaluator.take_traffic().expert_hit_rate.unwrap()];
        for other in [7, 100, 200] {
            evaluator.rewind(0);
            (0..40).for_each(|_| evaluator.feed(&[other]).map(drop).unwrap());
            evaluator.take_traffic();
            assert_eq!(run(&mut evaluator), first);
            rates.extend(evaluator.take_traffic().expert_hit_rate);
        }
        assert!(rates.iter().any(|rate| *rate != rates[0]), "the state never differed: {rates:?}");
        hardware = evaluator.into_hardware();
    }
}

#[test]
fn the_gpu_hits_and_misses_as_the_policy_says_and_a_prompt_warms_it() {
    let (weights, _) = firm_mixture();
    let mut counted = Vec::new();
    for (hardware, lane) in [(Some(cpu()), Lane::Cpu), (gpu(), Lane::Direct), (gpu(), Lane::Staged)] {
        let Some(hardware) = hardware else { continue };
        let mut evaluator = load(hardware, &weights, &cached(0.4, &[lane]));
        let cold_start = decode(&mut evaluator).expert_hit_rate.unwrap();
        run(&mut evaluator);
        let after_prompts = decode(&mut evaluator).expert_hit_rate.unwrap();
        // With nothing but this token before it, a token is routed as the first was.
        evaluator.rewind(0);
        evaluator.feed(&[5; 100]).unwrap();
        evaluator.take_traffic();
        evaluator.feed(&[5]).unwrap();
        assert_eq!(evaluator.take_traffic().expert_hit_rate, Some(1.0));
        assert!(0.0 < cold_start && cold_start < 0.8, "{cold_start}");
        counted.push([cold_start, after_prompts]);
    }
    assert!(counted.iter().all(|rates| *rates == counted[0]), "{counted:?}");
}

#[test]
fn experts_that_exceed_a_binding_go_on_several_shards() {
    let (weights, expected) = firm_mixture();
    let Some(mut hardware) = gpu() else { return };
    // Five experts, so that the shards hold four each.
    hardware.machine.gpu.as_mut().unwrap().binding_limit = 5 * 3 * 96 * 64 * 2;
    for (lanes, hot_ratio) in
        [LANE_SETS[0], LANE_SETS[3]].into_iter().flat_map(|it| [0.3, 0.6, 0.8, 1.0].map(|ratio| (it, ratio)))
    {
        let mut evaluator = load(hardware, &weights, &Options { context: Some(32), ..cached(hot_ratio, lanes) });
        assert!((hot_ratio - evaluator.summary().hot_ratio).abs() < 0.1, "{:?}", evaluator.summary());
        (0..2).for_each(|_| check(&mut evaluator, &expected, FLOAT_ERROR));
        hardware = evaluator.into_hardware();
    }
}

#[test]
fn quantised_experts_match_their_own_weights_as_floats() {
    let wide = RandomModel { width: 256, neurons: 256, layers: 1, head_size: 64, ..RandomModel::moe() };
    // Every expert is used, so that no choice turns on rounding.
    let mut weights =
        open(&RandomModel { format: Format::Q4_K, down_format: Some(Format::Q6_K), experts: Some((3, 3)), ..wide });
    let expected = reference::logits(&weights, &tokens(), None);
    let moe = weights.layers[0].moe.as_mut().unwrap();
    moe.experts = moe
        .experts
        .iter()
        .map(|it| Expert { up: it.up.as_ref().map(|up| as_floats(up, |_, value| value)), ..it.clone() })
        .collect();
    for hardware in [cpu()].into_iter().chain(gpu()) {
        check(&mut load(hardware, &weights, &cached(0.0, &[Lane::Direct])), &expected, QUANTISED_ERROR);
    }
}

#[test]
fn a_device_with_default_limits_and_no_feature_runs_experts() {
    let ((weights, expected), Some(adapter)) = (firm_mixture(), testing::adapter()) else { return };
    let mut hardware = with_gpu(Gpu::open_weakest(&adapter));
    hardware.machine.rates.as_mut().unwrap().direct.as_mut().unwrap().posts_early = false;
    check(&mut load(hardware, &weights, &cached(0.5, &[Lane::Direct, Lane::Cpu])), &expected, FLOAT_ERROR);
}

#[test]
fn a_nan_in_the_router_is_an_error() {
    let (mut weights, _) = firm_mixture();
    let router = &mut weights.layers[1].moe.as_mut().unwrap().router;
    *router = as_floats(router, |row, value| if row == 5 { -f32::NAN } else { value });
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut evaluator = load(hardware, &weights, &cached(0.5, &[Lane::Direct]));
        for length in [1, PROMPT] {
            assert!(matches!(evaluator.feed(&tokens()[..length]), Err(Error::NotFinite)));
        }
    }
}

/// The text repeats itself, so a few experts have more tiles of tokens than they have workgroups.
#[test]
fn a_long_chunk_matches_the_cpu_and_needs_a_spare_binding() {
    let model = RandomModel { experts: Some((16, 2)), neurons: 32, max_context: 1024, ..RandomModel::moe() };
    let (weights, options) = (open(&floats(model)), cached(0.5, &[Lane::Direct]));
    let prompt: Vec<_> = (0..600).map(|index| 50 + index % 7 / 5 * (index % 40)).collect();
    let expected = load(cpu(), &weights, &Options::default()).feed(&prompt).unwrap().to_vec();

    let Some(mut hardware) = gpu() else { return };
    hardware.machine.gpu.as_mut().unwrap().shared_with_cpu = false;
    let mut weak = hardware.machine.clone();
    weak.gpu.as_mut().unwrap().has_spare_binding = false;
    assert_eq!(crate::plan::plan(&weights, &weak, &options).unwrap().pace.chunk, 512);

    let mut evaluator = load(hardware, &weights, &options);
    assert_eq!(evaluator.runner().plan().pace.chunk, 1024);
    let error = error(evaluator.feed(&prompt).unwrap(), &expected);
    assert!(error < FLOAT_ERROR, "{error}");
}

/// The family whose blocks use the borrowed buffers in the most ways, with enough layers and experts to lend them.
fn qwen4_with_many_experts() -> Weights {
    const EXPERTS: usize = 64;
    let mut weights =
        Weights::open(&Location::Gguf("tests/families/qwen4/model.gguf".into()), Quantisation::None).unwrap();
    weights.config.layers.resize(9, weights.config.layers[0]);
    weights.layers.resize(9, weights.layers[0].clone());
    for (spec, layer) in weights.config.layers.iter_mut().zip(&mut weights.layers) {
        let (Ffn::Moe(spec), Some(moe)) = (&mut spec.ffn, &mut layer.moe) else { unreachable!() };
        spec.experts = EXPERTS;
        let router: Vec<_> = (0..EXPERTS * moe.router.columns).map(|index| (index as f32).powi(2).sin()).collect();
        moe.router = Matrix::from_file_bytes(Format::F32, EXPERTS, moe.router.columns, bytemuck::cast_slice(&router));
        let expert = |index: usize| {
            let Expert { gate, up, down } = &moe.experts[index % moe.experts.len()];
            let scaled = |matrix| as_floats(matrix, |_, value| value * (1.0 + index as f32 / 32.0));
            Expert { gate: scaled(gate), up: up.as_ref().map(scaled), down: scaled(down) }
        };
        moe.experts = (0..EXPERTS).map(expert).collect();
    }
    weights
}

#[test]
fn a_long_chunk_borrows_slots_and_gives_them_back_with_the_right_experts() {
    let weights = qwen4_with_many_experts();
    let prompt: Vec<_> = (0..520).map(|index| 50 + index * 7 % 90).collect();
    let Some(mut hardware) = gpu() else { return };
    hardware.machine.gpu.as_mut().unwrap().shared_with_cpu = false;
    let mut logits = Vec::new();
    // With no speed for its arithmetic, the planner sees no gain in borrowing.
    for multiply_adds in [None, Some(MultiplyAdds { gpu: 1e15, cpu: 1e9 })] {
        hardware.machine.rates.as_mut().unwrap().multiply_adds = multiply_adds;
        let mut evaluator = load(hardware, &weights, &Options { context: Some(528), ..cached(0.9, &[Lane::Direct]) });
        assert_eq!(evaluator.runner().plan().layout.loans.is_empty(), multiply_adds.is_none());
        let mut own = vec![evaluator.feed(&prompt).unwrap().to_vec()];
        own.extend(run(&mut evaluator));
        assert!(evaluator.runner().vram_peak_bytes() <= evaluator.summary().vram_bytes);
        logits.push(own);
        hardware = evaluator.into_hardware();
    }
    assert_eq!(logits[0], logits[1]);
}

#[test]
fn prefetching_changes_no_bit_whether_its_guesses_are_right_or_wrong() {
    let mut weights = open(&RandomModel { format: Format::Q4_0, layers: 3, ..RandomModel::moe() });
    // With one router for all the layers, every guess is nearly right.
    let router = weights.layers[0].moe.as_ref().unwrap().router.clone();
    for layer in &mut weights.layers {
        layer.moe.as_mut().unwrap().router = router.clone();
    }
    let Some(mut hardware) = gpu() else { return };
    // VRAM is slow enough for prefetching to pay, and the bus then brings only a part of an expert early.
    let rates = hardware.machine.rates.as_mut().unwrap();
    (rates.vram, rates.direct.as_mut().unwrap().alone) = (1e8, 2e7);
    let mut weak = hardware.machine.clone();
    weak.gpu.as_mut().unwrap().has_spare_binding = false;
    let plan = crate::plan::plan(&weights, &weak, &cached(0.25, &[Lane::Direct])).unwrap();
    assert_eq!(plan.workspace.bytes(BufferId::Prefetched(0)), 0);

    let mut logits = Vec::new();
    for (prefetches, spoilt_guess_percent) in [(false, 0), (true, 0), (true, 50)] {
        hardware.machine.gpu.as_mut().unwrap().guesses_experts = prefetches;
        own_gpu(&mut hardware).tuning.spoilt_guess_percent = spoilt_guess_percent;
        let mut evaluator = load(hardware, &weights, &cached(0.25, &[Lane::Direct]));
        assert_eq!(evaluator.runner().plan().workspace.bytes(BufferId::Prefetched(0)) > 0, prefetches);
        logits.push(tokens().chunks(1).map(|token| evaluator.feed(token).unwrap().to_vec()).collect::<Vec<_>>());
        hardware = evaluator.into_hardware();
    }
    assert!(logits.iter().all(|it| *it == logits[0]));
}
