//! The SIMD kernels that read no weights. Each needs only its instruction set to be present.

use std::f32::consts::LOG2_E;

use super::scalar;
use super::vector::Vector;
use crate::cpu::activations::{QUAD, Quad};
use crate::format::block::{GROUP, largest_magnitude};
use crate::model::{Activation, TAIL_COEFFICIENTS, TAIL_SCALE, TANH_GELU_COEFFICIENTS};

/// Words in the widest vector.
const WIDEST: usize = 16;
/// Adding 1.5 × 2²³ leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub(super) unsafe fn quantise<V: Vector>(values: &[f32], quads: &mut [Quad]) {
    for (values, quad) in values.as_chunks::<QUAD>().0.iter().zip(quads) {
        // These loops vectorise by themselves.
        for (group, values) in values.as_chunks::<GROUP>().0.iter().enumerate() {
            let scale = largest_magnitude(values) / 127.0;
            let inverse = if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
            let mut quants = [[0; 16]; 2];
            for (quant, value) in quants.as_flattened_mut().iter_mut().zip(values) {
                *quant = (value * inverse + ROUNDER).to_bits() as i8;
            }
            (quad.low[group], quad.high[group], quad.scales[group]) = (quants[0], quants[1], [scale; 4]);
        }
        for group in (0..4).step_by(V::GROUPS) {
            // SAFETY: each field has a vector's worth of lanes from `group` on.
            unsafe {
                let low = V::load(quad.low[group..].as_ptr().cast(), V::GROUPS);
                let high = V::load(quad.high[group..].as_ptr().cast(), V::GROUPS);
                let sums = V::dot_pair(V::splat_int(0), [V::splat_int(0x0101_0101); 2], [low, high]);
                V::store(quad.sums[group..].as_mut_ptr().cast(), V::from_bits(sums));
            }
        }
    }
}

/// `exp`, to within a few units in the last place; zero below about -87.7, and infinite above about 88.4.
#[inline(always)]
unsafe fn exp<V: Vector>(x: V::Floats) -> V::Floats {
    /// ln 2 in two parts, the first so short that its product with an exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    // SAFETY: the caller has the instruction set.
    unsafe {
        let x = V::at_most(V::at_least(x, V::splat(-88.0)), V::splat(88.7));
        // x = n ln 2 + r. The low bits of `biased` are n + 127: the exponent field of 2ⁿ.
        let biased = V::mul_add(x, V::splat(LOG2_E), V::splat(ROUNDER + 127.0));
        let n = V::sub(biased, V::splat(ROUNDER + 127.0));
        let r = V::mul_add(n, V::splat(-LN_2[1]), V::mul_add(n, V::splat(-LN_2[0]), x));
        let mut series = V::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = V::mul_add(series, r, V::splat(1.0 / factorial));
        }
        V::mul(series, V::from_bits(V::shift_left(V::to_bits(biased), V::splat_int(23))))
    }
}

#[inline(always)]
unsafe fn times_sigmoid<V: Vector>(value: V::Floats, logit: V::Floats) -> V::Floats {
    // SAFETY: the caller has the instruction set.
    unsafe { V::div(value, V::add(V::splat(1.0), exp::<V>(V::sub(V::splat(0.0), logit)))) }
}

/// GELU, as [`Activation::apply`] computes it.
#[inline(always)]
unsafe fn gelu<V: Vector>(x: V::Floats) -> V::Floats {
    // SAFETY: the caller has the instruction set.
    unsafe {
        let (zero, one) = (V::splat(0.0), V::splat(1.0));
        let size = V::at_least(x, V::sub(zero, x));
        let t = V::div(one, V::mul_add(size, V::splat(TAIL_SCALE), one));
        let mut series = zero;
        for coefficient in TAIL_COEFFICIENTS {
            series = V::mul_add(series, t, V::splat(coefficient));
        }
        let bell = exp::<V>(V::mul(V::mul(V::splat(-0.5), x), x));
        V::sub(V::at_least(x, zero), V::mul(V::mul(V::mul(size, t), series), bell))
    }
}

