//! Every variant that this processor can run, against the scalar twin.

use bytemuck::Zeroable;
use rand::SeedableRng;
use rand_pcg::Pcg64;

use super::*;
use crate::cpu::Activations;
use crate::cpu::testing::{Matrix, assert_close, random_values};
use crate::format::block::{self, Format};

const ROUNDING: f32 = 1e-5;

fn variants() -> impl Iterator<Item = Kernels> {
    Kernels::simd().into_iter().chain([scalar::KERNELS])
}

/// Lengths that leave every remainder of a vector.
fn awkward_columns(format: Format) -> &'static [usize] {
    match format.block_weights() {
        1 => &[7, 32, 65, 96, 203],
        32 => &[32, 64, 96, 128, 288, 960],
        64 => &[64, 128, 192, 576],
        _ => &[256, 768],
    }
}

fn activations(values: &[f32], columns: usize) -> Activations {
    let mut input = Activations::new(values.len() / columns, columns);
    input.set(values, columns, columns);
    input
}

fn dots_by(kernels: Kernels, rows: RowList<'_>, input: &Activations, write: Write) -> Vec<f32> {
    let (tokens, pitch) = (input.tokens(), rows.len() + 1);
    let mut out = vec![0.5; tokens * pitch];
    let tile = &mut Tile::new(&mut out, tokens, rows.len(), pitch);
    (kernels.dots)(rows, input.view(), tile, write, &mut Upcoming::default());
    out
}

fn sums_by(
    kernels: Kernels,
    rows: RowList<'_>,
    first: usize,
    columns: usize,
    factors: &[f32],
    write: Write,
) -> Vec<f32> {
    let (tokens, pitch) = (factors.len() / rows.len(), columns + 1);
    let mut out = vec![0.5; tokens * pitch];
    let (factors, tile) =
        (Factors { values: factors, pitch: rows.len() }, &mut Tile::new(&mut out, tokens, columns, pitch));
    (kernels.sums)(rows, first, factors, tile, write, &mut Upcoming::default());
    out
}

#[test]
fn every_variant_matches_its_twin_for_every_format() {
    let rng = &mut Pcg64::seed_from_u64(1);
    for (format, &columns) in Format::ALL.into_iter().flat_map(|f| awkward_columns(f).iter().map(move |c| (f, c))) {
        let matrix = Matrix::random(format, 11, columns, rng);
        let (all, picked) = (matrix.rows().all(), matrix.rows().pick(&[10, 0, 3, 3, 7]));
        for (rows, tokens, write) in
            [(all, 1, Write::Store), (picked, 2, Write::Add), (all, 7, Write::Add), (picked, 9, Write::Store)]
        {
            let input = activations(&random_values(tokens * columns, rng), columns);
            let (factors, padded) = (random_values(tokens * rows.len(), rng), columns.next_multiple_of(32));
            for kernels in Kernels::simd() {
                let case = format!("{}, {format}, {columns} columns, {tokens} tokens", kernels.name);
                let [found, twin] = [kernels, scalar::KERNELS].map(|kernels| dots_by(kernels, rows, &input, write));
                assert_close(&found, &twin, ROUNDING, &format!("dots, {case}"));
                for (first, count) in [(0, padded), (32, padded - 32), (padded - 32, 32), (0, 32)] {
                    let [found, twin] =
                        [kernels, scalar::KERNELS].map(|k| sums_by(k, rows, first, count, &factors, write));
                    assert_close(&found, &twin, ROUNDING, &format!("sums from {first}, {case}"));
                }
            }
        }
    }
}

#[test]
fn the_largest_quants_do_not_saturate() {
    for format in Format::ALL.into_iter().filter(|format| format.is_quantised()) {
        // As scales, each of these bytes leaves the sums finite.
        let bytes = match format {
            Format::MXFP4 => [0x77, 0x7f, 0x87, 0x9f],
            Format::IQ1_M => [0x80, 0x7b, 0xbf, 0xef],
            _ => [0x80, 0x7b, 0xbf, 0xfb],
        };
        let matrix = Matrix::from_file_rows(format, 256, bytes.map(|byte| vec![byte; format.file_bytes(256)]));
        for (kernels, value) in variants().flat_map(|kernels| [(kernels, 1.0), (kernels, -1.0)]) {
            let found = dots_by(kernels, matrix.rows().all(), &activations(&[value; 256], 256), Write::Store);
            for (found, expected) in found.into_iter().zip(matrix.times(&[value; 256])) {
                assert_close(&[found], &[expected], ROUNDING, &format!("{}, {format}", kernels.name));
            }
        }
    }
}

