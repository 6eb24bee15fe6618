//! Trees of guesses against the same tokens decoded one by one, and MTP heads against `transformers`.

use rand::{Rng, RngExt, SeedableRng};

use super::families::{ALLOWED, Case, partly_cold};
use super::pages::{engine, text};
use super::*;
use crate::engine::batch_room::BatchRoom;
use crate::engine::draft::{Guesser, Member, guess_for};
use crate::engine::sequence::Sequence;
use crate::engine::step::Admission;
use crate::engine::{Growth, ModelFiles};
use crate::kv::{Scope, Token};
use crate::plan::{Drafter, Guessing, SideBySide};
use crate::{Event, Model, ReplyOptions};

/// The guesses after it cross from one page to the next.
const PROMPT_LENGTH: usize = 61;

pub(super) fn verifying(options: Options) -> Options {
    let side_by_side = SideBySide { sequences: 3, tokens: 256 };
    Options {
        guessing: Guessing { looks_up: true, ..Guessing::default() },
        context: Some(256),
        side_by_side,
        ..options
    }
}

fn schedule(engine: &mut Engine, sequence: &mut Sequence) {
    assert_eq!(engine.schedule(sequence, &mut BatchRoom::new(&engine.runner, 0)), Admission::Scheduled);
}

/// The logits after `tokens`, of which all but the prompt are decoded one by one.
fn one_by_one(engine: &mut Engine, tokens: &[Token]) -> Vec<Vec<f32>> {
    let mut sequence = Sequence::new(tokens[..PROMPT_LENGTH].to_vec(), Scope::private(), 0);
    let mut logits = Vec::new();
    for length in PROMPT_LENGTH..=tokens.len() {
        sequence.tokens = tokens[..length].to_vec();
        schedule(engine, &mut sequence);
        engine.step([&mut sequence], None).unwrap();
        logits.push(engine.runner.scores(0).logits.to_vec());
    }
    engine.finish(&mut sequence);
    logits
}

/// For each of the `sizes`, verifies a random tree of so many rows for each of some sequences, and keeps the path to its last row.
/// The last `wrong` guesses of a chain are rejected. Returns the largest error in the logits along the accepted paths.
pub(super) fn worst_error(engine: &mut Engine, sequences: u32, sizes: &[usize], wrong: usize) -> f32 {
    let mut random = rand_pcg::Pcg32::seed_from_u64(3);
    let branches = engine.runner.plan().costs.has_branches;
    let start = |first| (Sequence::new(text(first, PROMPT_LENGTH as u32), Scope::private(), 0), Vec::new());
    let mut all: Vec<(Sequence, Vec<Vec<f32>>)> = (0..sequences).map(start).collect();
    for (sequence, logits) in &mut all {
        schedule(engine, sequence);
        engine.step([&mut *sequence], None).unwrap();
        logits.push(engine.runner.scores(0).logits.to_vec());
    }
    for &rows in sizes {
        for (sequence, _) in &mut all {
            sequence.tokens.push(Token::exact(random.next_u32() % 250));
            schedule(engine, sequence);
            assert!(engine.reserve(sequence, rows));
            for row in 1..rows {
                let parent =
                    if branches { random.random_range(row / 2..row).min(row.saturating_sub(2)) } else { row - 1 };
                sequence.guess(random.next_u32() % 250, parent);
            }
        }
        engine.step(all.iter_mut().map(|(sequence, _)| sequence), None).unwrap();
        let last = if branches { rows - 1 } else { rows.saturating_sub(1 + wrong) };
        for (sequence, logits) in &mut all {
            let mut path: Vec<_> = sequence.path_back_from(last).chain([0]).collect();
            path.reverse();
            for row in path {
                if engine.output_of(sequence, row).is_none() {
                    engine.score(&[(sequence, row)]).unwrap();
                }
                logits.push(engine.runner.scores(engine.output_of(sequence, row).unwrap()).logits.to_vec());
                sequence.tokens.extend(row.checked_sub(1).map(|index| Token::exact(sequence.guesses[index].token)));
            }
        }
        if rows > 1 {
            engine.accept(&mut all.iter_mut().map(|(sequence, _)| (sequence, last)).collect::<Vec<_>>()).unwrap();
        }
        for (sequence, _) in &mut all {
            assert!(sequence.is_computed());
            sequence.guesses.clear();
        }
    }
    let mut worst: f32 = 0.0;
    for (mut sequence, logits) in all {
        engine.finish(&mut sequence);
        let expected = one_by_one(engine, &sequence.tokens);
        assert_eq!(logits.len(), expected.len());
        for (found, expected) in logits.iter().zip(&expected) {
            let error = if found == expected { 0.0 } else { error(found, expected).max(f32::MIN_POSITIVE) };
            assert!(error.is_finite());
            worst = worst.max(error);
        }
    }
    worst
}

