//! Qwen4 against the logits of `transformers`, far past the budget of its sparse attention, and its states in the cache.

use super::disk::with_ram;
use super::families::{ALLOWED, Case, partly_cold};
use super::hybrids::{both_back_ends, check_company, compute, prompt, request};
use super::pages::{engine, text};
use super::*;
use crate::engine::Growth;
use crate::engine::batch_room::BatchRoom;
use crate::kv::Token;
use crate::plan::{Pace, plan};

/// The error that is allowed on this hardware. Matrix units round a prompt's activations to f16.
fn allowed(hardware: &Hardware) -> f32 {
    if hardware.gpu.as_ref().is_some_and(|gpu| gpu.tuning.has_half_inputs()) { FLOAT_ERROR } else { ALLOWED }
}

fn last_logits(case: &Case) -> &[f32] {
    &case.logits[case.logits.len() - case.weights.config.vocab_size..]
}

#[test]
fn it_matches_transformers_from_either_form_and_at_odd_sizes() {
    for mut hardware in both_back_ends() {
        for case in [Case::folder("qwen4"), Case::gguf("qwen4"), Case::folder("qwen4-odd")] {
            hardware = case.check(hardware, &Options::default());
        }
    }
}

#[test]
fn it_matches_transformers_in_every_lane_and_from_disk() {
    let case = Case::gguf("qwen4");
    case.check(cpu(), &with_ram(&case.weights, &cpu(), 0.0, Options::default()));
    let Some(mut hardware) = gpu() else { return };
    for lane in Lane::ALL {
        hardware = case.check(hardware, &Options { hot_ratio: Some(0.65), ..partly_cold(&[lane]) });
    }
    let from_disk = with_ram(&case.weights, &hardware, 0.0, Options { hot_ratio: Some(0.0), ..Options::default() });
    case.check(hardware, &from_disk);
}

