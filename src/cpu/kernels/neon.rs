//! NEON, with the dot product instruction where there is one: one group at a time.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::Kernels;
use super::vector::{Vector, inlined, kernels, read};

pub(super) fn detect_dotprod() -> Option<Kernels> {
    is_aarch64_feature_detected!("dotprod").then_some(kernels!("NEON dotprod", Neon<true>, "neon,dotprod"))
}

pub(super) fn detect() -> Option<Kernels> {
    is_aarch64_feature_detected!("neon").then_some(kernels!("NEON", Neon<false>, "neon"))
}

#[derive(Clone, Copy)]
struct Neon<const DOTPROD: bool>;

/// The dot product instruction, in assembly because the intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is present, and touches only its registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack),
        );
    }
    sums
}

inlined! {
    fn widen_f16(halves: uint16x4_t) -> float32x4_t {
        let floats;
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
        floats
    }
}

impl<const DOTPROD: bool> Vector for Neon<DOTPROD> {
    const GROUPS: usize = 1;
    const TOKENS: usize = 4;
    const UNSIGNED_DOT: bool = false;

    type Ints = int32x4_t;
    type Floats = float32x4_t;

    inlined! {
        fn load(from: *const u8, _: usize) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(from)) }
        fn load_halves(from: *const u8, _: usize) -> [int32x4_t; 2] {
            [Self::load(from, 1), Self::load(from.wrapping_add(16), 1)]
        }
        fn load_shared(from: *const u8) -> int32x4_t { Self::load(from, 1) }
        fn load_repeated(from: *const u8) -> int32x4_t { Self::load(from, 1) }
        fn load_everywhere(from: *const u8) -> int32x4_t { vdupq_n_s32(read::<u16>(from).into()) }
        fn spread(from: *const u8, field_bytes: usize, _: usize) -> int32x4_t {
            vdupq_n_s32(match field_bytes {
                1 => from.read().into(),
                _ => read::<i32>(from),
            })
        }
        fn spread_pairs(from: *const u8) -> [int32x4_t; 2] {
            [Self::spread(from, 4, 1), Self::spread(from.wrapping_add(4), 4, 1)]
        }
        fn gather_words(from: [[*const u8; 4]; 4]) -> int32x4_t {
            let [a, b, c, d] = from[0];
            std::mem::transmute::<[i32; 4], int32x4_t>([read(a), read(b), read(c), read(d)])
        }
        fn gather_pairs(from: [[*const u8; 2]; 4]) -> int32x4_t { vcombine_s32(read(from[0][0]), read(from[0][1])) }
        fn spread_f16(from: *const u8, _: usize) -> float32x4_t { Self::splat_f16(from) }
        fn spread_f16_pairs(from: *const u8, _: usize) -> [float32x4_t; 2] {
            [Self::splat_f16(from), Self::splat_f16(from.wrapping_add(2))]
        }
        fn splat_f16(from: *const u8) -> float32x4_t { widen_f16(vdup_n_u16(read::<u16>(from))) }
        fn load_f32(from: *const u8) -> float32x4_t { vreinterpretq_f32_u8(vld1q_u8(from)) }
        fn load_f16(from: *const u8) -> float32x4_t { widen_f16(vreinterpret_u16_u8(vld1_u8(from))) }
        fn load_bf16(from: *const u8) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
        }
        fn store(to: *mut f32, values: float32x4_t) { vst1q_f32(to, values) }

        fn splat_int(value: i32) -> int32x4_t { vdupq_n_s32(value) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn sub_ints(a: int32x4_t, b: int32x4_t) -> int32x4_t { vsubq_s32(a, b) }
        fn sub_bytes(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_s8(vsubq_s8(vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b)))
        }
        fn negate_bytes(bytes: int32x4_t, signs: int32x4_t) -> int32x4_t {
            let masks = vreinterpretq_s32_u8(vcltzq_s8(vreinterpretq_s8_s32(signs)));
            Self::sub_bytes(veorq_s32(bytes, masks), masks)
        }
        fn shift_left(words: int32x4_t, bits: int32x4_t) -> int32x4_t { vshlq_s32(words, bits) }
        fn shift_right(words: int32x4_t, bits: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(words), vnegq_s32(bits)))
        }
        fn shuffle(bytes: int32x4_t, indices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(bytes), vreinterpretq_u8_s32(indices)))
        }
        fn zip_halves(vectors: [int32x4_t; 2]) -> [int32x4_t; 2] {
            let (a, b) = (vreinterpretq_s64_s32(vectors[0]), vreinterpretq_s64_s32(vectors[1]));
            [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
        }
        fn dot(sums: int32x4_t, weights: int32x4_t, values: int32x4_t) -> int32x4_t {
            let (weights, values) = (vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(values));
            if DOTPROD {
                return sdot(sums, weights, values);
            }
            // Two products fit in 16 bits, because no value is -128.
            let low = vmull_s8(vget_low_s8(weights), vget_low_s8(values));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, values)))
        }

        fn to_floats(words: int32x4_t) -> float32x4_t { vcvtq_f32_s32(words) }
        fn from_bits(words: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(words) }
        fn to_bits(values: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(values) }
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn at_least(values: float32x4_t, bound: float32x4_t) -> float32x4_t { vmaxq_f32(values, bound) }
        fn at_most(values: float32x4_t, bound: float32x4_t) -> float32x4_t { vminq_f32(values, bound) }
        fn totals(vectors: [float32x4_t; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            std::mem::transmute::<float32x4_t, [f32; 4]>(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
    }

    #[inline(always)]
    unsafe fn transpose_lanes(vectors: [float32x4_t; 4]) -> [float32x4_t; 4] {
        vectors
    }
}
