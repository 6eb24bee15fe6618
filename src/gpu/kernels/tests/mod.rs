//! Each kernel against plain arithmetic, on awkward sizes, as tuned for the adapter and as the baseline.

mod bench;
mod speed;

use half::f16;
use rand::RngExt;

use self::bench::{Bench, benches};
use super::*;
use crate::format::block::{Format, GROUP};
use crate::model::{Activation, CacheType, Description};
use crate::plan::{MAX_SLICES, MAX_SPLITS, Parts, RowLayout};

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn products(weights: &[Vec<f32>], inputs: &[Vec<f32>]) -> Vec<Vec<f32>> {
    inputs.iter().map(|input| weights.iter().map(|row| dot(row, input)).collect()).collect()
}

fn transposed(rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column]).collect()).collect()
}

#[track_caller]
fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>], allowed: f32, case: impl std::fmt::Debug) {
    let (actual, expected) = (actual.concat(), expected.concat());
    let largest = expected.iter().fold(0.0, |most, it| it.abs().max(most));
    assert!(largest > 0.0 && actual.len() == expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= allowed * largest, "{case:?}: value {at} is {actual}, not {expected}");
    }
}

/// An odd number of blocks, or for floats no whole group.
fn awkward_columns(format: Format) -> usize {
    if format.is_quantised() {
        format.block_weights() * if format.block_weights() == GROUP { 37 } else { 5 }
    } else {
        203
    }
}

#[test]
fn row_dot_products_for_one_token_and_for_many() {
    for bench in benches() {
        for format in Format::ALL {
            let (rows, weights) = bench.matrix(format, 131, awkward_columns(format));
            for tokens in [1, 133] {
                let inputs = bench.activations(tokens, rows.layout.columns);
                assert_close(
                    &bench.product(&rows, &inputs),
                    &products(&weights, &inputs),
                    bench.rounding(tokens),
                    (format, tokens),
                );
            }
        }
    }
}

#[test]
fn long_rows_are_shared_by_several_subgroups() {
    for bench in benches() {
        let ((rows, weights), inputs) =
            (bench.matrix(Format::Q4_0, 3, 1031 * GROUP), bench.activations(1, 1031 * GROUP));
        assert_close(&bench.product(&rows, &inputs), &products(&weights, &inputs), bench.rounding(1), ());
    }
}

#[test]
fn a_matrix_with_more_workgroups_than_the_grid_is_finished() {
    for mut bench in benches().take(1) {
        // Two rows a workgroup of 64, and so 70,001 of them.
        (bench.gpu.tuning.dot_threads, bench.gpu.tuning.dot_rows, bench.gpu.tuning.dot_depth) = (64, 2, 1);
        let (few, weights) = bench.matrix(Format::Q4_0, 1, 33 * GROUP);
        let rows = GpuRows { layout: RowLayout { rows: 140_002, stride: 0, ..few.layout }, ..few };
        let inputs = bench.activations(1, 33 * GROUP);
        assert_close(
            &bench.product(&rows, &inputs),
            &[vec![dot(&weights[0], &inputs[0]); 140_002]],
            bench.rounding(1),
            (),
        );
    }
}

#[test]
fn large_activations_do_not_overflow() {
    let mut spike = vec![0.0; 256];
    spike[77] = 1e5;
    for bench in benches() {
        for format in [Format::F16, Format::Q4_0] {
            let ones = match format {
                Format::F16 => f16::ONE.to_le_bytes().repeat(256),
                _ => [&f16::ONE.to_le_bytes()[..], &[0x99; 16]].concat().repeat(8),
            };
            let (rows, _) = bench.pack(format, 256, &[ones]);
            for (input, sum) in [(vec![300.0; 256], 76_800.0), (spike.clone(), 1e5)] {
                for tokens in [1, 2] {
                    let actual = bench.product(&rows, &vec![input.clone(); tokens]);
                    assert_close(&actual, &vec![vec![sum]; tokens], 1e-4, (format, tokens));
                }
            }
        }
    }
}

