//! Plans for the published sizes of Qwen's hybrids.

use super::*;
use crate::model::published::HYBRIDS;

const GIB: u64 = 1 << 30;

fn card() -> Machine {
    let mut machine = machine(20.0, 50.0, Some([24.0, 20.0, 40.0]));
    let memory = machine.gpu.as_mut().unwrap();
    (memory.binding_limit, memory.buffer_limit) = (i32::MAX as usize, 4 << 30);
    machine
}

#[test]
fn every_published_size_is_planned_within_its_budgets() {
    for (model, billions) in HYBRIDS.iter().zip([26..28, 34..36, 79..81]) {
        let weights = model.weights();
        assert!(billions.contains(&(weights.contents.parameters / 1_000_000_000)), "{}", model.name);
        let cpu = Machine { gpu: None, ..card() };
        for (machine, vram, context) in
            [(card(), 3, 4096), (card(), 7, 32_768), (card(), 23, 262_144), (cpu, 0, 32_768)]
        {
            let vram_budget = machine.gpu.is_some().then_some(vram * GIB);
            let options =
                Options { vram_budget, ram_budget: Some(24 * GIB), context: Some(context), ..Options::default() };
            let Plan { summary, cache, .. } = plan(&weights, &machine, &options)
                .unwrap_or_else(|error| panic!("{} in {vram} GiB: {error}", model.name));
            assert!(
                summary.vram_bytes <= vram * GIB && summary.host_bytes + summary.swap_bytes <= 24 * GIB,
                "{summary:?}"
            );
            assert!(cache.states.pages >= 2 && (cache.states.swap_slots > 0 || summary.disk_bytes > 0), "{summary:?}");
        }
    }
}

#[test]
fn a_gpu_that_cannot_route_the_experts_or_bind_the_states_says_so() {
    let weights = HYBRIDS[2].weights();
    let refusal = |machine: &Machine, options| plan(&weights, machine, &options).unwrap_err().to_string();
    let mut weak = machine(20.0, 50.0, None);
    let crowd = Options { side_by_side: SideBySide { sequences: 100, tokens: 64 }, ..Options::default() };
    assert!(refusal(&weak, crowd).contains("a layer's state for 61 sequences, not 100"));
    weak.gpu.as_mut().unwrap().workgroup_threads = 256;
    assert!(refusal(&weak, Options::default()).contains("routing 512 experts"));
}
