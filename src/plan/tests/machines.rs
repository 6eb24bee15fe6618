//! Plans for models of real sizes, on machines as their drivers describe them.

use super::*;
use crate::model::{DenseSpec, Down, Expert, Ffn, Matrix};

const GIB: u64 = 1 << 30;

/// The planner reads no weights, so a small matrix can claim any shape.
fn resized(matrix: &Matrix, rows: usize, columns: usize) -> Matrix {
    let mut matrix = matrix.clone();
    (matrix.rows, matrix.columns) = (rows, columns);
    matrix
}

fn with_layers(mut weights: Weights, layers: usize) -> Weights {
    weights.layers = vec![weights.layers[0].clone(); layers];
    weights.config.layers = vec![weights.config.layers[0]; layers];
    weights
}

/// Layers of 128 experts, 1.7 GB each.
fn large_mixture(layers: usize) -> Weights {
    let (mut weights, experts, neurons) = (open(RandomModel::moe()), 128, 16_384);
    let Ffn::Moe(spec) = &mut weights.config.layers[0].ffn else { unreachable!() };
    (spec.experts, spec.expert.ffn_size) = (experts, neurons);
    let moe = weights.layers[0].moe.as_mut().unwrap();
    let (wide, down) = (resized(&moe.router, neurons, 256), resized(&moe.router, 256, neurons));
    let [wide, down] = [wide, down].map(|mut matrix| {
        matrix.format = Format::Q8_0;
        matrix
    });
    moe.experts = vec![Expert { gate: wide.clone(), up: Some(wide), down }; experts].into();
    moe.router.rows = experts;
    with_layers(weights, layers)
}

/// Layers of 201 million weights, as in a 7B model, and 214 MB each.
fn large_dense(layers: usize) -> Weights {
    let (mut weights, neurons) = (open(RandomModel::default()), 1 << 18);
    let ffn = &mut weights.config.layers[0].ffn;
    *ffn = Ffn::Dense(DenseSpec { ffn_size: neurons, activation: ffn.activation().unwrap() });
    let layer = weights.layers[0].dense_mut();
    layer.gate.rows = neurons;
    layer.up = Some(layer.gate.clone());
    layer.down = Down::ByOutput(resized(&layer.gate, 256, neurons));
    with_layers(weights, layers)
}

fn with_memory(available_ram: u64, free: u64, host_heap: HostHeap) -> Machine {
    let machine = Machine { available_ram, pinned_limit: available_ram / 8 * 7, ..server() };
    let limit = i32::MAX as usize;
    let gpu =
        GpuMemory { free: Some(free), host_heap, binding_limit: limit, buffer_limit: limit, ..machine.gpu.unwrap() };
    Machine { gpu: Some(gpu), ..machine }
}

fn integrated(available_ram: u64, free: u64, host_heap: HostHeap, set_aside: u64) -> Machine {
    let machine = with_memory(available_ram, free, host_heap);
    let gpu = GpuMemory { unified: true, shared_with_cpu: true, set_aside, ..machine.gpu.unwrap() };
    Machine { gpu: Some(gpu), ..machine }
}

/// A laptop whose CPU reads 40 GB/s and does 200 billion multiply-adds a second, and a GPU of these speeds.
fn laptop(gigabytes: f64, billions: f64) -> Machine {
    let mut machine = integrated(14 * GIB, 12 * GIB, HostHeap::SharedWithVram, 0);
    let multiply_adds = Some(MultiplyAdds { gpu: billions * GB, cpu: 200.0 * GB });
    machine.rates = Some(Rates { vram: gigabytes * GB, cpu: 40.0 * GB, multiply_adds, ..machine.rates.unwrap() });
    machine
}

fn summary(weights: &Weights, machine: &Machine) -> Summary {
    plan(weights, machine, &Options::default()).unwrap().summary
}

#[test]
fn a_strix_halo_runs_a_60_gb_mixture_from_memory_whatever_its_firmware_sets_aside() {
    let weights = large_mixture(36);
    let size = weights.packed_bytes() as u64;
    assert!((60e9..63e9).contains(&(size as f64)));
    // In GiB: the available RAM, the two heaps, and what is known to be set aside.
    for (ram, vram, host, set_aside) in [(118, 41, 20, 0), (56, 56, 30, 32), (26, 91, 15, 80), (88, 31, 45, 31)] {
        let machine = integrated(ram * GIB, vram * GIB, HostHeap::Free(host * GIB), set_aside * GIB);
        let plan = summary(&weights, &machine);
        assert_eq!(plan.disk_bytes, 0, "{plan:?}");
        assert!(plan.vram_bytes <= vram * GIB && plan.pinned_bytes <= host * GIB && plan.host_bytes <= ram * GIB);
        let unbounded = Options { ram_budget: Some(u64::MAX), ..Options::default() };
        assert_eq!(super::plan(&weights, &machine, &unbounded).unwrap().summary.disk_bytes, 0);
        // No more than one layer's experts are held twice.
        assert!(plan.vram_weight_bytes + plan.host_bytes < size + 2 * GIB, "{plan:?}");
    }
}

