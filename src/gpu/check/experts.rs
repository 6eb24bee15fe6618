//! Routing and the cache of experts, beside the CPU back end's.

use super::{Bench, Measure};
use crate::Result;
use crate::cpu::{expert_cache, route};
use crate::format::block::Format;
use crate::gpu::Binding;
use crate::gpu::kernels::{ExpertWork, LookUp, Moving};
use crate::model::{MoeSpec, Scoring};
use crate::plan::routes::{ABSENT, CacheEntry, ExpertBatch, HEAT_OF_USE, Route, route_pitch};
use crate::plan::{ExpertRows, RowLayout, WHOLE_SHARE};

/// More than a tile of `group.wgsl`.
const BATCH: usize = 45;
/// Each holds the expert's number.
const EXPERT_WORDS: usize = 64;

/// One layer's only shard. Three eighths of its experts have slots, in no order.
struct Cache<'a> {
    bench: &'a Bench<'a>,
    work: ExpertWork,
    adjustments: Option<Vec<f32>>,
    /// What the CPU expects.
    cache_entries: Vec<CacheEntry>,
}

impl<'a> Cache<'a> {
    fn new(bench: &'a Bench<'a>, spec @ MoeSpec { experts, top_k, .. }: MoeSpec) -> Result<Self> {
        let entry = |(expert, heat): (usize, &f32)| CacheEntry {
            slot: Some(expert * 7 % experts).filter(|&slot| slot < slots(spec)).map_or(ABSENT, |slot| slot as u32),
            // Few values, so that some tie.
            heat: (4.0 * heat.abs()) as u32 * HEAT_OF_USE,
        };
        let cache_entries: Vec<_> = bench.random(1, experts)[0].iter().enumerate().map(entry).collect();
        let row = RowLayout { format: Format::F32, rows: 1, columns: EXPERT_WORDS, start: 0, stride: 4 * EXPERT_WORDS };
        let adjustments = (spec.scoring == Scoring::Sigmoid).then(|| bench.random(1, 2 * experts).concat());
        let unused = bench.source(&[vec![0.0]])?;
        let work = ExpertWork {
            spec,
            rows: ExpertRows { gate: row, up: Some(row), down: row },
            layer: 0,
            first_cache_entry: 0,
            shard_experts: experts,
            routes: bench.buffer(&vec![Route::default(); BATCH * route_pitch(top_k)])?,
            cache_entries: bench.buffer(&cache_entries)?,
            expert_batches: bench.buffer(&vec![ExpertBatch::default(); experts])?,
            token_ids: bench.zeros(experts * BATCH.next_multiple_of(4))?,
            misses: bench.zeros(4)?,
            hidden: unused.clone(),
            outputs: unused,
            shared_output: None,
            adjustments: adjustments.as_ref().map(|values| bench.buffer(values)).transpose()?,
            biases: None,
        };
        Ok(Self { bench, work, adjustments, cache_entries })
    }

    /// Routes some random tokens. Returns the GPU's routes and the CPU's, `[token][top_k]`.
    fn route(&self, tokens: usize, look_up: Option<LookUp>) -> Result<[Vec<Route>; 2]> {
        let (bench, spec) = (self.bench, self.work.spec);
        let scores = bench.random(tokens, spec.experts);
        bench.run(tokens, [bench.kernels(0, tokens)?.route(&bench.source(&scores)?, look_up, &self.work)])?;
        let mut expected = vec![Route::default(); tokens * spec.top_k];
        for (scores, out) in scores.iter().zip(expected.chunks_mut(spec.top_k)) {
            route(scores, spec, self.adjustments.as_deref(), out);
        }
        let all = bench.gpu.read::<Route>(&self.work.routes)?;
        let actual = all.chunks(route_pitch(spec.top_k)).take(tokens).flat_map(|token| &token[..spec.top_k]);
        Ok([actual.copied().collect(), expected])
    }

    fn holding(&self, experts: impl Iterator<Item = usize>) -> Result<Binding> {
        self.bench.buffer(&experts.map(|expert| [expert as u32; EXPERT_WORDS]).collect::<Vec<_>>())
    }
}

fn slots(spec: MoeSpec) -> usize {
    spec.experts * 3 / 8
}

