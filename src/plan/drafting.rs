//! Plans a model together with what guesses ahead for it, and says how many guesses are worth a pass.

use super::allowance::Allowance;
use super::budget::plan_within;
use super::{Drafter, GEMV_TOKENS, Guessing, Machine, Options, PassCosts, Plan, most_tentative_rows};
use crate::Result;
use crate::model::Weights;

/// How often a drafter's first choice is taken to be right, until it has been tried.
pub(crate) const USUAL_HIT_RATE: f64 = 0.7;
/// A tree of [`GEMV_TOKENS`] rows yields as much as a chain whose misses are fewer by this share, times the hit rate.
const SECOND_CHOICES: f64 = 0.22;
/// Each doubling of a tree past [`GEMV_TOKENS`] rows adds this share of what those rows yield.
const YIELD_OF_DOUBLING: f64 = 0.3;
/// How much faster skipping neurons must be than exact guessing ahead, to be chosen by default.
const GAIN_OF_SKIPPING: f64 = 1.2;
/// A drafter takes at most half of each budget. Its pages get this part of the swap space.
const SWAP_PARTS: usize = 8;

/// A size of tree, and what is expected of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TreeSize {
    /// With the last known token.
    pub rows: usize,
    /// With the drafter's time.
    pub seconds_per_token: f64,
}

/// The quickest size for each of so many `replies` of about this `length`, where a drafter's first choice is right at this
/// `hit_rate`. A pass has at most `most_rows`.
pub(crate) fn best_size(
    [model, drafter]: [&PassCosts; 2],
    hit_rate: f64,
    (replies, length): (usize, usize),
    most_rows: usize,
) -> TreeSize {
    let size = |rows: usize| {
        let chain = rows.min(GEMV_TOKENS);
        let is_tree = rows >= GEMV_TOKENS && model.has_branches && drafter.has_branches;
        let doublings = if is_tree { (rows as f64 / chain as f64).log2() } else { 0.0 };
        let step = if is_tree { hit_rate * (1.0 + SECOND_CHOICES * (1.0 - hit_rate)) } else { hit_rate };
        let guessed: f64 = (1..chain).map(|depth| step.powi(depth as i32)).sum();
        // The drafter has a pass for each level, and a wide tree has few more levels than a chain.
        let drafting = ((chain - 1) as f64 + doublings) * drafter.seconds((rows / 8).clamp(1, GEMV_TOKENS), length);
        let seconds = model.seconds(replies * rows, length) / replies as f64 + drafting;
        TreeSize { rows, seconds_per_token: seconds / (1.0 + guessed * (1.0 + YIELD_OF_DOUBLING * doublings)) }
    };
    let sizes = (2..=most_rows.min(model.most_rows()) / replies).map(size);
    sizes.fold(size(1), |best, size| if size.seconds_per_token < best.seconds_per_token { size } else { best })
}

pub(crate) fn plan(weights: &Weights, machine: &Machine, options: &Options) -> Result<Plan> {
    options.validate()?;
    let (allowance, guessing) = (Allowance::new(machine, options), &options.guessing);
    let must_look_up = guessing.is_named && guessing.looks_up && options.fetch.is_none();
    let own = if must_look_up { without_skipping(weights, options) } else { options.clone() };
    let with = |guessing: Guessing| plan_within(weights, machine, &Options { guessing, ..own.clone() }, allowance);
    // Even look-up needs a little room in a recurrent model.
    let mut alone = with(Guessing { drafter: None, ..guessing.clone() }).or_else(|_| with(Guessing::default()))?;
    if !alone.layout.choices.is_empty() {
        alone.guessing = Guessing::default();
    }
    if guessing.is_named && guessing.looks_up && !alone.guessing.looks_up {
        alone.summary.notes.push("nothing is looked up, since --fetch skips neurons or the budget has no room".into());
    }
    let mut plan = match &guessing.drafter {
        Some(drafter) => match with_drafter(weights, machine, options, drafter, &alone) {
            Ok(plan) => plan,
            Err(reason) => {
                alone.summary.notes.push(format!("{} does not guess ahead, since {reason}", describe(drafter)));
                alone
            }
        },
        None => alone,
    };
    if plan.guessing.looks_up {
        plan.summary.draft.push("lookup".into());
    }
    plan.summary.notes.extend(guessing.note.clone());
    Ok(plan)
}

