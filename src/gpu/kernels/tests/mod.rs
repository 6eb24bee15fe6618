//! The kernels at their limits, as tuned for the adapter and as the baseline. `gpu::check` has the ordinary cases.

mod speed;

use half::f16;

use super::*;
use crate::Result;
use crate::format::block::{Format, GROUP};
use crate::gpu::check::twins::{dot, is_top, products, top_k_of};
use crate::gpu::check::{Bench, Measure};
use crate::gpu::{Gpu, testing, translation};
use crate::model::{Activation, AttentionSpec, CacheType, DenseSpec, MoeSpec};
use crate::plan::{ExpertRows, RowLayout};

/// Runs `test` on the first so many of the adapter's own tuning and the baseline.
fn on_benches(count: usize, test: impl Fn(Bench) -> Result<()>) {
    let Some(adapter) = testing::adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    [gpu.tuning, Tuning::BASELINE].into_iter().take(count).try_for_each(|it| test(Bench::new(&gpu, it))).unwrap();
}

#[track_caller]
fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>], allowed: f32, case: impl std::fmt::Debug) {
    let measure = Measure::of_worst(actual, expected, allowed);
    assert!(measure.passes(), "{case:?}: {measure:?}");
}

#[test]
fn long_rows_are_shared_by_several_subgroups() {
    on_benches(2, |bench| {
        let ((rows, weights), inputs) =
            (bench.matrix(Format::Q4_0, 3, 1031 * GROUP)?, bench.activations(1, 1031 * GROUP));
        assert_close(&bench.matmul(&rows, &inputs)?, &products(&weights, &inputs), bench.rounding(1), ());
        Ok(())
    });
}

#[test]
fn a_matrix_with_more_workgroups_than_the_grid_is_finished() {
    on_benches(1, |mut bench| {
        // Two rows a workgroup of 64, and so 70,001 of them.
        (bench.tuning.dot_threads, bench.tuning.dot_rows, bench.tuning.dot_depth) = (64, 2, 1);
        let (few, weights) = bench.matrix(Format::Q4_0, 1, 33 * GROUP)?;
        let rows = GpuRows { layout: RowLayout { rows: 140_002, stride: 0, ..few.layout }, ..few };
        let inputs = bench.activations(1, 33 * GROUP);
        assert_close(
            &bench.matmul(&rows, &inputs)?,
            &[vec![dot(&weights[0], &inputs[0]); 140_002]],
            bench.rounding(1),
            (),
        );
        Ok(())
    });
}

