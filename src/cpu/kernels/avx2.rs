//! AVX2 with FMA and F16C, and with or without AVX-VNNI: two groups at a time.

use std::arch::x86_64::*;

use super::Kernels;
use super::groups::{Table, constant};
use super::vector::{Vector, inlined, kernels, read};

fn is_present() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub(super) fn detect() -> Option<Kernels> {
    is_present().then_some(kernels!("AVX2", Avx2<false>, "avx2,fma,f16c"))
}

pub(super) fn detect_vnni() -> Option<Kernels> {
    let present = is_present() && is_x86_feature_detected!("avxvnni");
    present.then_some(kernels!("AVX-VNNI", Avx2<true>, "avx2,fma,f16c,avxvnni"))
}

/// A byte shuffle that repeats each f16 four times.
pub(super) const SPREAD_F16: [[u16; 4]; 4] = [[0x0100; 4], [0x0302; 4], [0x0504; 4], [0x0706; 4]];

/// Permutations that bring the first word of pair `i`, or the second, to every word of lane `i`.
pub(super) const FIRSTS: Table = [[0; 4], [2; 4], [4; 4], [6; 4]];
pub(super) const SECONDS: Table = [[1; 4], [3; 4], [5; 4], [7; 4]];

/// A byte shuffle that widens field `i` into every word of lane `i`. Indices with the top bit set give zeros.
#[inline(always)]
pub(super) fn spread_indices(field_bytes: usize) -> &'static Table {
    match field_bytes {
        1 => &[[-0x100; 4], [-0x100 | 1; 4], [-0x100 | 2; 4], [-0x100 | 3; 4]],
        _ => &[[0x0302_0100; 4], [0x0706_0504; 4], [0x0b0a_0908; 4], [0x0f0e_0d0c; 4]],
    }
}

#[derive(Clone, Copy)]
pub(super) struct Avx2<const VNNI: bool>;

