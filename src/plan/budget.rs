//! Finds the largest hot set that the budget holds.

use super::allowance::Allowance;
use super::disk::layers_in_ram;
use super::fetch::DEFAULT_KL;
use super::lanes::LaneMix;
use super::loans::LENDABLE;
use super::moe::{miss_rate, prefetching_pays};
use super::pages::{CPU_STATES, CacheShape, states_within};
use super::ranking::Ranking;
use super::replies::with_states_for_replies;
use super::rules::{HotSet, Rules, expert_bytes, greatest, neuron_bytes};
use super::summary::{Totals, summarise};
use super::{
    ALIGNMENT, CacheLayout, Capture, CurvePoint, DiskCache, GpuMemory, HandOver, HotGates, Lane, Layout, Machine,
    Options, Pace, PassCosts, Plan, Rates, SHORT_CHUNK, STAGING_RING, Thinning, Tier, Workspace, WorkspaceShape,
};
use crate::error::Size;
use crate::model::Weights;
use crate::{Error, Result};

const MIB: usize = 1 << 20;
pub(crate) const DEFAULT_CONTEXT: usize = 4096;
/// Under a sliding window no budget bounds the context, but the page table grows with it.
pub(crate) const MAX_CONTEXT: usize = 1 << 24;
/// Larger slots make prompts no quicker.
const MAX_SLOT: usize = 128 * MIB;

/// Plans one model, and nothing of any drafter but what the model must keep for it.
pub(super) fn plan_within(
    weights: &Weights,
    machine: &Machine,
    options: &Options,
    allowance: Allowance,
) -> Result<Plan> {
    with_states_for_replies(options, |options| plan_as_given(weights, machine, options, allowance))
}

fn plan_as_given(weights: &Weights, machine: &Machine, options: &Options, allowance: Allowance) -> Result<Plan> {
    let trained = weights.config.max_context;
    let context = options.context.unwrap_or(DEFAULT_CONTEXT.min(trained));
    if weights.positions.is_some() && context > trained {
        let reason = format!("this model has learned only {trained} positions: ask for a context of at most that");
        return Err(Error::InvalidInput(reason));
    }
    let ranking = Ranking::new(weights);
    let mut rules = Rules::for_cpu(weights, !options.exact);
    (rules.trial, rules.head) = (options.is_trial(), options.computes_logits() && !weights.is_mtp_head());
    rules.sketches = weights.sketches.as_ref().filter(|_| rules.trial);
    let pace = Pace { chunk: Pace::UNMEASURED.chunk.min(context), ..Pace::UNMEASURED };
    let planner = Planner {
        rules,
        ranking: &ranking,
        machine,
        options,
        allowance,
        context,
        pace,
        states: CPU_STATES,
        window_budget: usize::MAX,
        spares_ram: false,
    };
    let mut plan = planner.within_ram(None)?;
    if let Some(sketches) = weights.sketches.as_ref().filter(|_| !options.exact && !rules.trial) {
        plan = Planner { rules: Rules { sketches: Some(sketches), ..rules }, ..planner }.thinned(plan);
    }

    // The system would refuse such a cache outright, whatever the budget, and a refused allocation aborts.
    if machine.gpu.is_none() && plan.summary.cache_bytes > machine.available_ram {
        let available = Size(machine.available_ram);
        return Err(Error::OutOfMemory(format!(
            "a context of {context} tokens needs more than the {available} of RAM that is free: shorten it"
        )));
    }
    if context > MAX_CONTEXT {
        return Err(Error::InvalidInput(format!("a context may have at most {MAX_CONTEXT} tokens: shorten it")));
    }
    plan.summary.swap_bytes = plan.cache.add_swap(allowance.swap_room(&plan.summary, options)) as u64;
    if context > trained {
        plan.summary
            .notes
            .push(format!("the model was trained for {trained} tokens, and may write nonsense past them"));
    }
    Ok(plan)
}

