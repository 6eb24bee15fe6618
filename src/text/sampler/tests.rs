use rand::RngExt;

use super::*;
use crate::text::testing::assert_refused;

/// Draws from the whole distribution.
fn uncut() -> Sampling {
    Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: Some(1), ..Sampling::default() }
}

fn draws(settings: &Sampling, logits: &[f32], banned: &[u32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(settings, logits.len()).unwrap();
    (0..count).map(|_| sampler.sample(logits, banned).unwrap()).collect()
}

fn random_logits(seed: u64, count: usize, spread: f32) -> Vec<f32> {
    let mut random = Pcg32::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-spread..spread)).collect()
}

/// `expected` is in any unit. Each count must be within five standard deviations, so a 0 must be exact.
#[track_caller]
fn assert_shares(settings: Sampling, banned: &[u32], expected: [f64; 4]) {
    const DRAWS: usize = 20_000;
    let tokens = draws(&settings, &[0.1f32, 0.4, 0.2, 0.3].map(f32::ln), banned, DRAWS);
    for (weight, token) in expected.iter().zip(0..) {
        let share = weight / expected.iter().sum::<f64>();
        let (count, mean) = (tokens.iter().filter(|&&drawn| drawn == token).count() as f64, share * DRAWS as f64);
        assert!((count - mean).abs() <= 5.0 * (mean * (1.0 - share)).sqrt(), "token {token}: {count}, not {mean}");
    }
}

#[test]
fn greedy_takes_the_first_of_the_likeliest() {
    let mut logits = random_logits(0, 1000, 5.0);
    (logits[999], logits[500]) = (6.0, 6.0);
    assert_eq!(draws(&Sampling::greedy(), &logits, &[], 2), [500, 500]);
    assert_eq!(draws(&Sampling::greedy(), &logits, &[500], 1), [999]);
}

#[test]
fn draws_follow_the_probabilities_at_each_temperature() {
    assert_shares(uncut(), &[], [1.0, 4.0, 2.0, 3.0]);
    assert_shares(Sampling { temperature: 0.5, ..uncut() }, &[], [1.0, 16.0, 4.0, 9.0]);
    assert_shares(Sampling { temperature: 1e-40, ..uncut() }, &[], [0.0, 1.0, 0.0, 0.0]);
    assert_shares(Sampling { temperature: f32::MAX, ..uncut() }, &[], [1.0; 4]);
}