#[inline(always)]
pub(super) unsafe fn activate<V: Vector>(activation: Activation, gates: &mut [f32], ups: &[f32]) {
    let whole = gates.len() - gates.len() % V::WORDS;
    for (gates, ups) in gates.chunks_exact_mut(V::WORDS).zip(ups.chunks_exact(V::WORDS)) {
        // SAFETY: each chunk is one vector.
        unsafe {
            let (gate, zero) = (V::load_f32(gates.as_ptr().cast()), V::splat(0.0));
            let value = match activation {
                Activation::Silu => times_sigmoid::<V>(gate, gate),
                Activation::Gelu => gelu::<V>(gate),
                Activation::GeluTanh => {
                    let [linear, cubic] = TANH_GELU_COEFFICIENTS;
                    let slope = V::add(V::splat(linear), V::mul(V::mul(V::splat(cubic), gate), gate));
                    times_sigmoid::<V>(gate, V::mul(gate, slope))
                }
                Activation::ClampedSilu { alpha, limit } => {
                    let held = V::at_most(gate, V::splat(limit));
                    times_sigmoid::<V>(held, V::mul(held, V::splat(alpha)))
                }
                Activation::ReluSquared => V::mul(V::at_least(gate, zero), V::at_least(gate, zero)),
                Activation::Relu | Activation::ReluOnBoth => V::at_least(gate, zero),
            };
            let up = V::load_f32(ups.as_ptr().cast());
            let up = match activation {
                Activation::ReluOnBoth => V::at_least(up, zero),
                Activation::ClampedSilu { limit, .. } => {
                    V::add(V::at_most(V::at_least(up, V::splat(-limit)), V::splat(limit)), V::splat(1.0))
                }
                _ => up,
            };
            V::store(gates.as_mut_ptr(), V::mul(value, up));
        }
    }
    (scalar::KERNELS.activate)(activation, &mut gates[whole..], &ups[whole..]);
}

#[inline(always)]
pub(super) unsafe fn exponentiate<V: Vector>(scores: &mut [f32], scale: f32, peak: &mut f32) -> f32 {
    // SAFETY: each chunk is one vector, and `words` holds the widest.
    unsafe {
        let (scale, mut peaks, mut words) = (V::splat(scale), V::splat(*peak), [0.0; WIDEST]);
        for scores in scores.chunks_exact(V::WORDS) {
            peaks = V::at_least(peaks, V::mul(V::load_f32(scores.as_ptr().cast()), scale));
        }
        V::store(words.as_mut_ptr(), peaks);
        for word in &words[..V::WORDS] {
            *peak = peak.max(*word);
        }
        let mut sums = V::splat(0.0);
        for scores in scores.chunks_exact_mut(V::WORDS) {
            let weights = exp::<V>(V::sub(V::mul(V::load_f32(scores.as_ptr().cast()), scale), V::splat(*peak)));
            V::store(scores.as_mut_ptr(), weights);
            sums = V::add(sums, weights);
        }
        V::totals([sums; 4])[0]
    }
}

#[inline(always)]
pub(super) unsafe fn checksum<V: Vector>(bytes: &[u8]) -> u32 {
    let (lines, rest) = bytes.as_chunks::<{ 4 * WIDEST }>();
    let mut words = [0u32; WIDEST];
    // SAFETY: a line is whole vectors, and `words` holds the widest.
    unsafe {
        let mut negated = V::splat_int(0);
        for line in lines {
            for vector in line.chunks_exact(4 * V::WORDS) {
                negated = V::sub_ints(negated, V::load(vector.as_ptr(), V::GROUPS));
            }
        }
        V::store(words.as_mut_ptr().cast(), V::from_bits(negated));
    }
    words.into_iter().fold((scalar::KERNELS.checksum)(rest), u32::wrapping_sub)
}
