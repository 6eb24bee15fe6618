//! Counts what decoding reads.

use crate::lanes::DiskCounts;
use crate::plan::{Lane, Layout, MoeLayout, Units};

/// Means over the decoded tokens.
pub(crate) struct Traffic {
    pub tokens: u64,
    /// The share of neurons that ran.
    pub picked: f64,
    pub cold_bytes_per_token: f64,
    /// Hot and cold.
    pub weight_bytes_per_token: f64,
    /// The cold bytes by lane, in the order of [`Lane::ALL`].
    pub lane_bytes_per_token: [f64; 3],
    /// The share of the squared activations that lay in picked neurons, as a mean over layers. It must be captured.
    pub energy_kept: Option<f64>,
    pub layers: Vec<LayerTraffic>,
    /// The share of the routed experts that were in VRAM.
    pub expert_hit_rate: Option<f64>,
    /// The part of the cold bytes that came from disk, if any weights are there.
    pub disk: Option<DiskTraffic>,
}

pub(crate) struct DiskTraffic {
    /// The share of its experts or neurons that the cache in RAM held.
    pub hit_rate: f64,
    pub reads_per_token: f64,
    /// The bytes as the file holds them, with the gaps that were read over.
    pub bytes_per_token: f64,
}

/// A layer's neurons. Each pair is of the hot ones, then the cold.
pub(crate) struct LayerTraffic {
    pub neurons: [usize; 2],
    pub ran_per_token: [f64; 2],
}

/// A layer's counts of neurons. Each pair is of the hot ones, then the cold.
#[derive(Clone, Copy, Default)]
struct LayerCounts {
    neurons: [usize; 2],
    /// Those that every token runs.
    fixed: [usize; 2],
    selected: [u64; 2],
}

#[derive(Clone, Copy, Default)]
struct Counts {
    picked: u64,
    hot_bytes: u64,
    lane_bytes: [u64; 3],
    /// The bytes that the CPU lane left to the others.
    handed_over: u64,
    experts: u64,
    missed_experts: u64,
    disk: DiskCounts,
}

impl Counts {
    fn add(&mut self, lane: Option<Lane>, picked: usize, bytes: usize) {
        self.picked += picked as u64;
        *self.bytes(lane) += bytes as u64;
    }

    fn bytes(&mut self, lane: Option<Lane>) -> &mut u64 {
        lane.map_or(&mut self.hot_bytes, |lane| &mut self.lane_bytes[lane as usize])
    }
}

pub(super) struct Meter {
    /// What every pass reads and every token runs, whatever is selected.
    fixed: Counts,
    /// The neurons of all layers.
    neurons: usize,
    passes: u64,
    tokens: u64,
    selected: Counts,
    layers: Vec<LayerCounts>,
    /// Each layer's energy in the selected neurons and in all. It is empty unless that is captured.
    energies: Vec<[f64; 2]>,
}

impl Meter {
    pub(super) fn new(layout: &Layout, on_gpu: bool, captures_energy: bool) -> Self {
        let mut fixed = Counts::default();
        for matrix_shard in layout.matrix_shards() {
            fixed.add(matrix_shard.place.tier.lane().filter(|_| on_gpu), 0, matrix_shard.place.bytes);
        }
        for units in layout.units().filter(|units| !units.by_neuron) {
            fixed.add(units.shares.first().map(|share| share.lane), units.neurons(), units.place.bytes);
        }
        let mut layers = vec![LayerCounts::default(); layout.layers.len()];
        for (counts, layer) in layers.iter_mut().zip(&layout.layers) {
            for units in &layer.units {
                let side = usize::from(!units.is_hot());
                counts.neurons[side] += units.neurons();
                counts.fixed[side] += if units.by_neuron { 0 } else { units.neurons() };
            }
            if let Some(moe) = &layer.moe {
                counts.neurons[0] += moe.slots() * moe.rows.gate.rows;
                counts.neurons[1] += (moe.experts() - moe.slots()) * moe.rows.gate.rows;
            }
        }
        let energies = vec![[0.0; 2]; if captures_energy { layout.layers.len() } else { 0 }];
        Self {
            fixed,
            neurons: layers.iter().flat_map(|layer| layer.neurons).sum(),
            passes: 0,
            tokens: 0,
            selected: Counts::default(),
            layers,
            energies,
        }
    }

    /// Counts a pass that decoded so many `tokens`.
    pub(super) fn add_pass(&mut self, tokens: usize, disk: DiskCounts) {
        self.passes += 1;
        self.tokens += tokens as u64;
        self.selected.disk += disk;
    }