#[test]
fn on_the_cpu_a_tree_has_the_bits_of_its_paths_alone() {
    let windowed = Case::folder("mistral").weights;
    let models = [RandomModel::default(), RandomModel::moe(), RandomModel::powerinfer()].map(|model| open(&model));
    for weights in models.iter().chain([&windowed]) {
        for cache_type in [CacheType::F16, CacheType::Q8_0] {
            let mut engine = engine(cpu(), weights, &verifying(Options { cache_type, ..Options::default() }));
            assert_eq!(worst_error(&mut engine, 1, &[8, 128, 2, 1], 1), 0.0);
            assert_eq!(worst_error(&mut engine, 2, &[20, 3, 1], 1), 0.0);
        }
    }
}

#[test]
fn a_recurrent_state_takes_only_the_guesses_that_were_right() {
    // The prompt is far past the budget of Qwen4's sparse attention.
    let [qwen35, qwen4, odd] =
        [Case::gguf("qwen35"), Case::gguf("qwen4"), Case::folder("qwen4-odd")].map(|it| it.weights);
    let on_gpu = gpu().into_iter().flat_map(|gpu| [(gpu.clone(), &qwen35), (gpu, &qwen4)]);
    for (hardware, weights) in [&qwen35, &qwen4, &odd].map(|weights| (cpu(), weights)).into_iter().chain(on_gpu) {
        let mut engine = engine(hardware, weights, &verifying(Options::default()));
        assert_eq!(worst_error(&mut engine, 1, &[8, 2, 1, 5, 1], 1), 0.0);
        assert_eq!(worst_error(&mut engine, 2, &[4, 3, 1], 1), 0.0);
        // A whole pass of guesses is rejected at each place in a block.
        assert_eq!(worst_error(&mut engine, 1, &[8, 8, 8, 8, 8, 1], 7), 0.0);
    }
}

fn check_trees_on(mut hardware: Hardware, allowed: f32) {
    let weights = open(&floats(RandomModel::default()));
    for options in [Options::default(), partly_cold(&Lane::ALL)] {
        let mut engine = engine(hardware, &weights, &verifying(options));
        for (sequences, sizes) in [(1, &[8, 128, 30, 1][..]), (2, &[4, 50, 1])] {
            let error = worst_error(&mut engine, sequences, sizes, 1);
            assert!(error < allowed, "{sequences} sequences are off by {error}");
        }
        hardware = engine.runner.into_hardware();
    }
}

