//! What the SIMD kernels need from an instruction set.
//!
//! A vector is one, two or four *lanes* of 128 bits, each of four *words*. With quantised weights,
//! each lane works on its own group, so one piece of code serves every width.
//!
//! Everything that uses a [`Vector`] is `#[inline(always)]` and has no closures, so that it ends up
//! inside a function that [`kernels`] compiles for the instruction set.

/// # Safety
/// Every method needs the instruction set to be present. Pointers need no alignment, and must be
/// valid for what is read or written. Where `groups` is given, it is from 1 to `GROUPS`; only that
/// many are read, and the other lanes are as if zeros had been.
pub(super) trait Vector: Copy {
    /// Lanes in a vector.
    const GROUPS: usize;
    const WORDS: usize = 4 * Self::GROUPS;
    /// Tokens whose sums fit in the registers, at four vectors each.
    const TOKENS: usize;
    /// Whether the weights of `dot` may be any unsigned bytes. If not, signed ones go to `dot_signed`.
    const UNSIGNED_DOT: bool;
    /// Whether `dot_signed` works by moving the weights' signs to the values, so that signs are best kept apart.
    const MOVES_SIGNS: bool = false;

    type Ints: Copy;
    type Floats: Copy;

    /// Loads 16 bytes for each group.
    unsafe fn load(from: *const u8, groups: usize) -> Self::Ints;
    /// Loads 32 bytes for each group: the first halves, and the second.
    unsafe fn load_halves(from: *const u8, groups: usize) -> [Self::Ints; 2];
    /// Loads 16 bytes for each two groups, into the lanes of both.
    unsafe fn load_shared(from: *const u8) -> Self::Ints;
    /// Loads the same 16 bytes into every lane.
    unsafe fn load_repeated(from: *const u8) -> Self::Ints;
    /// Loads two bytes for each group, all at the start of every lane.
    unsafe fn load_everywhere(from: *const u8) -> Self::Ints;
    /// Loads an unsigned field of 1 or 4 bytes for each group, into every word of its lane.
    unsafe fn spread(from: *const u8, field_bytes: usize, groups: usize) -> Self::Ints;
    /// Loads two words for each group: the first in every word of its lane, and likewise the second.
    unsafe fn spread_pairs(from: *const u8) -> [Self::Ints; 2];
    /// Loads each word of each lane from its own address.
    unsafe fn gather_words(from: [[*const u8; 4]; 4]) -> Self::Ints;
    /// Loads each two words of each lane from their own address.
    unsafe fn gather_pairs(from: [[*const u8; 2]; 4]) -> Self::Ints;
    /// Loads eight byte indices for each group, and gives the four nibbles of each one's entry in a `table` of 256 or
    /// 512, in the order 0, 2, 1, 3, a byte each: the first four entries of each group, and the last four. A table of
    /// 512 takes a byte of `ninth_bits` for each group too. `None` unless that is quicker than `gather_words`.
    #[inline(always)]
    unsafe fn look_up_nibbles(_table: &[u16], _indices: *const u8, _ninth_bits: *const u8) -> Option<[Self::Ints; 2]> {
        None
    }
    /// Loads an f16 for each group, into every word of its lane.
    unsafe fn spread_f16(from: *const u8, groups: usize) -> Self::Floats;
    /// Loads two f16s for each group: the first in every word of its lane, and likewise the second.
    unsafe fn spread_f16_pairs(from: *const u8, groups: usize) -> [Self::Floats; 2];
    /// Loads one f16 into every word.
    unsafe fn splat_f16(from: *const u8) -> Self::Floats;
    unsafe fn load_f32(from: *const u8) -> Self::Floats;
    unsafe fn load_f16(from: *const u8) -> Self::Floats;
    unsafe fn load_bf16(from: *const u8) -> Self::Floats;
    unsafe fn store(to: *mut f32, values: Self::Floats);

