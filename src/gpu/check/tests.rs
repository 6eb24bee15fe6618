use super::*;
use crate::gpu::testing;

fn findings(gpu: &Gpu, only: &str) -> Vec<Finding> {
    let mut findings = Findings::new(only, &|_| ());
    check_kernels(gpu, &mut findings);
    findings.all
}

#[track_caller]
fn assert_all_pass(only: &str, at_least: usize) {
    let Some(adapter) = testing::adapter() else { return };
    let findings = findings(&Gpu::open(&adapter).unwrap(), only);
    let failed: Vec<_> = findings.iter().filter(|it| !it.passed).collect();
    assert!(failed.is_empty() && findings.len() >= at_least, "{failed:#?} of {}", findings.len());
}

#[test]
fn row_dot_products_for_one_token_and_for_many() {
    assert_all_pass("row dots", 2 * Format::ALL.len());
}

#[test]
fn scaled_row_sums_for_many_tokens() {
    assert_all_pass("row sums", Format::ALL.len());
}

#[test]
fn a_share_of_the_masked_neurons_is_listed_run_and_counted() {
    assert_all_pass("tuned listed neurons", Format::ALL.len());
    // These are slow to compile, and the baseline decodes as in its products. `.ci/platforms` runs the rest.
    assert_all_pass("baseline listed neurons, Q4_", 3);
}

#[test]
fn attention_for_one_token_and_for_many() {
    assert_all_pass("attention", 24);
}

#[test]
fn the_delta_rule_for_one_token_for_several_sequences_and_for_prompts() {
    assert_all_pass("delta rule", 12);
}

#[test]
fn mamba_for_one_token_for_several_sequences_and_for_prompts() {
    assert_all_pass("Mamba", 4);
}

#[test]
fn several_streams_and_their_n_grams() {
    assert_all_pass("streams of", 12);
}

#[test]
fn the_indexer_lists_the_best_blocks_and_the_earlier_of_equal_ones() {
    assert_all_pass("indexer", 8);
}

#[test]
fn routes_and_the_cache_of_experts_are_the_cpus() {
    assert_all_pass("routes", 6);
}

#[test]
fn a_shortlist_of_a_large_vocabulary_is_its_top() {
    assert_all_pass("shortlist", 1);
}

#[test]
fn a_copy_moves_exactly_its_range() {
    assert_all_pass("copy", 1);
}

