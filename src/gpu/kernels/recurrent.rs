//! What the kernels of the delta rule and of Mamba-2 share.

use super::{FloatRows, Kernels};
use crate::gpu::{Binding, Call};
use crate::model::{Mixer, RecurrentVectors};

/// The threads that share a line of a state. Few subgroups are narrower, so they seldom need a barrier.
pub(super) const TEAM: usize = 8;

/// One layer's recurrent mixer.
pub(crate) struct Recurrent {
    pub mixer: Mixer,
    pub vectors: RecurrentVectors<Binding>,
    /// The epsilon of the RMS norm over the output.
    pub epsilon: f32,
    pub projected: FloatRows,
    /// Scratch, of [`convolved_width`].
    pub convolved: FloatRows,
    pub states: Binding,
    /// `[token][output_width]`, with nothing between the rows.
    pub out: Binding,
}

/// The floats of each token's convolved row, as `lib/delta_net.wgsl` or `lib/mamba.wgsl` lays them out.
pub(crate) fn convolved_width(mixer: Mixer) -> usize {
    match mixer {
        Mixer::DeltaNet(spec) => super::delta_net::convolved_width(spec),
        Mixer::Mamba(spec) => spec.channels() + 4 * spec.heads,
        _ => unreachable!("no other mixer is recurrent"),
    }
}

impl Recurrent {
    pub(super) fn bind(&self, call: Call) -> Call {
        call.bind("projected", &self.projected.rows)
            .param("projected_pitch", self.projected.pitch)
            .bind("convolved", &self.convolved.rows)
            .param("convolved_pitch", self.convolved.pitch)
            .bind("states", &self.states)
            .bind("out", &self.out)
            .bind("convolution", &self.vectors.convolution)
            .bind("decay", &self.vectors.decay)
            .bind("norm_weights", &self.vectors.norm)
            .float_param("epsilon", self.epsilon)
    }
}

impl Kernels<'_> {
    /// Advances each segment's state over its rows, and writes their gated outputs. The last call only makes those.
    pub(crate) fn recurrent(&self, layer: &Recurrent) -> Vec<Call> {
        match layer.mixer {
            Mixer::DeltaNet(spec) => self.delta_net(spec, layer),
            Mixer::Mamba(spec) => self.mamba(spec, layer),
            _ => unreachable!("no other mixer is recurrent"),
        }
    }
}
