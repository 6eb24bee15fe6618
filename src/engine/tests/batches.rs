//! Rows of several sequences in one pass.

use super::disk::with_ram;
use super::experts::as_floats;
use super::pages::{engine, text};
use super::*;
use crate::Cancel;
use crate::engine::ModelFiles;
use crate::engine::batch_room::BatchRoom;
use crate::engine::job::{Goal, Job, Output};
use crate::engine::scheduler::Scheduler;
use crate::engine::sequence::Sequence;
use crate::engine::step::Admission;
use crate::kv::{Scope, Token};
use crate::plan::SideBySide;

/// The logits after each sequence's prompt and after each of its decoded tokens. Sequence `n` starts at step
/// `n × stagger`. Also returns the most sequences that shared a pass.
pub(super) fn run_staggered(engine: &mut Engine, stagger: usize) -> (Vec<Vec<Vec<f32>>>, usize) {
    let prompts = (0..).zip([62, 1, 19, 2, 3, 30, 9]).map(|(first, length)| text(first, length));
    let mut sequences: Vec<_> = prompts.map(|prompt| Sequence::new(prompt, Scope::private(), 0)).collect();
    let (mut logits, mut widest) = (vec![Vec::new(); sequences.len()], 0);
    for step in 0..sequences.len() * (stagger + 8) {
        let (mut room, mut batch) = (BatchRoom::new(&engine.runner, 0), Vec::new());
        for (index, sequence) in sequences.iter_mut().enumerate() {
            if step >= index * stagger && !sequence.is_computed() {
                assert_eq!(engine.schedule(sequence, &mut room), Admission::Scheduled);
                batch.push((index, sequence));
            }
        }
        if batch.is_empty() {
            continue;
        }
        widest = widest.max(batch.len());
        engine.step(batch.iter_mut().map(|(_, sequence)| &mut **sequence), None).unwrap();
        for (segment, (index, sequence)) in batch.into_iter().enumerate() {
            logits[index].push(engine.runner.scores(segment).logits.to_vec());
            if logits[index].len() < 8 {
                let id = (index + 11 * logits[index].len()) as u32;
                sequence.tokens.push(Token { id, is_sketched: engine.has_sketches() });
            }
        }
    }
    (logits, widest)
}

#[test]
fn on_the_cpu_no_bit_of_a_row_depends_on_its_batch() {
    let options = Options { context: Some(1024), hot_ratio: Some(0.3), ..Options::default() };
    let (dense, sparse, moe) = (RandomModel::default(), RandomModel::powerinfer(), RandomModel::moe());
    let shared_expert = Location::Folder("tests/families/qwen2-moe-dense-first".into());
    let mut cases = vec![
        (open(&floats(RandomModel { neurons: 416, ..dense })), options.clone()),
        (open(&dense), Options { cache_type: CacheType::Q8_0, ..options.clone() }),
        (Weights::open(&shared_expert, Quantisation::None).unwrap(), options.clone()),
        (super::sketches::sketched(96, false), Options { fetch: Some(0.5), ..options.clone() }),
    ];
    for weights in [sparse, moe].iter().map(open) {
        cases.push((weights.clone(), with_ram(&weights, &cpu(), 0.3, options.clone())));
        cases.push((weights, options.clone()));
    }
    for (case, (weights, options)) in cases.iter().enumerate() {
        let [alone, staggered, together] =
            [8, 1, 0].map(|stagger| run_staggered(&mut engine(cpu(), weights, options), stagger));
        assert_eq!([alone.1, staggered.1, together.1], [1, 7, 7]);
        assert!(staggered.0 == alone.0 && together.0 == alone.0, "case {case}");
    }
}

