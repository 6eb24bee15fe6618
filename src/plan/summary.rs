//! A plan in a few figures, with the speed to expect.

use serde::Serialize;

use super::fetch::{Fetch, LEAST_MEASURED_FETCH};
use super::lanes::LOST_TRIPS;
use super::moe::miss_rate;
use super::placement::Rules;
use super::ranking::firing_counts;
use super::{CurvePoint, Lane, LayerLayout, Layout, Machine, Options, Rates, Tier, Units};
use crate::error::Size;
use crate::model::LayerWeights;

/// A model's products against the probe's, which is one long matrix of the simplest format.
const VRAM_EFFICIENCY: f64 = 0.85;
/// What a kernel costs beside its bytes.
const KERNEL_SECONDS: f64 = 3.5e-6;
/// What the host's lanes lose on top of [`LOST_TRIPS`], in round trips: to mapped buffers, and to the staged lane's slices.
const MAPPING_TRIPS: f64 = 1.25;
const SLICE_TRIPS: f64 = 1.0;
/// A list is taken to be at least this long, so that rounding hides no lane.
const LEAST_ENTRIES: usize = 256;
/// Kernels in a layer, without and with a selector.
const LAYER_KERNELS: [f64; 2] = [9.0, 19.0];
const MIXTURE_KERNELS: f64 = 14.0;
/// The further kernels of a layer's two hyper-connections, and of its indexer.
const CONNECTION_KERNELS: f64 = 8.0;
const INDEXER_KERNELS: f64 = 4.0;
/// Neurons that a predictor picks for each that fires.
const PICKS_PER_FIRING: f64 = 1.6;
/// The share of neurons taken to fire when there are no counts.
const ASSUMED_FIRING: f64 = 0.15;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Summary {
    pub device: String,
    pub vram_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
    pub hot_ratio: f64,
    pub selector: &'static str,
    /// With sketches, the share of an exact run's cold bytes that a token reads, and the KL that this should add.
    pub fetch: Option<f64>,
    pub expected_kl: Option<f64>,
    pub kl_curve: Vec<CurvePoint>,
    /// With sketches, what `fetch` is a share of.
    #[serde(skip)]
    pub exact_cold_bytes: Option<usize>,
    pub lanes: Vec<Lane>,
    /// The share of the cold bytes that each of `lanes` takes.
    pub lane_shares: Vec<f64>,
    /// The measured speed of the lanes together. Cold bytes over this is the floor of a token's time.
    pub cold_bytes_per_second: Option<f64>,
    pub context: usize,
    pub threads: usize,
    pub vram_budget_bytes: u64,
    pub vram_weight_bytes: u64,
    pub cache_bytes: u64,
    /// The most RAM that pages of the KV cache may take beside `host_bytes`, once the cache is full.
    pub swap_bytes: u64,
    pub pinned_bytes: u64,
    pub expected_tokens_per_second: Option<f64>,
    /// What the user should know.
    pub notes: Vec<String>,
}

pub(super) struct Totals {
    pub vram_bytes: usize,
    pub vram_budget: u64,
    pub context: usize,
    pub cache_bytes: usize,
    pub fetch: Option<Fetch>,
}

