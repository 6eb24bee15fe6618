//! What decoding ran and read lately, for an application to show.

use crate::plan::Lane;
use crate::runner::{LayerTraffic, Traffic};

/// Means over some decoded tokens. [`Model::activity`](crate::Model::activity) makes one.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// How many tokens the means are over. With none, they hold only what every token runs and reads.
    pub tokens: u64,
    /// Each feed-forward layer, from the first.
    pub layers: Vec<LayerActivity>,
    /// The name of each route that cold weights can take, such as `"staged"`, `"direct"` and `"cpu"`, with the bytes
    /// that a token read by it.
    pub lane_bytes_per_token: Vec<(&'static str, f64)>,
}

/// The neurons of one layer. Hot ones lie in VRAM, and cold ones outside it.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct LayerActivity {
    /// How many are hot.
    pub hot: usize,
    /// How many are cold.
    pub cold: usize,
    /// How many of the hot ones a token ran.
    pub hot_ran: f64,
    /// How many of the cold ones a token ran.
    pub cold_ran: f64,
}

impl Activity {
    pub(super) fn new(traffic: Traffic) -> Self {
        let layer = |&LayerTraffic { neurons: [hot, cold], ran_per_token: [hot_ran, cold_ran] }| LayerActivity {
            hot,
            cold,
            hot_ran,
            cold_ran,
        };
        Self {
            tokens: traffic.tokens,
            layers: traffic.layers.iter().map(layer).collect(),
            lane_bytes_per_token: Lane::ALL.map(Lane::name).into_iter().zip(traffic.lane_bytes_per_token).collect(),
        }
    }
}
