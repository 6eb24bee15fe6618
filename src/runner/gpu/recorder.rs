//! What every block uses to declare its buffers and to record its commands.

use super::buffers::Buffers;
use super::graph::Graph;
use super::tap::{Tap, Tapped};
use crate::gpu::kernels::{Bias, Epilogue, FloatRows, GpuRows, Input, Kernels, Mask, Transform};
use crate::gpu::{Amount, Binding, Command};
use crate::lanes::Store;
use crate::model::{Config, NormSpec};
use crate::plan::{
    BufferId, CachePart, Capture, GEMV_TOKENS, InputSlot, Loan, PITCH, Place, Plan, Vector, WeightMatrix, Workspace,
};

/// Gathers the sizes of the buffers that have a row for each of a `chunk` of tokens.
pub(super) struct Needs {
    pub workspace: Workspace,
    pub hidden_size: usize,
    pub chunk: usize,
    /// The most sequences in a pass, and so the most tokens of a GEMV.
    pub segments: usize,
}

impl Needs {
    pub(super) fn floats(&mut self, buffer: BufferId, columns: usize) {
        self.workspace.need(buffer, 4 * self.chunk * columns);
    }

    /// Room for [`Recorder::hidden`].
    pub(super) fn hidden(&mut self, columns: usize) {
        self.floats(BufferId::Hidden, columns.next_multiple_of(PITCH));
    }

    /// Room for the input of a product, with so many `rows` of `columns` for each token.
    pub(super) fn input(&mut self, slot: InputSlot, rows: usize, columns: usize) {
        let values = rows * columns.next_multiple_of(PITCH);
        self.floats(BufferId::Values(slot), values);
        self.workspace.need(BufferId::Scales(slot), 4 * self.chunk * rows);
        self.gemv_input(slot, values);
    }

    /// Room for an input that only GEMVs read, with so many `columns` for each token.
    pub(super) fn gemv_input(&mut self, slot: InputSlot, columns: usize) {
        // A GEMV reads a power of two of tokens, whether or not the batch has so many.
        let gemv_values = self.segments.next_power_of_two() * columns.next_multiple_of(PITCH);
        self.workspace.need(BufferId::Values(slot), 4 * gemv_values);
        self.workspace.need(BufferId::Planes(slot), 4 * gemv_values);
        self.workspace.need(BufferId::Quants(slot), gemv_values);
        self.workspace.need(BufferId::Scales(slot), gemv_values / 4);
    }
}

pub(super) struct Recorder<'a> {
    pub config: &'a Config,
    pub plan: &'a Plan,
    pub store: &'a Store,
    pub buffers: &'a Buffers,
    pub kernels: Kernels<'a>,
    /// What the program borrows from the cache of experts. A block may narrow its kernels' tokens, but never these.
    pub loans: &'a [Loan],
    pub capture: Option<Capture>,
    pub graph: Graph,
    /// The partial sums that the lanes of the layer in hand have added to.
    pub partials: Vec<Binding>,
    pub tap: Option<&'a Tap>,
}

