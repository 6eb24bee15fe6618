//! The steps over several residual streams, on the CPU back end.

use super::state::{Run, StreamState};
use crate::cpu::{Ngrams, Write};
use crate::plan::{CachePart, ConnectionLayout, LayerLayout, NgramLayout, WeightMatrix};
use crate::runner::batch::Segment;

const HAS_STREAMS: &str = "only a model with several streams takes this step";

impl Run<'_, '_> {
    pub(super) fn run_clear_streams(&mut self) {
        self.state.streams.as_mut().expect(HAS_STREAMS).streams.clear(self.pass.rows.len());
    }

    pub(super) fn run_mtp_streams(&mut self, projection: &WeightMatrix) {
        let StreamState { streams, input, product } = self.state.streams.as_mut().expect(HAS_STREAMS);
        let (given, width, tokens) = (self.pass.mtp_input, self.state.hidden_size, self.pass.rows.len());
        let (row_pitch, count) = (given.len() / tokens, streams.count());
        for stream in 0..count {
            input.set(&given[(1 + stream) * row_pitch / (1 + count)..], width, row_pitch);
            self.weights.multiply(projection, input, product, Write::Store);
            streams.set(stream, &product[..tokens * width]);
        }
    }

    /// Leaves the streams in the pass, if it wants them.
    pub(super) fn return_streams(&mut self) {
        self.state.streams.as_ref().expect(HAS_STREAMS).streams.copy_to(self.pass.streams);
    }

    pub(super) fn run_merge_streams(&mut self, connection: &ConnectionLayout) {
        let StreamState { streams, input, product } = self.state.streams.as_mut().expect(HAS_STREAMS);
        let (pool, tokens) = (self.pass.pool, self.pass.rows.len());
        let width = connection.spec.count * self.state.hidden_size;
        input.set(streams.join(pool, self.pass.residual, &connection.norm.values, connection.epsilon), width, width);
        let pitch = self.weights.multiply(&connection.down, input, product, Write::Store);
        streams.activate(&mut product[..tokens * pitch], pitch);
        input.set(&product[..tokens * pitch], connection.spec.rank, pitch);
        self.weights.multiply(&connection.up, input, product, Write::Store);
        streams.mix(pool, product, self.pass.residual);
    }

    pub(super) fn run_ngrams(&mut self, layer: &LayerLayout, layout: &NgramLayout) {
        let StreamState { streams, input, product } = self.state.streams.as_mut().expect(HAS_STREAMS);
        let (pass, spec) = (&self.pass, layout.spec);
        let (norms, convolution) = (&layout.norms.values, &layout.convolution.values);
        let ngrams = Ngrams { spec, norms, convolution, epsilon: layer.spec.norm.epsilon };
        input.set(pass.table_rows, spec.width(), spec.pitch());
        self.weights.multiply(&layout.projection, input, product, Write::Store);
        ngrams.add_gated(pass.pool, streams, product, pass.residual);
        let histories = self.state.caches[pass.plan.cache.index_of(CachePart::NgramHistory(spec.layer))].floats();
        for Segment { rows, position, state, .. } in pass.segments {
            let history = histories.page(state.expect("each sequence of a model with n-grams has a state"));
            ngrams.add_convolved(pass.pool, streams, rows.clone(), *position, history);
        }
    }
}