/// A row that a sketch thins must be alone in its segment, so a model that guesses ahead uses no sketches.
fn without_skipping(weights: &Weights, options: &Options) -> Options {
    Options { fetch: weights.sketches.as_ref().map_or(options.fetch, |_| Some(1.0)), ..options.clone() }
}

fn describe(drafter: &Drafter) -> &str {
    if drafter.weights.is_mtp_head() { "the MTP head" } else { &drafter.name }
}

/// The plan for both, or the reason to keep the one of the model `alone`.
fn with_drafter(
    weights: &Weights,
    machine: &Machine,
    options: &Options,
    drafter: &Drafter,
    alone: &Plan,
) -> Result<Plan, &'static str> {
    const NO_ROOM: &str = "the budget has no room for it";
    let skips = !alone.layout.choices.is_empty();
    if skips && options.fetch.is_some() {
        return Err("--fetch skips neurons");
    }
    let allowance = Allowance::new(machine, options);
    let mut own = plan_drafter(&drafter.weights, machine, options, alone).ok_or(NO_ROOM)?;
    // Part of the driver's reserve is needed only once. The rest is for the drafter's kernels and commands.
    let reserve = machine.gpu.as_ref().map_or(0, |memory| memory.driver_bytes(0) as u64 / 2);
    let (vram, ram) = (own.summary.vram_bytes - reserve, own.summary.host_bytes);
    let exact = without_skipping(weights, options);
    let mut plan = plan_within(weights, machine, &exact, allowance.without(vram, ram)).map_err(|_| NO_ROOM)?;
    if plan.summary.disk_bytes > 0 && alone.summary.disk_bytes == 0 {
        return Err(NO_ROOM);
    }

    if drafter.weights.is_mtp_head() {
        own.costs.add_head_of(&plan.costs);
    }
    let most_rows = most_tentative_rows(&weights.config, plan.pace.chunk);
    let seconds = best_size([&plan.costs, &own.costs], USUAL_HIT_RATE, (1, 0), most_rows).seconds_per_token;
    let seconds_alone = alone.costs.seconds(1, 0);
    if !options.guessing.is_named && skips && seconds > GAIN_OF_SKIPPING * seconds_alone {
        return Err("skipping neurons is faster here: use --exact to guess instead");
    } else if !options.guessing.is_named && !skips && seconds >= seconds_alone {
        return Err("it would make replies no faster here: name it with --draft to use it all the same");
    }

    let swap_room = plan.summary.swap_bytes as usize;
    let own_swap = own.cache.add_swap(swap_room / SWAP_PARTS);
    let summary = &mut plan.summary;
    summary.swap_bytes = (own_swap + plan.cache.add_swap(swap_room - own_swap)) as u64;
    (summary.vram_bytes, summary.vram_budget_bytes) = (summary.vram_bytes + vram, alone.summary.vram_budget_bytes);
    summary.host_bytes += ram;
    summary.draft.push(drafter.name.clone());
    summary.draft_bytes = if machine.gpu.is_some() { vram } else { ram };
    summary.expected_tokens_per_second_with_draft = summary.expected_tokens_per_second.map(|_| seconds.recip());
    plan.drafter = Some(Box::new(own));
    Ok(plan)
}

/// `None` unless it fits whole in half of the budget, since a drafter that reads cold weights is too slow to help.
fn plan_drafter(weights: &Weights, machine: &Machine, options: &Options, alone: &Plan) -> Option<Plan> {
    let own_options = Options {
        context: Some(alone.cache.context.min(weights.config.max_context)),
        context_grows: options.context_grows,
        side_by_side: options.side_by_side,
        replies: options.replies,
        cache_type: options.cache_type,
        guessing: Guessing { is_drafter: true, is_mtp_head: weights.is_mtp_head(), ..Guessing::default() },
        // Any sketches are left out.
        fetch: Some(1.0),
        ..Options::default()
    };
    let whole = Allowance::new(machine, options);
    let plan = plan_within(weights, machine, &own_options, whole.without(whole.vram / 2, whole.ram / 2)).ok()?;
    let is_cold = plan.summary.disk_bytes > 0 || (machine.gpu.is_some() && plan.summary.host_bytes > 0);
    (!is_cold).then_some(plan)
}
