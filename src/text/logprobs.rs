//! How likely the model found a token, before any sampling setting.

/// Tokens with the natural logarithms of their probabilities.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was written.
    pub chosen: (u32, f32),
    /// The likeliest tokens, from the most likely down.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(crate) fn new(logits: &[f32], chosen: u32, top: usize) -> Self {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let logprob = |token: u32| (token, logits[token as usize] - best - total.ln() as f32);
        let likeliest_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
        if top < tokens.len() {
            tokens.select_nth_unstable_by(top, likeliest_first);
            tokens.truncate(top);
        }
        tokens.sort_unstable_by(likeliest_first);
        Self { chosen: logprob(chosen), top: tokens.iter().copied().map(logprob).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_the_logarithms_of_the_softmax() {
        let found = Logprobs::new(&[0.1f32, 0.6, 0.3].map(|share| share.ln() + 90.0), 0, 2);
        let found = [&[found.chosen][..], &found.top].concat();
        let percents: Vec<_> = found.iter().map(|(token, logprob)| (*token, (logprob.exp() * 100.0).round())).collect();
        assert_eq!(percents, [(0, 10.0), (1, 60.0), (2, 30.0)]);
    }
}