inlined! {
    /// Loads 1, 2, 4 or 8 bytes, and fills the rest with zeros.
    fn first_bytes(from: *const u8, count: usize) -> __m128i {
        match count {
            1 => _mm_cvtsi32_si128(from.read().into()),
            2 => _mm_cvtsi32_si128(read::<u16>(from).into()),
            4 => _mm_cvtsi32_si128(read(from)),
            _ => _mm_cvtsi64_si128(read(from)),
        }
    }
    /// Adds neighbouring 16-bit products to each word.
    fn add_pairs(sums: __m256i, products: __m256i) -> __m256i {
        _mm256_add_epi32(sums, _mm256_madd_epi16(products, _mm256_set1_epi16(1)))
    }
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const GROUPS: usize = 2;
    const TOKENS: usize = 2;
    // Without VNNI, two products of full bytes would overflow 16 bits.
    const UNSIGNED_DOT: bool = VNNI;
    const MOVES_SIGNS: bool = true;

    type Ints = __m256i;
    type Floats = __m256;

    inlined! {
        fn load(from: *const u8, groups: usize) -> __m256i {
            match groups {
                2 => read(from),
                _ => _mm256_zextsi128_si256(read(from)),
            }
        }
        fn load_halves(from: *const u8, groups: usize) -> [__m256i; 2] {
            let first = read(from);
            let second = if groups == 2 { Self::load(from.wrapping_add(32), 2) } else { _mm256_setzero_si256() };
            [_mm256_permute2x128_si256::<0x20>(first, second), _mm256_permute2x128_si256::<0x31>(first, second)]
        }
        fn load_shared(from: *const u8) -> __m256i { _mm256_broadcastsi128_si256(read(from)) }
        fn load_repeated(from: *const u8) -> __m256i { Self::load_shared(from) }
        fn load_everywhere(from: *const u8) -> __m256i { _mm256_set1_epi32(read::<i32>(from)) }
        fn spread(from: *const u8, field_bytes: usize, groups: usize) -> __m256i {
            let fields = _mm256_broadcastq_epi64(first_bytes(from, field_bytes * groups));
            _mm256_shuffle_epi8(fields, constant::<Self>(spread_indices(field_bytes)))
        }
        fn spread_pairs(from: *const u8) -> [__m256i; 2] {
            let words = Self::load(from, 1);
            [
                _mm256_permutevar8x32_epi32(words, constant::<Self>(&FIRSTS)),
                _mm256_permutevar8x32_epi32(words, constant::<Self>(&SECONDS)),
            ]
        }
        fn gather_words(from: [[*const u8; 4]; 4]) -> __m256i {
            let [[a, b, c, d], [e, f, g, h], ..] = from;
            _mm256_setr_epi32(read(a), read(b), read(c), read(d), read(e), read(f), read(g), read(h))
        }
        fn gather_pairs(from: [[*const u8; 2]; 4]) -> __m256i {
            let [[a, b], [c, d], ..] = from;
            _mm256_setr_epi64x(read(a), read(b), read(c), read(d))
        }
        fn spread_f16(from: *const u8, groups: usize) -> __m256 {
            let halves = first_bytes(from, 2 * groups);
            _mm256_cvtph_ps(_mm_shuffle_epi8(halves, read(SPREAD_F16.as_ptr().cast())))
        }
        fn spread_f16_pairs(from: *const u8, groups: usize) -> [__m256; 2] {
            let values = _mm256_cvtph_ps(first_bytes(from, 4 * groups));
            [
                _mm256_permutevar8x32_ps(values, constant::<Self>(&FIRSTS)),
                _mm256_permutevar8x32_ps(values, constant::<Self>(&SECONDS)),
            ]
        }
        fn splat_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(read::<i16>(from))) }
        fn load_f32(from: *const u8) -> __m256 { read(from) }
        fn load_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(read(from)) }
        fn load_bf16(from: *const u8) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(read(from))))
        }
        fn store(to: *mut f32, values: __m256) { _mm256_storeu_ps(to, values) }

        fn splat_int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn sub_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn sub_bytes(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi8(a, b) }
        fn negate_bytes(bytes: __m256i, signs: __m256i) -> __m256i {
            // A sign of zero would clear its byte.
            _mm256_sign_epi8(bytes, _mm256_or_si256(signs, _mm256_set1_epi8(1)))
        }
        fn shift_left(words: __m256i, bits: __m256i) -> __m256i { _mm256_sllv_epi32(words, bits) }
        fn shift_right(words: __m256i, bits: __m256i) -> __m256i { _mm256_srlv_epi32(words, bits) }
        fn shuffle(bytes: __m256i, indices: __m256i) -> __m256i { _mm256_shuffle_epi8(bytes, indices) }
        fn zip_halves(vectors: [__m256i; 2]) -> [__m256i; 2] {
            [_mm256_unpacklo_epi64(vectors[0], vectors[1]), _mm256_unpackhi_epi64(vectors[0], vectors[1])]
        }
        fn dot(sums: __m256i, weights: __m256i, values: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(sums, weights, values)
            } else {
                add_pairs(sums, _mm256_maddubs_epi16(weights, values))
            }
        }
        /// Four products of 63 and 127 still fit in 16 bits.
        fn dot_pair(sums: __m256i, weights: [__m256i; 2], values: [__m256i; 2]) -> __m256i {
            if VNNI {
                return Self::dot(Self::dot(sums, weights[0], values[0]), weights[1], values[1]);
            }
            let low = _mm256_maddubs_epi16(weights[0], values[0]);
            let high = _mm256_maddubs_epi16(weights[1], values[1]);
            add_pairs(sums, _mm256_add_epi16(low, high))
        }
        fn dot_signed(sums: __m256i, weights: __m256i, values: __m256i) -> __m256i {
            Self::dot(sums, _mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights))
        }

        fn to_floats(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }
        fn from_bits(words: __m256i) -> __m256 { _mm256_castsi256_ps(words) }
        fn to_bits(values: __m256) -> __m256i { _mm256_castps_si256(values) }
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn at_least(values: __m256, bound: __m256) -> __m256 { _mm256_max_ps(bound, values) }
        fn at_most(values: __m256, bound: __m256) -> __m256 { _mm256_min_ps(bound, values) }
        fn totals(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let two = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let one = _mm_add_ps(_mm256_castps256_ps128(two), _mm256_extractf128_ps::<1>(two));
            std::mem::transmute::<__m128, [f32; 4]>(one)
        }
        fn transpose_lanes(vectors: [__m256; 4]) -> [__m256; 4] {
            let [a, b, c, d] = vectors;
            [
                _mm256_permute2f128_ps::<0x20>(a, b),
                _mm256_permute2f128_ps::<0x20>(c, d),
                _mm256_permute2f128_ps::<0x31>(a, b),
                _mm256_permute2f128_ps::<0x31>(c, d),
            ]
        }
    }
}