#[test]
fn gelu_is_exact_and_is_safe_far_from_zero() {
    let gates = vec![-1e30, -60.0, -14.0, -3.0, -1.0, -0.1, 0.0, 0.5, 2.0, 14.0, 60.0, 1e30];
    for bench in benches().take(1) {
        // The rows are zeros, so that the biases are the gates.
        let (rows, _) = bench.pack(Format::F16, 32, &vec![vec![0; 64]; gates.len()]);
        let (kernels, input, out) =
            (bench.kernels(0, 1), bench.input(1, 32), bench.source(std::slice::from_ref(&gates)));
        let call = kernels.product(&rows, &input, Finish::Activate(&out, Activation::Gelu, None), 0);
        bench.run(1, [Bias { values: Some(bench.buffer(&gates)), first_row: 0 }.add_to(call)]);
        for (gate, actual) in gates.iter().zip(&bench.read(&out, 1)[0]) {
            assert!((actual - Activation::Gelu.apply(*gate)).abs() < 2e-6, "{gate} gives {actual}");
        }
    }
}

#[test]
fn scaled_row_sums_for_many_tokens() {
    for bench in benches() {
        for format in Format::ALL {
            let (tokens, columns) = (70, awkward_columns(format).next_multiple_of(GROUP));
            let ((rows, weights), factors) = (bench.matrix(format, 101, columns), bench.random(tokens, 101));
            let (kernels, input) = (bench.kernels(0, tokens), bench.input(tokens, 101));
            let out = bench.source(&vec![vec![0.0; columns]; tokens]);
            let prepare = kernels.prepare(&bench.source(&factors), &Transform::None, &input);
            bench.run(tokens, [prepare, kernels.summed_rows(&rows, &input, Finish::Add(&out))]);
            assert_close(
                &bench.read(&out, tokens),
                &products(&transposed(&weights), &factors),
                bench.rounding(tokens),
                format,
            );
        }
    }
}

#[test]
fn a_share_of_the_masked_neurons_is_listed_run_and_counted() {
    let (first_neuron, neurons, parts) = (45, 333, Parts { begin: 585, end: 3596, lead: 9 });
    for bench in benches() {
        for format in Format::ALL {
            let width = awkward_columns(format).next_multiple_of(GROUP);
            let bits: Vec<u32> = (0..12).map(|_| bench.rng.borrow_mut().random()).collect();
            let is_set = |bit: usize| bits[bit / 32] >> (bit % 32) & 1 == 1;
            let selected: Vec<usize> = (0..neurons).filter(|neuron| is_set(first_neuron + neuron)).collect();
            let picked = &selected[parts.of(selected.len())];
            // Each neuron's three rows lie side by side.
            let (all, weights) = bench.matrix(format, 3 * neurons, width);
            let [gates, ups, downs] = [0, 1, 2].map(|it| weights[it..].iter().step_by(3).cloned().collect::<Vec<_>>());
            let RowLayout { start, stride, .. } = all.layout;
            let layout =
                |index| RowLayout { rows: neurons, start: start + index * stride, stride: 3 * stride, ..all.layout };
            let rows = NeuronRows { place: all.place.clone(), gate: layout(0), up: Some(layout(1)), down: layout(2) };
            let inputs = bench.activations(1, width);
            let mut hidden = vec![0.0; neurons];
            picked.iter().for_each(|&it| hidden[it] = dot(&gates[it], &inputs[0]).max(0.0) * dot(&ups[it], &inputs[0]));

            let fired = hidden.iter().filter(|&&it| it != 0.0).count();
            let expected = products(&transposed(&downs), &[hidden]);

            let fits = bench.kernels(0, 1).takes_whole(rows.gate, rows.up, rows.down);
            assert!(fits || !format.is_quantised());
            for in_one_call in [false].into_iter().chain(fits.then_some(true)) {
                let (kernels, tally, sum) = (bench.kernels(0, 1), bench.zeros(4), bench.source(&[vec![0.0; width]]));
                let mask = Mask { bits: bench.buffer(&bits), pitch: 384, first_neuron };
                let work = NeuronWork {
                    list: List { lists: bench.zeros(4 + neurons), start: 3, parts, gathered: false },
                    input: bench.input(1, width),
                    activation: Activation::Relu,
                    bias: Bias::default(),
                    partials: bench.zeros(MAX_SLICES * width),
                    tally: Some((tally.clone(), 2)),
                };
                let mut calls = vec![kernels.prepare(&bench.source(&inputs), &Transform::None, &work.input)];
                calls.push(kernels.compact(Some(&mask), &[(neurons, 3)], &work.list.lists));
                if in_one_call {
                    calls.push(kernels.whole_neurons(&rows, &work));
                } else {
                    calls.extend(
                        kernels
                            .listed_neurons(&rows, &work, &bench.source(&[vec![f32::NAN; neurons]]))
                            .into_iter()
                            .flatten(),
                    );
                }
                calls.push(kernels.sum_lanes(&sum.rows, width, std::slice::from_ref(&work.partials), None));
                bench.run(1, calls);

                assert_close(&bench.read(&sum, 1), &expected, bench.rounding(1), (format, in_one_call));
                assert_eq!(bench.gpu.read::<u32>(&tally).unwrap(), [0, 0, picked.len() as u32, fired as u32]);
                assert!(bench.gpu.read::<u32>(&work.partials).unwrap().iter().all(|&bits| bits == 0));
            }
        }
    }
}

