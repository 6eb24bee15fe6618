//! The GEMMs that a software adapter does not choose by itself. `.ci/platforms` runs them for every format.

use super::quickest::time_variants;
use super::workloads::{Stopwatch, Workload};
use super::{Bench, KernelTest, Measure, twins};
use crate::Result;
use crate::format::block::Format;
use crate::gpu::{Gpu, Tuning, testing};

/// The adapter with every GEMM but the one on matrix units.
fn open() -> Option<(wgpu::Adapter, Gpu)> {
    let adapter = testing::adapter()?;
    let tuning = Tuning::with_every_feature(&adapter, adapter.features(), &adapter.limits());
    let gpu = Gpu::open_with(&adapter, Tuning { matrix_side: 0, ..tuning }).unwrap();
    Some((adapter, gpu))
}

#[track_caller]
fn assert_passes(measure: Result<Measure>, case: impl std::fmt::Debug) {
    let measure = measure.unwrap();
    assert!(measure.passes(), "{case:?}: {measure:?}");
}

#[test]
fn integer_products_are_exact_for_each_kind_of_group() {
    let Some((_, gpu)) = open().filter(|(_, gpu)| gpu.tuning.has_byte_inputs()) else { return };
    for format in [Format::Q4_0, Format::Q8_0, Format::Q2_K, Format::Q6_K, Format::IQ2_S] {
        let measure = twins::gemv(&Bench::new(&gpu, gpu.tuning), format, 69);
        assert_passes(measure.map(|it| Measure { allowed: 1e-4, ..it }), format);
    }
}

#[test]
fn every_tile_of_every_gemm_gives_row_dots_and_row_sums() {
    let Some((_, gpu)) = open() else { return };
    let halves = Tuning { integer_gemm: false, ..gpu.tuning };
    for tuning in [gpu.tuning, halves, halves.with_float_gemm()].into_iter().flat_map(Tuning::with_each_tile) {
        assert_passes(twins::gemv(&Bench::new(&gpu, tuning), Format::Q4_0, 69), tuning);
        assert_passes(twins::gemv_transposed(&Bench::new(&gpu, tuning), Format::Q4_0, 69), tuning);
    }
}

#[test]
fn unquantised_weights_take_the_float_gemm_beside_the_integer_one() {
    let Some((_, gpu)) = open() else { return };
    for tuning in [gpu.tuning, Tuning { half_gemm: false, ..gpu.tuning }] {
        assert_passes(twins::subnormal_gemv(&Bench::new(&gpu, tuning), Format::F16, 13), tuning);
    }
}

#[test]
fn the_variants_can_be_timed_and_the_choice_can_be_remembered() {
    let Some((_, gpu)) = open() else { return };
    let chosen = time_variants(&gpu).unwrap();
    assert_eq!(gpu.tuning.overridden(&serde_json::json!(chosen).to_string()).unwrap(), chosen);
    // Only a device with matrix units times attention by itself.
    assert!(Stopwatch::new(&gpu).seconds(Workload::Attention, &[chosen]).unwrap()[0] > 0.0);
}

#[test]
fn a_few_tokens_get_the_bits_of_one_with_the_constants_that_timings_may_choose() {
    let Some((_, gpu)) = open() else { return };
    let bench = Bench::new(&gpu, Tuning { dot_depth: 4, dot_rows: 4, narrow_dot_depth: 4, ..gpu.tuning });
    for format in [Format::Q4_0, Format::Q2_K] {
        assert_passes(twins::batched_gemv(&bench, format), format);
    }
}

#[test]
fn a_gemm_that_is_wrong_or_does_not_compile_gives_way_to_the_next() {
    let Some((adapter, gpu)) = open().filter(|(_, gpu)| gpu.tuning.has_byte_inputs()) else { return };
    for (fault, chooses_by_timing) in [("f32(low)", false), ("no such thing", false), ("no such thing", true)] {
        let open = |tuning| {
            let mut gpu = Gpu::open_with(&adapter, tuning)?;
            gpu.pipelines.plant("f32(add_bytes(low, weights.high, inputs.high))", fault);
            Ok(gpu)
        };
        let first = open(Tuning { half_gemm: false, chooses_by_timing, ..gpu.tuning }).unwrap();
        let gpu = first.with_working_kernels(&[KernelTest::Products(Format::Q4_0)], open).unwrap();
        assert!(!gpu.tuning.has_byte_inputs() && gpu.tuning.subgroup_width > 0, "{:?}", gpu.tuning);
        match &gpu.fallback {
            Some(note) => assert!(note.contains("integer"), "{note}"),
            // Timings may rule out integer dot products before any GEMM on them is compiled.
            None => assert!(chooses_by_timing && !gpu.tuning.integer_dot, "{fault}: {:?}", gpu.tuning),
        }
    }
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn subgroups_of_either_width_multiply_on_matrix_units() {
    let gpu = Gpu::open_with_matrix_units();
    for subgroup_width in [gpu.tuning.subgroup_width / 2, gpu.tuning.subgroup_width] {
        let tuning = Tuning { subgroup_width, may_double_width: true, ..gpu.tuning };
        assert_passes(twins::gemv(&Bench::new(&gpu, tuning), Format::Q4_0, 133), subgroup_width);
        assert_passes(twins::gemv_transposed(&Bench::new(&gpu, tuning), Format::Q4_0, 37), subgroup_width);
    }
}
