//! Mamba-2, whose rows run one after another.

use super::recurrent::TEAM;
use super::{Kernels, Recurrent};
use crate::gpu::Call;
use crate::gpu::extent::Height;
use crate::model::MambaSpec;

const THREADS: usize = 64;

impl Kernels<'_> {
    pub(super) fn mamba(&self, spec: MambaSpec, layer: &Recurrent) -> Vec<Call> {
        let call = |kernel, label| {
            layer
                .bind(self.call(kernel, THREADS))
                .labelled(label)
                .number("HEADS", spec.heads)
                .number("HEAD_SIZE", spec.head_size)
                .number("GROUP_COUNT", spec.groups)
                .number("STATE_SIZE", spec.state_size)
                .number("TAPS", spec.taps)
                .number("CHANNELS", spec.channels())
                .number("MATRIX_FLOATS", spec.matrix_floats())
        };
        let scan =
            call("mamba_scan", "mamba scan").number("TEAM", TEAM).number("STEPS", spec.state_size.div_ceil(4 * TEAM));
        vec![
            call("mamba_convolve", "convolution").grid(spec.channels().div_ceil(4 * THREADS), Height::PerTokens(1)),
            scan.grid(spec.inner_width() * TEAM / THREADS, Height::PerSegments(1)),
            call("mamba_gate", "mamba gate").grid(spec.groups, Height::PerTokens(1)),
        ]
    }
}
