//! From packed rows to vectors, for the formats that have a codebook.
//!
//! Each entry is one load from a table that stays in the first-level cache. IQ3's tables are small enough to be
//! searched by permutations instead, where the instruction set has wide ones.

use std::ptr::null;

use super::groups::{Groups, IQ1_OFFSET, Table, constant, format_of, has_signs, is_split, repeated};
use super::vector::{Vector, inlined, read, unrolled};
use crate::format::block::{Codebook, Format};

static IQ3_S: [u32; 256] = Codebook::IQ3_S.words();
static IQ3_XXS: [u32; 256] = Codebook::IQ3_XXS.words();
static IQ3_S_DIGITS: [u16; 512] = digit_nibbles(Codebook::IQ3_S);
static IQ3_XXS_DIGITS: [u16; 256] = digit_nibbles(Codebook::IQ3_XXS);
static IQ2_S: [u64; 1024] = runs(Codebook::IQ2_S, 0);
static IQ2_XS: [u64; 512] = runs(Codebook::IQ2_XS, 0);
static IQ2_XXS: [u64; 256] = runs(Codebook::IQ2_XXS, 0);
/// Each entry as it is when shifted up.
static IQ1: [u64; 2048] = runs(Codebook::IQ1, IQ1_OFFSET as i8 + 1);

/// Entries of four weights, with a nibble for each one's digit, in the order of [`Vector::look_up_nibbles`].
const fn digit_nibbles<const ENTRIES: usize>(codebook: Codebook) -> [u16; ENTRIES] {
    assert!(ENTRIES == codebook.entries.len());
    let mut entries = [0; ENTRIES];
    let mut at = 0;
    while at < 4 * ENTRIES {
        entries[at / 4] |= (codebook.digit(at / 4, at % 4) as u16) << [0, 8, 4, 12][at % 4];
        at += 1;
    }
    entries
}

/// A shuffle's source that turns the digits of an IQ3 codebook into its levels.
const fn levels_of_digits(codebook: Codebook) -> Table {
    let mut lane = [0; 4];
    let mut digit = 0;
    while digit < codebook.levels.len() {
        lane[digit / 4] |= (codebook.levels[digit] as i32) << (8 * (digit % 4));
        digit += 1;
    }
    [lane; 4]
}

/// Entries of eight weights, with a byte for each level plus `added`.
const fn runs<const ENTRIES: usize>(codebook: Codebook, added: i8) -> [u64; ENTRIES] {
    assert!(ENTRIES == codebook.entries.len());
    let mut runs = [0; ENTRIES];
    let mut at = 0;
    while at < 8 * ENTRIES {
        runs[at / 8] |= ((codebook.level(at / 8, at % 8) + added) as u64) << (8 * (at % 8));
        at += 1;
    }
    runs
}

/// The run of each word of a group's two vectors. A format that [`is_split`] is decoded with its halves zipped, as the
/// dot products want them. The compiler then cancels their zip with the one that ends the decoding.
const fn runs_of_words(format: Format) -> [[usize; 4]; 2] {
    if is_split(format) { [[0, 0, 2, 2], [1, 1, 3, 3]] } else { [[0, 0, 1, 1], [2, 2, 3, 3]] }
}

/// A shift for each word of a group's two vectors: `first`, plus so much for each run, and for a run's second word.
const fn shifts(format: Format, first: i32, each_run: i32, second_word: i32) -> [Table; 2] {
    let mut tables = [[[0; 4]; 4]; 2];
    let mut at = 0;
    while at < 32 {
        let (vector, lane, word) = (at / 16, at / 4 % 4, at % 4);
        tables[vector][lane][word] =
            first + each_run * runs_of_words(format)[vector][word] as i32 + second_word * (word % 2) as i32;
        at += 1;
    }
    tables
}

/// A packed row, and the first of the groups that a vector takes from it.
#[derive(Clone, Copy)]
struct Place {
    row: *const u8,
    groups: usize,
    first: usize,
}

