//! What a ReLU model skips with no classifier, and with an adaptive threshold.

use super::super::thresholds::EASING;
use super::*;

#[test]
fn with_no_classifier_a_neuron_whose_gate_is_shut_is_read_no_further() {
    let weights = open(&floats(RandomModel { predictor_rank: None, neurons: 416, ..RandomModel::powerinfer() }));
    let expected = reference::logits(&weights, &tokens(), None);
    let gates: usize =
        weights.dense_blocks().map(|it| it.gate.rows * it.gate.format.packed_bytes(it.gate.columns)).sum();
    let on_gpu = Lane::ALL.into_iter().filter_map(|lane| Some((gpu()?, lane)));
    for (hardware, lane) in on_gpu.chain([(cpu(), Lane::Cpu)]) {
        let options = Options { hot_ratio: Some(0.0), lanes: Some(vec![lane]), ..Options::default() };
        let mut evaluator = load(hardware, &weights, &options);
        check(&mut evaluator, &expected, FLOAT_ERROR);
        // Every gate, and the other two rows of the half that fire.
        let rows = evaluator.take_traffic().cold_bytes_per_token / gates as f64;
        assert!((1.9..2.1).contains(&rows), "{lane} read {rows} rows a neuron");
    }
}

#[test]
fn an_adaptive_threshold_is_lower_at_symbols_in_prompts_and_decoding_alike() {
    // With one layer, a token's logits turn on its own threshold alone.
    let mut weights = open(&floats(RandomModel { layers: 1, ..RandomModel::powerinfer() }));
    weights.symbols = (0..260).map(|token| token % 4 == 0).collect();
    let tokens: Vec<_> = (0..170).collect();
    let [plain, lowered] = [0.0, -EASING].map(|threshold| reference::logits(&weights, &tokens, Some(threshold)));
    for hardware in [Some(cpu()), gpu()].into_iter().flatten() {
        let mut evaluator = load(hardware, &weights, &Options { adaptive_threshold: true, ..Options::default() });
        for (last, is_eased) in [(32, true), (35, false), (165, true), (166, false)] {
            for first in [0, last] {
                evaluator.rewind(first);
                let logits = evaluator.feed(&tokens[first..=last]).unwrap();
                let [from_plain, from_lowered] = [&plain, &lowered].map(|expected| error(logits, &expected[last]));
                assert_eq!(from_lowered < from_plain, is_eased, "{first} to {last}: {from_plain}, {from_lowered}");
            }
        }
    }
}

#[test]
fn hot_gates_keep_the_logits_and_are_not_read_from_ram() {
    let [_, (weights, expected)] = float_models();
    let Some(mut hardware) = gpu() else { return };
    let options = Options { context: Some(32), lanes: Some(vec![Lane::Direct]), ..Options::default() };
    let all_cold = Options { hot_ratio: Some(0.0), ..options.clone() };
    let cold = crate::plan::plan(&weights, &hardware.machine, &all_cold).unwrap().summary;
    let mut budget = cold.vram_bytes / 2;
    // The first budget that holds two fifths of the feed-forward weights. Smaller budgets have smaller buffers.
    let with_budget = |budget| Options { vram_budget: Some(budget), ..options.clone() };
    while !crate::plan::plan(&weights, &hardware.machine, &with_budget(budget))
        .is_ok_and(|it| it.summary.hot_ratio > 0.4)
    {
        budget += 4096;
    }
    let mut evaluator = load(hardware, &weights, &with_budget(budget));
    let gates = evaluator.runner().plan().layout.units().filter_map(|units| units.hot_gates);
    let (hot_rows, row_bytes) = (gates.map(|(_, gates)| gates.neurons).sum::<usize>(), 2 * 64);
    assert!(hot_rows > 100, "{hot_rows}");
    check(&mut evaluator, &expected, FLOAT_ERROR);
    evaluator.rewind(PROMPT);
    assert!(error(evaluator.feed(&tokens()[PROMPT..]).unwrap(), &expected[PROMPT + DECODED - 1]) < FLOAT_ERROR);

    // An exact run reads every gate that is not hot, and the other two rows of the half that fire.
    evaluator.set_exact(true);
    evaluator.take_traffic();
    run(&mut evaluator);
    let cold_rows: usize =
        evaluator.runner().plan().layout.units().filter(|it| !it.is_hot()).map(|it| it.neurons()).sum();
    let rows = evaluator.take_traffic().cold_bytes_per_token / f64::from(row_bytes);
    assert!((rows + hot_rows as f64 - 2.0 * cold_rows as f64).abs() < 0.1 * cold_rows as f64, "{rows} of {cold_rows}");
    hardware = evaluator.into_hardware();
    hardware.machine.gpu.as_mut().unwrap().has_spare_binding = false;
    let plan = crate::plan::plan(&weights, &hardware.machine, &with_budget(budget)).unwrap();
    assert!(plan.layout.units().all(|units| units.hot_gates.is_none()));
}