#[test]
fn a_batch_takes_one_chunk_of_prompts_and_single_rows_beside_it() {
    let options = Options { context: Some(4096), ..Options::default() };
    let mut engine = engine(cpu(), &open(&RandomModel::default()), &options);
    let (chunk, most) = (engine.runner.plan().pace.chunk as u32, engine.runner.limits().segments);
    let lengths = [chunk + 1, 2].into_iter().chain(std::iter::repeat_n(1, most));
    let (mut room, mut batch, mut refused) = (BatchRoom::new(&engine.runner, 0), Vec::new(), Vec::new());
    for (index, length) in lengths.enumerate() {
        let mut sequence = Sequence::new(text(0, length), Scope::private(), 0);
        match engine.schedule(&mut sequence, &mut room) {
            Admission::Scheduled => batch.push(sequence),
            other => refused.push((index, other)),
        }
    }
    assert_eq!(refused, [(1, Admission::BatchFull), (most + 1, Admission::BatchFull)]);
    engine.step(&mut batch, None).unwrap();
    assert_eq!(engine.runner.scores(1).logits, engine.runner.scores(most - 1).logits);
}

#[test]
fn a_sequence_that_fails_leaves_the_rest_of_its_batch_alone() {
    const DAMAGED: u32 = 38;
    let folder = tempfile::tempdir().unwrap();
    let location = Location::Gguf(RandomModel::default().write(folder.path()));
    let ModelFiles { mut weights, text: text_model, .. } = ModelFiles::at(&location, Quantisation::None).unwrap();
    weights.embedding =
        as_floats(&weights.embedding, |row, value| if row == DAMAGED as usize { f32::NAN } else { value });
    let mut scheduler = Scheduler::new(engine(cpu(), &weights, &Options::default()), None);
    let prompts = [0, 1, 2].map(|first| text(first, 5));
    let tickets = prompts.clone().map(|prompt| {
        let (job, ticket) = Job::new(Sequence::new(prompt, Scope::Common, 0), Goal::Logits, Cancel::new());
        scheduler.add([job].into_iter());
        ticket
    });
    for _ in 0..=prompts.len() {
        scheduler.step(&text_model);
    }
    for (prompt, ticket) in prompts.iter().zip(tickets) {
        let ids: Vec<_> = prompt.iter().map(|token| token.id).collect();
        match (std::iter::from_fn(|| ticket.take()).last(), load(cpu(), &weights, &Options::default()).feed(&ids)) {
            (Some(Ok(Output::Logits(found))), Ok(expected)) => assert_eq!(found, expected),
            (Some(Err(Error::NotFinite)), Err(_)) => assert_eq!(ids[1], DAMAGED),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn sequences_that_are_fed_together_get_their_own_logits_and_share_the_cpus_reads() {
    const SEQUENCES: u32 = 5;
    let side_by_side = SideBySide { sequences: SEQUENCES as usize, tokens: 2 };
    let options = Options { context: Some(2), side_by_side, hot_ratio: Some(0.0), ..Options::default() };
    for (weights, most_read) in [(open(&RandomModel::default()), 0.21), (open(&RandomModel::moe()), 0.8)] {
        for hardware in [cpu()].into_iter().chain(gpu()) {
            let mut evaluator = load(hardware, &weights, &options);
            let mut expected = Vec::new();
            for first in 0..SEQUENCES {
                evaluator.feed(&[first]).unwrap();
                expected.push(evaluator.feed(&[first + 9]).unwrap().to_vec());
                evaluator.rewind(0);
            }
            let (alone, mut found) = (evaluator.take_traffic(), vec![Vec::new(); expected.len()]);
            for offset in [0, 9] {
                let tokens: Vec<_> = (offset..offset + SEQUENCES).collect();
                let keep = |index: usize, scores: crate::runner::Scores| {
                    found[index] = scores.logits.to_vec();
                    Ok(())
                };
                evaluator.feed_each(&tokens, false, keep).unwrap();
            }
            assert_eq!(found, expected);
            let together = evaluator.take_traffic();
            assert_eq!((together.tokens, together.picked), (alone.tokens, alone.picked));
            if evaluator.runner().gpu().is_none() {
                assert!(together.cold_bytes_per_token < most_read * alone.cold_bytes_per_token);
            }
        }
    }
}
