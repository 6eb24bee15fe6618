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
    for (model, billions) in HYBRIDS.iter().zip([26..28, 34..36, 79..81, 55..57, 176..178]) {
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
fn chunks_grow_where_the_bus_holds_up_a_prompt_and_a_pass_stays_short() {
    let planned = |model: usize, gibibytes: u64, multiply_adds: Option<f64>| {
        let mut machine = Machine { pinned_limit: 32 * GIB, ..card() };
        machine.rates.as_mut().unwrap().multiply_adds = multiply_adds.map(|gpu| MultiplyAdds { gpu, cpu: 1e11 });
        plan(&HYBRIDS[model].weights(), &machine, &with_budget(gibibytes * GIB)).unwrap()
    };
    let dense = [(11, None), (11, Some(5e13)), (11, Some(5e12)), (30, Some(5e13))];
    assert_eq!(dense.map(|(gibibytes, speed)| planned(0, gibibytes, speed).pace.chunk), [512, 1024, 512, 512]);

    // A mixture borrows its long chunk's buffers, so its cache grows too.
    let [usual, borrowing] = [None, Some(5e13)].map(|speed| planned(1, 7, speed));
    assert_eq!([usual.pace.chunk, borrowing.pace.chunk], [2048, MAX_CHUNK]);
    assert!(borrowing.summary.hot_ratio > usual.summary.hot_ratio && borrowing.summary.vram_bytes <= 7 * GIB);
}

#[test]
fn the_forecast_of_a_hybrid_mixture_in_vram_is_near_its_speed_on_an_h200() {
    const MEASURED_TOKENS_A_SECOND: f64 = 298.0;
    let mut machine = card();
    machine.gpu.as_mut().unwrap().free = Some(64 * GIB);
    machine.rates.as_mut().unwrap().vram = 4054.0 * GB;
    let summary = plan(&HYBRIDS[1].weights(), &machine, &Options::default()).unwrap().summary;
    let forecast = summary.expected_tokens_per_second.unwrap();
    assert!((forecast / MEASURED_TOKENS_A_SECOND - 1.0).abs() < 0.2, "{forecast}");
}

#[test]
fn the_table_of_n_grams_takes_none_of_either_budget() {
    let options = Options { vram_budget: Some(7 * GIB), ram_budget: Some(24 * GIB), ..Options::default() };
    let Plan { summary, cache, pace, .. } = plan(&HYBRIDS[3].weights(), &card(), &options).unwrap();
    assert!(summary.disk_bytes == 0 && summary.host_bytes < 18 * GIB && pace.chunk >= SHORT_CHUNK, "{summary:?}");
    assert_eq!(summary.notes, ["the n-gram table of 10.7 GiB stays on disk, where each token reads 16 rows of it"]);
    // Ten layers have a key and a value of two heads of f16 for each position, and a key of f32 for each four.
    assert_eq!(cache.page_bytes(), 10 * (64 * 2 * 2 * 256 * 2 + 16 * 128 * 4));
}

#[test]
fn each_reply_that_is_asked_for_gets_a_state_until_attention_would_leave_vram() {
    let (weights, mut machine) = (HYBRIDS[0].weights(), card());
    machine.gpu.as_mut().unwrap().free = Some(12 * GIB);
    let planned = |replies| {
        let options =
            Options { vram_budget: Some(11 * GIB), ram_budget: Some(24 * GIB), replies, ..Options::default() };
        let Plan { cache, summary, layout, .. } = plan(&weights, &machine, &options).unwrap();
        assert!(summary.vram_bytes <= 11 * GIB && layout.matrix_shards().all(|it| it.place.tier == Tier::Vram));
        (cache.states.pages, summary.notes)
    };
    assert_eq!([None, Some(1), Some(8)].map(planned), [(2, vec![]), (2, vec![]), (8, vec![])]);
    let (states, notes) = planned(Some(256));
    assert!((30..50).contains(&states) && notes[0].contains(&format!("only {states} replies at once")), "{notes:?}");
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