#[test]
fn the_weakest_device_under_the_least_budget_agrees_with_the_cpu() {
    let (Some(adapter), case) = (testing::adapter(), Case::gguf("qwen4")) else { return };
    let (hardware, options) = (
        with_gpu(Gpu::open_weakest(&adapter)),
        Options { vram_budget: Some(1), context: Some(64), ..Options::default() },
    );
    let Err(Error::Budget { needed, .. }) = plan(&case.weights, &hardware.machine, &options) else {
        panic!("one byte is too little");
    };
    // Every matrix is cold here, which is slow, so the text goes only a little past the budget of attention.
    let [actual, expected] =
        [(hardware, Options { vram_budget: Some(needed), ..options }), (cpu(), Options::default())].map(
            |(hardware, options)| load(hardware, &case.weights, &options).feed(&case.tokens[..26]).unwrap().to_vec(),
        );
    assert!(error(&actual, &expected) < ALLOWED);
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn it_matches_transformers_on_matrix_units() {
    Case::gguf("qwen4").check(with_gpu(Gpu::open_with_matrix_units()), &Options::default());
}

#[test]
fn a_context_whose_blocks_take_two_rounds_and_several_turns_changes_nothing() {
    let Some(hardware) = gpu() else { return };
    Case::folder("qwen4-odd").check(hardware, &Options { context: Some(100_000), ..Options::default() });
}

#[test]
fn weights_that_are_quantised_on_load_give_nearly_the_same_logits() {
    let case = Case::folder("qwen4-odd");
    let weights = Weights::open(&Location::Folder("tests/families/qwen4-odd".into()), Quantisation::Q8_0).unwrap();
    // So few tokens see all their blocks, so no choice of one can turn on rounding.
    let tokens = &case.tokens[..17];
    let expected = load(cpu(), &case.weights, &Options::default()).feed(tokens).unwrap().to_vec();
    for hardware in both_back_ends() {
        let mut evaluator = load(hardware, &weights, &Options::default());
        evaluator.feed(&tokens[..16]).unwrap();
        let error = error(evaluator.feed(&tokens[16..]).unwrap(), &expected);
        assert!((ALLOWED..QUANTISED_ERROR).contains(&error), "{error}");
    }
}

#[test]
fn a_rewind_into_a_block_or_an_n_gram_gives_the_logits_of_transformers() {
    let case = Case::gguf("qwen4");
    for hardware in both_back_ends() {
        let allowed = allowed(&hardware);
        let mut evaluator = load(hardware, &case.weights, &Options::default());
        evaluator.feed(&case.tokens).unwrap();
        for length in [137, 70, 138] {
            evaluator.rewind(length);
            evaluator.feed(&[9, 10, 11]).unwrap();
            evaluator.rewind(length);
            let error = error(evaluator.feed(&case.tokens[length..]).unwrap(), last_logits(&case));
            assert!(error < allowed, "{error} after a rewind to {length}");
        }
    }
}

#[test]
fn a_text_goes_on_from_a_checkpoint_within_a_block_after_another_has_and_after_a_stay_in_ram() {
    let case = Case::gguf("qwen4");
    let whole: Vec<_> = case.tokens.iter().map(|&id| Token::exact(id)).collect();
    let options = Options { context: Some(192), context_grows: true, ..Options::default() };
    for hardware in both_back_ends() {
        let (allowed, mut engine) = (allowed(&hardware), engine(hardware, &case.weights, &options));
        request(&mut engine, &whole[..131]);
        assert_eq!(request(&mut engine, &[&whole[..130], &text(1, 7)].concat()).0, 7);
        Growth::new(&engine, case.weights.clone(), options.clone(), |_| ()).grow(&mut engine, 300).unwrap();
        let (computed, logits) = request(&mut engine, &whole);
        assert!(computed <= 10 && error(&logits, last_logits(&case)) < allowed, "{computed}");
    }
}

#[test]
fn sequences_that_share_passes_get_the_bits_that_they_get_alone() {
    check_company(Case::gguf("qwen4"), 30);
}

#[test]
fn prompts_that_share_passes_each_match_transformers() {
    let case = Case::gguf("qwen4");
    let whole: Vec<_> = case.tokens.iter().map(|&id| Token::exact(id)).collect();
    for hardware in both_back_ends() {
        let allowed = allowed(&hardware);
        // Only where some weights are cold does a GPU give several prompts one pass.
        let mut engine = engine(hardware, &case.weights, &Options { hot_ratio: Some(0.65), ..Options::default() });
        let (mut other, mut own) = (prompt(&text(1, 23)), prompt(&whole[..50]));
        compute(&mut engine, &mut [&mut other, &mut own]).unwrap();
        own.tokens.extend(&whole[50..]);
        compute(&mut engine, &mut [&mut own]).unwrap();
        assert!(error(engine.runner.scores(0).logits, last_logits(&case)) < allowed);
    }
}

#[test]
fn chunks_of_a_prompt_shrink_only_as_fast_as_the_indexers_work_grows() {
    let longest_chunk = |name| {
        let engine = engine(cpu(), &Case::gguf(name).weights, &Options::default());
        BatchRoom::new(&engine.runner, 0).longest_chunk(12_000_000)
    };
    assert_eq!(["qwen4", "qwen35"].map(longest_chunk), [Pace::UNMEASURED.chunk, 32]);
}

#[test]
fn a_table_whose_file_has_changed_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::copy("tests/families/qwen4/model.gguf", &path).unwrap();
    let mut weights = Weights::open(&Location::Gguf(path.clone()), Quantisation::None).unwrap();
    // Only the table is then read from that file after the load.
    weights.embedding = Case::gguf("qwen4").weights.embedding;
    let mut evaluator = load(cpu(), &weights, &Options::default());
    std::fs::File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
    assert!(matches!(evaluator.feed(&[1, 2, 3]), Err(Error::FileChanged { .. })));
}