impl Place {
    /// Entry `index` of `size` bytes, in the plane that follows `plane` bytes for each group.
    #[inline(always)]
    fn at(self, plane: usize, size: usize, index: usize) -> *const u8 {
        // Wrapping, because a debug build would otherwise spend most of its time on overflow checks.
        self.row.wrapping_add(plane.wrapping_mul(self.groups)).wrapping_add(size.wrapping_mul(index))
    }

    /// As `at`, for the group in a `lane`.
    #[inline(always)]
    fn of_lane(self, plane: usize, size: usize, lane: usize) -> *const u8 {
        self.at(plane, size, self.first.wrapping_add(lane))
    }

    /// As `at`, for the groups' block.
    #[inline(always)]
    fn of_block(self, plane: usize, size: usize) -> *const u8 {
        self.at(plane, size, self.first / 8)
    }
}

/// Decodes a vector's worth of groups from `first` on, of the `groups` in a `row`.
///
/// # Safety
/// The instruction set is present, the groups are in the row, and `V::GROUPS` divides `first`.
#[inline(always)]
pub(super) unsafe fn decode<V: Vector, const FORMAT: usize>(row: *const u8, groups: usize, first: usize) -> Groups<V> {
    let place = Place { row, groups, first };
    // SAFETY: every offset is that of the groups' entry in a plane of the packed row, and no index can pass its table.
    unsafe {
        let mut quants = match const { format_of(FORMAT) } {
            Format::IQ3_S => match permute::<V>(&IQ3_S_DIGITS, &const { levels_of_digits(Codebook::IQ3_S) }, place) {
                Some(levels) => levels,
                None => by_ninth_bits::<V>(look_up_words::<V>(&IQ3_S, place), place),
            },
            Format::IQ3_XXS => {
                match permute::<V>(&IQ3_XXS_DIGITS, &const { levels_of_digits(Codebook::IQ3_XXS) }, place) {
                    Some(levels) => levels,
                    None => look_up_words::<V>(&IQ3_XXS, place),
                }
            }
            Format::IQ2_S => look_up_runs::<V, FORMAT>(&IQ2_S, place),
            Format::IQ2_XS => look_up_runs::<V, FORMAT>(&IQ2_XS, place),
            Format::IQ2_XXS => look_up_runs::<V, FORMAT>(&IQ2_XXS, place),
            _ => with_shifts::<V, FORMAT>(look_up_runs::<V, FORMAT>(&IQ1, place), place),
        };
        let mut signs = [V::splat_int(0); 2];
        if const { has_signs(format_of(FORMAT)) } {
            signs = sign_bytes::<V, FORMAT>(place);
            if !V::MOVES_SIGNS {
                unrolled!(half < 2 => quants[half] = V::negate_bytes(quants[half], signs[half]));
            }
        }
        if const { is_split(format_of(FORMAT)) } {
            (quants, signs) = (V::zip_halves(quants), V::zip_halves(signs));
        }
        Groups { quants, signs, scale: scale::<V, FORMAT>(place), min: V::splat(0.0) }
    }
}

