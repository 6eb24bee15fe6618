//! Several sequences over one cache of pages.

use super::*;
use crate::engine::batch_room::BatchRoom;
use crate::engine::sequence::Sequence;
use crate::engine::step::Admission;
use crate::kv::{Scope, Token};
use crate::model::{AttentionSpec, Mixer};

pub(super) fn text(first: u32, length: u32) -> Vec<Token> {
    (0..length).map(|index| Token::exact((first + index * 37) % 256)).collect()
}

pub(super) fn engine(hardware: Hardware, weights: &Weights, options: &Options) -> Engine {
    Engine::load_on(hardware, weights.clone(), options, &|_, _| Ok(())).unwrap()
}

/// Runs a sequence alone. Returns how many tokens were computed, or `None` if it has to wait for pages.
fn step(engine: &mut Engine, sequence: &mut Sequence) -> Option<usize> {
    if engine.schedule(sequence, &mut BatchRoom::new(&engine.runner, 0)) == Admission::NoPages {
        return None;
    }
    engine.step([&mut *sequence], None).unwrap();
    Some(sequence.chunk.len())
}

/// How many of the `tokens` had to be computed, and the logits that follow them.
pub(super) fn request(engine: &mut Engine, tokens: &[Token]) -> (usize, Vec<f32>) {
    let (mut sequence, mut computed) = (Sequence::new(tokens.to_vec(), Scope::Common, usize::MAX), 0);
    while !sequence.is_computed() {
        computed += step(engine, &mut sequence).unwrap();
    }
    engine.finish(&mut sequence);
    (computed, engine.runner.scores(0).logits.to_vec())
}

#[test]
fn pages_that_are_copied_or_come_back_from_ram_change_no_bit() {
    let weights = open(&RandomModel::default());
    let (first, other) = (text(0, 150), text(1, 190));
    let branch = [&first[..100], &other[..1]].concat();
    for cache_type in [CacheType::F16, CacheType::Q8_0] {
        for hardware in [cpu()].into_iter().chain(gpu()) {
            let mut engine =
                engine(hardware, &weights, &Options { context: Some(256), cache_type, ..Options::default() });
            request(&mut engine, &first);
            let expected = [request(&mut engine, &first), request(&mut engine, &branch)];
            assert_eq!([expected[0].0, expected[1].0], [1, 1]);
            assert_eq!(request(&mut engine, &other).0, other.len());
            request(&mut engine, &text(2, 256));
            assert_eq!([request(&mut engine, &first), request(&mut engine, &branch)], expected);

            let ids: Vec<_> = branch.iter().map(|token| token.id).collect();
            let mut alone = load(cpu(), &weights, &Options { cache_type, ..Options::default() });
            assert!(error(&expected[1].1, alone.feed(&ids).unwrap()) < QUANTISED_ERROR);
        }
    }
}

#[test]
fn a_sequence_waits_while_others_hold_the_pages() {
    let mut engine =
        engine(cpu(), &open(&RandomModel::default()), &Options { context: Some(128), ..Options::default() });
    let [mut first, mut second] = [0, 1].map(|start| Sequence::new(text(start, 100), Scope::Common, 0));
    assert_eq!(step(&mut engine, &mut first), Some(100));
    assert_eq!(step(&mut engine, &mut second), None);
    engine.set_aside(&mut first);
    assert_eq!(step(&mut engine, &mut second), Some(100));
    assert_eq!(step(&mut engine, &mut first), None);
    engine.finish(&mut second);
    assert_eq!(step(&mut engine, &mut first), Some(1));
}

#[test]
fn the_pages_behind_a_window_are_used_again() {
    const CONTEXT: usize = 4096;
    let mut weights = open(&floats(RandomModel::default()));
    let options = Options { context: Some(CONTEXT), ..Options::default() };
    let whole = crate::plan::plan(&weights, &cpu().machine, &options).unwrap().summary.cache_bytes;
    for layer in &mut weights.config.layers {
        layer.mixer = Mixer::Attention(AttentionSpec { window: Some(20), ..layer.attention().unwrap() });
    }
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let mut engine = engine(hardware, &weights, &options);
        let pages = engine.runner.plan().cache.pools[1].pages as u32;
        assert!(engine.summary().cache_bytes < whole * 2 / 3);
        // Two layers see no further back than two windows, and RoPE depends only on distances.
        let long = text(0, (pages + 2) * 64 + 5);
        let (found, expected) = (request(&mut engine, &long).1, request(&mut engine, &long[long.len() - 40..]).1);
        assert!(error(&found, &expected) < FLOAT_ERROR, "{}", error(&found, &expected));
    }
}

#[test]
fn a_small_budget_keeps_one_window_and_texts_take_turns_in_it() {
    let Some(hardware) = gpu() else { return };
    let mut weights = open(&floats(RandomModel::default()));
    for layer in &mut weights.config.layers {
        layer.mixer = Mixer::Attention(AttentionSpec { window: Some(128), ..layer.attention().unwrap() });
    }
    let roomy = Options { context: Some(4096), ..Options::default() };
    let mut tight = roomy.clone();
    let mut pages = Vec::new();
    for budget in (1..=64).rev().map(|it| it << 18) {
        let options = Options { vram_budget: Some(budget), ..roomy.clone() };
        let Ok(plan) = crate::plan::plan(&weights, &hardware.machine, &options) else { break };
        pages.push(plan.cache.pools[1].pages - plan.pace.chunk.div_ceil(64));
        tight = options;
    }
    assert_eq!(pages.last(), Some(&4), "{pages:?}");

    let (mut engine, mut reference) = (engine(hardware, &weights, &tight), engine(cpu(), &weights, &roomy));
    let (first, other) = (text(0, 420), text(1, 330));
    for tokens in [&first[..400], &other, &first, &[&first[..410], &other[..3]].concat()] {
        let error = error(&request(&mut engine, tokens).1, &request(&mut reference, tokens).1);
        assert!(error < FLOAT_ERROR, "{error}");
    }
}

#[test]
fn a_prompt_never_reuses_what_was_decoded_under_sketches() {
    let weights = super::sketches::sketched(96, false);
    let options = Options { hot_ratio: Some(0.0), fetch: Some(0.5), ..Options::default() };
    let prompt = text(0, 30);
    let mut reply = prompt.clone();
    for token in &mut reply[20..] {
        token.is_sketched = true;
    }
    let (_, expected) = request(&mut engine(cpu(), &weights, &options), &prompt);
    let mut engine = engine(cpu(), &weights, &options);
    assert!(error(&request(&mut engine, &reply).1, &expected) > 0.03);
    let (computed, found) = request(&mut engine, &prompt);
    assert!(computed == 10 && error(&found, &expected) < 1e-5, "{computed}");
}
