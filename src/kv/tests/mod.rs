//! The cache over pages that hold a fingerprint of the text up to each position, in place of keys and values.
//! A recurrent state is the fingerprint of a whole text.

mod states;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::*;
use crate::plan::{CacheSizes, PAGE_TOKENS, POOLS, PoolSize, STATE_POOL};

type Page = [u64; PAGE_TOKENS];

struct Memory {
    sizes: CacheSizes,
    cache: KvCache,
    /// A page of `STATE_POOL` has its state first.
    pages: [Vec<Page>; STATE_POOL + 1],
    swap: [Vec<Page>; STATE_POOL + 1],
    /// How many pages of each pool have moved.
    swapped_in: [usize; STATE_POOL + 1],
    copied: [usize; STATE_POOL + 1],
}

/// The plain list that an open sequence must agree with.
struct Text {
    scope: Scope,
    tokens: Vec<Token>,
    open: OpenSequence,
}

fn fingerprints(scope: Scope, tokens: &[Token]) -> Vec<u64> {
    let step = |state: &mut u64, token: &Token| {
        *state = state.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::from(2 * token.id + u32::from(token.is_sketched));
        Some(*state)
    };
    tokens.iter().scan(if scope == Scope::Common { 1 } else { 2 }, step).collect()
}

fn numbered(ids: impl IntoIterator<Item = u32>) -> Vec<Token> {
    ids.into_iter().map(Token::exact).collect()
}

fn pool(pages: usize, swap_slots: usize, window: Option<usize>) -> PoolSize {
    PoolSize { pages, swap_slots, window }
}

fn each_pool(CacheSizes { pools: [full, windowed], states }: CacheSizes) -> [PoolSize; STATE_POOL + 1] {
    [full, windowed, states]
}

fn stateless(pools: [PoolSize; POOLS]) -> CacheSizes {
    CacheSizes { pools, states: PoolSize::default() }
}

impl Memory {
    fn new(pools: [PoolSize; POOLS]) -> Self {
        Self::of(stateless(pools))
    }

    fn of(sizes: CacheSizes) -> Self {
        Self {
            sizes,
            cache: KvCache::new(sizes),
            pages: each_pool(sizes).map(|size| vec![[0; PAGE_TOKENS]; size.pages]),
            swap: each_pool(sizes).map(|size| vec![[0; PAGE_TOKENS]; size.swap_slots]),
            swapped_in: Default::default(),
            copied: Default::default(),
        }
    }

    fn transfer(&mut self) {
        for transfer in self.cache.take_transfers() {
            match transfer {
                Transfer::Copy { pool, from, to } => {
                    self.pages[pool][to as usize] = self.pages[pool][from as usize];
                    self.copied[pool] += 1;
                }
                Transfer::SwapOut { pool, page, slot } => {
                    self.swap[pool][slot as usize] = self.pages[pool][page as usize]
                }
                Transfer::SwapIn { pool, slot, page } => {
                    self.pages[pool][page as usize] = self.swap[pool][slot as usize];
                    self.swapped_in[pool] += 1;
                }
            }
        }
    }

    /// Takes new pages, which hold nothing, and keeps as much of the swap space as the new `sizes` have.
    fn resize(&mut self, sizes: CacheSizes) {
        self.cache.vacate(sizes);
        self.transfer();
        self.cache.resize(sizes);
        self.sizes = sizes;
        self.pages = each_pool(sizes).map(|size| vec![[0; PAGE_TOKENS]; size.pages]);
        for (swap, size) in self.swap.iter_mut().zip(each_pool(sizes)) {
            swap.resize(size.swap_slots, [0; PAGE_TOKENS]);
        }
    }

    fn open(&mut self, scope: Scope, tokens: &[Token], trusted: usize) -> Option<Text> {
        let open = self.cache.open(Prefix { scope, tokens, trusted, most: usize::MAX })?;
        self.transfer();
        Some(Text { scope, tokens: tokens[..open.length()].to_vec(), open })
    }

