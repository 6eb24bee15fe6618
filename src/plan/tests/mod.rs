mod guessing;
mod hybrids;
mod machines;

use super::*;
use crate::Error;
use crate::format::block::Format;
use crate::format::locate::Location;
use crate::model::testing::RandomModel;
use crate::model::{Quantisation, Weights};

const GB: f64 = 1e9;

fn open(model: RandomModel) -> Weights {
    let folder = tempfile::tempdir().unwrap();
    let model = RandomModel { width: 256, head_size: 64, neurons: 2048, layers: 4, ..model };
    Weights::open(&Location::Gguf(model.write(folder.path())), Quantisation::None).unwrap()
}

/// In GB/s: staged, CPU, and direct alone, beside the CPU, and the CPU beside it.
fn machine(staged: f64, cpu: f64, direct: Option<[f64; 3]>) -> Machine {
    let direct = direct.map(|it| DirectRates {
        alone: it[0] * GB,
        beside_cpu: it[1] * GB,
        cpu_beside: it[2] * GB,
        posts_early: true,
        cpu_delay: None,
    });
    let gpu = GpuMemory {
        free: Some(8 << 30),
        host_heap: HostHeap::Unlimited,
        set_aside: 0,
        shared_with_cpu: false,
        unified: false,
        driver_reserve: 1 << 20,
        page: 4096,
        binding_limit: 128 << 20,
        buffer_limit: 256 << 20,
        workgroup_threads: 1024,
        has_spare_binding: true,
        guesses_experts: true,
        workgroup_bytes: 48 << 10,
        has_matrix_units: false,
    };
    Machine {
        name: "GPU".into(),
        threads: 8,
        available_ram: 32 << 30,
        pinned_limit: 16 << 30,
        gpu: Some(gpu),
        workspace_rules: crate::runner::WORKSPACE_RULES,
        rates: Some(Rates {
            vram: 900.0 * GB,
            staged: staged * GB,
            cpu: cpu * GB,
            round_trip: 0.0,
            direct,
            multiply_adds: None,
        }),
    }
}

fn server() -> Machine {
    machine(25.0, 60.0, Some([50.0, 50.0, 50.0]))
}

fn with_budget(bytes: u64) -> Options {
    Options { vram_budget: Some(bytes), ..Options::default() }
}

fn at_ratio(hot_ratio: f64) -> Options {
    Options { hot_ratio: Some(hot_ratio), ..Options::default() }
}

#[test]
fn lanes_that_do_not_help_are_left_out() {
    let cases = [
        ("server", server(), vec![(Lane::Direct, 0.5), (Lane::Cpu, 0.5)]),
        ("PCIe 4 desktop", machine(18.0, 55.0, Some([25.0, 21.0, 49.0])), vec![(Lane::Direct, 0.3), (Lane::Cpu, 0.7)]),
        ("desktop whose memory is the limit", machine(18.0, 48.0, Some([25.0, 20.0, 30.0])), vec![(Lane::Cpu, 1.0)]),
        ("4-core laptop", machine(6.0, 14.0, Some([12.0, 12.0, 12.0])), vec![(Lane::Direct, 0.5), (Lane::Cpu, 0.5)]),
        ("shared memory", machine(25.0, 60.0, Some([95.0, 62.0, 38.0])), vec![(Lane::Direct, 1.0)]),
        ("no direct reads, weak CPU", machine(9.0, 4.0, None), vec![(Lane::Staged, 1.0)]),
    ];
    for weights in [RandomModel::default(), RandomModel::powerinfer()].map(open) {
        for (name, machine, expected) in &cases {
            let summary = plan(&weights, machine, &at_ratio(0.0)).unwrap().summary;
            assert_eq!(summary.lanes, expected.iter().map(|it| it.0).collect::<Vec<_>>(), "{name}");
            for (share, (_, expected)) in summary.lane_shares.iter().zip(expected) {
                assert!((share - expected).abs() < 0.02, "{name}: {share}");
            }
            assert_eq!(summary.pinned_bytes > 0, !name.starts_with("no direct"), "{name}");
        }
    }
}

#[test]
fn staging_stands_in_for_a_direct_lane_that_fails_its_probe() {
    let options = Options { lanes: Some(vec![Lane::Direct]), ..at_ratio(0.5) };
    let summary = plan(&open(RandomModel::default()), &machine(9.0, 40.0, None), &options).unwrap().summary;
    assert_eq!(summary.lanes, [Lane::Staged]);
    assert!(summary.notes[0].contains("stands in"), "{:?}", summary.notes);
}