#[test]
fn a_shortlist_is_the_top_of_the_logits_or_says_that_it_is_of_no_use() {
    for bench in benches().take(1) {
        let shortlist = |logits: &[f32]| {
            let (out, source) = (bench.zeros(2 + 2 * SHORTLIST_CAPACITY), bench.source(&[logits.to_vec()]));
            bench.run(1, [bench.kernels(0, 1).shortlist(&source.rows, logits.len(), &out)]);
            let entries = bench.gpu.read::<crate::text::Candidate>(&out).unwrap();
            entries[1..].get(..entries[0].token as usize).map(<[_]>::to_vec)
        };
        for vocabulary in [5, 267, 32_001] {
            let logits = &bench.random(1, vocabulary)[0];
            let listed = shortlist(logits).unwrap();
            let bar = listed.iter().map(|it| it.logit).fold(f32::MAX, f32::min);
            let mut listed: Vec<_> = listed.iter().map(|it| (it.token, it.logit)).collect();
            listed.sort_by_key(|it| it.0);
            assert_eq!(listed, (0..).zip(logits.iter().copied()).filter(|it| it.1 >= bar).collect::<Vec<_>>());
            assert!(listed.len() >= SHORTLIST.min(vocabulary));
        }
        assert!(shortlist(&[1.0; 600]).is_none());
        assert!([f32::NAN, f32::NEG_INFINITY].iter().all(|&broken| shortlist(&[1.0, broken, 2.0]).is_none()));
    }
}

#[test]
fn a_copy_moves_exactly_its_range() {
    for bench in benches() {
        let words: Vec<u32> = (1..=4 * 40_001).collect();
        let to = bench.zeros(words.len() + 4);
        bench.run(1, [bench.kernels(0, 1).copy(&bench.buffer(&words), &to)]);
        assert_eq!(bench.gpu.read::<u32>(&to).unwrap(), [&words[..], &[0; 4]].concat());
    }
}

