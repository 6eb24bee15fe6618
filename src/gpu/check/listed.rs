//! Lists of neurons, and the kernels that run them, beside plain arithmetic.

use rand::RngExt;

use super::twins::{awkward_columns, dot, products, transposed};
use super::{Bench, Measure};
use crate::Result;
use crate::format::block::{Format, GROUP};
use crate::gpu::kernels::{Bias, CommonNeurons, List, Mask, NeuronCounts, NeuronRows, NeuronWork, Transform};
use crate::model::Activation;
use crate::plan::{MAX_SLICES, Parts, RowLayout};

const NEURONS: usize = 333;
const FIRST_NEURON: usize = 45;
const MASK_BITS: usize = 384;
const PARTS: Parts = Parts { begin: 585, end: 3596, lead: 9 };
const LIST_START: usize = 3;
const LIST_PITCH: usize = LIST_START + 1 + NEURONS;
/// Fewer than several tokens have in common, so that some find no room.
const COMMON_CAPACITY: usize = 50;

/// Lists a share of each token's masked neurons, and runs and counts them: with a call for each row, and with one for
/// all if they fit.
pub(super) fn neurons(bench: &Bench, format: Format, tokens: usize) -> Result<Measure> {
    let width = awkward_columns(format).next_multiple_of(GROUP);
    let bits: Vec<u32> = (0..tokens * MASK_BITS / 32).map(|_| bench.rng.borrow_mut().random()).collect();
    // Each neuron's three rows lie side by side.
    let (all, weights) = bench.matrix(format, 3 * NEURONS, width)?;
    let [gates, ups, downs] = [0, 1, 2].map(|it| weights[it..].iter().step_by(3).cloned().collect::<Vec<_>>());
    let RowLayout { start, stride, .. } = all.layout;
    let layout = |index| RowLayout { rows: NEURONS, start: index * stride, stride: 3 * stride, ..all.layout };
    let place = bench.buffer(&bench.gpu.read::<u8>(&all.place)?[start..])?;
    let rows = NeuronRows { place, gate: layout(0), up: Some(layout(1)), down: layout(2) };

    let inputs = bench.activations(tokens, width);
    let (mut hidden, mut wanted_by) = (vec![vec![0.0; NEURONS]; tokens], [0; NEURONS]);
    for ((words, input), hidden) in bits.chunks(MASK_BITS / 32).zip(&inputs).zip(&mut hidden) {
        let is_set = |bit: usize| words[bit / 32] >> (bit % 32) & 1 == 1;
        let selected: Vec<usize> = (0..NEURONS).filter(|neuron| is_set(FIRST_NEURON + neuron)).collect();
        for &neuron in &selected[PARTS.of(selected.len())] {
            hidden[neuron] = dot(&gates[neuron], input).max(0.0) * dot(&ups[neuron], input);
            wanted_by[neuron] += 1;
        }
    }
    let expected = products(&transposed(&downs), &hidden);

    let (kernels, mut sums, mut counts_agree) = (bench.kernels(0, tokens)?, Vec::new(), true);
    let fits = kernels.takes_whole(rows.gate, rows.up, rows.down);
    assert!(!cfg!(test) || fits || !format.is_quantised(), "the call for whole neurons would go unchecked");
    for in_one_call in [false].into_iter().chain(fits.then_some(true)) {
        let (counters, sum) =
            (bench.buffer(&[NeuronCounts::default(); 2])?, bench.source(&vec![vec![0.0; width]; tokens])?);
        let mask = Mask { bits: bench.buffer(&bits)?, pitch: MASK_BITS, first_neuron: FIRST_NEURON };
        let lists = bench.zeros(tokens * LIST_PITCH)?;
        let copies = bench.zeros(NEURONS.next_multiple_of(4) + COMMON_CAPACITY * rows.gate.stride / 4)?;
        let common = (tokens > 1).then(|| CommonNeurons { buffer: copies.clone(), neurons: NEURONS });
        let work = NeuronWork {
            list: List { pitch: LIST_PITCH, parts: PARTS, common, ..List::whole(lists.clone(), LIST_START) },
            input: bench.input(tokens, width)?,
            activation: Activation::Relu,
            bias: Bias::default(),
            partials: bench.zeros(tokens * MAX_SLICES * width)?,
            counters: Some((counters.clone(), 1)),
        };
        let mut calls = vec![kernels.make_input(&bench.source(&inputs)?, &Transform::None, &work.input)];
        calls.push(kernels.compact(Some(&mask), &[(NEURONS, LIST_START)], &lists, LIST_PITCH));
        calls.extend(kernels.gather_common(&rows, &work, Some(&mask)));
        if in_one_call {
            calls.push(kernels.whole_neurons(&rows, &work));
        } else {
            let hidden = bench.source(&vec![vec![f32::NAN; NEURONS]; tokens])?;
            calls.extend(kernels.listed_neurons(&rows, &work, &hidden).into_iter().flatten());
        }
        calls.push(kernels.sum_lanes(&sum.rows, width, std::slice::from_ref(&work.partials), None));
        bench.run(tokens, calls)?;

        sums.extend(bench.read(&sum, tokens)?);
        let places = bench.gpu.read::<u32>(&copies)?;
        let is_copied = |neuron: usize| tokens > 1 && (places[neuron] as usize) < COMMON_CAPACITY;
        let expected_counts = expected_counts(&hidden, &wanted_by, is_copied);
        counts_agree &= bench.gpu.read::<NeuronCounts>(&counters)? == [NeuronCounts::default(), expected_counts];
        counts_agree &=
            (0..NEURONS).filter(|&it| is_copied(it)).count() == COMMON_CAPACITY.min(expected_counts.common as usize);
        counts_agree &= bench.gpu.read::<u32>(&work.partials)?.iter().all(|&bits| bits == 0);
    }
    let measure = Measure::of_worst(&sums, &vec![expected.concat(); sums.len() / tokens], bench.rounding(1));
    Ok(if counts_agree { measure } else { Measure::WRONG })
}

/// A neuron that was copied is read once and whole. Any other is read for each token that it is `wanted_by`.
fn expected_counts(hidden: &[Vec<f32>], wanted_by: &[u32], is_copied: impl Fn(usize) -> bool) -> NeuronCounts {
    let mut counts = NeuronCounts::default();
    for (neuron, &tokens) in wanted_by.iter().enumerate() {
        let fired = hidden.iter().filter(|hidden| hidden[neuron] != 0.0).count() as u32;
        counts.listed += tokens;
        counts.gates_read += if is_copied(neuron) { 1 } else { tokens };
        counts.rests_read += if is_copied(neuron) { 1 } else { fired };
        counts.common += u32::from(tokens > 1);
    }
    counts
}
