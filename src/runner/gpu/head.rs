//! Records the output head, for the rows whose logits are wanted.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Epilogue, FloatRows, Tokens, Transform};
use crate::plan::{BufferId, GEMV_TOKENS, HeadLayout, InputSlot, TOP_K_CAPACITY};

/// The bytes of an output's highest logits. Their count comes before the entries.
pub(super) const TOP_K_BYTES: usize = 8 * (1 + TOP_K_CAPACITY);

/// The bytes from one output's logits to the next one's.
pub(super) fn logits_bytes(vocab_size: usize) -> usize {
    4 * vocab_size.next_multiple_of(4)
}

pub(super) fn declare_activations(needs: &mut Needs, vocab_size: usize) {
    needs.workspace.need(BufferId::Logits, needs.segments * logits_bytes(vocab_size));
    needs.workspace.need(BufferId::TopK, needs.segments * TOP_K_BYTES);
}

impl Recorder<'_> {
    pub(super) fn record_head(&mut self, head: &HeadLayout, normalises: bool) {
        let tokens = self.kernels.tokens;
        if tokens != Tokens::ONE {
            self.kernels.tokens = Tokens::Outputs(self.rows().next_power_of_two().min(GEMV_TOKENS));
        }
        let norm = head.norm.as_ref().filter(|_| normalises);
        let norm = norm.map_or(Transform::None, |norm| self.norm(norm, self.config.output_norm));
        self.graph.push(self.kernels.make_input(&self.residual(), &norm, &self.stream()));
        let columns = self.config.vocab_size;
        let logits = FloatRows { rows: self.buffers.get(BufferId::Logits), columns, pitch: logits_bytes(columns) / 4 };
        let epilogue = head.logit_cap.map_or(Epilogue::Store(&logits), |cap| Epilogue::Capped(&logits, cap));
        self.multiply("logits", &head.output, None, InputSlot::Stream, epilogue);
        self.graph.push(self.kernels.top_k(&logits.rows, columns, &self.buffers.get(BufferId::TopK)));
        self.kernels.tokens = tokens;
    }
}