/// The weights' error, if all else `agrees`.
fn measure(routes: &[Vec<Route>; 2], agrees: bool) -> Measure {
    let [actual, expected] = routes.each_ref().map(|routes| [routes.iter().map(|it| it.weight).collect()]);
    if agrees { Measure::of_worst(&actual, &expected, 1e-4) } else { Measure::WRONG }
}

/// In pass after pass of so many `tokens`, each expert is found, or takes the slot of the coldest.
pub(super) fn looked_up(bench: &Bench, spec: MoeSpec, tokens: usize) -> Result<Measure> {
    let group_tokens = slots(spec) / spec.top_k;
    let (mut cache, mut all, mut agrees) = (Cache::new(bench, spec)?, [Vec::new(), Vec::new()], true);
    for _ in 0..8 {
        let [actual, mut expected] = cache.route(tokens, Some(LookUp { fill_share: WHOLE_SHARE, group_tokens }))?;
        for group in expected.chunks_mut(group_tokens * spec.top_k) {
            expert_cache::look_up(&mut cache.cache_entries, group, spec.top_k);
        }
        let place = |route: &Route| (route.expert, route.slot, route.source);
        agrees &= actual.iter().map(place).eq(expected.iter().map(place));
        agrees &= bench.gpu.read::<CacheEntry>(&cache.work.cache_entries)? == cache.cache_entries;
        all.iter_mut().zip([actual, expected]).for_each(|(all, routes)| all.extend(routes));
    }
    Ok(measure(&all, agrees))
}

/// A batch's tokens are listed by expert, and the hottest experts end up in the slots that are said to hold them.
pub(super) fn grouped(bench: &Bench, spec: MoeSpec) -> Result<Measure> {
    let mut cache = Cache::new(bench, spec)?;
    let (routes, before) = (cache.route(BATCH, None)?, cache.cache_entries.clone());
    expert_cache::warm(&mut cache.cache_entries, &routes[1], spec.top_k);
    let in_slot = |slot| before.iter().position(|it| it.slot == slot as u32).unwrap_or(0);
    let absent = || (0..spec.experts).filter(|&expert| before[expert].slot == ABSENT);
    let (host_copy, held) = (cache.holding(0..spec.experts)?, cache.holding((0..slots(spec)).map(in_slot))?);
    let (run, kernels, work) = (bench.zeros(absent().count() * EXPERT_WORDS)?, bench.kernels(0, BATCH)?, &cache.work);
    let moves =
        [Moving::FromHost { host_copy: &host_copy, first_expert: 0, tokens: BATCH..=BATCH }, Moving::IntoCache(&held)]
            .map(|way| kernels.move_experts(way, &run, slots(spec), 0..run.bytes, work));
    bench.run(BATCH, [kernels.order_experts(work)])?;
    let foreseen = bench.gpu.read::<ExpertBatch>(&work.expert_batches)?;
    bench.run(BATCH, [kernels.group(work)].into_iter().chain(moves))?;

    let (expert_batches, token_ids) =
        (bench.gpu.read::<ExpertBatch>(&work.expert_batches)?, bench.gpu.read::<u32>(&work.token_ids)?);
    let is_listed = |(expert_batch, expert): (&ExpertBatch, usize)| {
        let listed = token_ids.chunks(token_ids.len() / spec.experts).nth(expert).unwrap_or_default();
        let own = (0..).zip(&routes[1]).filter(|(_, route)| route.expert as usize == expert).map(|(at, _)| at);
        expert_batch.expert as usize == expert && own.eq(listed.iter().copied().take(expert_batch.tokens as usize))
    };
    let (after, held) =
        (bench.gpu.read::<CacheEntry>(&work.cache_entries)?, bench.gpu.read::<[u32; EXPERT_WORDS]>(&held)?);
    let is_kept = |(expert, (actual, expected)): (u32, (&CacheEntry, &CacheEntry))| {
        let wanted = (expected.slot != ABSENT).then_some([expert; EXPERT_WORDS]);
        actual.heat == expected.heat && held.get(actual.slot as usize) == wanted.as_ref()
    };
    let agrees = expert_batches.iter().zip((0..slots(spec)).map(in_slot).chain(absent())).all(is_listed)
        && foreseen.iter().zip(&expert_batches).all(|(early, late)| (early.expert, early.tokens) == (late.expert, 1))
        && (0..).zip(after.iter().zip(&cache.cache_entries)).all(is_kept);
    Ok(measure(&routes, agrees))
}