/// Whether a user who named no device is better served by the CPU back end than by the machine's integrated GPU.
pub(crate) fn prefers_cpu(weights: &Weights, machine: &Machine, options: &Options) -> bool {
    let asks_for_gpu = options.vram_budget.is_some() || options.lanes.is_some();
    if asks_for_gpu || !machine.rates.is_some_and(|rates| rates.cpu_is_faster()) {
        return false;
    }
    // Memory that firmware has set aside may hold a model that RAM cannot.
    let disk_bytes = |machine: &Machine| {
        plan_within(weights, machine, options, Allowance::new(machine, options))
            .ok()
            .map(|plan| plan.summary.disk_bytes)
    };
    match (disk_bytes(&Machine { gpu: None, ..machine.clone() }), disk_bytes(machine)) {
        (None, _) | (Some(1..), Some(0)) => false,
        (Some(_), _) => true,
    }
}

/// KL against the fetch at a hot ratio, or nothing for a model with no sketches.
pub(crate) fn kl_curve(weights: &Weights, hot_ratio: f64) -> Vec<CurvePoint> {
    let Some(sketches) = &weights.sketches else { return Vec::new() };
    let ranking = Ranking::new(weights);
    let [exact, sketched] = [None, Some(sketches)].map(|used| {
        let units = units_at(&Rules { sketches: used, ..Rules::for_cpu(weights, false) }, &ranking, hot_ratio);
        Thinning::new(weights, sketches, ranking.hot_neurons(units))
    });
    sketched.fetch(None, exact.cold_bytes()).curve
}

/// The hot units when they and the selector take `hot_ratio` of the feed-forward bytes.
fn units_at(rules: &Rules, ranking: &Ranking, hot_ratio: f64) -> usize {
    let bytes = |units| -> usize {
        let layers = rules.weights.layers.iter().zip(ranking.hot_neurons(units)).enumerate();
        let neurons = layers.map(|(index, (layer, hot))| neuron_bytes(layer, hot) + rules.sketch_bytes(index, hot));
        let experts = rules
            .weights
            .layers
            .iter()
            .zip(ranking.slots(units, rules.whole_layers))
            .map(|(it, slots)| slots * expert_bytes(it));
        neurons.chain(experts).sum()
    };
    let all = ranking.units();
    let allowed = hot_ratio * bytes(all) as f64 - rules.predictor_bytes() as f64;
    if hot_ratio >= 1.0 { all } else { greatest(all, |units| bytes(units) as f64 <= allowed) }
}

#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub rules: Rules<'a>,
    ranking: &'a Ranking,
    pub machine: &'a Machine,
    pub options: &'a Options,
    allowance: Allowance,
    pub context: usize,
    pub pace: Pace,
    /// The recurrent states that the back end keeps, if the model has any.
    states: usize,
    /// The bytes that the back end can spare for sliding windows.
    window_budget: usize,
    /// Whether RAM is too short for anything that makes more weights cold to gain speed.
    spares_ram: bool,
}

/// A layout with the GPU memory that it needs.
struct Draft {
    layout: Layout,
    workspace: Workspace,
    upload_bytes: usize,
    vram_bytes: usize,
}