    /// Writes `more` after the text, and commits only the first `kept` of them.
    fn append(&mut self, text: &mut Text, more: &[Token], kept: usize) -> bool {
        if !self.cache.reserve(&mut text.open, more.len()) {
            return false;
        }
        self.transfer();
        let all = fingerprints(text.scope, &[&text.tokens, more].concat());
        for (pages, table) in self.pages.iter_mut().zip(text.open.page_tables()).filter(|(pages, _)| !pages.is_empty())
        {
            for (position, &fingerprint) in all.iter().enumerate().skip(text.tokens.len()) {
                pages[table[position / PAGE_TOKENS] as usize][position % PAGE_TOKENS] = fingerprint;
            }
        }
        if let Some(page) = text.open.state() {
            self.pages[STATE_POOL][page as usize][0] = all[all.len() - 1];
        }
        self.cache.commit(&mut text.open, &more[..kept]);
        text.tokens.extend(&more[..kept]);
        true
    }

    fn checkpoint(&mut self, text: &Text, length: usize) {
        self.cache.checkpoint(&text.open, length);
        self.transfer();
    }

    /// Caches a whole text, and returns how many of its tokens were found.
    fn request(&mut self, scope: Scope, tokens: &[Token], trusted: usize) -> usize {
        let mut text = self.open(scope, tokens, trusted).unwrap();
        let found = text.tokens.len();
        for chunk in tokens[found..].chunks(PAGE_TOKENS) {
            assert!(self.append(&mut text, chunk, chunk.len()));
        }
        self.check(&text);
        self.cache.mark_end(&text.open);
        self.cache.close(text.open);
        found
    }

    #[track_caller]
    fn check(&self, text: &Text) {
        assert_eq!(text.open.length(), text.tokens.len());
        let expected = fingerprints(text.scope, &text.tokens);
        assert_eq!(text.open.state().is_some(), self.sizes.states.pages > 0);
        if let Some((page, &expected)) = text.open.state().zip(expected.last()) {
            assert_eq!(self.pages[STATE_POOL][page as usize][0], expected, "the state");
        }
        for (pool, table) in
            text.open.page_tables().into_iter().enumerate().filter(|(pool, _)| self.sizes.pools[*pool].pages > 0)
        {
            let first = expected.len().saturating_sub(self.sizes.pools[pool].window.unwrap_or(usize::MAX));
            for (position, &expected) in expected.iter().enumerate().skip(first) {
                let found = self.pages[pool][table[position / PAGE_TOKENS] as usize][position % PAGE_TOKENS];
                assert_eq!(found, expected, "position {position} of pool {pool}");
            }
        }
    }
}

#[test]
fn every_open_sequence_agrees_with_a_plain_list_whatever_is_done() {
    let none = PoolSize::default();
    let shapes = [
        [pool(6, 0, None), none],
        [pool(8, 5, None), none],
        [pool(10, 30, None), pool(5, 2, Some(70))],
        [none, pool(6, 6, Some(11))],
    ];
    do_anything(&shapes.map(stateless), 40, 0..POOLS);
}

