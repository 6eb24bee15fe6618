//! What a row in a tree of guesses attends to.

/// A tree's rows lie one after another in the cache, so other branches lie between a row and its ancestors. Bit `k` is set if
/// the row does not attend to the entry `k` places before its own. A row of plain text has no bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TreeMask(u128);

impl TreeMask {
    pub(crate) const NONE: Self = Self(0);

    /// The mask of a child that lies so many places after this row.
    pub(crate) fn of_child(self, distance: usize) -> Self {
        Self((self.0 << distance) | ((1 << distance) - 2))
    }

    /// How many entries it hides. The row's position in its text is so many less than its place in the cache.
    pub(crate) fn hidden(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The mask as a shader reads it, with the lowest word first.
    pub(crate) fn words(self) -> [u32; 4] {
        [0, 32, 64, 96].map(|shift| (self.0 >> shift) as u32)
    }

    /// Lists `(place, position)` for the row at this `place` and for its ancestors, leaving out those whose place in the cache
    /// is already their position in the text.
    pub(crate) fn displaced(self, place: usize) -> impl Iterator<Item = (usize, usize)> {
        let reach = (u128::BITS - self.0.leading_zeros()) as usize;
        let path = (0..reach).rev().filter(move |back| (self.0 >> back) & 1 == 0);
        path.map(move |back| place - back).zip(place + 1 - reach..)
    }
}

#[test]
fn a_mask_hides_the_other_branches() {
    // The root is at place 10, with children at 11 and 13. Their own children are at 12 and 15.
    let (first, second) = (TreeMask::NONE.of_child(1), TreeMask::NONE.of_child(3));
    assert_eq!(first.of_child(1), TreeMask::NONE);
    assert_eq!(first.displaced(11).count(), 0);
    assert_eq!(second.of_child(2).hidden(), 3);
    assert_eq!(second.of_child(2).displaced(15).collect::<Vec<_>>(), [(13, 11), (15, 12)]);
    assert_eq!(TreeMask::NONE.of_child(127).words(), [!1, !0, !0, !0 >> 1]);
}
