//! AVX-512 with VNNI: four groups at a time.

use std::arch::x86_64::*;

use super::Kernels;
use super::avx2::{self, FIRSTS, SECONDS, SPREAD_F16, spread_indices};
use super::groups::constant;
use super::vector::{Vector, inlined, kernels, read, unrolled};

pub(super) fn detect() -> Option<Kernels> {
    let present = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni");
    present.then_some(kernels!("AVX-512 VNNI", Avx512, "avx512f,avx512bw,avx512vl,avx512vnni"))
}

#[derive(Clone, Copy)]
struct Avx512;

type Avx2 = avx2::Avx2<false>;

inlined! {
    /// Tells the compiler the range of a shift, which it would otherwise guard with a mask in every step.
    fn below_32(bits: __m512i) -> __m512i { _mm512_and_si512(bits, _mm512_set1_epi32(31)) }
    fn joined(low: __m256i, high: __m256i) -> __m512i { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
    /// The entries that 32 `indices` pick by their low byte, among the 256 of 16 bits in a `table`.
    fn permute_256(table: *const u8, indices: __m512i) -> __m512i {
        let mut quarters = [indices; 4];
        unrolled!(quarter < 4 => {
            let start = table.wrapping_add(128 * quarter);
            quarters[quarter] = _mm512_permutex2var_epi16(read(start), indices, read(start.wrapping_add(64)));
        });
        let seventh_bits = _mm512_movepi16_mask(_mm512_slli_epi16::<9>(indices));
        let low = _mm512_mask_blend_epi16(seventh_bits, quarters[0], quarters[1]);
        let high = _mm512_mask_blend_epi16(seventh_bits, quarters[2], quarters[3]);
        _mm512_mask_blend_epi16(_mm512_movepi16_mask(_mm512_slli_epi16::<8>(indices)), low, high)
    }
    /// Loads 1 to 16 bytes, and fills the rest with zeros. A masked load cannot fault on the bytes that it leaves out.
    fn first_bytes(from: *const u8, count: usize) -> __m128i {
        match count {
            4 => _mm_cvtsi32_si128(read(from)),
            8 => _mm_cvtsi64_si128(read(from)),
            16 => read(from),
            _ => _mm_maskz_loadu_epi8(u16::MAX >> (16 - count), from.cast()),
        }
    }
}

impl Vector for Avx512 {
    const GROUPS: usize = 4;
    const TOKENS: usize = 4;
    const UNSIGNED_DOT: bool = true;

    type Ints = __m512i;
    type Floats = __m512;

    inlined! {
        fn load(from: *const u8, groups: usize) -> __m512i {
            match groups {
                4 => read(from),
                _ => _mm512_maskz_loadu_epi32((1 << (4 * groups)) - 1, from.cast()),
            }
        }
        fn load_halves(from: *const u8, groups: usize) -> [__m512i; 2] {
            let mask = (1u32 << (4 * groups)) - 1;
            let first = _mm512_maskz_loadu_epi64(mask as u8, from.cast());
            let second = _mm512_maskz_loadu_epi64((mask >> 8) as u8, from.wrapping_add(64).cast());
            [_mm512_shuffle_i32x4::<0b10_00_10_00>(first, second), _mm512_shuffle_i32x4::<0b11_01_11_01>(first, second)]
        }
        fn load_shared(from: *const u8) -> __m512i {
            let lanes = _mm512_zextsi256_si512(read(from));
            _mm512_shuffle_i32x4::<0b01_01_00_00>(lanes, lanes)
        }
        fn load_repeated(from: *const u8) -> __m512i { _mm512_broadcast_i32x4(read(from)) }
        fn load_everywhere(from: *const u8) -> __m512i { _mm512_set1_epi64(read::<i64>(from)) }
        fn spread(from: *const u8, field_bytes: usize, groups: usize) -> __m512i {
            let fields = _mm512_broadcast_i32x4(first_bytes(from, field_bytes * groups));
            _mm512_shuffle_epi8(fields, constant::<Self>(spread_indices(field_bytes)))
        }
        fn spread_pairs(from: *const u8) -> [__m512i; 2] {
            let words = _mm512_zextsi256_si512(read(from));
            [
                _mm512_permutexvar_epi32(constant::<Self>(&FIRSTS), words),
                _mm512_permutexvar_epi32(constant::<Self>(&SECONDS), words),
            ]
        }
        fn gather_words(from: [[*const u8; 4]; 4]) -> __m512i {
            joined(Avx2::gather_words(from), Avx2::gather_words([from[2], from[3], from[2], from[3]]))
        }
        fn gather_pairs(from: [[*const u8; 2]; 4]) -> __m512i {
            joined(Avx2::gather_pairs(from), Avx2::gather_pairs([from[2], from[3], from[2], from[3]]))
        }
        fn look_up_nibbles(table: &[u16], indices: *const u8, ninth_bits: *const u8) -> Option<[__m512i; 2]> {
            let indices = _mm512_cvtepu8_epi16(read(indices));
            let mut entries = permute_256(table.as_ptr().cast(), indices);
            if table.len() == 512 {
                let upper = permute_256(table.as_ptr().wrapping_add(256).cast(), indices);
                entries = _mm512_mask_blend_epi16(read(ninth_bits), entries, upper);
            }
            let nibble = _mm512_set1_epi8(0x0f);
            let low = _mm512_and_si512(entries, nibble);
            let high = _mm512_and_si512(_mm512_srli_epi16::<4>(entries), nibble);
            Some([_mm512_unpacklo_epi16(low, high), _mm512_unpackhi_epi16(low, high)])
        }
        fn spread_f16(from: *const u8, groups: usize) -> __m512 {
            let halves = _mm256_broadcastq_epi64(first_bytes(from, 2 * groups));
            _mm512_cvtph_ps(_mm256_shuffle_epi8(halves, read(SPREAD_F16.as_ptr().cast())))
        }
        fn spread_f16_pairs(from: *const u8, groups: usize) -> [__m512; 2] {
            let values = _mm512_cvtph_ps(_mm256_zextsi128_si256(first_bytes(from, 4 * groups)));
            [
                _mm512_permutexvar_ps(constant::<Self>(&FIRSTS), values),
                _mm512_permutexvar_ps(constant::<Self>(&SECONDS), values),
            ]
        }
        fn splat_f16(from: *const u8) -> __m512 {
            _mm512_cvtph_ps(_mm256_set1_epi16(read::<i16>(from)))
        }
        fn load_f32(from: *const u8) -> __m512 { read(from) }
        fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(read(from)) }
        fn load_bf16(from: *const u8) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(read(from))))
        }
        fn store(to: *mut f32, values: __m512) { _mm512_storeu_ps(to, values) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn sub_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn sub_bytes(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi8(a, b) }
        fn negate_bytes(bytes: __m512i, signs: __m512i) -> __m512i {
            _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), bytes)
        }
        fn shift_left(words: __m512i, bits: __m512i) -> __m512i { _mm512_sllv_epi32(words, below_32(bits)) }
        fn shift_right(words: __m512i, bits: __m512i) -> __m512i { _mm512_srlv_epi32(words, below_32(bits)) }
        fn shuffle(bytes: __m512i, indices: __m512i) -> __m512i { _mm512_shuffle_epi8(bytes, indices) }
        fn zip_halves(vectors: [__m512i; 2]) -> [__m512i; 2] {
            [_mm512_unpacklo_epi64(vectors[0], vectors[1]), _mm512_unpackhi_epi64(vectors[0], vectors[1])]
        }
        fn dot(sums: __m512i, weights: __m512i, values: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, values)
        }

        fn to_floats(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }
        fn from_bits(words: __m512i) -> __m512 { _mm512_castsi512_ps(words) }
        fn to_bits(values: __m512) -> __m512i { _mm512_castps_si512(values) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn at_least(values: __m512, bound: __m512) -> __m512 { _mm512_max_ps(bound, values) }
        fn at_most(values: __m512, bound: __m512) -> __m512 { _mm512_min_ps(bound, values) }
        fn totals(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let low = _mm512_shuffle_ps::<0b01_00_01_00>(ab, cd);
            let four = _mm512_add_ps(low, _mm512_shuffle_ps::<0b11_10_11_10>(ab, cd));
            let two = _mm512_add_ps(four, _mm512_shuffle_f32x4::<0b11_10_11_10>(four, four));
            let one = _mm_add_ps(_mm512_castps512_ps128(two), _mm512_extractf32x4_ps::<1>(two));
            std::mem::transmute::<__m128, [f32; 4]>(one)
        }
        fn transpose_lanes(vectors: [__m512; 4]) -> [__m512; 4] {
            let [a, b, c, d] = vectors;
            let ab_low = _mm512_shuffle_f32x4::<0b01_00_01_00>(a, b);
            let ab_high = _mm512_shuffle_f32x4::<0b11_10_11_10>(a, b);
            let cd_low = _mm512_shuffle_f32x4::<0b01_00_01_00>(c, d);
            let cd_high = _mm512_shuffle_f32x4::<0b11_10_11_10>(c, d);
            [
                _mm512_shuffle_f32x4::<0b10_00_10_00>(ab_low, cd_low),
                _mm512_shuffle_f32x4::<0b11_01_11_01>(ab_low, cd_low),
                _mm512_shuffle_f32x4::<0b10_00_10_00>(ab_high, cd_high),
                _mm512_shuffle_f32x4::<0b11_01_11_01>(ab_high, cd_high),
            ]
        }
    }
}
