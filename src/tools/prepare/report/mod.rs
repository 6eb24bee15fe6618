//! What `prepare` found, for the terminal and as charts.

mod chart;
mod page;

use serde::Serialize;

pub(crate) use crate::plan::CurvePoint;

/// Shares are from 0 to 1, and KL divergences are in nats.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Report {
    /// As the user named it.
    pub model: String,
    /// Of calibration text.
    pub tokens: usize,
    pub layers: Vec<LayerReport>,
    /// Empty unless the model has sketches.
    pub curves: Vec<Curve>,
}

/// A figure that was not measured is `None`, and is not shown.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct LayerReport {
    /// The share of the heat that the hottest fifth of the neurons hold.
    pub skew: f64,
    /// The share of the neurons that a token does not need.
    pub sparsity: f64,
    /// Of a classifier.
    pub rank: Option<usize>,
    /// The share of the neurons that the selector runs.
    pub picked: Option<f64>,
    /// The share of the needed neurons that it runs.
    pub recall: Option<f64>,
    /// The share of the squared activations that they hold.
    pub energy_kept: Option<f64>,
    /// From an exact run, when this layer alone skips.
    pub kl: Option<f64>,
}

/// KL against `--fetch`, at one hot ratio.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Curve {
    pub hot_ratio: f64,
    /// By rising `fetch`.
    pub points: Vec<CurvePoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Share,
    Count,
    Nats,
}

impl Unit {
    pub(crate) fn show(self, value: f64) -> String {
        match self {
            // Near the whole, it is what is missing that matters.
            Self::Share if (0.99..1.0).contains(&value) => format!("{:.2}%", 100.0 * value),
            Self::Share => format!("{:.1}%", 100.0 * value),
            Self::Count => format!("{value:.0}"),
            Self::Nats => format!("{value:.4}"),
        }
    }
}

/// One figure for each layer.
pub(crate) struct Column {
    pub name: &'static str,
    pub meaning: &'static str,
    pub unit: Unit,
    pub values: Vec<Option<f64>>,
}

impl Column {
    pub(crate) fn cell(&self, layer: usize) -> String {
        self.values[layer].map_or_else(|| "-".into(), |value| self.unit.show(value))
    }

    pub(crate) fn mean(&self) -> f64 {
        self.values.iter().flatten().sum::<f64>() / self.values.iter().flatten().count() as f64
    }
}

impl Report {
    /// The figures that were measured in any layer.
    pub(crate) fn columns(&self) -> Vec<Column> {
        let column = |name, meaning, unit, read: fn(&LayerReport) -> Option<f64>| {
            let values = self.layers.iter().map(|layer| read(layer).filter(|value| value.is_finite())).collect();
            Column { name, meaning, unit, values }
        };
        let all = [
            column("skew", "The hottest fifth of the neurons' share of the heat", Unit::Share, |it| Some(it.skew)),
            column("sparsity", "Neurons that a token does not need", Unit::Share, |it| Some(it.sparsity)),
            column("rank", "The size of the classifier", Unit::Count, |it| it.rank.map(|rank| rank as f64)),
            column("picked", "Neurons that the selector runs", Unit::Share, |it| it.picked),
            column("recall", "Needed neurons that the selector runs", Unit::Share, |it| it.recall),
            column("energy kept", "Their share of the squared activations", Unit::Share, |it| it.energy_kept),
            column("KL", "Divergence from an exact run if this layer alone skips, in nats", Unit::Nats, |it| it.kl),
        ];
        all.into_iter().filter(|column| column.values.iter().any(Option::is_some)).collect()
    }
}
