//! The gated delta rule. Tokens run one after another, so no bit depends on how a text is cut into chunks.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::kernels::{DeltaStep, Kernels};
use super::memory::Aligned;
use super::norms::{normalise, sigmoid, softplus};
use super::stages::Stage;
use super::{Disjoint, Pool};
use crate::model::{Activation, DeltaNetSpec, MAX_HEAD_SIZE, Norm};

/// One layer's part of every recurrent state, or of any other pages of floats.
pub(crate) struct LayerStates {
    floats: Aligned<f32>,
    state_floats: usize,
}

impl LayerStates {
    pub(crate) fn new(state_floats: usize, pages: usize) -> Self {
        Self { floats: Aligned::new(pages * state_floats), state_floats }
    }

    pub(super) fn read_page(&self, page: u32) -> &[f32] {
        &self.floats[part(page as usize, self.state_floats)]
    }

    /// One sequence's state.
    pub(crate) fn page(&mut self, page: u32) -> &mut [f32] {
        &mut self.floats[part(page as usize, self.state_floats)]
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        self.floats.copy_within(part(from as usize, self.state_floats), to as usize * self.state_floats);
    }
}

/// The tokens that a head takes for each trip of its matrix through the first-level cache.
const CHUNK: usize = 16;

/// The `index`th run of `length` items.
pub(super) fn part(index: usize, length: usize) -> Range<usize> {
    index * length..(index + 1) * length
}

/// One layer's delta rule. The vectors are those of [`RecurrentVectors`](crate::model::RecurrentVectors).
pub(crate) struct DeltaNet<'a> {
    pub spec: DeltaNetSpec,
    pub convolution: &'a [f32],
    pub decay: &'a [f32],
    pub norm: &'a [f32],
    pub epsilon: f32,
}

impl DeltaNet<'_> {
    /// Advances a sequence's `state` over its tokens from `position` on.
    ///
    /// `projected` is `[token][projected_width]`, and is overwritten. `out` is `[token][value_width]`. The state is
    /// `[value head][key][value]`, and then `[head of Q, K or V][position % (taps - 1)][head_size]` of earlier inputs.
    #[allow(unsafe_code)]
    pub(crate) fn run(&self, pool: &Pool, state: &mut [f32], projected: &mut [f32], position: usize, out: &mut [f32]) {
        let spec @ DeltaNetSpec { key_heads, value_heads, head_size, taps, .. } = self.spec;
        let (pitch, tokens) = (spec.projected_width(), out.len() / spec.value_width());
        if position == 0 {
            state.fill(0.0);
        }
        let (matrices, histories) = state.split_at_mut(spec.matrix_floats());
        let [matrices, histories, projected, out] = [matrices, histories, projected, out].map(Disjoint::new);

        let convolve_head = |head: usize| {
            // SAFETY: in this stage, one task has a head of every token, and that head's history.
            let history = unsafe { histories.slice(part(head, (taps - 1) * head_size)) };
            for token in 0..tokens {
                let start = token * pitch + head * head_size;
                // SAFETY: as above.
                self.convolve(head, position + token, history, unsafe { projected.slice(start..start + head_size) });
            }
        };
        let advance_head = |head: usize| {
            // SAFETY: this stage only reads `projected`, and one task has a value head's matrix and outputs.
            let matrix = unsafe { matrices.slice(part(head, head_size * head_size)) };
            let recalled = &mut [0.0; CHUNK * MAX_HEAD_SIZE];
            for first in (0..tokens).step_by(CHUNK) {
                let chunk = first..tokens.min(first + CHUNK);
                // SAFETY: as above.
                let rows = unsafe { projected.read(chunk.start * pitch..chunk.end * pitch) }.chunks_exact(pitch);
                let steps: ArrayVec<_, CHUNK> = rows.clone().map(|row| self.step(head, row)).collect();
                (Kernels::best().delta_rule)(matrix, &steps, &mut recalled[..chunk.len() * head_size]);
                for ((token, row), recalled) in chunk.zip(rows).zip(recalled.chunks_exact_mut(head_size)) {
                    // SAFETY: as above.
                    self.gate(head, row, recalled, unsafe { out.slice(part(token * value_heads + head, head_size)) });
                }
            }
        };
        pool.run_stages(
            &[Stage::new(2 * key_heads + value_heads), Stage::new(value_heads)],
            &|task| match task.stage {
                0 => convolve_head(task.item),
                _ => advance_head(task.item),
            },
        );
    }

    /// Replaces one token's `values` in a head of Q, K or V with their activated convolution, and adds them to its `history`.
    fn convolve(&self, head: usize, position: usize, history: &mut [f32], values: &mut [f32]) {
        let DeltaNetSpec { key_heads, head_size, taps, .. } = self.spec;
        let sums = &mut [0.0; MAX_HEAD_SIZE][..head_size];
        for (tap, weights) in self.convolution.chunks_exact(self.spec.qkv_width()).enumerate() {
            let inputs =
                if tap + 1 < taps { &history[part((position + tap) % (taps - 1), head_size)] } else { &*values };
            for ((sum, input), weight) in sums.iter_mut().zip(inputs).zip(&weights[part(head, head_size)]) {
                *sum += input * weight;
            }
        }
        history[part(position % (taps - 1), head_size)].copy_from_slice(values);
        values.copy_from_slice(sums);
        (Kernels::best().activate)(Activation::Silu, values, &[1.0; MAX_HEAD_SIZE][..head_size]);
        if head < 2 * key_heads {
            // A key gets a length of 1, and a query one of 1 / √head_size. An RMS norm would give each √head_size.
            let size = head_size as f32;
            let weight = if head < key_heads { size.recip() } else { size.sqrt().recip() };
            normalise(values, Norm::Rms, &[weight; MAX_HEAD_SIZE], DeltaNetSpec::LENGTH_EPSILON / size);
        }
    }

    /// What one token, whose `row` has been convolved, brings to a value head.
    fn step<'a>(&self, head: usize, row: &'a [f32]) -> DeltaStep<'a> {
        let spec @ DeltaNetSpec { key_heads, value_heads, head_size, .. } = self.spec;
        let (key_head, [rate, bias]) = (spec.key_head_of(head), self.decay.as_chunks().0[head]);
        let (beta, alpha) = (row[spec.beta_start() + head], row[spec.beta_start() + value_heads + head]);
        DeltaStep {
            query: &row[part(key_head, head_size)],
            key: &row[part(key_heads + key_head, head_size)],
            value: &row[part(2 * key_heads + head, head_size)],
            decay: (rate * softplus(alpha + bias)).exp(),
            beta: sigmoid(beta),
        }
    }

    /// Normalises what a value head `recalled` for one token, and multiplies it by the gate in that token's `row`.
    fn gate(&self, head: usize, row: &[f32], recalled: &mut [f32], out: &mut [f32]) {
        let (kernels, spec @ DeltaNetSpec { head_size, .. }) = (Kernels::best(), self.spec);
        normalise(recalled, Norm::Rms, self.norm, self.epsilon);
        out.copy_from_slice(&row[spec.qkv_width()..][part(head, head_size)]);
        if spec.has_sigmoid_gate {
            for (gate, recalled) in out.iter_mut().zip(recalled) {
                *gate = *recalled * sigmoid(*gate);
            }
        } else {
            (kernels.activate)(Activation::Silu, out, recalled);
        }
    }
}