#[test]
fn a_large_sparse_layer_is_pytorchs() {
    assert_all_pass("70B", 4);
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn products_and_attention_on_matrix_units() {
    let gpu = Gpu::open_with_matrix_units();
    for only in [
        "row dots, Q4_K, many",
        "row dots, Q5_0, narrow",
        "row dots, IQ2_S, narrow",
        "row sums, Q4_0",
        "attention, heads of 128, 67",
        "attention, heads of 256, 67",
        "attention, a window of 3, 67",
        "attention, heads of 512, 67",
        "attention, over latents, 67",
        "attention, with sinks, 67",
    ] {
        let findings = findings(&gpu, &format!("tuned {only}"));
        assert!(!findings.is_empty() && findings.iter().all(|it| it.passed), "{only}: {findings:#?}");
    }
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn subgroups_of_either_width_attend_on_matrix_units() {
    let gpu = Gpu::open_with_matrix_units();
    let width = gpu.tuning.subgroup_width;
    // A subgroup alone, as on Apple's GPUs; a pair, apart and as one; and the four that share a wide head, as two.
    let cases = [(width, false, 24), (width, true, 32), (width / 2, true, 32), (width / 2, true, 160)];
    for (subgroup_width, may_double_width, head_size) in cases {
        let bench = Bench::new(&gpu, Tuning { subgroup_width, may_double_width, ..gpu.tuning });
        let measure = attention::usual(&bench, (2, 1, head_size), (30, 37), Sight::All).unwrap();
        assert!(measure.passes(), "width {subgroup_width}, heads of {head_size}: {measure:?}");
    }
    assert_eq!(gpu.pipelines.variants().iter().filter(|it| it.kernel == "attention_cooperative").count(), cases.len());
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn attention_that_does_not_compile_leaves_the_gemms_on_matrix_units() {
    let open = |tuning| {
        let mut gpu = Gpu::open_with(&testing::adapter().unwrap(), tuning)?;
        gpu.pipelines.plant("reference + HEADROOM", "no such thing");
        Ok(gpu)
    };
    let offered = Gpu::open_with_matrix_units().tuning;
    let gpu = open(offered).unwrap().with_working_kernels(&[KernelTest::Attention], open).unwrap();
    assert_eq!(gpu.tuning, Tuning { matrix_attention: false, ..offered });
    assert!(gpu.fallback.as_ref().is_some_and(|note| note.contains("attention")), "{:?}", gpu.fallback);
}

#[test]
fn a_planted_fault_fails_the_checks_that_run_it_and_no_others() {
    let Some(adapter) = testing::adapter() else { return };
    let mut gpu = Gpu::open(&adapter).unwrap();
    gpu.pipelines.plant("8.0 * scale", "8.01 * scale");
    assert!(findings(&gpu, "baseline row dots, Q4_0").iter().map(|it| it.passed).eq([false, false, true]));
    assert!(findings(&gpu, "baseline 70B-sized predictor").iter().map(|it| it.passed).eq([false]));
    assert!(findings(&gpu, "baseline row dots, Q8_0, one").iter().map(|it| it.passed).eq([true]));
}

#[test]
fn a_fast_path_that_is_wrong_or_does_not_compile_gives_way_to_the_baseline() {
    let Some(adapter) = testing::adapter() else { return };
    let tests = KernelTest::for_formats(&[Format::Q4_0], &[]);
    assert_eq!(Gpu::open_checked(&adapter, &tests).unwrap().fallback, None);
    for fault in ["value", "no such thing"] {
        let open = |tuning| {
            let mut gpu = Gpu::open_with(&adapter, tuning)?;
            gpu.pipelines.plant("subgroupShuffleXor(value, distance)", fault);
            Ok(gpu)
        };
        let tuned = Gpu::open(&adapter).unwrap().tuning;
        if tuned.subgroup_width > 0 {
            let gpu = open(tuned).unwrap().with_working_kernels(&tests, open).unwrap();
            assert!(gpu.tuning == Tuning::BASELINE && gpu.fallback.as_ref().is_some_and(|it| it.contains("slower")));
            assert!(findings(&gpu, "row dots, Q4_0, one").iter().map(|it| it.passed).eq([true]));
        }
    }
}

#[test]
fn subnormal_scales_keep_their_values() {
    assert_all_pass("subnormal scales", 2 * Format::ALL.len());
}

/// Opens the device for a model of one `format`, with a fault in every shader that has the `sound` text.
fn open_faulty(adapter: &wgpu::Adapter, format: Format, sound: &'static str, faulty: &'static str) -> Result<Gpu> {
    let open = |tuning| {
        let mut gpu = Gpu::open_with(adapter, tuning)?;
        gpu.pipelines.plant(sound, faulty);
        Ok(gpu)
    };
    open(Gpu::open(adapter)?.tuning)?.with_working_kernels(&KernelTest::for_formats(&[format], &[]), open)
}

#[test]
fn a_gpu_that_flushes_subnormals_keeps_its_fast_kernels_and_gives_right_results() {
    let Some(adapter) = testing::adapter() else { return };
    let sound = "let converted = unpack2x16float(pair);";
    let flushing = "let all = unpack2x16float(pair); let converted = select(all, vec2(0.0), abs(all) < vec2(6.1e-5));";
    let tuned = Gpu::open(&adapter).unwrap().tuning;
    for format in [Format::Q6_K, Format::F16] {
        let gpu = open_faulty(&adapter, format, sound, flushing).unwrap();
        assert_eq!((gpu.tuning, &gpu.fallback), (Tuning { emulates_subnormals: true, ..tuned }, &None));
        let found = findings(&gpu, &format!("tuned subnormal scales, {format},"));
        assert!(found.iter().map(|it| it.passed).eq([true, true]), "{found:?}");
    }
}

#[test]
fn a_fault_in_the_baseline_refuses_only_the_models_whose_format_it_touches() {
    let Some(adapter) = testing::adapter() else { return };
    let open = |format| open_faulty(&adapter, format, "top_bits ^ 0xaaaaaaaau", "top_bits");
    let message = open(Format::Q6_K).err().unwrap().to_string();
    assert!(message.contains("wrong results for Q6_K weights") && message.contains("--device cpu"), "{message}");
    assert_eq!(open(Format::Q4_0).unwrap().fallback, None);
}

#[test]
fn a_full_card_is_not_taken_for_a_faulty_one() {
    let Some(adapter) = testing::adapter() else { return };
    let mut gpu = Gpu::open(&adapter).unwrap();
    // Shaders that have never passed, so that no result is remembered.
    gpu.pipelines.plant("in no shader", "");
    gpu.refuse_past(0);
    let opened = gpu.with_working_kernels(&[KernelTest::Attention], |_| panic!("nothing calls for slower kernels"));
    assert!(matches!(opened, Err(crate::Error::OutOfMemory(_))));
}

#[test]
fn a_nan_or_a_missing_value_never_passes() {
    let expected = [vec![1.0, 2.0]];
    assert!(Measure::of_worst(&[vec![1.0, 2.1]], &expected, 0.06).passes());
    for actual in [vec![1.0, 2.2], vec![-f32::NAN, 2.0], vec![1.0]] {
        assert!(!Measure::of_all(&actual, &expected[0], 0.06).passes());
        assert!(!Measure::of_worst(&[actual], &expected, 0.06).passes());
    }
}
