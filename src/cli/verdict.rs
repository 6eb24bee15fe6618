//! What a prepared file gains on this machine, and at what cost.

use std::path::Path;

use serde::Serialize;

use super::loading::LoadFlags;
use crate::Result;
use crate::engine::Engine;
use crate::format::locate::Location;
use crate::model::Weights;
use crate::plan::{DEFAULT_CONTEXT, Summary};

/// A gain below this is within the error of a plan's estimate.
const LEAST_GAIN: f64 = 1.05;

/// The plans' estimates, under the same flags and the default context.
#[derive(Serialize)]
pub(super) struct Verdict {
    /// Each speed is `None` if that file would not fit, or would be read from disk.
    original_tokens_per_second: Option<f64>,
    prepared_tokens_per_second: Option<f64>,
    /// What the default skipping adds, if the file has sketches and they are used.
    expected_kl: Option<f64>,
    /// Whether a run would skip neurons by default.
    skips: bool,
}

impl Verdict {
    pub(super) fn of(original: &Location, prepared: &Path, load: &LoadFlags) -> Self {
        let plan = |location: &Location| -> Result<Summary> {
            let weights = Weights::open(location, load.quant)?;
            Engine::plan(&weights, &load.options(DEFAULT_CONTEXT.min(weights.config.max_context)))
        };
        let [original, prepared] = [original, &Location::Gguf(prepared.into())].map(|location| plan(location).ok());
        Self {
            original_tokens_per_second: original.and_then(|plan| plan.expected_tokens_per_second),
            prepared_tokens_per_second: prepared.as_ref().and_then(|plan| plan.expected_tokens_per_second),
            expected_kl: prepared.as_ref().and_then(|plan| plan.expected_kl),
            skips: prepared.is_some_and(|plan| plan.selector != "all"),
        }
    }

    pub(super) fn in_words(&self) -> String {
        let cost = match self.expected_kl {
            Some(kl) => format!("Skipping neurons adds a KL divergence of about {kl:.3}."),
            None if self.skips => {
                "Its predictors may miss neurons: `emberline eval kl` measures what that costs.".into()
            }
            None => "It skips no neuron here by default.".into(),
        };
        let gain = match (self.original_tokens_per_second, self.prepared_tokens_per_second) {
            (Some(before), Some(after)) if after >= LEAST_GAIN * before => format!(
                "On this machine it should decode {:.1} times as fast: about {after:.1} tokens/s against {before:.1}.",
                after / before
            ),
            (Some(before), Some(after)) => format!(
                "On this machine it should be {}, at about {after:.1} tokens/s against {before:.1}. \
                 It gains where less of the model fits in VRAM.",
                if before >= LEAST_GAIN * after { "slower" } else { "no faster" }
            ),
            _ => "Its speed cannot be compared, since one of the two files does not fit in memory here.".into(),
        };
        format!("{gain} {cost}")
    }
}

#[test]
fn a_verdict_names_the_gain_and_its_cost() {
    let verdict = |after, expected_kl: Option<f64>| {
        let (original_tokens_per_second, skips) = (Some(4.0), expected_kl.is_some());
        Verdict { original_tokens_per_second, prepared_tokens_per_second: after, expected_kl, skips }.in_words()
    };
    let faster = verdict(Some(6.0), Some(0.04));
    assert!(faster.contains("1.5 times as fast") && faster.contains("0.040"), "{faster}");
    assert!(verdict(Some(3.0), None).contains("slower"));
    assert!(verdict(Some(4.1), None).contains("no faster") && verdict(None, None).contains("cannot be compared"));
}