#[test]
fn a_lane_that_runs_unasked_is_named() {
    let (weights, options) = (open(RandomModel::moe()), Options { lanes: Some(vec![Lane::Direct]), ..at_ratio(0.0) });
    let in_ram = plan(&weights, &server(), &options).unwrap().summary;
    assert!(in_ram.notes.is_empty(), "{in_ram:?}");
    let short = Options { ram_budget: Some(in_ram.host_bytes / 2), ..options };
    let on_disk = plan(&weights, &server(), &short).unwrap().summary;
    assert!(on_disk.notes.iter().any(|note| note.contains("the staged lane runs them")), "{on_disk:?}");
}

#[test]
fn every_budget_holds_and_places_each_neuron_once() {
    let k_quants = RandomModel { format: Format::Q4_K, down_format: Some(Format::Q6_K), ..RandomModel::default() };
    for weights in [k_quants, RandomModel::powerinfer()].map(open) {
        let Err(Error::Budget { needed, .. }) = plan(&weights, &server(), &with_budget(0)) else {
            panic!("0 is too little")
        };
        assert!(plan(&weights, &server(), &with_budget(needed - (1 << 20))).is_err());
        let mut ratios = Vec::new();
        for budget in (0..40).map(|step| needed + step * 300_001) {
            let Plan { layout, workspace, summary, .. } = plan(&weights, &server(), &with_budget(budget)).unwrap();
            let listed = layout.bytes_in(Tier::Vram) + workspace.buffers().map(|it| it.1).sum::<usize>();
            assert!(listed as u64 <= summary.vram_bytes && summary.vram_bytes <= budget);
            for layer in &layout.layers {
                let next = |end, units: &Units| (units.first_neuron == end).then(|| end + units.neurons());
                assert_eq!(layer.units.iter().try_fold(0, next), Some(2048));
            }
            let mut places: Vec<_> =
                layout.matrix_shards().map(|it| it.place).chain(layout.units().map(|it| it.place)).collect();
            places.sort_by_key(|place| (place.slab, place.offset));
            assert!(places.windows(2).all(|it| it[0].slab < it[1].slab || it[0].offset + it[0].bytes <= it[1].offset));
            ratios.push(summary.hot_ratio);
        }
        assert!(
            ratios[0] < 0.3 && ratios.iter().any(|ratio| (0.4..0.6).contains(ratio)) && ratios[39] == 1.0,
            "{ratios:?}"
        );
    }
}

#[test]
fn the_counts_decide_what_is_hot_across_all_layers() {
    let mut weights = open(RandomModel::powerinfer());
    weights.layers[2].dense_mut().firing_counts.as_mut().unwrap().iter_mut().for_each(|count| *count *= 3.0);
    let layout = plan(&weights, &server(), &at_ratio(0.4)).unwrap().layout;
    let (mut hot, mut cold) = (Vec::new(), Vec::new());
    for (layer, placed) in weights.layers.iter().zip(&layout.layers) {
        for Units { place, .. } in &placed.units {
            let (_, band) = layout.slabs[place.slab].bands.iter().find(|(offset, _)| *offset == place.offset).unwrap();
            let neurons = &band.order.as_ref().unwrap()[band.rows.clone()];
            let counts =
                neurons.iter().map(|&neuron| layer.dense().firing_counts.as_ref().unwrap()[neuron as usize] as u32);
            if place.tier == Tier::Vram { &mut hot } else { &mut cold }.extend(counts);
        }
    }
    assert!(hot.iter().min().unwrap() >= cold.iter().max().unwrap());
    assert!(layout.layers[2].units[0].neurons() > 2 * layout.layers[1].units[0].neurons());
}

#[test]
fn the_hot_ratio_includes_the_predictors_and_is_the_same_on_the_cpu() {
    let weights = open(RandomModel::powerinfer());
    for ratio in [0.0, 0.2, 1.0] {
        let [on_gpu, on_cpu] =
            [server(), Machine { gpu: None, ..server() }].map(|it| plan(&weights, &it, &at_ratio(ratio)).unwrap());
        let hot = |plan: &Plan| plan.layout.units().filter(|it| it.is_hot()).map(Units::neurons).sum::<usize>();
        assert!((on_gpu.summary.hot_ratio - ratio).abs() < 0.001);
        assert_eq!(hot(&on_gpu), hot(&on_cpu));
        assert!(ratio != 0.2 || (hot(&on_gpu) as f64) < 0.19 * 4.0 * 2048.0);
    }
}