#[test]
fn large_activations_do_not_overflow() {
    let mut spike = vec![0.0; 256];
    spike[77] = 1e5;
    on_benches(2, |bench| {
        for format in [Format::F16, Format::Q4_0] {
            let ones = match format {
                Format::F16 => f16::ONE.to_le_bytes().repeat(256),
                _ => [&f16::ONE.to_le_bytes()[..], &[0x99; 16]].concat().repeat(8),
            };
            let (rows, _) = bench.pack(format, 256, &[ones])?;
            for (input, sum) in [(vec![300.0; 256], 76_800.0), (spike.clone(), 1e5)] {
                for tokens in [1, 9] {
                    let actual = bench.matmul(&rows, &vec![input.clone(); tokens])?;
                    assert_close(&actual, &vec![vec![sum]; tokens], 1e-4, (format, tokens));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn gelu_is_exact_and_is_safe_far_from_zero() {
    let gates = vec![-1e30, -60.0, -14.0, -3.0, -1.0, -0.1, 0.0, 0.5, 2.0, 14.0, 60.0, 1e30];
    on_benches(1, |bench| {
        // The rows are zeros, so that the biases are the gates.
        let (rows, _) = bench.pack(Format::F16, 32, &vec![vec![0; 64]; gates.len()])?;
        let (kernels, input, out) =
            (bench.kernels(0, 1)?, bench.input(1, 32)?, bench.source(std::slice::from_ref(&gates))?);
        let call = kernels.matmul(&rows, &input, Epilogue::Activate(&out, Activation::Gelu, None), 0);
        bench.run(1, [Bias { values: Some(bench.buffer(&gates)?), first_row: 0 }.add_to(call)])?;
        for (gate, actual) in gates.iter().zip(&bench.read(&out, 1)?[0]) {
            assert!((actual - Activation::Gelu.apply(*gate)).abs() < 2e-6, "{gate} gives {actual}");
        }
        Ok(())
    });
}

#[test]
fn a_shortlist_is_the_top_of_the_logits_or_says_that_it_is_of_no_use() {
    on_benches(1, |bench| {
        let top_k = |logits: &[f32]| top_k_of(&bench, logits);
        for vocabulary in [5, 267, 32_001] {
            let logits = &bench.random(1, vocabulary)[0];
            assert!(is_top(top_k(logits)?.unwrap(), logits), "{vocabulary}");
        }
        assert!(top_k(&[1.0; 600])?.is_none());
        assert!([f32::NAN, f32::NEG_INFINITY].iter().all(|&broken| top_k(&[1.0, broken, 2.0]).unwrap().is_none()));
        Ok(())
    });
}

/// No software adapter has matrices of 16, so their shaders are at least translated.
#[test]
fn the_cooperative_kernels_are_valid_for_every_side_and_width() {
    on_benches(1, |bench| {
        let devices = [(16, 32, false), (16, 32, true), (8, 32, false)].into_iter();
        for (device, tokens) in devices.flat_map(|device| [32, 64, 512].map(|it| (device, it))) {
            let (matrix_side, subgroup_width, may_double_width) = device;
            let tuning =
                Tuning { matrix_side, subgroup_width, may_double_width, matrix_attention: true, ..Tuning::BASELINE };
            let kernels = Kernels { tuning: &tuning, ..bench.kernels(0, tokens)? };
            let ((rows, _), input, out) =
                (bench.matrix(Format::Q4_K, 2, 256)?, bench.input(2, 256)?, bench.source(&[vec![0.0]])?);
            let [queries, cache, page_tables, attended, split_weights] = [(); 5].map(|()| bench.zeros(4).unwrap());
            let attention = Attention {
                spec: AttentionSpec { window: Some(4), ..AttentionSpec::new(2, 1, 128) },
                rotations: None,
                sinks: Some(bench.zeros(4)?),
                context: 9,
                cache_type: CacheType::Q8_0,
                queries,
                cache,
                pool: 0,
                page_tables,
                gates: None,
                attended,
                split_weights,
            };
            let attend = kernels.attend(&attention, &input).remove(0);
            let spare = bench.zeros(64)?;
            let work = ExpertWork {
                spec: MoeSpec::new(4, 2, true, DenseSpec { ffn_size: 256, activation: Activation::Silu }),
                rows: ExpertRows { gate: rows.layout, up: Some(rows.layout), down: rows.layout },
                layer: 0,
                first_cache_entry: 0,
                shard_experts: 4,
                routes: spare.clone(),
                cache_entries: spare.clone(),
                expert_batches: spare.clone(),
                token_ids: spare.clone(),
                misses: spare.clone(),
                hidden: out.clone(),
                outputs: out.clone(),
                shared_output: None,
                adjustments: None,
                biases: Some(spare.clone()),
            };
            let mut routed = kernels.experts(
                &Experts { place: spare, range: 0..4, tokens: 0..tokens, host_copy: None, prefetched: None },
                &input,
                &input,
                &work,
            );
            routed.retain(|call| call.label != "input");
            let products = [
                kernels.matmul(&rows, &input, Epilogue::Store(&out), 0),
                kernels.transposed_matmul(&rows, &input, Epilogue::Add(&out)),
            ];
            // Attention is split for so few tokens, as in decoding.
            for call in (tokens > NARROWEST_TOKENS).then_some(attend).into_iter().chain(products).chain(routed) {
                assert!(call.variant.kernel.ends_with("cooperative"));
                translation::check(&call.variant, &call.variant.assemble());
            }
        }
        Ok(())
    });
}
