//! Chooses how many guesses a pass verifies for each of its replies.

use arrayvec::ArrayVec;

use super::guesser::{Guesser, Room};
use crate::engine::batch_room::BatchRoom;
use crate::engine::sequence::Sequence;
use crate::engine::step::Engine;
use crate::plan::MAX_SEGMENTS;

/// A reply whose last token has been scheduled.
pub(in crate::engine) struct Member<'a> {
    pub sequence: &'a mut Sequence,
    pub guesser: &'a mut Guesser,
    /// The most tokens that it may still write.
    pub tokens_left: usize,
}

/// Gives the replies of a batch their guesses, with pages for them. The batch must hold nothing else.
pub(in crate::engine) fn guess_for(engine: &mut Engine, members: &mut [Member]) {
    let (plan, replies) = (engine.runner.plan(), members.len());
    let (fixed_rows, context) = (plan.guessing.rows, plan.cache.context);
    let longest = members.iter().map(|member| member.sequence.tokens.len()).max().unwrap_or(0);
    let most_rows = engine.runner.limits().tentative_rows.min(BatchRoom::new(&engine.runner, 0).longest_chunk(longest));
    let share = fixed_rows.unwrap_or(plan.costs.most_rows() / replies).min(most_rows / replies);
    if share < 2 {
        return;
    }

    let (mut most_guesses, mut seconds_per_token) = (ArrayVec::<_, MAX_SEGMENTS>::new(), 0.0);
    for Member { sequence, guesser, tokens_left } in members.iter_mut() {
        // No guess may make a text long, since that changes its keys at every position.
        let end = if sequence.is_long { context } else { context.min(engine.longest_short_text()) };
        let room = Room { replies, rows: share.min(1 + end - sequence.tokens.len()), tokens: *tokens_left };
        seconds_per_token += guesser.propose(engine, sequence, room) / replies as f64;
        most_guesses.push(guesser.tree.best(room.rows - 1).len());
    }
    let guesses = match fixed_rows {
        Some(_) => most_guesses,
        None => worthwhile(engine, members, &most_guesses, seconds_per_token),
    };
    for (Member { sequence, guesser, .. }, guesses) in members.iter_mut().zip(guesses) {
        if guesses > 0 && engine.reserve(sequence, 1 + guesses) {
            guesser.tree.hand_over(guesses, sequence);
        }
    }
}

/// Takes the likeliest guesses of all the replies, as far as the tokens that they should add are worth the time of their rows.
fn worthwhile(
    engine: &Engine,
    members: &[Member],
    most_guesses: &[usize],
    seconds_per_token: f64,
) -> ArrayVec<usize, MAX_SEGMENTS> {
    let length = members.iter().map(|member| member.sequence.tokens.len()).sum::<usize>() / members.len();
    let seconds = |guesses: usize| engine.runner.plan().costs.seconds(members.len() + guesses, length);
    let mut taken: ArrayVec<_, MAX_SEGMENTS> = members.iter().map(|_| 0).collect();
    let (mut best, mut best_saving, mut tokens) = (taken.clone(), 0.0, 0.0);
    for guesses in 1..=most_guesses.iter().sum() {
        let next_chance = |index: usize| {
            let tree = &members[index].guesser.tree;
            Some((tree.node(*tree.best(most_guesses[index]).get(taken[index])?).chance, index))
        };
        let likeliest = (0..members.len()).filter_map(next_chance).max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((chance, index)) = likeliest else { break };
        taken[index] += 1;
        tokens += f64::from(chance);
        let saving = tokens * seconds_per_token - (seconds(guesses) - seconds(0));
        if saving > best_saving {
            (best, best_saving) = (taken.clone(), saving);
        }
    }
    best
}