#[test]
fn pinning_stops_at_its_limit_and_the_direct_lane_keeps_what_it_can() {
    for weights in [RandomModel::default(), RandomModel::powerinfer()].map(open) {
        let cold = plan(&weights, &server(), &at_ratio(0.0)).unwrap().summary.host_bytes;
        for (pinned_share, direct_share) in [(0.75, 0.5), (0.25, 0.25)] {
            let pinned_limit = (cold as f64 * pinned_share) as u64;
            let summary = plan(&weights, &Machine { pinned_limit, ..server() }, &at_ratio(0.0)).unwrap().summary;
            assert!(summary.pinned_bytes <= pinned_limit + 4096);
            assert!((summary.lane_shares[0] - direct_share).abs() < 0.03, "{summary:?}");
        }
    }
}

#[test]
fn defaults_leave_a_margin_and_too_little_ram_is_refused() {
    let weights = open(RandomModel::default());
    assert_eq!(plan(&weights, &server(), &Options::default()).unwrap().summary.vram_budget_bytes, 7680 << 20);
    let short = Machine { available_ram: 1 << 20, ..server() };
    assert!(matches!(plan(&weights, &short, &at_ratio(0.0)), Err(Error::Budget { memory: "RAM", .. })));
    assert!(plan(&weights, &short, &Options { ram_budget: Some(1 << 30), ..at_ratio(0.0) }).is_ok());
}

#[test]
fn a_missing_profile_is_mentioned_only_when_it_matters() {
    let weights = open(RandomModel { firing_counts: false, ..RandomModel::powerinfer() });
    let notes = |ratio| plan(&weights, &server(), &at_ratio(ratio)).unwrap().summary.notes;
    assert!(notes(0.5).len() == 1 && notes(0.5)[0].contains("activation") && notes(1.0).is_empty());
}

#[test]
fn options_out_of_range_are_refused() {
    let (weights, plain) = (open(RandomModel::default()), Options::default);
    for options in [
        at_ratio(f64::NAN),
        at_ratio(1.5),
        Options { threshold: Some(-0.1), ..plain() },
        Options { context: Some(0), ..plain() },
        Options { context: Some(usize::MAX), ..plain() },
        Options { threads: Some(0), ..plain() },
        Options { lanes: Some(Vec::new()), ..plain() },
    ] {
        assert!(matches!(plan(&weights, &server(), &options), Err(Error::InvalidInput(_))), "{options:?}");
    }
}

#[test]
fn the_direct_lane_leads_by_what_it_reads_while_the_host_is_idle() {
    let weights = open(RandomModel::powerinfer());
    // A delay that was measured counts, whatever a round trip takes.
    for (round_trip, cpu_delay) in [(2e-6 / super::lanes::LOST_TRIPS, None), (1e-5, Some(2e-6))] {
        let mut machine = server();
        let rates = machine.rates.as_mut().unwrap();
        rates.round_trip = round_trip;
        rates.direct.as_mut().unwrap().cpu_delay = cpu_delay;
        let layout = plan(&weights, &machine, &at_ratio(0.0)).unwrap().layout;
        let cuts = |length| layout.layers[0].units[0].shares.iter().map(|it| it.parts.of(length)).collect::<Vec<_>>();
        // 100 kB in the lost time, at 544 bytes an entry.
        assert_eq!(cuts(1183), [0..683, 683..1183]);
        assert_eq!(cuts(8), [0..6, 6..8]);
    }
}

#[test]
fn the_expected_misses_are_near_those_that_were_measured() {
    let small = open(RandomModel::moe()).config.moe_layers().next().unwrap();
    // The experts, the share of them that was cached, and the share of uses that missed.
    let granite = [(32, 0.375, 0.329), (32, 0.5, 0.213), (32, 0.75, 0.066)];
    let grown = [(128, 0.375, 0.125), (128, 0.5, 0.055), (256, 0.27, 0.34)];
    for (experts, share, measured) in granite.into_iter().chain(grown) {
        let expected = super::moe::miss_rate(crate::model::MoeSpec { experts, top_k: 8, ..small }, share);
        assert!((expected - measured).abs() < 0.07, "{experts} experts, {share} cached: {expected}");
    }
}