/// Checks every open text after each of many random actions, and that the pages of the `watched` pools did move.
fn do_anything(shapes: &[CacheSizes], seeds: u64, watched: std::ops::Range<usize>) {
    let (mut reused, mut refused, mut swapped_in, mut copied) = (0, 0, 0, 0);
    for (seed, &sizes) in (0..seeds).zip(shapes.iter().cycle()) {
        let (mut rng, mut memory) = (Pcg64::seed_from_u64(seed), Memory::of(sizes));
        let is_recurrent = memory.cache.is_recurrent();
        let (mut texts, mut seen) = (Vec::<Text>::new(), vec![Vec::new()]);
        for _ in 0..500 {
            let (action, chosen) = (rng.random_range(0..10), rng.random_range(0..texts.len().max(1)));
            if texts.is_empty() || (action < 2 && texts.len() < 4) {
                let earlier = &seen[rng.random_range(seen.len().saturating_sub(12)..seen.len())];
                let tokens = &earlier[..rng.random_range(0..=2 * earlier.len()).min(earlier.len())];
                let scope = if rng.random_bool(0.8) { Scope::Common } else { Scope::Salted(1) };
                let text = memory.open(scope, tokens, rng.random_range(0..400));
                reused += text.as_ref().map_or(0, |text| text.tokens.len());
                texts.extend(text);
            } else if action < 7 {
                let length = rng.random_range(1..90);
                let token = |_| Token { id: rng.random_range(0..2), is_sketched: rng.random_bool(0.1) };
                let more: Vec<_> = (0..length).map(token).collect();
                let kept = rng.random_range(0..=4 * length).min(length);
                let kept = if is_recurrent && rng.random_bool(0.7) { length } else { kept };
                let is_written = memory.append(&mut texts[chosen], &more, kept);
                refused += usize::from(!is_written);
                seen.push(texts[chosen].tokens.clone());
                if is_recurrent && is_written && kept < length {
                    memory.cache.abandon(texts.swap_remove(chosen).open);
                } else if is_recurrent && rng.random_bool(0.6) {
                    let held = texts[chosen].tokens.len();
                    memory
                        .checkpoint(&texts[chosen], if rng.random_bool(0.8) { held } else { rng.random_range(0..400) });
                }
            } else if action == 7 {
                let Text { scope, mut tokens, open } = texts.swap_remove(chosen);
                let length = rng.random_range(0..=tokens.len());
                if let Some(open) = memory.cache.truncate(open, length) {
                    let may_fall_short = is_recurrent || sizes.pools[1].pages > 0;
                    assert!(open.length() == length || (open.length() < length && may_fall_short));
                    tokens.truncate(open.length());
                    texts.push(Text { scope, tokens, open });
                }
                memory.transfer();
            } else {
                let text = texts.swap_remove(chosen);
                memory.cache.mark_end(&text.open);
                memory.cache.close(text.open);
                if rng.random_bool(0.05) {
                    memory.cache.forget(text.scope);
                }
                if texts.is_empty() && rng.random_bool(0.3) {
                    let mut vary =
                        |size: PoolSize| PoolSize { swap_slots: rng.random_range(0..=2 * size.swap_slots), ..size };
                    memory.resize(CacheSizes { pools: sizes.pools.map(&mut vary), states: vary(sizes.states) });
                }
            }
            for text in &texts {
                memory.check(text);
            }
        }
        for text in texts {
            memory.cache.close(text.open);
        }
        // No state has leaked, and no page: one text can have them all.
        let pages = sizes.pools.iter().map(|size| size.pages).filter(|&pages| pages > 0).min().unwrap_or(1);
        let mut text = memory.open(Scope::Common, &[], 0).unwrap();
        assert!((1..sizes.states.pages).all(|_| memory.open(Scope::Common, &[], 0).is_some()));
        assert!(memory.append(&mut text, &numbered(0..(pages * PAGE_TOKENS) as u32), 0));
        swapped_in += memory.swapped_in[watched.clone()].iter().sum::<usize>();
        copied += memory.copied[watched.clone()].iter().sum::<usize>();
    }
    assert!(
        reused > 10_000 && refused > 100 && swapped_in > 50 && copied > 50,
        "{reused} {refused} {swapped_in} {copied}"
    );
}