pub(super) fn summarise(
    rules: &Rules,
    layout: &Layout,
    machine: &Machine,
    options: &Options,
    totals: Totals,
) -> Summary {
    let cache = totals.cache_bytes;
    let (cold, disk_bytes) = (layout.host_bytes(), layout.bytes_in(Tier::Disk) as u64);
    let reads = Reads::new(rules, layout, machine);
    // The disk's speed is not measured, and is all that would matter.
    let rates = machine.rates.filter(|_| disk_bytes == 0);
    let lanes: Vec<_> = Lane::ALL.into_iter().filter(|&lane| reads.cold[lane as usize] > 0.0).collect();
    let mut summary = Summary {
        device: machine.name.clone(),
        vram_bytes: totals.vram_bytes as u64,
        host_bytes: if machine.gpu.is_some() { cold } else { cold.saturating_add(cache) } as u64,
        disk_bytes,
        hot_ratio: hot_ratio(rules, layout),
        selector: match (rules.predictor_bytes(), rules.sketches) {
            _ if rules.weights.has_experts() => "router",
            (1.., _) => "classifier",
            (_, Some(_)) => "sketch",
            _ => "all",
        },
        fetch: totals.fetch.as_ref().map(|fetch| fetch.share),
        expected_kl: totals.fetch.as_ref().map(|fetch| fetch.kl),
        exact_cold_bytes: totals.fetch.as_ref().map(|fetch| fetch.exact_bytes),
        kl_curve: totals.fetch.map(|fetch| fetch.curve).unwrap_or_default(),
        lane_shares: lanes.iter().map(|&lane| reads.cold[lane as usize] / reads.cold.iter().sum::<f64>()).collect(),
        cold_bytes_per_second: (machine.gpu.is_some() && !lanes.is_empty() && disk_bytes == 0)
            .then(|| rules.mix.total()),
        lanes,
        context: totals.context,
        threads: machine.threads,
        vram_budget_bytes: totals.vram_budget,
        vram_weight_bytes: layout.bytes_in(Tier::Vram) as u64,
        cache_bytes: cache as u64,
        swap_bytes: 0,
        pinned_bytes: layout.bytes_in(Tier::Pinned) as u64,
        expected_tokens_per_second: rates.map(|rates| 1.0 / reads.seconds(rules, layout, machine, &rates)),
        notes: Vec::new(),
    };
    summary.notes = notes(rules, layout, machine, options, &summary);
    summary
}

fn hot_ratio(rules: &Rules, layout: &Layout) -> f64 {
    let bytes = |hot| -> usize {
        let experts =
            layout.moe_layers().map(|it| it.rows.bytes() * if hot { it.slots() } else { it.experts() - it.slots() });
        layout.units().filter(|it| it.is_hot() == hot).map(|it| it.place.bytes).chain(experts).sum()
    };
    let sketches: usize = layout.layers.iter().flat_map(|it| it.sketch_shards()).map(|it| it.place.bytes).sum();
    match (bytes(true), bytes(false)) {
        (0, _) => 0.0,
        (_, 0) => 1.0,
        (hot, cold) => ((hot + rules.predictor_bytes() + sketches) as f64 / (hot + cold) as f64).min(0.999),
    }
}