fn constant_row(format: Format, weights: &[f32]) -> Matrix {
    let mut row = vec![0; format.file_bytes(weights.len())];
    block::quantise(format, weights, &mut row);
    Matrix::from_file_rows(format, weights.len(), [row])
}

const WRITABLE: [Format; 5] = [Format::F32, Format::F16, Format::BF16, Format::Q8_0, Format::Q4_0];

#[test]
fn sums_beyond_f16_stay_finite() {
    let mut spike = [0.0; 256];
    spike[77] = 1e5;
    for (kernels, format) in variants().flat_map(|kernels| WRITABLE.map(|format| (kernels, format))) {
        let (ones, case) = (constant_row(format, &[1.0; 256]), format!("{}, {format}", kernels.name));
        for (values, expected) in [([300.0; 256], 76_800.0), (spike, 1e5)] {
            let found = dots_by(kernels, ones.rows().all(), &activations(&values, 256), Write::Store);
            // Q8_0 holds a one as 127 times an f16.
            assert_close(&found[..1], &[expected], 1e-3, &case);
        }
        assert_close(
            &sums_by(kernels, ones.rows().all(), 0, 256, &[1e5], Write::Store)[..256],
            &[1e5; 256],
            1e-3,
            &case,
        );
    }
}

#[test]
fn values_that_are_not_finite_reach_the_output() {
    for (kernels, bad) in variants().flat_map(|kernels| [f32::NAN, f32::INFINITY].map(|bad| (kernels, bad))) {
        let mut spoilt = [0.5; 96];
        spoilt[70] = bad;
        for format in WRITABLE {
            for (weights, values) in [(spoilt, [0.5; 96]), ([0.5; 96], spoilt)] {
                let found = dots_by(
                    kernels,
                    constant_row(format, &weights).rows().all(),
                    &activations(&values, 96),
                    Write::Add,
                );
                assert!(!found[0].is_finite(), "{}, {format}, {bad}", kernels.name);
                let found =
                    sums_by(kernels, constant_row(format, &weights).rows().all(), 0, 96, &[values[70]], Write::Add);
                assert!(!found[70].is_finite(), "{}, {format}, {bad}", kernels.name);
            }
        }
        for activation in Activation::ALL {
            let mut gates = spoilt;
            (kernels.activate)(activation, &mut gates, &[1.0; 96]);
            let is_clamped = bad.is_infinite() && matches!(activation, Activation::ClampedSilu { .. });
            assert_eq!(gates[70].is_finite(), is_clamped, "{}, {activation:?}, {bad}", kernels.name);
        }
        assert!((kernels.exponentiate)(&mut spoilt.clone(), 1.0, &mut 0.0).is_nan(), "{}, {bad}", kernels.name);
        let mut quads = [Quad::zeroed()];
        (kernels.quantise)(&[&spoilt[..], &[0.0; 32]].concat(), &mut quads);
        assert_eq!(quads[0].scales.map(|[scale, ..]| scale.is_finite()), [true, true, false, true], "{}", kernels.name);
    }
}

#[test]
fn every_variant_quantises_as_its_twin_does() {
    let mut values = random_values(384, &mut Pcg64::seed_from_u64(2));
    // Groups that are zero, too small to invert, huge, and full of ties.
    for (group, scale) in values.chunks_mut(32).zip([0.0, 1e-40, 1e37]) {
        for value in group {
            *value *= scale;
        }
    }
    for (value, index) in values[96..128].iter_mut().zip(0u8..) {
        *value = 127.0 - 7.5 * f32::from(index);
    }
    for kernels in Kernels::simd() {
        let (mut found, mut twin) = ([Quad::zeroed(); 3], [Quad::zeroed(); 3]);
        (kernels.quantise)(&values, &mut found);
        (scalar::KERNELS.quantise)(&values, &mut twin);
        assert_eq!(found, twin, "{}", kernels.name);
    }
}

