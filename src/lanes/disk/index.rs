//! Which items the disk's cache holds, and which it gives up next.

use crate::plan::routes::{ABSENT, COOLING};

/// How many slots are compared to find the one to evict.
const SAMPLE: usize = 64;

pub(super) struct Index {
    /// The slot that holds each item, or `ABSENT`.
    slot_of: Vec<u32>,
    /// The logarithm of each item's count of uses, in which later ones weigh more, so that no count has to decay.
    heat: Vec<f64>,
    /// The item that each slot holds, or `ABSENT`.
    item_in: Vec<u32>,
    in_use: Vec<bool>,
    /// Slots from here on have never been filled.
    unused: usize,
    /// The slot at which the next sample starts.
    hand: usize,
    /// The logarithm of the weight of a use now.
    now: f64,
}

impl Index {
    pub(super) fn new(items: usize, slots: usize) -> Self {
        Self {
            slot_of: vec![ABSENT; items],
            heat: vec![f64::MIN; items],
            item_in: vec![ABSENT; slots],
            in_use: vec![false; slots],
            unused: 0,
            hand: 0,
            now: 0.0,
        }
    }

    /// Lets past uses fade as they do in the cache of experts.
    pub(super) fn advance(&mut self, tokens: usize) {
        self.now += tokens as f64 / f64::from(1 << COOLING);
    }

    pub(super) fn count(&mut self, item: usize, uses: u32) {
        self.heat[item] = self.now + ((self.heat[item] - self.now).exp() + f64::from(uses)).ln();
    }

    pub(super) fn slot(&self, item: usize) -> usize {
        self.slot_of[item] as usize
    }

    pub(super) fn holds(&self, item: usize) -> bool {
        self.slot_of[item] != ABSENT
    }

    /// Keeps a slot for the item until `release`, and says whether it was already cached. Some slot must be free.
    pub(super) fn reserve(&mut self, item: usize) -> bool {
        let is_held = self.holds(item);
        if !is_held {
            let slot = self.coldest();
            if self.item_in[slot] != ABSENT {
                self.forget(self.item_in[slot] as usize);
            }
            (self.slot_of[item], self.item_in[slot]) = (slot as u32, item as u32);
        }
        self.in_use[self.slot_of[item] as usize] = true;
        is_held
    }

    pub(super) fn release(&mut self, item: usize) {
        self.in_use[self.slot_of[item] as usize] = false;
    }

    pub(super) fn forget(&mut self, item: usize) {
        self.release(item);
        self.item_in[std::mem::replace(&mut self.slot_of[item], ABSENT) as usize] = ABSENT;
    }

    fn coldest(&mut self) -> usize {
        let slots = self.item_in.len();
        if self.unused < slots {
            self.unused += 1;
            return self.unused - 1;
        }
        let free = (self.hand..slots).chain(0..self.hand).filter(|&slot| !self.in_use[slot]);
        let heat = |&slot: &usize| self.heat.get(self.item_in[slot] as usize).copied().unwrap_or(f64::MIN);
        let coldest = free.take(SAMPLE).min_by(|a, b| heat(a).total_cmp(&heat(b)));
        self.hand = (self.hand + SAMPLE) % slots;
        coldest.expect("fewer items are reserved than there are slots")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_is_used_often_outlasts_a_scan_and_then_fades() {
        let mut index = Index::new(1000, 3);
        let mut hits = |items: &[usize]| {
            index.advance(1);
            let hit = |&&item: &&usize| {
                index.count(item, 1);
                let was_held = index.reserve(item);
                index.release(item);
                was_held
            };
            items.iter().filter(hit).count()
        };
        assert_eq!([(); 4].map(|()| hits(&[0])), [0, 1, 1, 1]);
        assert_eq!(hits(&[1, 2, 3, 4, 5, 6, 0]), 1);
        assert_eq!((10..400).map(|item| hits(&[item])).sum::<usize>() + hits(&[0]), 0);
    }
}