#[test]
fn on_a_gpu_a_tree_gives_the_logits_of_its_paths() {
    if let Some(hardware) = gpu() {
        check_trees_on(hardware, FLOAT_ERROR);
    }
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn a_tree_gives_the_logits_of_its_paths_on_matrix_units() {
    check_trees_on(with_gpu(Gpu::open_with_matrix_units()), FLOAT_ERROR);
}

#[test]
fn an_mtp_head_guesses_as_that_of_transformers_does() {
    let devices: Vec<_> = [cpu()].into_iter().chain(gpu()).collect();
    for name in ["qwen35", "qwen35-moe", "qwen3-next", "qwen4", "qwen4-odd", "glm4-moe", "glm4-moe-lite"] {
        // It holds the logits of a few guesses after the text. Each follows the likeliest of the one before.
        let bytes = std::fs::read(format!("tests/families/{name}/mtp_reference.safetensors")).unwrap();
        let reference = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(reference.tensor("logits").unwrap().data());
        let converted = (name != "qwen4-odd").then(|| (Case::gguf(name), devices.len() - 1));
        for (Case { weights, tokens, .. }, device) in converted.into_iter().chain([(Case::folder(name), 0)]) {
            let head = Drafter { name: "mtp".into(), weights: weights.mtp.clone().unwrap().unwrap() };
            for (expected, rows) in expected.chunks(weights.config.vocab_size).zip(2..) {
                let guessing =
                    Guessing { is_named: true, drafter: Some(head.clone()), rows: Some(rows), ..Guessing::default() };
                let mut engine = engine(devices[device].clone(), &weights, &Options { guessing, ..Options::default() });
                let tokens: Vec<_> = tokens.iter().copied().map(Token::exact).collect();
                let (mut sequence, mut guesser) = (Sequence::new(Vec::new(), Scope::Common, 0), Guesser::new(0.0));
                for end in [70, tokens.len().midpoint(70), tokens.len() - 1] {
                    (sequence.tokens, sequence.prompt_length) = (tokens[..end].to_vec(), end);
                    schedule(&mut engine, &mut sequence);
                    guesser.keep_up(&mut engine, &mut sequence);
                    engine.step([&mut sequence], None).unwrap();
                    guesser.learn(&engine, &sequence, 0);
                }
                sequence.tokens = tokens;
                schedule(&mut engine, &mut sequence);
                guess_for(
                    &mut engine,
                    &mut [Member { sequence: &mut sequence, guesser: &mut guesser, tokens_left: 9 }],
                );
                assert_eq!(sequence.guesses.len(), rows - 1, "{name}");
                engine.runner.need_all_logits(0).unwrap();
                let rounds = engine.runner.gpu().is_some_and(|gpu| gpu.tuning.has_half_inputs());
                let error = error(engine.runner.scores(0).logits, expected);
                assert!(error < if rounds { FLOAT_ERROR } else { ALLOWED }, "{name}, {rows} rows: {error}");
            }
        }
    }
}

#[test]
fn a_drafter_keeps_its_cache_while_the_context_grows() {
    let location = Location::Gguf("models/yardstick/hybrid.Q4_K_M.gguf".into());
    let [grown, fixed] = [24, 1024].map(|context| {
        let ModelFiles { weights, text, .. } = ModelFiles::at(&location, Quantisation::None).unwrap();
        let head = Drafter { name: "mtp".into(), weights: weights.mtp.clone().unwrap().unwrap() };
        let guessing = Guessing { is_named: true, drafter: Some(head), rows: Some(2), ..Guessing::default() };
        let options = Options { guessing, context: Some(context), context_grows: true, ..Options::default() };
        let engine = engine(cpu(), &weights, &options);
        let growth = Growth::new(&engine, weights.clone(), options, |_| ());
        let model = Model::new(engine, Some(growth), &weights, text, std::sync::Arc::new(|_| {})).unwrap();
        let mut session = model.session().unwrap();
        let options = ReplyOptions::default().with_max_tokens(80).with_sampling(Sampling::greedy());
        let last = session.complete("Question: Tom has 12 apples", &options).unwrap().last();
        let Some(Ok(Event::Done { statistics, .. })) = last else { panic!("the reply has no end") };
        (session.tokens().to_vec(), statistics.passes)
    });
    assert_eq!(grown.0, fixed.0);
    assert!(grown.1 < 60 && grown.1.abs_diff(fixed.1) <= 1, "{} and {} passes", grown.1, fixed.1);
}

#[test]
fn a_drafter_reuses_no_more_of_a_strangers_text_than_its_model() {
    let weights = open(&RandomModel::default());
    let drafter = Some(Drafter { name: "same".into(), weights: weights.clone().into() });
    let guessing = Guessing { is_named: true, drafter, rows: Some(2), ..Guessing::default() };
    let mut engine = engine(cpu(), &weights, &Options { guessing, ..Options::default() });
    let mut drafters_start = |shared: usize| {
        let tokens = [&text(0, 100)[..shared], &text(shared as u32, 100 - shared as u32)].concat();
        let (mut sequence, mut guesser) = (Sequence::new(tokens, Scope::Common, 0), Guesser::new(0.0));
        schedule(&mut engine, &mut sequence);
        guesser.keep_up(&mut engine, &mut sequence);
        let start = sequence.draft.as_ref().map_or(sequence.chunk.start, |draft| draft.chunk.start);
        engine.step([&mut sequence], None).unwrap();
        sequence.tokens.push(Token::exact(1));
        schedule(&mut engine, &mut sequence);
        guess_for(&mut engine, &mut [Member { sequence: &mut sequence, guesser: &mut guesser, tokens_left: 9 }]);
        let own_start = sequence.draft.as_ref().unwrap().chunk.start;
        sequence.guesses.clear();
        engine.finish(&mut sequence);
        start.max(own_start)
    };
    assert_eq!([100, 40, 90].map(&mut drafters_start), [0, 0, 64]);
}