#[test]
fn every_variant_has_its_twins_functions() {
    let sweep: Vec<f32> = (-640..640).map(|step| step as f32 / 5.3).chain([-14.0, 14.0, 60.0, -1e30, 1e30]).collect();
    let bytes: Vec<u8> = (0..1003u32).map(|index| (index * index % 251) as u8).collect();
    for kernels in Kernels::simd() {
        let assert_each_close = |found: &[f32], twin: &[f32]| {
            for ((found, twin), input) in found.iter().zip(twin).zip(&sweep) {
                assert!(
                    found == twin || (found - twin).abs() <= 1e-6 * twin.abs() + 1e-35,
                    "{}: {input} gives {found}, not {twin}",
                    kernels.name
                );
            }
        };
        for activation in Activation::ALL {
            let (mut found, mut twin, ups) = (sweep.clone(), sweep.clone(), [-1.5, 0.5, 2.0].repeat(sweep.len()));
            (kernels.activate)(activation, &mut found, &ups);
            (scalar::KERNELS.activate)(activation, &mut twin, &ups);
            assert_each_close(&found, &twin);
        }
        for start in [f32::MIN, 70.0] {
            let [found, twin] = [kernels, scalar::KERNELS].map(|kernels| {
                let (mut scores, mut peak) = (sweep[..1280].to_vec(), start);
                scores[5] = f32::NEG_INFINITY;
                let total = (kernels.exponentiate)(&mut scores, 0.5, &mut peak);
                [scores, vec![total, peak]].concat()
            });
            assert_each_close(&found, &twin);
        }
        assert_eq!((kernels.checksum)(&bytes), (scalar::KERNELS.checksum)(&bytes), "{}", kernels.name);
    }
}

/// For work on the kernels: `cargo test --lib speed_on_one_core -- --ignored --nocapture`. The rows stay in the cache.
#[test]
#[ignore = "measures"]
fn speed_on_one_core() {
    let (rng, rows, columns) = (&mut Pcg64::seed_from_u64(3), 32, 4096);
    let [one, many] = [1, 16].map(|tokens| activations(&random_values(tokens * columns, rng), columns));
    let factors = random_values(rows, rng);
    let seconds = |run: &dyn Fn() -> Vec<f32>| {
        let once = |_| {
            let start = std::time::Instant::now();
            std::hint::black_box(run());
            start.elapsed()
        };
        (0..200).map(once).min().unwrap().as_secs_f64()
    };
    println!("| Kernels | Format | Dots, GB/s | Sums, GB/s | Dots of 16 tokens, GFLOP/s |");
    for (kernels, format) in Kernels::simd().into_iter().flat_map(|kernels| Format::ALL.map(|it| (kernels, it))) {
        let matrix = Matrix::random(format, rows, columns, rng);
        let (all, gigabytes) = (matrix.rows().all(), (rows * format.packed_bytes(columns)) as f64 / 1e9);
        let dots = gigabytes / seconds(&|| dots_by(kernels, all, &one, Write::Store));
        let sums = gigabytes / seconds(&|| sums_by(kernels, all, 0, columns, &factors, Write::Store));
        let operations = (2 * rows * columns * many.tokens()) as f64 / 1e9;
        let batch = operations / seconds(&|| dots_by(kernels, all, &many, Write::Store));
        println!("| {} | {format} | {dots:.1} | {sums:.1} | {batch:.0} |", kernels.name);
    }
}

#[test]
fn the_delta_rule_matches_its_twin_at_every_remainder_of_a_vector() {
    let rng = &mut Pcg64::seed_from_u64(1);
    for size in [8, 24, 40, 88, 128] {
        let held = random_values(size * size, rng);
        let tokens = [(); 5].map(|()| [(); 3].map(|()| random_values(size, rng)));
        let steps =
            tokens.each_ref().map(|[query, key, value]| DeltaStep { query, key, value, decay: 0.9, beta: 0.03 });
        let run = |kernels: Kernels, chunk: usize| {
            let (mut matrix, mut out) = (held.clone(), vec![f32::NAN; steps.len() * size]);
            for (steps, out) in steps.chunks(chunk).zip(out.chunks_mut(chunk * size)) {
                (kernels.delta_rule)(&mut matrix, steps, out);
            }
            (matrix, out)
        };
        let (expected_matrix, expected_out) = run(scalar::KERNELS, 1);
        for kernels in Kernels::simd() {
            assert_eq!(run(kernels, 3), run(kernels, 1), "a chunk changes no bit");
            let (matrix, out) = run(kernels, 3);
            assert_close(&matrix, &expected_matrix, ROUNDING, &format!("{}, {size}", kernels.name));
            assert_close(&out, &expected_out, ROUNDING, &format!("{}, {size}", kernels.name));
        }
    }
}
