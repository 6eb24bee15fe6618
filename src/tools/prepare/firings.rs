//! Which neurons matter to which tokens.

use rayon::prelude::*;

use crate::model::Activation;

/// Where no neuron is ever quite off, this share of a token's neurons count as firing: those that add the most.
const IMPORTANT_SHARE: f64 = 0.3;
/// The tokens in a word.
pub(super) const WORD: usize = u64::BITS as usize;

/// `[token / WORD][neuron]`: a bit for each token that the neuron fired for.
pub(super) struct Firings {
    pub words: Vec<Vec<u64>>,
    pub tokens: usize,
}

impl Firings {
    /// `activations` are `[token][neuron]`, and `norms` the lengths of the neurons' rows of `down`.
    pub(super) fn new(activation: Activation, activations: &[f32], norms: &[f32]) -> Self {
        let neurons = norms.len();
        let words = activations.par_chunks(WORD * neurons).map(|tokens| {
            let (mut words, mut sizes, mut sorted) = (vec![0; neurons], Vec::new(), Vec::new());
            for (bit, token) in tokens.chunks(neurons).enumerate() {
                sizes.clear();
                // The bits of a size rise with it.
                sizes.extend(token.iter().zip(norms).map(|(value, norm)| (value * norm).abs().to_bits()));
                let mut least = 1;
                if !activation.is_relu() {
                    sorted.clone_from(&sizes);
                    let skipped = neurons - (neurons as f64 * IMPORTANT_SHARE).ceil() as usize;
                    least = least.max(*sorted.select_nth_unstable(skipped).1);
                }
                words.iter_mut().zip(&sizes).for_each(|(word, size)| *word |= u64::from(*size >= least) << bit);
            }
            words
        });
        Self { words: words.collect(), tokens: activations.len() / neurons }
    }

    /// The tokens that each neuron fired for.
    pub(super) fn counts(&self) -> Vec<u32> {
        Self::count(&self.words, self.words[0].len())
    }

    /// As `counts`, over some of the words.
    pub(super) fn count(words: &[Vec<u64>], neurons: usize) -> Vec<u32> {
        let mut counts = vec![0; neurons];
        for words in words {
            counts.iter_mut().zip(words).for_each(|(count, word)| *count += word.count_ones());
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relu_counts_what_is_not_zero_and_swiglu_what_adds_the_most() {
        let token = [0.0, -9.0, 8.0, 7.0, 0.1, 0.0, 1.0, 1.0, 1.0, 1.0];
        let norms = [1.0, 1.0, 1.0, 0.1, 100.0, 1.0, 1.0, 1.0, 1.0, 1.0];
        let counts = |activation| Firings::new(activation, &token.repeat(70), &norms).counts();
        assert_eq!(counts(Activation::Relu), [0, 70, 70, 70, 70, 0, 70, 70, 70, 70]);
        assert_eq!(counts(Activation::Silu), [0, 70, 70, 0, 70, 0, 0, 0, 0, 0]);
    }
}