#[test]
fn on_a_mac_vram_and_pinned_memory_together_stay_within_the_working_set() {
    let mac = integrated(29 * GIB, 21 * GIB, HostHeap::SharedWithVram, 0);
    for weights in [large_dense(120), large_mixture(15)] {
        for options in [Options::default(), at_ratio(0.3)] {
            let plan = plan(&weights, &mac, &options).unwrap().summary;
            assert!(plan.vram_bytes + plan.pinned_bytes <= 21 * GIB, "{plan:?}");
            assert!(plan.host_bytes > 0 && plan.disk_bytes == 0, "{plan:?}");
            assert_eq!(plan.pinned_bytes > 0, options.hot_ratio.is_some(), "{plan:?}");
        }
    }
    // With nothing pinned, the quickest of the other lanes takes the direct lane's place.
    assert_eq!(summary(&large_dense(120), &mac).lanes, [Lane::Cpu]);
}

#[test]
fn an_integrated_gpu_does_not_get_the_ram_that_other_programs_hold() {
    let busy_mac = integrated(10 * GIB, 21 * GIB, HostHeap::SharedWithVram, 0);
    let plan = summary(&large_mixture(10), &busy_mac);
    assert!(plan.vram_bytes + plan.host_bytes <= 9 * GIB && plan.disk_bytes > 0, "{plan:?}");
}

#[test]
fn a_radeon_pins_no_more_than_its_host_heap_holds() {
    let radeon = with_memory(60 * GIB, 16 * GIB, HostHeap::Free(31 * GIB));
    for weights in [large_dense(280), large_mixture(30)] {
        let plan = summary(&weights, &radeon);
        assert!(plan.host_bytes > 35 * GIB && (24 * GIB..28 * GIB).contains(&plan.pinned_bytes), "{plan:?}");
    }
}

#[test]
fn a_spilling_mixture_leaves_a_tenth_of_the_ram_unless_a_budget_is_given() {
    let (weights, card) = (large_mixture(36), with_memory(30 * GIB, 8 * GIB, HostHeap::Unlimited));
    for machine in [Machine { gpu: None, ..card.clone() }, card] {
        let by_default = summary(&weights, &machine);
        assert!(by_default.disk_bytes > 0 && (26 * GIB..=27 * GIB).contains(&by_default.host_bytes), "{by_default:?}");
        let given = Options { ram_budget: Some(29 * GIB), ..Options::default() };
        assert!(plan(&weights, &machine, &given).unwrap().summary.host_bytes > 28 * GIB);
    }
}

#[test]
fn submissions_shrink_with_the_measured_speed() {
    let weights = large_dense(32);
    let pace = |machine: &Machine| plan(&weights, machine, &Options { context: Some(512), ..Options::default() });
    let pace = |machine: Machine| pace(&machine).unwrap().pace;
    let paces = [(400.0, 5000.0), (30.0, 120.0), (10.0, 20.0), (2.0, 5.0)].map(|it| pace(laptop(it.0, it.1)));
    // The budget leaves the quickest room for 256 tokens.
    assert_eq!(paces.map(|it| it.chunk), [256, 128, 64, 1]);
    assert_eq!(paces.map(|it| it.decoded_layers.min(32)), [32, 32, 11, 2]);
    assert_eq!(paces.map(|it| it.chunk_at(8192, 4096)), [256, 64, 16, 1]);
}

#[test]
fn a_small_budget_has_fewer_sequences_and_no_shorter_a_chunk_for_their_logits() {
    let pace = |vocab_size, budget| {
        let mut weights = large_dense(4);
        weights.config.vocab_size = vocab_size;
        let pace = plan(&weights, &server(), &with_budget(budget)).unwrap().pace;
        (pace.chunk, pace.segments)
    };
    assert_eq!(pace(150_000, GIB / 2), (pace(256, GIB / 2).0, GEMV_TOKENS));
    assert_eq!(pace(150_000, 8 * GIB), (pace(256, 8 * GIB).0, MAX_SEGMENTS));
}

#[test]
fn chunks_shrink_as_the_context_grows() {
    let pace = Pace { chunk: 512, ..Pace::UNMEASURED };
    assert_eq!([0, 4096, 32768, 131_072].map(|position| pace.chunk_at(position, 8192)), [512, 512, 64, 16]);
}

#[test]
fn the_cpu_is_preferred_to_an_integrated_gpu_that_was_measured_to_be_slower() {
    let (weights, auto) = (large_dense(32), Options::default());
    let prefers = |gigabytes, billions| prefers_cpu(&weights, &laptop(gigabytes, billions), &auto);
    assert!(prefers(15.0, 60.0) && prefers(42.0, 30.0));
    assert!(!prefers(90.0, 1500.0) && !prefers(36.0, 900.0));

    let slow = laptop(15.0, 60.0);
    assert!(!prefers_cpu(&weights, &slow, &with_budget(8 * GIB)), "a VRAM budget asks for the GPU");
    let mut set_aside = Machine { available_ram: 4 * GIB, ..slow };
    set_aside.gpu.as_mut().unwrap().set_aside = 12 * GIB;
    assert!(!prefers_cpu(&weights, &set_aside, &auto), "only the GPU has room");
}