inlined! {
    /// The levels of each group's eight entries of IQ3, if the instruction set can permute a table of `digits`.
    fn permute<V>(digits: &[u16], levels: &Table, place: Place) -> Option<[V::Ints; 2]> {
        let [low, high] = V::look_up_nibbles(digits, place.of_lane(0, 8, 0), place.of_lane(12, 1, 0))?;
        Some([V::shuffle(constant::<V>(levels), low), V::shuffle(constant::<V>(levels), high)])
    }

    /// The entries of four weights that each group's eight index bytes pick.
    fn look_up_words<V>(table: &[u32; 256], place: Place) -> [V::Ints; 2] {
        let mut entries = [[[null(); 4]; 4]; 2];
        unrolled!(half < 2 => unrolled!(lane < V::GROUPS => unrolled!(word < 4 => {
            let index = read::<u8>(place.of_lane(0, 8, lane).wrapping_add(4 * half + word));
            entries[half][lane][word] = table.as_ptr().wrapping_add(index.into()).cast();
        })));
        [V::gather_words(entries[0]), V::gather_words(entries[1])]
    }

    /// The low or the high nibbles of each word of IQ3_S, as the ninth bit of its index says.
    fn by_ninth_bits<V>(mut words: [V::Ints; 2], place: Place) -> [V::Ints; 2] {
        let bits = V::shift_left(V::spread(place.of_lane(12, 1, 0), 1, V::GROUPS), V::splat_int(2));
        unrolled!(half < 2 => {
            let own_bits = V::shift_right(bits, constant::<V>(&[[[0, 1, 2, 3]; 4], [[4, 5, 6, 7]; 4]][half]));
            let nibbles = V::shift_right(words[half], V::and(own_bits, V::splat_int(4)));
            words[half] = V::and(nibbles, V::splat_int(repeated(0x0f)));
        });
        words
    }

    /// The entries of eight weights that each group's four indices pick, in the order of [`runs_of_words`].
    fn look_up_runs<V, const FORMAT: usize>(table: &[u64], place: Place) -> [V::Ints; 2] {
        let mut entries = [[[null(); 2]; 4]; 2];
        unrolled!(vector < 2 => unrolled!(lane < V::GROUPS => unrolled!(pair < 2 => {
            let run = const { runs_of_words(format_of(FORMAT)) }[vector][2 * pair];
            let index = index_of_run::<FORMAT>(place, lane, run, table.len().ilog2() as usize);
            entries[vector][lane][pair] = table.as_ptr().wrapping_add(index).cast();
        })));
        [V::gather_pairs(entries[0]), V::gather_pairs(entries[1])]
    }

    /// The top byte of each group's u16 of IQ1, in every byte of its lane.
    fn top_bytes<V>(place: Place) -> V::Ints {
        let tops = constant::<V>(&const { [[repeated(1); 4], [repeated(3); 4], [repeated(5); 4], [repeated(7); 4]] });
        V::shuffle(V::load_everywhere(place.of_lane(4, 2, 0)), tops)
    }

    /// Takes 2 off each run of IQ1 that is shifted down.
    fn with_shifts<V, const FORMAT: usize>(mut quants: [V::Ints; 2], place: Place) -> [V::Ints; 2] {
        let to_second_bit = &const {
            match format_of(FORMAT) {
                Format::IQ1_M => shifts(Format::IQ1_M, 3, 1, 0),
                format => shifts(format, 6, 0, 0),
            }
        };
        unrolled!(vector < 2 => {
            let bits = V::shift_right(top_bytes::<V>(place), constant::<V>(&to_second_bit[vector]));
            quants[vector] = V::sub_bytes(quants[vector], V::and(bits, V::splat_int(repeated(2))));
        });
        quants
    }

    /// Each group's word of signs as it is stored, in every word of its lane.
    fn sign_words<V, const FORMAT: usize>(place: Place) -> V::Ints {
        let plane = const { if matches!(format_of(FORMAT), Format::IQ3_S | Format::IQ3_XXS) { 8 } else { 4 } };
        V::spread(place.of_lane(plane, 4, 0), 4, V::GROUPS)
    }

    /// Each weight's sign, in the top bit of its byte.
    fn sign_bytes<V, const FORMAT: usize>(place: Place) -> [V::Ints; 2] {
        let mut words = sign_words::<V, FORMAT>(place);
        if const { matches!(format_of(FORMAT), Format::IQ3_XXS | Format::IQ2_XS | Format::IQ2_XXS) } {
            words = V::xor(V::and(words, V::splat_int(0x0fff_ffff)), V::shift_left(words, V::splat_int(4)));
        }
        let to_top = &const { shifts(format_of(FORMAT), 7, -1, -4) };
        [V::shift_left(words, constant::<V>(&to_top[0])), V::shift_left(words, constant::<V>(&to_top[1]))]
    }

    fn scale<V, const FORMAT: usize>(place: Place) -> V::Floats {
        let within = place.first % 8;
        // Twice the `scale`, give or take the lowest bit.
        let doubled = match const { format_of(FORMAT) } {
            Format::IQ3_S => {
                let nibbles = V::splat_int((read::<u32>(place.of_block(13, 4)) >> (4 * within)) as i32);
                top_nibbles::<V>(V::shift_left(nibbles, constant::<V>(&[[28; 4], [24; 4], [20; 4], [16; 4]])))
            }
            Format::IQ3_XXS | Format::IQ2_XXS => top_nibbles::<V>(sign_words::<V, FORMAT>(place)),
            Format::IQ2_S | Format::IQ2_XS => {
                let plane = const { if matches!(format_of(FORMAT), Format::IQ2_S) { 9 } else { 8 } };
                let bytes = V::spread(place.of_lane(plane, 1, 0), 1, V::GROUPS);
                top_nibbles::<V>(V::shift_left(bytes, constant::<V>(&[[28, 28, 24, 24]; 4])))
            }
            Format::IQ1_S => V::and(V::shift_right(top_bytes::<V>(place), V::splat_int(3)), V::splat_int(14)),
            _ => {
                let fields = V::splat_int((read::<u64>(place.of_block(6, 8)) << 1 >> (6 * within)) as i32);
                let starts = constant::<V>(&[[0, 0, 3, 3], [6, 6, 9, 9], [12, 12, 15, 15], [18, 18, 21, 21]]);
                V::and(V::shift_right(fields, starts), V::splat_int(14))
            }
        };
        let (block_scale, unit) = match const { format_of(FORMAT) } {
            Format::IQ3_S => (place.of_block(13, 2).wrapping_add(place.groups / 2), 1.0),
            Format::IQ3_XXS => (place.of_block(12, 2), 0.25),
            Format::IQ2_S => (place.of_block(10, 2), 0.125),
            Format::IQ2_XS => (place.of_block(9, 2), 0.125),
            Format::IQ2_XXS => (place.of_block(8, 2), 0.125),
            Format::IQ1_S => (place.of_block(6, 2), 0.125),
            _ => (place.of_block(6, 8).wrapping_add(6), 0.125),
        };
        V::mul(V::mul(V::splat_f16(block_scale), V::splat(unit)), V::to_floats(V::or(doubled, V::splat_int(1))))
    }

    /// Each word's top nibble, above one more bit.
    fn top_nibbles<V>(words: V::Ints) -> V::Ints { V::shift_right(words, V::splat_int(27)) }
}

/// The index, of so many `bits`, of one `run` of the group in a `lane`.
///
/// # Safety
/// The group is in the row.
#[inline(always)]
unsafe fn index_of_run<const FORMAT: usize>(place: Place, lane: usize, run: usize, bits: usize) -> usize {
    // SAFETY: every offset is that of the group's entry in a plane of the packed row.
    unsafe {
        let rest: u64 = match const { format_of(FORMAT) } {
            Format::IQ2_XXS => return read::<u8>(place.of_lane(0, 4, lane).wrapping_add(run)).into(),
            Format::IQ2_S => read::<u8>(place.of_lane(8, 1, lane)).into(),
            Format::IQ2_XS => (read::<u32>(place.of_lane(4, 4, lane)) >> 28).into(),
            _ => read::<u16>(place.of_lane(4, 2, lane)).into(),
        };
        let indices = u64::from(read::<u32>(place.of_lane(0, 4, lane))) | rest << 32;
        (indices >> (bits * run)) as usize & ((1 << bits) - 1)
    }
}
