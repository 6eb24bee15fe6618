//! Qwen's hybrids against the logits of `transformers`, and their recurrent states in the cache.

use super::disk::with_ram;
use super::families::{ALLOWED, Case, partly_cold};
use super::pages::{engine, text};
use super::*;
use crate::engine::Growth;
use crate::engine::batch_room::BatchRoom;
use crate::engine::sequence::Sequence;
use crate::engine::step::Admission;
use crate::kv::{Scope, Token};
use crate::model::Matrix;
use crate::plan::{STATE_POOL, SideBySide, plan};

const HYBRIDS: [&str; 3] = ["qwen35", "qwen35-moe", "qwen3-next"];

pub(super) fn both_back_ends() -> impl Iterator<Item = Hardware> {
    [cpu()].into_iter().chain(gpu())
}

/// Computes all that these sequences lack, in batches. Returns how many tokens that was.
pub(super) fn compute(engine: &mut Engine, sequences: &mut [&mut Sequence]) -> crate::Result<usize> {
    let mut computed = 0;
    while !sequences.iter().all(|sequence| sequence.is_computed()) {
        let (mut room, mut batch) = (BatchRoom::new(&engine.runner, 0), Vec::new());
        for sequence in sequences.iter_mut().filter(|sequence| !sequence.is_computed()) {
            if engine.schedule(sequence, &mut room) == Admission::Scheduled {
                computed += sequence.chunk.len();
                batch.push(&mut **sequence);
            }
        }
        engine.step(batch, None)?;
    }
    Ok(computed)
}

/// A sequence of these `tokens`, with a checkpoint before the last one.
pub(super) fn prompt(tokens: &[Token]) -> Sequence {
    let mut sequence = Sequence::new(tokens.to_vec(), Scope::Common, 0);
    sequence.checkpoints.push(tokens.len() - 1);
    sequence
}

/// How many of the `tokens` had to be computed, and the logits that follow them.
pub(super) fn request(engine: &mut Engine, tokens: &[Token]) -> (usize, Vec<f32>) {
    let mut sequence = prompt(tokens);
    let computed = compute(engine, &mut [&mut sequence]).unwrap();
    engine.finish(&mut sequence);
    (computed, engine.runner.scores(0).logits.to_vec())
}

#[test]
fn every_hybrid_matches_transformers_from_either_form() {
    for mut hardware in both_back_ends() {
        for case in HYBRIDS.into_iter().flat_map(|name| [Case::folder(name), Case::gguf(name)]) {
            hardware = case.check(hardware, &Options::default());
        }
    }
}

#[test]
fn hybrids_match_transformers_in_every_lane_and_from_disk() {
    let (dense, mixture) = (Case::gguf("qwen35"), Case::gguf("qwen3-next"));
    mixture.check(cpu(), &with_ram(&mixture.weights, &cpu(), 0.0, Options::default()));
    let Some(mut hardware) = gpu() else { return };
    for lane in Lane::ALL {
        hardware = dense.check(hardware, &partly_cold(&[lane]));
        hardware = mixture.check(hardware, &Options { hot_ratio: Some(0.65), ..partly_cold(&[lane]) });
    }
    let from_disk = with_ram(&mixture.weights, &hardware, 0.0, Options { hot_ratio: Some(0.0), ..Options::default() });
    mixture.check(hardware, &from_disk);
}

#[test]
fn a_hybrid_matches_transformers_under_the_least_budget_on_the_weakest_device() {
    let (Some(adapter), case) = (testing::adapter(), Case::gguf("qwen35")) else { return };
    let hardware = with_gpu(Gpu::open_weakest(&adapter));
    let options = Options { vram_budget: Some(1), context: Some(192), ..Options::default() };
    let Err(Error::Budget { needed, .. }) = plan(&case.weights, &hardware.machine, &options) else {
        panic!("one byte is too little");
    };
    case.check(hardware, &Options { vram_budget: Some(needed), ..options });
}

#[test]
fn only_attention_has_pages() {
    let cache = |context| {
        let options = Options { context: Some(context), ..Options::default() };
        plan(&Case::gguf("qwen35").weights, &cpu().machine, &options).unwrap()
    };
    let [short, long] = [256, 512].map(cache);
    // One layer of the four has a key and a value of 32 halves for each position.
    assert_eq!(long.summary.cache_bytes - short.summary.cache_bytes, 256 * 2 * 32 * 2);
    assert_eq!(short.cache.pool_page_bytes(STATE_POOL), 3 * 4 * (6 * 16 * 16 + 3 * 10 * 16));
}