#[test]
fn each_cut_keeps_its_own_tokens() {
    assert_shares(Sampling { top_k: 2, ..uncut() }, &[], [0.0, 4.0, 0.0, 3.0]);
    assert_shares(Sampling { top_k: usize::MAX, ..uncut() }, &[], [1.0, 4.0, 2.0, 3.0]);
    assert_shares(Sampling { top_p: 0.75, ..uncut() }, &[], [0.0, 4.0, 2.0, 3.0]);
    assert_shares(Sampling { top_p: 0.0, ..uncut() }, &[], [0.0, 1.0, 0.0, 0.0]);
    assert_shares(Sampling { min_p: 0.6, ..uncut() }, &[], [0.0, 4.0, 0.0, 3.0]);
    assert_shares(Sampling { min_p: 1.0, ..uncut() }, &[], [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn cuts_come_in_llama_cpps_order() {
    // After top-k the best two hold 7/9, which is enough.
    assert_shares(Sampling { top_k: 3, top_p: 0.75, ..uncut() }, &[], [0.0, 4.0, 0.0, 3.0]);
    // Had min-p come first, the best would hold 4/7 and be left alone.
    assert_shares(Sampling { top_p: 0.5, min_p: 0.6, ..uncut() }, &[], [0.0, 4.0, 0.0, 3.0]);
    // Had the temperature come first, the best two would hold 25/30.
    assert_shares(Sampling { top_p: 0.75, temperature: 0.5, ..uncut() }, &[], [0.0, 16.0, 4.0, 9.0]);
}

/// The tokens that survive the cuts, by a full sort in f64.
fn survivors(settings: &Sampling, logits: &[f32]) -> Vec<u32> {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
    if settings.top_k > 0 {
        tokens.truncate(settings.top_k);
    }
    let weight = |token: &u32| f64::from(logits[*token as usize]).exp();
    let least = weight(&tokens[0]) * f64::from(settings.min_p);
    let mut wanted = tokens.iter().map(weight).sum::<f64>() * f64::from(settings.top_p);
    tokens.retain(|token| {
        let kept = (wanted > 0.0 || settings.top_p == 1.0) && weight(token) >= least;
        wanted -= weight(token);
        kept
    });
    tokens.sort();
    tokens
}

#[test]
fn the_cuts_keep_what_a_full_sort_keeps() {
    let mut rising = random_logits(1, 1001, 4.0);
    rising.sort_by(f32::total_cmp);
    let tied = random_logits(2, 1001, 4.0).iter().map(|logit| logit.round()).collect();
    for logits in [random_logits(3, 1001, 0.5), random_logits(4, 1001, 12.0), rising, tied] {
        for top_k in [0, 1, 7, 40, 600, 1001] {
            for (top_p, min_p) in [(1.0, 0.0), (0.93, 0.0), (0.31, 0.0), (1.0, 0.05), (0.93, 0.4)] {
                let settings = Sampling { top_k, top_p, min_p, ..uncut() };
                let mut sampler = Sampler::new(&settings, logits.len()).unwrap();
                sampler.sample(&logits, &[]).unwrap();
                let mut kept: Vec<u32> = sampler.candidates.iter().map(|candidate| candidate.token).collect();
                kept.sort();
                assert_eq!(kept, survivors(&settings, &logits), "{settings:?}");
            }
        }
    }
}

#[test]
fn penalties_are_llama_cpps() {
    let settings = Sampling { repeat_penalty: 2.0, presence_penalty: 0.5, frequency_penalty: 0.25, ..uncut() };
    let mut sampler = Sampler::new(&settings, 4).unwrap();
    [3, 0, 0, 1].into_iter().chain([99; PENALTY_WINDOW - 3]).for_each(|token| sampler.observe(token));
    sampler.sample(&[8.0, -1.0, 2.0, 3.0], &[]).unwrap();
    // Token 3 has left the window.
    assert_eq!(sampler.logits, [8.0 / 2.0 - 0.5 - 2.0 * 0.25, -2.0 - 0.5 - 0.25, 2.0, 3.0]);
}

#[test]
fn penalties_apply_to_greedy_choices() {
    let mut sampler = Sampler::new(&Sampling { repeat_penalty: 2.0, ..Sampling::greedy() }, 2).unwrap();
    sampler.observe(0);
    assert_eq!(sampler.sample(&[3.0, 2.0], &[]).unwrap(), 1);
}

#[test]
fn extreme_logits_and_penalties_still_give_the_likeliest() {
    let settings = Sampling { repeat_penalty: 1e-38, frequency_penalty: -f32::MAX, ..uncut() };
    let mut sampler = Sampler::new(&settings, 3).unwrap();
    [1, 1].into_iter().for_each(|token| sampler.observe(token));
    assert_eq!(sampler.sample(&[f32::MIN, 100.0, 0.0], &[]).unwrap(), 1);
}

#[test]
fn a_seed_repeats_and_no_seed_does_not() {
    let run = |seed| draws(&Sampling { seed, ..Sampling::default() }, &random_logits(0, 500, 3.0), &[], 64);
    assert_eq!(run(Some(7)), run(Some(7)));
    assert_ne!(run(Some(7)), run(Some(8)));
    assert_ne!(run(None), run(None));
}

#[test]
fn a_banned_token_is_never_drawn_and_takes_no_place() {
    assert_shares(uncut(), &[1, 99], [1.0, 0.0, 2.0, 3.0]);
    assert_shares(Sampling { top_k: 2, ..uncut() }, &[1], [0.0, 0.0, 2.0, 3.0]);
    assert_shares(Sampling { temperature: f32::MAX, ..uncut() }, &[1], [1.0, 0.0, 1.0, 1.0]);
    for settings in [uncut(), Sampling::default(), Sampling::greedy()] {
        assert_refused(Sampler::new(&settings, 2).unwrap().sample(&[1.0, 2.0], &[0, 1]), "every token is banned");
    }
}

#[test]
fn bad_settings_are_named() {
    for (settings, reason) in [
        (Sampling { temperature: -1.0, ..uncut() }, "temperature is -1"),
        (Sampling { temperature: f32::INFINITY, ..uncut() }, "temperature is inf"),
        (Sampling { top_p: 1.5, ..uncut() }, "top-p is 1.5"),
        (Sampling { min_p: -0.1, ..uncut() }, "min-p is -0.1"),
        (Sampling { repeat_penalty: 0.0, ..uncut() }, "repeat penalty is 0"),
        (Sampling { presence_penalty: f32::NAN, ..uncut() }, "presence penalty is NaN"),
        (Sampling { frequency_penalty: f32::NAN, ..uncut() }, "frequency penalty is NaN"),
    ] {
        assert_refused(Sampler::new(&settings, 4), reason);
    }
}

#[test]
fn bad_logits_are_errors() {
    let mut sampler = Sampler::new(&Sampling::greedy(), 2).unwrap();
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(matches!(sampler.sample(&[1.0, bad], &[]), Err(Error::NotFinite)));
    }
    assert_refused(sampler.sample(&[1.0], &[]), "1 logits");
}

#[test]
fn no_buffer_grows_while_sampling() {
    let room = |s: &Sampler| [s.recent.capacity(), s.logits.capacity(), s.candidates.capacity(), s.weights.capacity()];
    let logits = random_logits(0, 3001, 2.0);
    for settings in [uncut(), Sampling::default(), Sampling { top_k: 2000, top_p: 0.9, ..uncut() }] {
        let mut sampler = Sampler::new(&settings, logits.len()).unwrap();
        let before = room(&sampler);
        for _ in 0..2 * PENALTY_WINDOW {
            let token = sampler.sample(&logits, &[]).unwrap();
            sampler.observe(token);
        }
        assert_eq!(room(&sampler), before);
    }
}

#[test]
fn exp_is_close_to_the_standard_librarys() {
    for x in (0..=8000).map(|step| step as f32 / -100.0) {
        assert!((exp(x) / x.exp() - 1.0).abs() < 1e-5, "{x}");
    }
    assert_eq!([0.0, -100.0, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0]);
}
