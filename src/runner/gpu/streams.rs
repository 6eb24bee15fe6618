//! Records the steps over several residual streams: their hyper-connections, and the n-grams that join them.

use super::recorder::{Needs, Recorder};
use crate::gpu::Command;
use crate::gpu::kernels::{Epilogue, FloatRows, NARROW_TOKENS, Ngrams, Streams, Tokens, Transform};
use crate::model::{Config, StreamsSpec};
use crate::plan::{BufferId, CachePart, ConnectionLayout, InputSlot, LayerLayout, NgramLayout};

/// The floats from one token's product of `down` and `inject` to the next one's.
fn low_rank_pitch(spec: StreamsSpec) -> usize {
    (spec.rank + spec.count).next_multiple_of(4)
}

pub(super) fn declare_activations(needs: &mut Needs, config: &Config) {
    let (Some(spec), width) = (config.streams, config.streams_width()) else { return };
    needs.floats(BufferId::Streams, width);
    needs.floats(BufferId::LowRank, low_rank_pitch(spec));
    needs.floats(BufferId::Queries, width);
    needs.floats(BufferId::Attended, config.hidden_size);
    needs.hidden(width);
    needs.input(InputSlot::Hidden, 1, width);
    needs.input(InputSlot::Stream, 1, spec.rank);
    if let Some(ngrams) = config.ngrams {
        needs.hidden(width + config.hidden_size);
        needs.input(InputSlot::Stream, 1, ngrams.width());
    }
}

impl Recorder<'_> {
    fn streams(&self) -> Streams {
        let spec = self.config.streams.expect("only a model with several streams takes this step");
        let [values, normed] = [BufferId::Streams, BufferId::Queries]
            .map(|buffer| self.per_token(buffer, 4 * self.config.streams_width()));
        let low_rank = FloatRows { columns: spec.rank, ..self.float_rows(BufferId::LowRank, low_rank_pitch(spec)) };
        Streams { spec, values, block_output: self.residual(), low_rank, normed }
    }

    pub(super) fn record_clear_streams(&mut self) {
        let streams = self.streams();
        // A logit of 0 is a gain of 1.
        for (buffer, floats) in [(&streams.values, streams.width()), (&streams.low_rank.rows, streams.low_rank.pitch)] {
            self.graph.push(Command::Clear(buffer.slice(0, 4 * self.rows() * floats)));
        }
    }

    pub(super) fn record_read_streams(&mut self, connection: &ConnectionLayout) {
        let (streams, scratch) = (self.streams(), self.float_rows(BufferId::Attended, self.config.hidden_size));
        let (normed, gates) = self.record_gates(connection, &streams);
        for call in self.kernels.mix_into_input(&streams, &normed, &gates, &scratch, &self.stream()) {
            self.graph.push(call);
        }
    }

    pub(super) fn record_merge_streams(&mut self, connection: &ConnectionLayout) {
        let streams = self.streams();
        let (normed, gates) = self.record_gates(connection, &streams);
        self.graph.push(self.kernels.mix_into_output(&streams, &normed, &gates));
    }

    /// Joins the block's output to the streams. Returns where their norms then lie, and the logits of their gates.
    fn record_gates(&mut self, connection: &ConnectionLayout, streams: &Streams) -> (FloatRows, FloatRows) {
        let (weights, input) = (self.vector(&connection.norm), self.input(InputSlot::Hidden, streams.width()));
        let (calls, normed) = self.kernels.stream_norms(streams, &weights, connection.epsilon, &input);
        for call in calls {
            self.graph.push(call);
        }

        // This matrix has so few rows that wide tiles would leave most of a GPU idle.
        let tokens = self.kernels.tokens;
        if tokens.is_many() {
            self.kernels.tokens = Tokens::Many(tokens.most().min(NARROW_TOKENS));
        }
        self.multiply("streams down", &connection.down, None, InputSlot::Hidden, Epilogue::Store(&streams.low_rank));
        self.kernels.tokens = tokens;

        let (input, gates) = (self.input(InputSlot::Stream, connection.spec.rank), self.hidden(streams.width()));
        self.graph.push(self.kernels.make_input(&streams.low_rank, &Transform::Silu, &input));
        self.multiply("streams up", &connection.up, None, InputSlot::Stream, Epilogue::Store(&gates));
        (normed, gates)
    }

    pub(super) fn record_ngrams(&mut self, layer: &LayerLayout, layout: &NgramLayout) {
        let (streams, spec) = (self.streams(), layout.spec);
        let ngrams = Ngrams {
            spec,
            norms: self.vector(&layout.norms),
            convolution: self.vector(&layout.convolution),
            epsilon: layer.spec.norm.epsilon,
            projected: self.hidden(streams.width() + self.config.hidden_size),
            histories: self.cache_part(CachePart::NgramHistory(spec.layer)),
        };
        let rows = FloatRows { columns: spec.width(), ..self.float_rows(BufferId::TableRows, spec.pitch()) };
        self.graph.push(self.kernels.make_input(&rows, &Transform::None, &self.input(InputSlot::Stream, spec.width())));
        self.multiply("n-grams", &layout.projection, None, InputSlot::Stream, Epilogue::Store(&ngrams.projected));
        for call in self.kernels.add_ngrams(&ngrams, &streams) {
            self.graph.push(call);
        }
    }
}