impl Planner<'_> {
    fn hot_set(&self, products: usize, units: usize) -> HotSet {
        let (weights, neurons) = (self.rules.weights, self.ranking.hot_neurons(units));
        let orders = vec![None; neurons.len()];
        let loaded = weights.config.layers.iter().map(|layer| layer.ffn.dense_size()).collect();
        let mut hot = HotSet {
            products,
            orders,
            neurons,
            gates: if self.rules.has_hot_gates {
                HotGates::for_each_layer(&self.rules, self.ranking, units)
            } else {
                Vec::new()
            },
            slots: self.ranking.slots(units, self.rules.whole_layers),
            loaded,
            disk_cache: None,
            layers_in_ram: 0,
        };
        if !self.rules.spills {
            return hot;
        }
        if weights.is_by_neuron() {
            hot.loaded.clone_from(&hot.neurons);
        }
        let ram = usize::try_from(self.allowance.ram).unwrap_or(usize::MAX);
        let room = ram.saturating_sub(self.rules.lay_out(&hot).host_bytes()).saturating_sub(self.kv_bytes_in_ram());
        let layer_bytes =
            weights.layers.iter().map(|it| expert_bytes(it) * it.moe.as_ref().map_or(0, |moe| moe.experts.len()));
        let layer_bytes = layer_bytes.max().unwrap_or(0)
            + ALIGNMENT * weights.config.most(|it| it.ffn.moe().map_or(0, |moe| moe.experts));
        if self.rules.mix.direct > 0.0 && self.allowance.together.is_none() {
            hot.layers_in_ram = layers_in_ram(weights.config.moe_layers().count(), layer_bytes, room);
        }
        hot.disk_cache = DiskCache::new(weights, room - hot.layers_in_ram * layer_bytes);
        if let Some(cache) = hot.disk_cache.filter(|_| weights.is_by_neuron()) {
            // Each place is padded, and a layer's neurons take a few, or one for each binding.
            let padding = ALIGNMENT * (2 * weights.layers.len() + 2 * (room / self.rules.most_listed_bytes()));
            let unit_bytes: Vec<_> = weights.layers.iter().map(|layer| neuron_bytes(layer, 1)).collect();
            let end = self.ranking.end_of_room(units, room.saturating_sub(cache.bytes() + padding), &unit_bytes);
            hot.loaded = self.ranking.hot_neurons(end);
        }
        hot
    }

    pub(super) fn cache(&self, chunk: usize) -> CacheLayout {
        let shape = CacheShape { context: self.context, chunk, states: self.states, window_budget: self.window_budget };
        CacheLayout::new(&self.rules.weights.config, self.machine, self.options, shape)
    }

    fn kv_bytes_in_ram(&self) -> usize {
        if self.machine.gpu.is_none() { self.cache(self.pace.chunk).bytes() } else { 0 }
    }

    /// How many layers should keep all their experts in VRAM and none in RAM, if that would help.
    fn layers_without_a_host_copy(&self, plan: &Plan) -> Option<usize> {
        let weights = self.rules.weights;
        let (layers, experts) = (weights.config.moe_layers().count(), weights.config.moe_layers().next()?.experts);
        // In one memory, an expert's host copy and its slot are two copies.
        if self.allowance.together.is_some() {
            return plan.layout.moe_layers().any(|moe| moe.can_miss()).then_some(layers);
        }
        let host_copies: usize =
            plan.layout.moe_layers().flat_map(|it| it.host_copies()).map(|host_copy| host_copy.bytes).sum();
        let room = self.allowance.ram.saturating_sub(plan.summary.host_bytes - host_copies as u64);
        let largest = experts * weights.layers.iter().map(expert_bytes).max()? + ALIGNMENT;
        let is_short = self.machine.gpu.is_some() && plan.summary.host_bytes > self.allowance.ram;
        is_short.then(|| layers.saturating_sub((room / largest as u64) as usize))
    }

    /// As `plan`, with the disk's help if RAM is short.
    fn within_ram(&self, exact_bytes: Option<usize>) -> Result<Plan> {
        let mut plan = self.plan(exact_bytes)?;
        // A mixture keeps its long chunk, which borrows VRAM and so makes no more weights cold.
        let can_spare_ram = !self.spares_ram && self.machine.gpu.is_some() && !self.rules.weights.has_experts();
        if can_spare_ram && self.allowance.check(&plan.summary).is_err() {
            return Self { spares_ram: true, ..*self }.within_ram(exact_bytes);
        }
        if let Some(whole_layers) = self.layers_without_a_host_copy(&plan) {
            let packed = Self { rules: Rules { whole_layers, ..self.rules }, ..*self }.plan(exact_bytes)?;
            plan = if self.allowance.check(&packed.summary).is_ok() { packed } else { plan };
        }
        // A trace wants a layer's activations in one piece.
        let least_cache =
            DiskCache::new(self.rules.weights, 0).filter(|_| self.options.capture != Some(Capture::Layer));
        if let Some(least_cache) = least_cache.filter(|_| self.allowance.check(&plan.summary).is_err()) {
            let allowance = self.allowance.for_spilling(least_cache.bytes() as u64, plan.summary.vram_bytes);
            plan = Self { rules: Rules { spills: true, ..self.rules }, allowance, ..*self }.plan(exact_bytes)?;
        }
        self.allowance.check(&plan.summary).map(|()| plan)
    }

    /// Sorting is left until the hot set is final, since it changes no size.
    fn ordered(&self, hot: HotSet) -> HotSet {
        // A trial treats any number of the first neurons as hot.
        let order = |layer: usize| {
            if self.rules.trial {
                return self.ranking.hottest_first(layer);
            }
            let gates = hot.gates.get(layer).map_or(0, |gates| gates.neurons);
            self.ranking.order(layer, hot.neurons[layer], gates, hot.loaded[layer])
        };
        HotSet { orders: (0..hot.neurons.len()).map(order).collect(), ..hot }
    }

    /// `exact_bytes` are the cold bytes of a plan with no sketches, if this one has them.
    fn plan(&self, exact_bytes: Option<usize>) -> Result<Plan> {
        let (planner, hot, mut draft, vram_budget) = match &self.machine.gpu {
            Some(memory) => {
                let (planner, hot) = self.fitted_to(memory)?;
                let hot = self.ordered(hot);
                let draft = planner.draft(memory, &hot);
                (planner, hot, draft, self.allowance.vram)
            }
            None => {
                let units = units_at(&self.rules, self.ranking, self.options.hot_ratio.unwrap_or(0.0));
                let hot = self.ordered(self.hot_set(self.rules.products().len(), units));
                let layout = self.rules.lay_out(&hot);
                (*self, hot, Draft { layout, workspace: Workspace::default(), upload_bytes: 0, vram_bytes: 0 }, 0)
            }
        };
        let fetch = self.rules.sketches.zip(exact_bytes).map(|(sketches, exact_bytes)| {
            let thinning = Thinning::new(self.rules.weights, sketches, hot.neurons);
            let fetch = thinning.fetch(self.options.fetch, exact_bytes);
            draft.layout.choices = thinning.choices(fetch.share * exact_bytes as f64);
            fetch
        });

        let Draft { layout, workspace, upload_bytes, vram_bytes } = draft;
        let cache = planner.cache(planner.pace.chunk);
        let totals = Totals { vram_bytes, vram_budget, context: self.context, cache_bytes: cache.bytes(), fetch };
        let summary = summarise(&planner.rules, &layout, self.machine, self.options, totals);
        let posts_early = self.machine.rates.and_then(|rates| rates.direct).is_some_and(|direct| direct.posts_early);
        let exchange = posts_early && summary.lanes.contains(&Lane::Direct) && summary.lanes.len() > 1;
        let lanes = self.options.lanes.clone().unwrap_or_else(|| Lane::ALL.to_vec());
        let hand_over = self.machine.rates.map(|rates| HandOver { rates, lanes });
        let (pace, guessing) = (planner.pace, self.options.guessing.clone());
        let costs = PassCosts::new(&planner.rules, &layout, self.machine, &cache);
        Ok(Plan {
            layout,
            cache,
            workspace,
            upload_bytes,
            pace,
            exchange,
            hand_over,
            costs,
            guessing,
            drafter: None,
            summary,
        })
    }

    /// The rules and the largest hot set for a GPU. Where VRAM and pinned RAM share a heap, VRAM comes first.
    fn fitted_to(&self, memory: &GpuMemory) -> Result<(Self, HotSet)> {
        let budget = self.allowance.vram;
        let planner = self.sized_for(memory, usize::try_from(budget).unwrap_or(usize::MAX))?;
        let hot = planner.largest_hot_set(memory, budget)?;
        let mut better = None;
        if !self.spares_ram {
            better = planner
                .with_longer_chunk(memory, budget, &hot)
                .or_else(|| planner.with_hot_gates(memory, budget, &hot));
        }
        let (planner, hot) = better.unwrap_or((planner, hot));
        let Some(heap) = self.allowance.vram_and_pinned else { return Ok((planner, hot)) };

        // Weights that are not pinned need staging buffers.
        let (draft, slot_bytes) = (planner.draft(memory, &hot), planner.rules.slot_bytes);
        let vram = budget.min((draft.vram_bytes + STAGING_RING * memory.footprint(slot_bytes)) as u64);
        let room = heap.saturating_sub(vram);
        if draft.layout.bytes_in(Tier::Pinned) as u64 <= room {
            return Ok((planner, hot));
        }
        let pinned = if room < slot_bytes as u64 { 0 } else { room };
        Self { allowance: Allowance { pinned, vram_and_pinned: None, ..self.allowance }, ..*self }.fitted_to(memory)
    }

    /// The plan with sketches, or the `exact` one where they would not help.
    fn thinned(&self, mut exact: Plan) -> Plan {
        let exact_bytes = exact.layout.units().filter(|it| !it.is_hot()).map(|it| it.place.bytes).sum();
        if exact_bytes == 0 || self.options.fetch == Some(1.0) {
            return exact;
        }
        let has_room = |plan: &Plan| {
            self.machine.gpu.is_none() || plan.layout.matrix_shards().all(|it| it.place.tier == Tier::Vram)
        };
        let reason = match self.within_ram(Some(exact_bytes)).ok().filter(has_room) {
            Some(plan) if plan.summary.fetch != Some(1.0) => return plan,
            Some(plan) => {
                exact.summary.kl_curve = plan.summary.kl_curve;
                format!("any skipping would add a KL of {DEFAULT_KL} or more: use --fetch to skip all the same")
            }
            None => "the budget has no room for the sketches: raise it to skip neurons".into(),
        };
        exact.summary.notes.push(format!("this run is exact, since {reason}"));
        exact
    }

    pub(super) fn largest_hot_set(&self, memory: &GpuMemory, budget: u64) -> Result<HotSet> {
        let limit = usize::try_from(budget).unwrap_or(usize::MAX);
        let needs = |products, units| self.needs(memory, products, units);

        let (all_products, all_units) = (self.rules.products().len(), self.ranking.units());
        let forced = self.options.hot_ratio.map(|ratio| units_at(&self.rules, self.ranking, ratio));
        let (least_units, most_units) = forced.map_or((0, all_units), |units| (units, units));
        // Every token needs the products, so they go cold only once no unit is hot.
        let (products, units) = if needs(all_products, most_units) <= limit {
            (all_products, most_units)
        } else if needs(all_products, least_units) <= limit {
            (all_products, greatest(most_units, |units| needs(all_products, units) <= limit))
        } else if needs(0, least_units) <= limit {
            (greatest(all_products, |products| needs(products, least_units) <= limit), least_units)
        } else {
            let needed = self.least_budget(memory, least_units, most_units) as u64;
            return Err(Error::Budget { memory: "VRAM", needed, budget });
        };
        Ok(self.hot_set(products, units))
    }

    /// In whole MiB. Slots and the chunk follow the budget, so each budget is tried with its own.
    fn least_budget(&self, memory: &GpuMemory, least_units: usize, most_units: usize) -> usize {
        let is_too_small = |mebibytes: usize| {
            self.sized_for(memory, mebibytes * MIB).is_ok_and(|planner| {
                let all_hot = planner.needs(memory, self.rules.products().len(), most_units);
                // A small model may need less than the slots that would stream it.
                planner.needs(memory, 0, least_units).min(all_hot) > mebibytes * MIB
            })
        };
        let mut enough = 1;
        while is_too_small(enough) {
            enough *= 2;
        }
        (greatest(enough, is_too_small) + 1) * MIB
    }

    /// Fits the rules and the chunk of a prompt to a device and a budget.
    fn sized_for(&self, memory: &GpuMemory, budget: usize) -> Result<Self> {
        let weights = self.rules.weights;
        let binding_limit = memory.binding_limit.min(memory.buffer_limit) / ALIGNMENT * ALIGNMENT;
        let indivisible = self.rules.indivisible_bytes();
        if indivisible > binding_limit {
            let (needed, limit) = (Size(indivisible as u64), Size(binding_limit as u64));
            return Err(Error::Unsupported(format!(
                "this GPU binds {limit} at a time, and the model needs {needed}: use another device, or the CPU"
            )));
        }
        let experts = weights.config.moe_layers().map(|moe| moe.experts).max().unwrap_or(0);
        if experts.next_power_of_two() > memory.workgroup_threads {
            return Err(Error::Unsupported(format!(
                "this GPU has {} threads in a workgroup, and routing {experts} experts takes one for each: \
                 use another device, or the CPU",
                memory.workgroup_threads
            )));
        }
        let states = states_within(&weights.config, budget, binding_limit);
        let window_budget = budget / 16;
        let cache = Self { states, window_budget, ..*self }.cache(Pace::usual_chunk(weights, memory));
        cache.check_bindings(binding_limit)?;

        let pace = Pace::new(weights, cache.largest_layer_bytes(), memory, self.machine.rates);
        let pace = self.pace_within(pace, budget, binding_limit);
        let [mix, disk_mix] = match self.machine.rates {
            Some(rates) => [rates, Rates { direct: None, ..rates }].map(|rates| self.mix(rates, budget)),
            None => [LaneMix { staged: 1.0, ..LaneMix::default() }; 2],
        };
        // A long chunk's mixer takes long enough to hide the upload of a larger slot.
        let slot_bytes = budget / if pace.chunk > SHORT_CHUNK && mix.pins { 128 } else { 256 };
        let rules = Rules {
            mix,
            disk_mix,
            guesses_experts: memory.guesses_experts,
            prefetches: mix.direct > 0.0
                && memory.has_spare_binding
                && self.machine.rates.is_some_and(|it| prefetching_pays(weights, it)),
            hot_tier: Tier::Vram,
            binding_limit,
            buffer_limit: memory.buffer_limit,
            pinned_limit: usize::try_from(self.allowance.pinned).unwrap_or(usize::MAX),
            slot_bytes: (slot_bytes / ALIGNMENT * ALIGNMENT).min(MAX_SLOT).clamp(indivisible, binding_limit),
            ..self.rules
        };
        Ok(Self { rules, pace, states, window_budget, ..*self })
    }

    fn mix(&self, rates: Rates, budget: usize) -> LaneMix {
        let (weights, asked) = (self.rules.weights, self.options.lanes.as_deref());
        let rates = Rates { direct: rates.direct.filter(|_| self.allowance.pinned > 0), ..rates };
        let Some(moe) = weights.config.moe_layers().next() else {
            return LaneMix::choose(&rates, weights.is_by_neuron(), asked);
        };
        let all_bytes = moe.experts * weights.layers.iter().map(expert_bytes).sum::<usize>();
        // The slots are not yet known, since they depend on the lanes' buffers.
        let share = self.options.hot_ratio.unwrap_or((budget as f64 / all_bytes as f64).min(0.9));
        let bytes = weights.layers.iter().map(expert_bytes).find(|&bytes| bytes > 0).unwrap_or(0);
        LaneMix::for_experts(&rates, asked, moe.top_k, miss_rate(moe, share), bytes)
    }

    /// The VRAM for the first `products` and the hottest `units`.
    fn needs(&self, memory: &GpuMemory, products: usize, units: usize) -> usize {
        self.draft(memory, &self.hot_set(products, units)).vram_bytes
    }

    fn draft(&self, memory: &GpuMemory, hot: &HotSet) -> Draft {
        let layout = self.rules.lay_out(hot);
        let (Rules { weights, slot_bytes, most_neurons, prefetches, .. }, Pace { chunk, segments, .. }) =
            (self.rules, self.pace);
        let (cache, guessing) = (&self.cache(chunk), &self.options.guessing);
        let shape = WorkspaceShape {
            weights,
            layout: &layout,
            cache,
            chunk,
            segments,
            slot_bytes,
            most_neurons,
            prefetches,
            guessing,
        };
        let mut workspace = (self.machine.workspace_rules.all)(&shape);
        if self.rules.loan_bytes != [0; LENDABLE.len()] {
            let for_short_chunk = (self.machine.workspace_rules.all)(&WorkspaceShape { chunk: SHORT_CHUNK, ..shape });
            for buffer in LENDABLE {
                workspace.resize(buffer, for_short_chunk.bytes(buffer));
            }
        }
        let upload_bytes = self.rules.slot_bytes.min(layout.bytes_in(Tier::Vram));
        let slabs = layout.slabs.iter().filter(|slab| slab.tier == Tier::Vram);
        let weights: usize = slabs.map(|slab| memory.footprint(slab.bytes)).sum();
        let working: usize = workspace.buffers().map(|(_, bytes)| memory.footprint(bytes)).sum();
        let driver = memory.driver_bytes(layout.bytes_in(Tier::Pinned));
        let vram_bytes = driver + weights + working.max(2 * memory.footprint(upload_bytes));
        Draft { layout, workspace, upload_bytes, vram_bytes }
    }
}