/// Scores rise steeply along the context, so that the softmax must rescale what it has summed.
fn check_attention(
    bench: &Bench,
    (heads, kv_heads, head_size): (usize, usize, usize),
    position: usize,
    tokens: usize,
    window: Option<usize>,
) {
    let description = Description { heads, kv_heads, head_size, ..Description::of_width(heads * head_size, 32) };
    let (length, width) = (position + tokens, heads * head_size);
    let context = length + 3;
    let mut queries = bench.random(tokens, width);
    queries.iter_mut().flat_map(|row| row.chunks_mut(head_size)).step_by(2).for_each(|head| head[0] = 16.0);
    let mut cache = bench.random(2 * kv_heads * context, head_size);
    for (index, row) in cache.iter_mut().enumerate() {
        if index < kv_heads * context {
            row[0] += (index % context / 50 * 8) as f32;
        }
        row.iter_mut().for_each(|it| *it = if index % context < length { f16::from_f32(*it).into() } else { f32::NAN });
    }
    let attend = |token: usize, head: usize| {
        let visible = (position + token + 1).saturating_sub(window.unwrap_or(length))..position + token + 1;
        let keys = &cache[head / (heads / kv_heads) * context..][visible.clone()];
        let values = &cache[(kv_heads + head / (heads / kv_heads)) * context..][visible];
        let scores: Vec<_> =
            keys.iter().map(|key| dot(key, &queries[token][head * head_size..]) / (head_size as f32).sqrt()).collect();
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
        products(&transposed(values), &[scores.iter().map(|score| (score - top).exp() / total).collect()]).remove(0)
    };
    let expected: Vec<Vec<f32>> =
        (0..tokens).map(|token| (0..heads).flat_map(|head| attend(token, head)).collect()).collect();

    let attention = Attention {
        description: &description,
        context,
        window,
        cache_type: CacheType::F16,
        queries: bench.buffer(&queries.concat()),
        cache: bench.buffer(&cache.concat().into_iter().map(f16::from_f32).collect::<Vec<_>>()),
        attended: bench.zeros(tokens.max(MAX_SPLITS) * width),
        split_weights: bench.zeros(2 * MAX_SPLITS * heads),
    };
    let input = bench.input(tokens, width);
    bench.run(tokens, bench.kernels(position, tokens).attend(&attention, &input));
    let result =
        Source { rows: if tokens == 1 { input.values } else { attention.attended }, columns: width, pitch: width };
    assert_close(
        &bench.read(&result, tokens),
        &expected,
        bench.rounding(tokens),
        (heads, head_size, position, tokens, window),
    );
}

#[test]
fn attention_for_one_token_and_for_many() {
    for bench in benches() {
        for shape in [(2, 2, 128), (6, 2, 80), (8, 1, 24), (2, 1, 256)] {
            for (position, tokens) in [(0, 1), (1100, 1), (0, 67), (150, 5)] {
                check_attention(&bench, shape, position, tokens, None);
            }
        }
    }
}

#[test]
fn attention_within_a_window() {
    for bench in benches() {
        // Within one tile, and over several splits.
        for window in [3, 333] {
            for (position, tokens) in [(1, 1), (700, 1), (300, 67)] {
                check_attention(&bench, (3, 1, 16), position, tokens, Some(window));
            }
        }
    }
}

/// No software adapter has matrices of 16, so their shaders are at least validated.
#[test]
fn the_cooperative_kernels_are_valid_for_every_side_and_width() {
    for bench in benches().take(1) {
        for (matrix_side, subgroup_width) in [(16, 32), (16, 64), (8, 32)] {
            let tuning = Tuning { matrix_side, subgroup_width, ..Tuning::BASELINE };
            let kernels = Kernels { tuning: &tuning, ..bench.kernels(0, 2) };
            let ((rows, _), input, out) =
                (bench.matrix(Format::Q4_K, 2, 256), bench.input(2, 256), bench.source(&[vec![0.0]]));
            let description = Description { heads: 2, kv_heads: 1, head_size: 128, ..Description::of_width(256, 32) };
            let [queries, cache, attended, split_weights] = [(); 4].map(|()| bench.zeros(4));
            let attention = Attention {
                description: &description,
                context: 9,
                window: Some(4),
                cache_type: CacheType::Q8_0,
                queries,
                cache,
                attended,
                split_weights,
            };
            let [attend, _] = kernels.attend(&attention, &input);
            for call in [
                attend,
                kernels.product(&rows, &input, Finish::Store(&out), 0),
                kernels.summed_rows(&rows, &input, Finish::Add(&out)),
            ] {
                assert!(call.variant.kernel.ends_with("cooperative"));
                let wgsl = call.variant.assemble().wgsl;
                let module =
                    naga::front::wgsl::parse_str(&wgsl).unwrap_or_else(|it| panic!("{}", it.emit_to_string(&wgsl)));
                let mut validator =
                    naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all());
                validator.validate(&module).unwrap_or_else(|it| panic!("{}", it.emit_to_string(&wgsl)));
            }
        }
    }
}
