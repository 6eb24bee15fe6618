//! Makes room for the recurrent state of each reply that a user wants written at once.

use super::rules::greatest;
use super::{Options, Plan, SideBySide, Tier};
use crate::Result;

/// The plan that `make` gives, with a state for as many of the wanted replies as fit. They may take the place of hot neurons
/// and experts. They do not fit if they push attention out of VRAM, or send to disk a model that RAM held.
pub(super) fn with_states_for_replies(options: &Options, make: impl Fn(&Options) -> Result<Plan>) -> Result<Plan> {
    let usual = make(options)?;
    let usual_states = usual.cache.states.pages;
    let Some(wanted) = options.replies.filter(|&wanted| usual_states > 0 && wanted > usual_states) else {
        return Ok(usual);
    };
    let cold_shards = |plan: &Plan| plan.layout.matrix_shards().filter(|shard| shard.place.tier != Tier::Vram).count();
    let fits = |plan: &Plan| {
        cold_shards(plan) <= cold_shards(&usual) && (plan.summary.disk_bytes == 0 || usual.summary.disk_bytes > 0)
    };
    let with = |sequences| {
        let side_by_side = SideBySide { sequences, ..options.side_by_side };
        make(&Options { side_by_side, ..options.clone() }).ok().filter(fits)
    };
    if let Some(plan) = with(wanted) {
        return Ok(plan);
    }
    let states = usual_states + greatest(wanted - 1 - usual_states, |more| with(usual_states + more).is_some());
    let mut plan = with(states).unwrap_or(usual);
    plan.summary
        .notes
        .push(format!("the memory holds the recurrent states of only {states} replies at once, not {wanted}"));
    Ok(plan)
}