    /// Counts the experts of some `tokens`, of which some were brought to the GPU and some left to the CPU lane.
    pub(super) fn add_experts(
        &mut self,
        layer: usize,
        moe: &MoeLayout,
        tokens: usize,
        [uploaded, on_host]: [usize; 2],
    ) {
        let (neurons, hits) = (moe.rows.gate.rows, tokens * moe.spec.top_k - uploaded - on_host);
        for (lane, experts) in [(None, hits), (Some(moe.lane), uploaded), (Some(Lane::Cpu), on_host)] {
            self.selected.add(lane, experts * neurons, experts * moe.rows.bytes());
            self.layers[layer].selected[usize::from(lane.is_some())] += (experts * neurons) as u64;
        }
        self.selected.experts += (tokens * moe.spec.top_k) as u64;
        self.selected.missed_experts += (uploaded + on_host) as u64;
    }

    /// Counts lists of `units` that are stored by neuron. The bytes are those of so many `gates`, and of the other rows of
    /// so many neurons.
    pub(super) fn add_list(
        &mut self,
        layer: usize,
        units: &Units,
        lane: Option<Lane>,
        picked: usize,
        [gates, rests]: [usize; 2],
    ) {
        self.layers[layer].selected[usize::from(!units.is_hot())] += picked as u64;
        let gate = units.gate.row_bytes();
        self.selected.add(lane, picked, gates * gate + rests * (units.gate.stride - gate));
    }

    /// Notes that a pass read so many `bytes` by this lane, where one token has the CPU lane read them.
    pub(super) fn add_handed_over(&mut self, lane: Lane, bytes: usize) {
        self.selected.add(Some(lane), 0, bytes);
        self.selected.handed_over += bytes as u64;
    }

    pub(super) fn add_energy(&mut self, layer: usize, selected: f32, all: f32) {
        if let Some(energy) = self.energies.get_mut(layer) {
            energy[0] += f64::from(selected);
            energy[1] += f64::from(all);
        }
    }

    /// Takes back the bytes of an expert that was counted for a token, since another of its pass had it read already.
    pub(super) fn share_expert(&mut self, moe: &MoeLayout, lane: Option<Lane>) {
        *self.selected.bytes(lane) -= moe.rows.bytes() as u64;
    }

    pub(super) fn take(&mut self) -> Traffic {
        let (tokens, selected) = (std::mem::take(&mut self.tokens), std::mem::take(&mut self.selected));
        let mean = |fixed: u64, selected: u64| fixed as f64 + selected as f64 / tokens.max(1) as f64;
        let passes_per_token = std::mem::take(&mut self.passes).max(1) as f64 / tokens.max(1) as f64;
        let bytes = |fixed: u64, selected: u64| fixed as f64 * passes_per_token + mean(0, selected);
        let mut lanes: [f64; 3] =
            std::array::from_fn(|lane| bytes(self.fixed.lane_bytes[lane], selected.lane_bytes[lane]));
        lanes[Lane::Cpu as usize] -= mean(0, selected.handed_over);
        let cold: f64 = lanes.iter().sum();
        // A layer that skips nothing has no energies, and keeps all.
        let kept = self.energies.iter().map(|&[selected, all]| if all > 0.0 { selected / all } else { 1.0 });
        let energy_kept = (!self.energies.is_empty()).then(|| kept.sum::<f64>() / self.energies.len() as f64);
        self.energies.fill([0.0; 2]);
        let layers = self.layers.iter_mut().map(|layer| {
            let selected = std::mem::take(&mut layer.selected);
            let ran_per_token = [0, 1].map(|side| mean(layer.fixed[side] as u64, selected[side]));
            LayerTraffic { neurons: layer.neurons, ran_per_token }
        });
        Traffic {
            layers: layers.collect(),
            tokens,
            picked: mean(self.fixed.picked, selected.picked) / self.neurons as f64,
            cold_bytes_per_token: cold,
            weight_bytes_per_token: cold + bytes(self.fixed.hot_bytes, selected.hot_bytes),
            lane_bytes_per_token: lanes,
            energy_kept,
            expert_hit_rate: (selected.experts > 0)
                .then(|| 1.0 - selected.missed_experts as f64 / selected.experts as f64),
            disk: (selected.disk.wanted > 0).then(|| DiskTraffic {
                hit_rate: selected.disk.held as f64 / selected.disk.wanted as f64,
                reads_per_token: mean(0, selected.disk.reads),
                bytes_per_token: mean(0, selected.disk.bytes),
            }),
        }
    }
}
