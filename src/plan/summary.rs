//! A plan in a few figures, with the speed to expect.

use serde::Serialize;

use super::fetch::{Fetch, LEAST_MEASURED_FETCH};
use super::reads::Reads;
use super::rules::Rules;
use super::{CurvePoint, Lane, Layout, Machine, Options, Tier};
use crate::error::Size;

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
    /// With no guessing ahead.
    pub expected_tokens_per_second: Option<f64>,
    /// What guesses ahead: `lookup`, `mtp`, or a draft model's name.
    pub draft: Vec<String>,
    /// The part of `vram_bytes`, or on the CPU back end of `host_bytes`, that a draft model or an MTP head takes.
    pub draft_bytes: u64,
    /// The speed to expect if that guesses as well as most do.
    pub expected_tokens_per_second_with_draft: Option<f64>,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl Summary {
    /// For a drafter that was planned for a GPU, and could not be loaded.
    pub(crate) fn drop_drafter(&mut self, note: String) {
        self.vram_bytes = self.vram_bytes.saturating_sub(std::mem::take(&mut self.draft_bytes));
        self.draft.remove(0);
        self.expected_tokens_per_second_with_draft = None;
        self.notes.push(note);
    }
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
        expected_tokens_per_second: rates.map(|rates| 1.0 / reads.seconds(rules, layout, machine, &rates).total()),
        draft: Vec::new(),
        draft_bytes: 0,
        expected_tokens_per_second_with_draft: None,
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
    let gates: usize = layout.units().filter_map(|units| units.hot_gates).map(|(place, _)| place.bytes).sum();
    match (bytes(true), bytes(false)) {
        (0, _) => 0.0,
        (_, 0) => 1.0,
        (hot, cold) => ((hot + rules.predictor_bytes() + sketches + gates) as f64 / (hot + cold) as f64).min(0.999),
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