#[test]
fn a_stranger_reuses_whole_pages_or_whole_texts_and_the_owner_every_token() {
    let found = |tokens: Vec<Token>, scope, trusted| {
        let mut memory = Memory::new([pool(8, 0, None), PoolSize::default()]);
        memory.request(Scope::Common, &numbered(0..150), 0);
        memory.request(scope, &tokens, trusted)
    };
    let parting = |common| numbered((0..common).chain([999]));
    assert_eq!([63, 64, 149, 150].map(|common| found(parting(common), Scope::Common, 0)), [0, 64, 128, 150]);
    assert_eq!(found(numbered(0..149), Scope::Common, 0), 128);
    assert_eq!([140, 149].map(|trusted| found(parting(149), Scope::Common, trusted)), [140, 149]);
    assert_eq!(found(numbered(0..150), Scope::salted("a"), 150), 0);
    let sketched = (0..150).map(|id| Token { id, is_sketched: id >= 100 }).collect();
    assert_eq!(found(sketched, Scope::Common, 150), 100);
}

#[test]
fn a_displaced_text_comes_back_from_the_swap_space_or_keeps_its_start() {
    let (long, short) = (numbered(0..250), numbered(1000..1100));
    for (swap_slots, expected) in [(8, 250), (0, 128)] {
        let mut memory = Memory::new([pool(4, swap_slots, None), PoolSize::default()]);
        memory.request(Scope::Common, &long, 0);
        memory.request(Scope::Common, &short, 0);
        assert_eq!(memory.request(Scope::Common, &long, 0), expected);
    }
}

#[test]
fn texts_outlast_a_change_of_pages_as_far_as_the_swap_space_holds_them() {
    let (older, newer) = (numbered(0..100), numbered(1000..1100));
    for (swap_slots, expected) in [(8, [100, 100]), (2, [100, 0]), (0, [0, 0])] {
        let mut memory = Memory::new([pool(4, 8, None), PoolSize::default()]);
        memory.request(Scope::Common, &older, 0);
        memory.request(Scope::Common, &newer, 0);
        memory.resize(stateless([pool(9, swap_slots, None), PoolSize::default()]));
        assert_eq!([&newer, &older].map(|text| memory.request(Scope::Common, text, 0)), expected);
        memory.request(Scope::Common, &numbered(2000..2000 + 9 * PAGE_TOKENS as u32), 0);
    }
}

#[test]
fn a_text_far_longer_than_its_pool_fits_behind_a_window() {
    let (mut memory, tokens) = (Memory::new([PoolSize::default(), pool(4, 0, Some(100))]), numbered(0..5000));
    memory.request(Scope::Common, &tokens, 0);
    assert_eq!(memory.request(Scope::Common, &tokens, 0), 5000);
    assert_eq!(memory.request(Scope::Common, &tokens[..2048], 0), 0);
}

#[test]
fn a_text_that_is_repeated_takes_no_more_pages() {
    let (mut memory, kept) = (Memory::new([pool(8, 0, None), PoolSize::default()]), numbered(0..150));
    memory.request(Scope::Common, &kept, 0);
    for _ in 0..20 {
        // The prompt is found, and the same reply is written again.
        let mut text = memory.open(Scope::Common, &numbered(500..503), 0).unwrap();
        let rest = numbered(500 + text.tokens.len() as u32..600);
        assert!(memory.append(&mut text, &rest, rest.len()));
        memory.cache.close(text.open);
    }
    assert_eq!(memory.request(Scope::Common, &kept, 0), 150);
}

#[test]
fn a_right_guess_stays_cached_no_longer_than_a_wrong_one() {
    let guess = |last| numbered((0..10).chain([last]));
    let [right, wrong] = [10, 77].map(|last| {
        let mut memory = Memory::new([pool(4, 0, None), PoolSize::default()]);
        memory.request(Scope::Common, &guess(last), 0);
        memory.request(Scope::Common, &numbered(300..330), 0);
        memory.request(Scope::Common, &numbered(0..40), 0);
        memory.request(Scope::Common, &numbered(1000..1128), 0);
        memory.request(Scope::Common, &[guess(last), numbered([999])].concat(), 0)
    });
    assert_eq!(right, wrong);
}
