//! The cache of a model that has recurrent layers.

use super::*;

fn hybrid(pages: PoolSize, states: usize, swapped_states: usize) -> CacheSizes {
    CacheSizes { pools: [pages, PoolSize::default()], states: pool(states, swapped_states, None) }
}

fn roomy(states: usize, swapped_states: usize) -> Memory {
    Memory::of(hybrid(pool(40, 40, None), states, swapped_states))
}

impl Memory {
    /// Caches a whole text with a checkpoint at each of the `marks`, and returns how many of its tokens were found.
    fn request_marked(&mut self, tokens: &[Token], marks: &[usize], trusted: usize) -> usize {
        let mut text = self.open(Scope::Common, tokens, trusted).unwrap();
        let found = text.tokens.len();
        self.check(&text);
        for &end in marks.iter().chain([&tokens.len()]) {
            if let Some(more @ [_, ..]) = tokens.get(text.tokens.len()..end) {
                assert!(self.append(&mut text, more, more.len()));
            }
            if end < tokens.len() {
                self.checkpoint(&text, end);
            }
        }
        self.cache.close(text.open);
        found
    }
}

/// The first tokens of the usual text, and then some that `variant` decides.
fn parting(common: u32, variant: u32) -> Vec<Token> {
    numbered((0..common).chain(1000 * variant..1000 * variant + 5))
}

#[test]
fn every_open_sequence_has_its_own_texts_state_whatever_is_done() {
    let shapes = [
        hybrid(pool(12, 0, None), 2, 0),
        hybrid(pool(8, 20, None), 3, 1),
        hybrid(pool(16, 30, None), 2, 9),
        hybrid(pool(16, 30, None), 6, 4),
        hybrid(PoolSize::default(), 4, 4),
    ];
    do_anything(&shapes, 100, STATE_POOL..STATE_POOL + 1);
}

#[test]
fn a_text_goes_on_from_the_nearest_checkpoint_or_from_the_end_of_another() {
    for (common, expected) in [(69, 0), (70, 70), (139, 70), (140, 140), (149, 140), (150, 150)] {
        let mut memory = roomy(2, 4);
        memory.request_marked(&numbered(0..150), &[70, 140], 0);
        assert_eq!(memory.request_marked(&parting(common, 1), &[], 0), expected, "{common}");
    }
}

#[test]
fn a_checkpoint_serves_again_and_again_even_with_no_swap_space() {
    for swapped_states in [0, 1, 8] {
        let mut memory = roomy(2, swapped_states);
        let found: Vec<_> = (1..8).map(|variant| memory.request_marked(&parting(100, variant), &[100], 0)).collect();
        assert_eq!(found, [0, 100, 100, 100, 100, 100, 100], "{swapped_states}");
    }
}

#[test]
fn a_shared_start_outlasts_the_conversations_that_part_from_it() {
    let mut memory = roomy(2, 3);
    for variant in 1..10 {
        let found = memory.request_marked(&parting(70, variant), &[70, 73], 0);
        assert_eq!(found, if variant == 1 { 0 } else { 70 });
    }
}

#[test]
fn a_text_that_goes_on_token_by_token_moves_no_state() {
    let mut memory = roomy(2, 4);
    for length in 1..100 {
        assert_eq!(memory.request_marked(&numbered(0..length), &[], usize::MAX), length as usize - 1);
    }
    assert_eq!((memory.copied[STATE_POOL], memory.swapped_in[STATE_POOL]), (0, 0));
}

#[test]
fn a_sequence_waits_while_others_hold_every_state() {
    let mut memory = roomy(2, 4);
    let [first, _second] = [(); 2].map(|()| memory.open(Scope::Common, &[], 0).unwrap());
    assert!(memory.open(Scope::Common, &[], 0).is_none());
    memory.cache.close(first.open);
    assert!(memory.open(Scope::Common, &[], 0).is_some());
}

#[test]
fn states_outlast_a_change_of_pages_as_far_as_the_swap_space_holds_them() {
    for (swapped_states, expected) in [(4, 150), (0, 0)] {
        let mut memory = roomy(2, 4);
        memory.request_marked(&numbered(0..150), &[140], 0);
        memory.resize(hybrid(pool(50, 40, None), 3, swapped_states));
        assert_eq!(memory.request_marked(&parting(150, 1), &[], 0), expected);
    }
}

#[test]
fn the_state_of_a_right_guess_stays_cached_no_longer_than_that_of_a_wrong_one() {
    let guess = |last| numbered((0..10).chain([last]));
    for (later_texts, expected) in [(0, 11), (2, 0)] {
        for last in [10, 77] {
            let mut memory = roomy(4, 0);
            memory.request_marked(&guess(last), &[], 0);
            memory.request_marked(&numbered(300..330), &[], 0);
            memory.request_marked(&numbered(0..40), &[], 0);
            for variant in 1..=later_texts {
                memory.request_marked(&parting(0, variant), &[], 0);
            }
            assert_eq!(memory.request_marked(&[guess(last), numbered([999])].concat(), &[], 0), expected);
        }
    }
}
