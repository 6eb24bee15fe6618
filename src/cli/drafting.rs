//! The flags that say what guesses ahead.

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser, TypedValueParser};

use super::bars::Bars;
use crate::engine::DraftRequest;
use crate::model::Quantisation;
use crate::plan::MAX_TREE_ROWS;
use crate::{Cancel, Draft};

#[derive(Args, Default)]
#[command(next_help_heading = "Guessing ahead")]
pub(super) struct DraftFlags {
    /// What guesses the next tokens, so that one pass can verify several: auto, none, lookup, mtp, or a small MODEL with the
    /// same vocabulary; -md is the same
    #[arg(long, alias = "model-draft", value_name = "SOURCE", default_value = "auto")]
    #[arg(value_parser = NonEmptyStringValueParser::new().try_map(|text| text.parse::<Draft>()))]
    draft: Draft,

    /// The rows of a verifying pass, with the last known token [default: chosen from their cost and from recent guesses]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..=MAX_TREE_ROWS as u64))]
    draft_rows: Option<usize>,
}

impl DraftFlags {
    pub(super) fn request(&self, quantisation: Quantisation, bars: &Bars) -> DraftRequest {
        let (draft, rows) = (self.draft.clone(), self.draft_rows);
        DraftRequest { draft, rows, quantisation, on_progress: bars.on_progress(), cancel: Cancel::new() }
    }
}