#[test]
fn the_cpu_lane_takes_missed_experts_only_where_that_outweighs_its_round_trips() {
    let weights = open(RandomModel::moe());
    // An expert is 1.7 MB, which the bus moves in 33 µs.
    for (round_trip, expected) in [(40e-6, &[Lane::Direct][..]), (2e-6, &[Lane::Direct, Lane::Cpu])] {
        let mut machine = server();
        machine.rates.as_mut().unwrap().round_trip = round_trip;
        assert_eq!(plan(&weights, &machine, &at_ratio(0.25)).unwrap().summary.lanes, expected);
    }
    assert_eq!(plan(&weights, &machine(9.0, 4.0, None), &at_ratio(0.25)).unwrap().summary.lanes, [Lane::Staged]);
}

#[test]
fn every_pair_of_budgets_holds_with_the_disk_behind_it() {
    for weights in [RandomModel::moe(), RandomModel::powerinfer()].map(open) {
        let Err(Error::Budget { needed, .. }) = plan(&weights, &server(), &with_budget(0)) else { panic!() };
        let Summary { vram_bytes: whole, vram_weight_bytes: weight_bytes, .. } =
            plan(&weights, &server(), &Options::default()).unwrap().summary;
        for vram in (1..8).map(|step| needed + (whole - needed) * step / 8) {
            let unbounded = plan(&weights, &server(), &with_budget(vram)).unwrap().summary;
            assert!(unbounded.vram_bytes <= vram && unbounded.disk_bytes == 0);
            for ram in [2, 3].map(|quarters| unbounded.host_bytes * quarters / 4) {
                let summary =
                    plan(&weights, &server(), &Options { ram_budget: Some(ram), ..with_budget(vram) }).unwrap().summary;
                assert!(summary.vram_bytes <= vram && summary.host_bytes <= ram, "{summary:?}");
                assert!(summary.vram_weight_bytes + summary.host_bytes + summary.disk_bytes >= weight_bytes);
                assert!(summary.disk_bytes == 0 || summary.host_bytes >= ram * 9 / 10, "{summary:?}");
            }
        }
    }
}

#[test]
fn experts_go_to_disk_only_if_vram_and_ram_together_are_too_small() {
    let weights = open(RandomModel::moe());
    let layer = 12 * 3 * 2048 * Format::Q8_0.packed_bytes(256) as u64;
    let with_ram = |bytes| plan(&weights, &server(), &Options { ram_budget: Some(bytes), ..at_ratio(0.65) }).unwrap();
    let slots = |plan: &Plan| plan.layout.moe_layers().map(MoeLayout::slots).collect::<Vec<_>>();
    let [roomy, tight, short] = [5 * layer, 5 * layer / 2, 3 * layer / 2].map(with_ram);
    assert_eq!([slots(&roomy), slots(&tight)], [[8, 8, 8, 7], [12, 12, 4, 3]]);
    assert_eq!([&roomy, &tight, &short].map(|plan| plan.summary.disk_bytes > 0), [false, false, true]);
}

#[test]
fn a_model_that_uses_all_its_experts_is_planned_at_any_ratio() {
    let weights = open(RandomModel { experts: Some((2, 2)), ..RandomModel::default() });
    for (eighths, expected) in [(1, 0.0), (3, 0.25), (7, 0.75)] {
        assert_eq!(plan(&weights, &server(), &at_ratio(f64::from(eighths) / 8.0)).unwrap().summary.hot_ratio, expected);
    }
}

#[test]
fn pages_of_the_cache_wait_only_in_the_ram_that_the_budget_leaves() {
    let weights = open(RandomModel::default());
    for machine in [server(), Machine { gpu: None, ..server() }] {
        let with_ram = |ram_budget| plan(&weights, &machine, &Options { ram_budget, ..at_ratio(0.5) }).unwrap().summary;
        let Summary { host_bytes, cache_bytes, swap_bytes, .. } = with_ram(None);
        assert!((16 * cache_bytes..17 * cache_bytes).contains(&swap_bytes));
        assert_eq!(
            [0, 3].map(|caches| with_ram(Some(host_bytes + caches * cache_bytes)).swap_bytes),
            [0, 3 * cache_bytes]
        );
    }
}
