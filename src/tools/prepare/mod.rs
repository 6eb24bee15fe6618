//! Profiles a model's neurons, fits its predictors, and writes a prepared file.

mod calibration;
pub(crate) mod report;