#[test]
fn a_rewind_to_anywhere_gives_the_logits_of_transformers() {
    let Case { weights, tokens, logits, .. } = Case::gguf("qwen35");
    let expected = &logits[logits.len() - weights.config.vocab_size..];
    for hardware in both_back_ends() {
        let allowed =
            if hardware.gpu.as_ref().is_some_and(|gpu| gpu.tuning.has_half_inputs()) { FLOAT_ERROR } else { ALLOWED };
        let mut evaluator = load(hardware, &weights, &Options::default());
        evaluator.feed(&tokens).unwrap();
        for length in [137, 137, 139, 64, 70, 1, 138] {
            evaluator.rewind(length);
            evaluator.feed(&[9]).unwrap();
            evaluator.rewind(length);
            let error = error(evaluator.feed(&tokens[length..]).unwrap(), expected);
            assert!(error < allowed, "{error} after a rewind to {length}");
        }
    }
}

#[test]
fn states_that_are_copied_or_come_back_from_ram_change_no_bit() {
    let weights = Case::gguf("qwen35").weights;
    for hardware in both_back_ends() {
        let mut engine = engine(hardware, &weights, &Options { context: Some(128), ..Options::default() });
        let (first, (computed, expected)) = (text(0, 70), request(&mut engine, &text(0, 70)));
        assert_eq!((computed, request(&mut engine, &first)), (70, (1, expected.clone())));
        // Each of these leaves two states, and so they push the first text's out of the back end.
        for other in 0..engine.runner.plan().cache.states.pages as u32 / 2 {
            assert_eq!(request(&mut engine, &text(1 + other, 2)).0, 2);
        }
        assert_eq!(request(&mut engine, &first), (1, expected));
        // A text that parts before the checkpoint has nothing to go on from.
        assert_eq!(request(&mut engine, &[&first[..68], &first[..2]].concat()).0, 70);
    }
}

#[test]
fn sequences_that_share_passes_get_the_bits_that_they_get_alone() {
    check_company(Case::gguf("qwen35-moe"), 0);
}

/// Five sequences decode together, after prompts of a little more than `least_length` tokens.
pub(super) fn check_company(Case { weights, tokens, .. }: Case, least_length: usize) {
    let options = Options { side_by_side: SideBySide { sequences: 5, tokens: 64 }, ..Options::default() };
    for hardware in both_back_ends() {
        let mut evaluator = load(hardware, &weights, &options);
        let (mut alone, mut together) = (vec![Vec::new(); 5], vec![Vec::new(); 5]);
        for (index, alone) in alone.iter_mut().enumerate() {
            evaluator.select(index);
            for steps in [4, 0] {
                evaluator.rewind(0);
                evaluator.feed(&tokens[index..least_length + 2 * index + 1]).unwrap();
                for step in 0..steps {
                    alone.extend_from_slice(evaluator.feed(&[step + index as u32]).unwrap());
                }
            }
        }
        for step in 0..4 {
            let tokens: Vec<_> = (step..step + 5).collect();
            let take = |index: usize, scores: crate::runner::Scores| {
                together[index].extend_from_slice(scores.logits);
                Ok(())
            };
            evaluator.feed_each(&tokens, false, take).unwrap();
        }
        assert!(together == alone);
    }
}

#[test]
fn a_pass_that_fails_does_not_advance_the_states_of_its_other_sequences() {
    const BROKEN: usize = 256;
    let mut weights = Case::gguf("qwen35").weights;
    let Matrix { rows, columns, .. } = weights.embedding;
    let row = |row| if row == BROKEN { vec![f32::NAN; columns] } else { weights.embedding.row(row) };
    let values: Vec<_> = (0..rows).flat_map(row).collect();
    weights.embedding = Matrix::from_file_bytes(Format::F32, rows, columns, bytemuck::cast_slice(&values));
    for hardware in both_back_ends() {
        let mut engine = engine(hardware, &weights, &Options::default());
        let [mut sound, mut broken] = [0, 1].map(|first| prompt(&text(first, 20)));
        compute(&mut engine, &mut [&mut sound, &mut broken]).unwrap();
        sound.tokens.push(text(0, 21)[20]);
        broken.tokens.push(Token::exact(BROKEN as u32));
        assert!(matches!(compute(&mut engine, &mut [&mut sound, &mut broken]), Err(Error::NotFinite)));

        assert_eq!(compute(&mut engine, &mut [&mut sound]).unwrap(), 2);
        let ids: Vec<_> = sound.tokens.iter().map(|token| token.id).collect();
        let mut alone = load(cpu(), &weights, &Options::default());
        assert!(error(engine.runner.scores(0).logits, alone.feed(&ids).unwrap()) < FLOAT_ERROR);
    }
}

#[test]
fn checkpoints_outlast_a_context_that_grows() {
    let weights = Case::gguf("qwen35").weights;
    let options = Options { context: Some(128), context_grows: true, ..Options::default() };
    for hardware in both_back_ends() {
        let mut engine = engine(hardware, &weights, &options);
        let (_, expected) = request(&mut engine, &text(0, 100));
        Growth::new(&engine, weights.clone(), options.clone(), |_| ()).grow(&mut engine, 200).unwrap();
        let (computed, found) = request(&mut engine, &text(0, 100));
        assert!(computed == 1 && error(&found, &expected) < ALLOWED, "{computed}");
        assert_eq!(request(&mut engine, &text(0, 200)).0, 100);
    }
}