fn notes(rules: &Rules, layout: &Layout, machine: &Machine, options: &Options, summary: &Summary) -> Vec<String> {
    let mut notes = Vec::from_iter(rules.weights.contents.note.clone());
    if (options.threshold.is_some() || options.adaptive_threshold) && summary.selector != "classifier" {
        notes.push("the threshold has no effect, since no predictor runs".into());
    }
    if let Some((fetch, kl)) = summary.fetch.zip(summary.expected_kl) {
        // Below what was measured, the KL rises faster than its curve.
        let about = if fetch < LEAST_MEASURED_FETCH { "more than" } else { "up to about" };
        notes.push(format!(
            "decoding skips neurons: --fetch {fetch} adds a KL of {about} {kl:.3}, and --exact turns it off"
        ));
    } else if options.fetch.is_some() && rules.weights.sketches.is_none() {
        let relu = rules.weights.config.is_relu();
        let reason = match (summary.selector, relu) {
            ("router", _) => "a router chooses its experts",
            (_, true) => "a ReLU model goes by --threshold",
            _ => "`emberline prepare` makes them",
        };
        notes.push(format!("--fetch has no effect, since the model has no sketches: {reason}"));
    }
    if summary.disk_bytes > 0 {
        let size = Size(summary.disk_bytes);
        notes.push(format!(
            "RAM is short, so {size} of the weights are read from disk as they are needed, which is slow"
        ));
    }
    if let Some(table) = &rules.weights.ngram_table {
        let (size, rows) = (Size(table.file_bytes() as u64), table.spec.heads());
        notes.push(format!("the n-gram table of {size} stays on disk, where each token reads {rows} rows of it"));
    }
    let Some(memory) = &machine.gpu else {
        if options.vram_budget.is_some() || options.lanes.as_ref().is_some_and(|lanes| lanes != &[Lane::Cpu]) {
            notes.push("the CPU back end uses no VRAM and no other lane, so those options have no effect".into());
        }
        return notes;
    };
    match (memory.free, options.vram_budget) {
        (None, None) if !(memory.unified && options.ram_budget.is_some_and(|it| it <= machine.available_ram / 2)) => {
            notes.push(format!(
                "this back end cannot report its free VRAM, so {} is assumed: set a VRAM budget to use more",
                Size(summary.vram_budget_bytes)
            ))
        }
        (Some(free), _) if summary.vram_bytes > free + memory.driver_reserve as u64 => {
            notes.push(format!("the plan needs {} of VRAM and only {} is free", Size(summary.vram_bytes), Size(free)));
        }
        _ => {}
    }
    let cold_units = layout.units().any(|units| !units.is_hot());
    let cold_neurons = cold_units && summary.selector != "router";
    if cold_neurons && summary.selector != "all" && rules.weights.dense_blocks().all(|it| it.firing_counts.is_none()) {
        notes.push(
            "the hot neurons are arbitrary, since the model's `activation` folder is not beside it: \
             `emberline prepare` counts firings"
                .into(),
        );
    }
    if cold_neurons && rules.weights.config.is_relu() && !rules.weights.is_by_neuron() {
        notes
            .push("every cold neuron is read: `emberline prepare` lets this ReLU model skip those that are off".into());
    }
    if layout.matrix_shards().any(|matrix_shard| matrix_shard.place.tier != Tier::Vram) {
        notes.push("attention does not fit in VRAM, which is slow: raise the budget or shorten the context".into());
    }
    let wants_direct = options.lanes.as_ref().is_none_or(|lanes| lanes.contains(&Lane::Direct));
    let is_cold = cold_units || layout.moe_layers().any(|moe| moe.can_miss());
    if is_cold && wants_direct && machine.rates.is_some_and(|rates| rates.direct.is_none()) {
        notes.push("this GPU cannot read host memory, so another lane stands in for the direct one".into());
    } else if let Some(asked) = &options.lanes
        && let Some(lane) = summary.lanes.iter().find(|lane| !asked.contains(lane))
    {
        notes.push(format!("some weights cannot take a lane that was asked for, so the {lane} lane runs them"));
    }
    notes
}

/// The bytes that a token is expected to read.
struct Reads {
    hot: f64,
    /// The cold bytes, by lane.
    cold: [f64; 3],
}