    unsafe fn splat_int(value: i32) -> Self::Ints;
    unsafe fn and(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn or(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn xor(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn sub_ints(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn sub_bytes(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Negates each byte whose byte in `signs` has its top bit set.
    unsafe fn negate_bytes(bytes: Self::Ints, signs: Self::Ints) -> Self::Ints;
    /// Shifts each word left, by less than 32 bits.
    unsafe fn shift_left(words: Self::Ints, bits: Self::Ints) -> Self::Ints;
    /// Shifts each word right, by less than 32 bits, and fills with zeros.
    unsafe fn shift_right(words: Self::Ints, bits: Self::Ints) -> Self::Ints;
    /// Picks bytes within each lane. An index of -1 gives zero.
    unsafe fn shuffle(bytes: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// Within each lane: the first two words of both vectors, and the last two of both.
    unsafe fn zip_halves(vectors: [Self::Ints; 2]) -> [Self::Ints; 2];
    /// Adds to each word the four products of its bytes. Weights are from 0 to 63, values from -127 to 127.
    unsafe fn dot(sums: Self::Ints, weights: Self::Ints, values: Self::Ints) -> Self::Ints;

    #[inline(always)]
    unsafe fn dot_pair(sums: Self::Ints, weights: [Self::Ints; 2], values: [Self::Ints; 2]) -> Self::Ints {
        // SAFETY: the same conditions.
        unsafe { Self::dot(Self::dot(sums, weights[0], values[0]), weights[1], values[1]) }
    }

    #[inline(always)]
    unsafe fn dot_signed(sums: Self::Ints, weights: Self::Ints, values: Self::Ints) -> Self::Ints {
        // SAFETY: the same conditions.
        unsafe { Self::dot(sums, weights, values) }
    }

    unsafe fn to_floats(words: Self::Ints) -> Self::Floats;
    unsafe fn from_bits(words: Self::Ints) -> Self::Floats;
    unsafe fn to_bits(values: Self::Floats) -> Self::Ints;
    unsafe fn splat(value: f32) -> Self::Floats;
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn sub(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a b + c`, rounded once.
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger of each value and its bound. A NaN in `values` stays.
    unsafe fn at_least(values: Self::Floats, bound: Self::Floats) -> Self::Floats;
    /// The smaller of each value and its bound. A NaN in `values` stays.
    unsafe fn at_most(values: Self::Floats, bound: Self::Floats) -> Self::Floats;
    /// The sum of each vector's words, in an order that is the same for all four.
    unsafe fn totals(vectors: [Self::Floats; 4]) -> [f32; 4];
    /// Reorders the lanes of four vectors: every lane 0 first, then every lane 1, and so on.
    unsafe fn transpose_lanes(vectors: [Self::Floats; 4]) -> [Self::Floats; 4];
}

/// Reads from any address. Load intrinsics and `read_unaligned` check for overlap in a debug build, which is slow.
///
/// # Safety
/// The bytes may be read, and are a valid `T`.
#[inline(always)]
pub(super) unsafe fn read<T: Copy>(from: *const u8) -> T {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    // SAFETY: the caller's promise; a packed struct needs no alignment.
    unsafe { (*from.cast::<Unaligned<T>>()).0 }
}

/// Defines inlined functions whose whole body relies on the conditions of [`Vector`].
macro_rules! inlined {
    ($(
        $(#[$meta:meta])*
        fn $name:ident$(<$vector:ident $(, const $constant:ident: $kind:ty)?>)?($($parameters:tt)*) $(-> $result:ty)?
        $body:block
    )*) => {$(
        $(#[$meta])*
        #[inline(always)]
        unsafe fn $name$(<$vector: Vector $(, const $constant: $kind)?>)?($($parameters)*) $(-> $result)? {
            // SAFETY: the caller has the instruction set, and passes pointers that are valid.
            unsafe { $body }
        }
    )*};
}

/// A loop of at most four turns that is certain to be unrolled, so that its arrays stay in registers.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!($index, $count, $body, 0 1 2 3)
    };
    ($index:ident, $count:expr, $body:expr, $($turn:literal)*) => {{
        $(let $index: usize = $turn; if $index < $count { $body })*
    }};
}

/// The table of kernels for a [`Vector`]. Use it only where all the `features` have been detected.
///
/// A kernel `for rows` becomes a function for each format: one that held them all would be slow to compile.
macro_rules! kernels {
    ($name:literal, $vector:ty, $features:literal) => {
        kernels!($name, $vector, $features:
            dots::dots(rows: RowList, input: ActivationsView, out: &mut Tile, write: Write, upcoming: &mut Upcoming) for rows;
            sums::sums(rows: RowList, first: usize, by: Factors, out: &mut Tile, write: Write, upcoming: &mut Upcoming)
                for rows;
            elementwise::quantise(values: &[f32], quads: &mut [Quad]);
            elementwise::activate(activation: Activation, gates: &mut [f32], ups: &[f32]);
            elementwise::exponentiate(scores: &mut [f32], scale: f32, peak: &mut f32) -> f32;
            delta::delta_rule(matrix: &mut [f32], steps: &[DeltaStep], out: &mut [f32]);
            elementwise::checksum(bytes: &[u8]) -> u32;
        )
    };
    (
        $name:literal, $vector:ty, $features:literal:
        $($module:ident::$kernel:ident $arguments:tt $(for $rows:ident)? $(-> $result:ty)?;)*
    ) => {{
        use $crate::cpu::kernels::*;
        Kernels {
            name: $name,
            $($kernel: kernels!($vector, $features, $module::$kernel $arguments $(for $rows)? $(-> $result)?),)*
        }
    }};
    ($vector:ty, $features:literal, $module:ident::$kernel:ident($($argument:ident: $type:ty),*) for $rows:ident) => {{
        #[target_feature(enable = $features)]
        unsafe fn $kernel<const FORMAT: usize>($($argument: $type),*) {
            // SAFETY: this function has the instruction set and the rows' format, and the kernel checks its own bounds.
            unsafe { $module::$kernel::<$vector, FORMAT>($($argument),*) }
        }
        // SAFETY: the table is made only once the features have been detected.
        |$($argument),*| unsafe { decode::with_format!($rows.format(), FORMAT => $kernel::<FORMAT>($($argument),*)) }
    }};
    (
        $vector:ty, $features:literal, $module:ident::$kernel:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?
    ) => {{
        #[target_feature(enable = $features)]
        unsafe fn $kernel($($argument: $type),*) $(-> $result)? {
            // SAFETY: this function has the instruction set, and the kernel checks its own bounds.
            unsafe { $module::$kernel::<$vector>($($argument),*) }
        }
        // SAFETY: the table is made only once the features have been detected.
        |$($argument),*| unsafe { $kernel($($argument),*) }
    }};
}

pub(super) use {inlined, kernels, unrolled};
