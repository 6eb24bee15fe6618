//! Rows of several sequences in one pass on a GPU.

use super::disk::with_ram;
use super::experts::firm_mixture;
use super::pages::{engine, text};
use super::*;
use crate::engine::batch_room::BatchRoom;
use crate::engine::sequence::Sequence;
use crate::engine::step::Admission;
use crate::kv::{Scope, Token};
use crate::plan::SideBySide;
use crate::runner::Traffic;

const STEPS: usize = 2;

fn options(hot_ratio: f64, lanes: &[Lane]) -> Options {
    let side_by_side = SideBySide { sequences: 20, tokens: 128 };
    Options {
        context: Some(128),
        side_by_side,
        hot_ratio: Some(hot_ratio),
        lanes: Some(lanes.into()),
        ..Options::default()
    }
}

/// The logits of so many sequences, as `[step][sequence]`, when they decode in `groups` of these sizes. The first has
/// a second page. Also returns what the decoding read.
fn decode(engine: &mut Engine, groups: &[usize]) -> (Vec<Vec<f32>>, Traffic) {
    let prompt = |index: u32| text(index, if index == 0 { 63 } else { 1 });
    let mut sequences: Vec<_> = (0..groups.iter().sum::<usize>() as u32)
        .map(|index| Sequence::new(prompt(index), Scope::private(), 0))
        .collect();
    while !sequences[0].is_computed() {
        step(engine, &mut sequences[..1]);
    }
    for sequence in sequences[1..].chunks_mut(1) {
        step(engine, sequence);
    }
    engine.runner.take_traffic();
    let mut logits = Vec::new();
    for round in 0..STEPS {
        for (index, sequence) in sequences.iter_mut().enumerate() {
            sequence.tokens.push(Token { id: (7 * index + 100 * round) as u32, is_sketched: engine.has_sketches() });
        }
        let mut rest = &mut sequences[..];
        for &size in groups {
            logits.extend(step(engine, rest.split_off_mut(..size).unwrap()));
        }
    }
    for sequence in &mut sequences {
        engine.finish(sequence);
    }
    (logits, engine.runner.take_traffic())
}

/// Runs the next chunk of each sequence in one pass, and returns their logits.
fn step(engine: &mut Engine, sequences: &mut [Sequence]) -> Vec<Vec<f32>> {
    let mut room = BatchRoom::new(&engine.runner, sequences.iter().filter(|it| it.is_decoding()).count());
    for sequence in sequences.iter_mut() {
        assert_eq!(engine.schedule(sequence, &mut room), Admission::Scheduled);
    }
    engine.step(sequences.iter_mut(), None).unwrap();
    (0..sequences.len()).map(|segment| engine.runner.scores(segment).logits.to_vec()).collect()
}

#[track_caller]
fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(error(found, expected) < FLOAT_ERROR, "row {index} is off by {}", error(found, expected));
    }
}

/// Each case also gives the most that the rows may read of the cold bytes that they read alone.
fn assert_company_changes_no_bit(cases: &[(&Weights, Options, f64)]) {
    let Some(mut hardware) = gpu() else { return };
    for (case, (weights, options, most_read)) in cases.iter().enumerate() {
        let mut engine = engine(hardware, weights, options);
        let (alone, together) = (decode(&mut engine, &[1; 10]), decode(&mut engine, &[3, 7]));
        assert!(together.0 == alone.0, "case {case}");
        assert_eq!((together.1.tokens, together.1.picked), (alone.1.tokens, alone.1.picked), "case {case}");
        let read = [together.1, alone.1].map(|traffic| traffic.cold_bytes_per_token);
        assert!(read[0] <= most_read * read[1], "case {case} read {read:?}");
        hardware = engine.runner.into_hardware();
    }
}

#[test]
fn company_changes_no_bit_of_a_few_dense_rows() {
    let dense = open(&RandomModel { neurons: 416, ..RandomModel::default() });
    let windowed = Weights::open(&Location::Folder("tests/families/mistral".into()), Quantisation::None).unwrap();
    assert_company_changes_no_bit(&[
        (&dense, options(0.3, &Lane::ALL), 0.21),
        (&dense, Options { cache_type: CacheType::Q8_0, ..options(1.0, &Lane::ALL) }, 0.0),
        (&windowed, options(1.0, &Lane::ALL), 0.0),
    ]);
}

#[test]
fn company_changes_no_bit_of_a_few_rows_that_select_neurons() {
    let (sparse, sketched) = (open(&RandomModel::powerinfer()), super::sketches::sketched(96, false));
    let Some(hardware) = gpu() else { return };
    assert_company_changes_no_bit(&[
        (&sparse, options(0.3, &Lane::ALL), 1.0),
        (&sparse, options(0.3, &[Lane::Direct]), 0.6),
        (&sparse, with_ram(&sparse, &hardware, 0.3, options(0.3, &Lane::ALL)), 1.0),
        (&sketched, Options { fetch: Some(0.5), ..options(0.4, &[Lane::Direct, Lane::Cpu]) }, 1.0),
    ]);
}

#[test]
fn company_changes_no_bit_of_a_few_rows_that_select_experts() {
    let moe = open(&RandomModel::moe());
    let shared = Location::Folder("tests/families/qwen2-moe-dense-first".into());
    let shared = Weights::open(&shared, Quantisation::None).unwrap();
    assert_company_changes_no_bit(&[
        (&moe, options(0.6, &[Lane::Direct]), 1.1),
        (&moe, options(0.6, &[Lane::Staged]), 1.1),
        (&moe, options(0.0, &[Lane::Direct]), 1.0),
        (&moe, options(1.0, &[Lane::Direct]), 0.0),
        (&shared, options(0.5, &[Lane::Direct]), 1.0),
    ]);
}