impl Recorder<'_> {
    /// The most rows in a pass of this program.
    pub(super) fn rows(&self) -> usize {
        self.kernels.tokens.most().min(self.plan.pace.chunk)
    }

    /// A buffer with `bytes` for each token. Shaders run without bounds checks, so this checks that it was declared so.
    pub(super) fn per_token(&self, buffer: BufferId, bytes: usize) -> Binding {
        let loan = self.loans.iter().find(|loan| loan.buffer == buffer);
        let binding = loan.and_then(|loan| self.store.binding(loan.place)).unwrap_or_else(|| self.buffers.get(buffer));
        assert!(self.rows() * bytes <= binding.bytes, "{buffer:?} has no room for {bytes} bytes a token");
        binding
    }

    pub(super) fn float_rows(&self, buffer: BufferId, columns: usize) -> FloatRows {
        FloatRows { rows: self.per_token(buffer, 4 * columns), columns, pitch: columns }
    }

    pub(super) fn residual(&self) -> FloatRows {
        self.float_rows(BufferId::Residual, self.config.hidden_size)
    }

    pub(super) fn hidden(&self, columns: usize) -> FloatRows {
        FloatRows { columns, ..self.float_rows(BufferId::Hidden, columns.next_multiple_of(PITCH)) }
    }

    /// The input of a product, with so many `columns` for each token.
    pub(super) fn input(&self, slot: InputSlot, columns: usize) -> Input {
        let values = self.per_token(BufferId::Values(slot), 4 * columns.next_multiple_of(PITCH));
        let [planes, quants, scales] =
            [BufferId::Planes, BufferId::Quants, BufferId::Scales].map(|buffer| self.buffers.get(buffer(slot)));
        let gemv_tokens = if self.kernels.tokens.is_many() { 0 } else { self.kernels.tokens.most() };
        assert!(
            gemv_tokens * columns.next_multiple_of(PITCH) <= quants.bytes,
            "{slot:?} has no room for a GEMV's input"
        );
        Input { values, planes, quants, scales }
    }

    /// The normalised residual stream.
    pub(super) fn stream(&self) -> Input {
        self.input(InputSlot::Stream, self.config.hidden_size)
    }

    pub(super) fn mask(&self, ffn_size: usize, first_neuron: usize) -> Mask {
        Mask { bits: self.per_token(BufferId::Mask, ffn_size / 8), pitch: ffn_size, first_neuron }
    }

    pub(super) fn cache_part(&self, part: CachePart) -> Binding {
        self.buffers.get(BufferId::Cache(self.plan.cache.index_of(part)))
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.buffers.get(BufferId::Slot(0)).bytes
    }

    /// Where the next calls can read a place. It stays there until the next but one is fetched.
    pub(super) fn fetch(&mut self, place: Place, staged: bool) -> Binding {
        let readable = self.store.binding(place).filter(|_| !staged);
        // A GEMV of a few tokens reads each weight once, so it gains nothing from a copy in VRAM.
        let in_place = place.tier.lane().is_none() || self.kernels.tokens.most() <= GEMV_TOKENS;
        if let Some(binding) = readable.clone().filter(|_| in_place) {
            self.graph.bus_bytes += place.tier.lane().map_or(0, |_| place.bytes);
            return binding;
        }
        let slot = self.buffers.get(BufferId::Slot(self.graph.next_slot())).slice(0, place.bytes);
        match readable {
            Some(pinned) => self.graph.prefetch(place.bytes, |part| {
                self.kernels.copy(&pinned.slice(part.start, part.len()), &slot.slice(part.start, part.len()))
            }),
            None => self.graph.fill(place, None),
        }
        slot
    }

    /// Multiplies the input in `slot` by a whole matrix, and adds any `bias` before the epilogue.
    pub(super) fn multiply(
        &mut self,
        label: &'static str,
        matrix: &WeightMatrix,
        bias: Option<&Vector>,
        slot: InputSlot,
        epilogue: Epilogue,
    ) {
        for shard in matrix {
            let rows = GpuRows { place: self.fetch(shard.place, false), layout: shard.rows };
            let call = self.kernels.matmul(&rows, &self.input(slot, shard.rows.columns), epilogue, shard.first_row);
            self.graph.push(self.bias(bias, shard.first_row).add_to(call).labelled(label));
        }
    }

    pub(super) fn vector(&self, vector: &Vector) -> Binding {
        self.buffers.get(BufferId::Vectors).slice(vector.offset, size_of_val(&*vector.values))
    }

    /// The bias of a call whose rows begin at `first_row`.
    pub(super) fn bias(&self, bias: Option<&Vector>, first_row: usize) -> Bias {
        Bias { values: bias.map(|bias| self.vector(bias)), first_row }
    }

    pub(super) fn norm(&self, weights: &Vector, norm: NormSpec) -> Transform {
        Transform::Norm { norm, weights: self.vector(weights) }
    }

    /// Copies a row for each token to the host, if that part is captured.
    pub(super) fn tap(&mut self, part: &Tapped, from: Binding) {
        if let Some((to, bytes)) = self.tap.and_then(|tap| tap.part(part)) {
            self.graph.push(Command::Copy { from, to: to.binding(), amount: Amount::PerToken(bytes) });
        }
    }
}
