//! Records how a layer's input and selection reach the host's lanes, and how the CPU lane's sums come back.

use super::batching::most_gemv_rows;
use super::buffers::selection_words;
use super::graph::Stage;
use super::recorder::Recorder;
use crate::gpu::kernels::Mask;
use crate::gpu::{Amount, Binding, Command};
use crate::plan::{BufferId, Lane, PITCH, Workspace, WorkspaceShape};

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { weights, layout, segments, .. }: &WorkspaceShape) {
    let hidden_size = weights.config.hidden_size;
    for layer in layout.layers.iter().filter(|layer| layer.uses(Lane::Cpu) || layer.uses(Lane::Staged)) {
        let words = hidden_size.next_multiple_of(PITCH) + selection_words(layer.spec.ffn);
        workspace.need(BufferId::LaneReadBack, 4 * segments * words);
        workspace.need(BufferId::CpuSum, 4 * segments * hidden_size);
        workspace.need(BufferId::CpuSumUpload, 4 * segments * hidden_size);
    }
}

/// Where the masks start in the lanes' read-back buffer. Before them are the inputs of the most `tokens` that it holds.
pub(super) fn masks_start(tokens: usize, hidden_size: usize) -> usize {
    4 * tokens * hidden_size.next_multiple_of(PITCH)
}

impl Recorder<'_> {
    /// With an exchange, the host gets the input as soon as there is one.
    pub(super) fn post_input(&mut self) {
        if let Some(exchange) = &self.buffers.exchange {
            self.graph.push(self.kernels.post_input(&self.stream(), exchange).beside_next());
        }
    }

    /// Gives the host the bits that say what runs, if there are any, and the layer's input if it still lacks that.
    pub(super) fn post_to_host(&mut self, mask: Option<&Mask>) {
        if let Some(exchange) = &self.buffers.exchange {
            if let Some(mask) = mask {
                self.graph.push(self.kernels.post_mask(mask, exchange).beside_next());
            }
            // The host must not wait for weights to cross the bus.
            self.graph.fence();
            return;
        }
        let (width, read_back) = (self.config.hidden_size, self.buffers.get(BufferId::LaneReadBack));
        let amount = Amount::PerToken(4 * width.next_multiple_of(PITCH));
        self.graph.push(Command::Copy { from: self.stream().values, to: read_back.clone(), amount });
        if let Some(mask) = mask {
            let start = masks_start(most_gemv_rows(&self.plan.layout, self.plan.pace.segments), width);
            let to = read_back.slice(start, self.rows() * mask.pitch / 8);
            self.graph.push(Command::Copy { from: mask.bits.clone(), to, amount: Amount::PerToken(mask.pitch / 8) });
        }
        self.graph.hand_over(BufferId::LaneReadBack);
    }

    /// Has the CPU lane run its experts, or its part of some `units`. Returns where the GPU then finds the sums.
    pub(super) fn run_on_cpu(&mut self, layer: usize, units: Vec<usize>) -> Binding {
        self.graph.on_host(Stage::CpuLane { layer, units });
        if let Some(exchange) = &self.buffers.exchange {
            return exchange.sums();
        }
        let row_bytes = 4 * self.config.hidden_size;
        let (from, to) = (self.buffers.get(BufferId::CpuSumUpload), self.per_token(BufferId::CpuSum, row_bytes));
        self.graph.push(Command::Copy { from, to: to.clone(), amount: Amount::PerToken(row_bytes) });
        self.graph.uses(BufferId::CpuSumUpload);
        to
    }
}