impl Reads {
    fn new(rules: &Rules, layout: &Layout, machine: &Machine) -> Self {
        let mut reads = Self { hot: 0.0, cold: [0.0; 3] };
        for matrix_shard in layout.matrix_shards() {
            let lane = matrix_shard.place.tier.lane().filter(|_| machine.gpu.is_some());
            *lane.map_or(&mut reads.hot, |lane| &mut reads.cold[lane as usize]) += matrix_shard.place.bytes as f64;
        }
        // Where the counts do not say how many tokens they cover, the hottest neuron fires for nearly all.
        let all_counts = rules.weights.layers.iter().filter_map(firing_counts).flatten();
        let tokens = f64::from(all_counts.fold(1.0, |most, &count| count.max(most)));
        let tokens = tokens.max(rules.weights.counted_tokens.unwrap_or(0) as f64);
        for (index, (weights, layer)) in rules.weights.layers.iter().zip(&layout.layers).enumerate() {
            let hot_neurons = layer.units.iter().filter(|it| it.is_hot()).map(Units::neurons).sum();
            let [hot_firing, cold_firing] = firing_shares(weights, hot_neurons, tokens);
            for units in &layer.units {
                let fired = if units.is_hot() { hot_firing } else { cold_firing };
                let picked = match layout.choices.get(index).filter(|_| !units.is_hot()) {
                    Some(choice) => f64::from(choice.picks) / (layer.spec.ffn.dense_size() - hot_neurons) as f64,
                    None if layer.predictor.is_some() => (PICKS_PER_FIRING * fired).min(1.0),
                    None => 1.0,
                };
                let gate_first = units.by_neuron && units.activation.is_relu();
                let gates = units.gate.bytes() as f64;
                let rest = (units.up.map_or(0, |up| up.bytes()) + units.down.bytes()) as f64;
                let bytes = picked * gates + if gate_first { fired } else { picked } * rest;
                reads.hot += if units.is_hot() { bytes } else { 0.0 };
                let entries = ((picked * units.neurons() as f64) as usize).max(LEAST_ENTRIES);
                for share in &units.shares {
                    let part = share.parts.of(entries).len() as f64 / entries as f64;
                    reads.cold[share.lane as usize] += bytes * part;
                }
            }
        }
        for moe in layout.moe_layers() {
            let bytes = (moe.spec.top_k * moe.rows.bytes()) as f64;
            let missed = bytes * miss_rate(moe.slots() as f64 / moe.experts() as f64);
            reads.hot += bytes - missed;
            for lane in Lane::ALL {
                reads.cold[lane as usize] += missed * moe.share(lane);
            }
        }
        reads
    }

    fn seconds(&self, rules: &Rules, layout: &Layout, machine: &Machine, rates: &Rates) -> f64 {
        if machine.gpu.is_none() {
            return (self.hot + self.cold[Lane::Cpu as usize]) / rates.cpu;
        }
        // Cold products use a lane that the units may not.
        let alone = |lane| rates.direct.filter(|_| lane == Lane::Direct).map_or(rates.staged, |direct| direct.alone);
        let rate = |lane| Some(rules.mix.rate(lane)).filter(|&rate| rate > 0.0).unwrap_or(alone(lane));
        let seconds = |lane: Lane| {
            let mapped_buffers = if rules.mix.direct > 0.0 { 0.0 } else { MAPPING_TRIPS };
            let trips = match lane {
                Lane::Direct => 0.0,
                Lane::Cpu => LOST_TRIPS + mapped_buffers,
                Lane::Staged => LOST_TRIPS + mapped_buffers + SLICE_TRIPS,
            };
            let layers = layout.layers.iter().filter(|layer| layer.uses(lane));
            self.cold[lane as usize] / rate(lane) + layers.count() as f64 * trips * rates.round_trip
        };
        let kernels_in = |layer: &LayerLayout| match layer.moe {
            Some(_) => MIXTURE_KERNELS,
            None => LAYER_KERNELS[usize::from(layer.selects())],
        };
        let further_in = |layer: &LayerLayout| {
            f64::from(layer.connections.is_some()) * CONNECTION_KERNELS
                + f64::from(layer.indexer.is_some()) * INDEXER_KERNELS
        };
        let kernels: f64 = layout.layers.iter().map(|layer| kernels_in(layer) + further_in(layer)).sum();
        let slowest_lane = Lane::ALL.map(seconds).into_iter().fold(0.0, f64::max);
        self.hot / (VRAM_EFFICIENCY * rates.vram) + kernels * KERNEL_SECONDS + slowest_lane
    }
}

/// The mean share of `tokens` for which a layer's `hot` neurons fire, and its others.
fn firing_shares(layer: &LayerWeights, hot: usize, tokens: f64) -> [f64; 2] {
    let Some(counts) = firing_counts(layer) else { return [ASSUMED_FIRING; 2] };
    let mut counts = counts.to_vec();
    if hot < counts.len() {
        counts.select_nth_unstable_by(hot, |a, b| b.total_cmp(a));
    }
    let (hot, cold) = counts.split_at(hot);
    // One count is added, so that a lane with units is never shown as idle.
    [hot, cold].map(|it| (1.0 + it.iter().copied().map(f64::from).sum::<f64>()) / (tokens * it.len().max(1) as f64))
}