/// Which lane runs a missed expert follows the cache's state, and the CPU rounds differently.
#[test]
fn rows_that_leave_experts_to_the_cpu_agree_within_rounding() {
    let ((weights, _), Some(mut hardware)) = (firm_mixture(), gpu()) else { return };
    for posts_early in [true, false] {
        hardware.machine.rates.as_mut().unwrap().direct.as_mut().unwrap().posts_early = posts_early;
        let mut engine = engine(hardware, &weights, &options(0.6, &[Lane::Direct, Lane::Cpu]));
        let (alone, (together, traffic)) = (decode(&mut engine, &[1; 7]).0, decode(&mut engine, &[7]));
        assert_close(&together, &alone);
        assert!(traffic.lane_bytes_per_token[Lane::Cpu as usize] > 0.0);
        hardware = engine.runner.into_hardware();
    }
}

#[test]
fn a_slow_cpu_hands_its_neurons_to_the_bus_as_the_rows_grow() {
    let (weights, Some(mut hardware)) = (open(&floats(RandomModel::default())), gpu()) else { return };
    hardware.machine.rates.as_mut().unwrap().multiply_adds = Some(crate::plan::MultiplyAdds { gpu: 1e13, cpu: 1e10 });
    let mut engine = engine(hardware, &weights, &options(0.0, &[Lane::Direct, Lane::Cpu]));
    let [alone, few, many] = [&[1; 20][..], &[4], &[20]].map(|groups| decode(&mut engine, groups));
    assert_close(&many.0, &alone.0);
    let on_cpu = [&alone, &few, &many].map(|(_, traffic)| traffic.lane_bytes_per_token[Lane::Cpu as usize] > 1.0);
    assert_eq!(on_cpu, [true, true, false]);
    assert!((20.0 * many.1.cold_bytes_per_token / alone.1.cold_bytes_per_token - 1.0).abs() < 1e-6);
}

fn assert_decoded_rows_ride_with_prompts(hardware: Hardware) {
    let weights = open(&floats(RandomModel::default()));
    let mut engine = engine(hardware, &weights, &options(0.5, &[Lane::Direct, Lane::Cpu]));
    for lengths in [[1, 3, 1, 2], [1, 67, 1, 37]] {
        let start =
            || (0..).zip(lengths).map(|(first, length)| Sequence::new(text(first, length), Scope::private(), 0));
        let (mut apart, mut together): (Vec<_>, Vec<_>) = (start().collect(), start().collect());
        // One of the decoded rows has a past.
        for sequences in [&mut apart, &mut together] {
            sequences[2] = Sequence::new(text(9, 70), Scope::private(), 0);
            step(&mut engine, &mut sequences[2..3]);
            sequences[2].tokens.push(Token::exact(5));
        }
        let expected: Vec<_> = apart.chunks_mut(1).flat_map(|sequence| step(&mut engine, sequence)).collect();
        assert_close(&step(&mut engine, &mut together), &expected);
        for sequence in apart.iter_mut().chain(&mut together) {
            engine.finish(sequence);
        }
    }
}

#[test]
fn decoded_rows_ride_with_prompts_when_weights_are_cold() {
    if let Some(hardware) = gpu() {
        assert_decoded_rows_ride_with_prompts(hardware);
    }
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn decoded_rows_ride_with_prompts_on_matrix_units() {
    assert_decoded_rows_ride_with_prompts(with_gpu(Gpu::open_with_matrix_units()));
}

#[test]
fn a_long_prompt_leaves_room_for_decoded_rows_only_where_they_ride() {
    let (weights, Some(mut hardware)) = (open(&RandomModel::default()), gpu()) else { return };
    for (hot_ratio, rides) in [(0.5, true), (1.0, false)] {
        let mut engine = engine(hardware, &weights, &options(hot_ratio, &Lane::ALL));
        let (chunk, mut room) = (engine.runner.plan().pace.chunk, BatchRoom::new(&engine.runner, 1));
        let [mut prompt, mut reply] = [128, 1].map(|length| Sequence::new(text(0, length), Scope::private(), 0));
        assert_eq!(engine.schedule(&mut prompt, &mut room), Admission::Scheduled);
        assert_eq!(engine.schedule(&mut reply, &mut room) == Admission::Scheduled, rides);
        assert_eq!(prompt.chunk.len(), chunk - usize::from(rides));
        hardware = engine.runner.into_hardware();
    }
}

#[test]
fn each_row_gets_its_highest_logits_or_all_of_them() {
    let Some(hardware) = gpu() else { return };
    let weights = open(&RandomModel { vocabulary: 3001, ..RandomModel::default() });
    let mut engine = engine(hardware, &weights, &options(1.0, &Lane::ALL));
    let start = || [0, 1, 2].map(|first| Sequence::new(text(first, 1), Scope::private(), 0));
    let (expected, mut sequences) = (step(&mut engine, &mut start()), start());
    // Stale logits must not pass for the right ones.
    step(&mut engine, &mut [3, 4, 5].map(|first| Sequence::new(text(first, 1), Scope::private(), 0)));
    (sequences[0].top_k_suffices, sequences[2].top_k_suffices) = (true, true);
    assert_eq!(step(&mut engine, &mut sequences)[1], expected[1]);
    for segment in [2, 0] {
        assert!(crate::gpu::check::twins::is_top(engine.runner.scores(segment).top_k.to_vec(), &expected[segment]));
        engine.runner.need_all_logits(segment).unwrap();
        let scores = engine.runner.scores(segment);
        assert_eq!((scores.logits, scores.top_k.len()), (&expected[segment][..], 0));
    }
}
