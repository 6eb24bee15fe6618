//! Records the projections that start an MTP head's pass.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Epilogue, FloatRows, Transform};
use crate::model::Config;
use crate::plan::{BufferId, InputSlot, MatrixShard, WeightMatrix};
use crate::runner::mtp_rows::{part_pitch, row_pitch};

pub(super) fn declare_activations(needs: &mut Needs, config: &Config) {
    needs.floats(BufferId::MtpInput, row_pitch(config));
    needs.input(InputSlot::Hidden, 1, 2 * config.hidden_size);
}

impl Recorder<'_> {
    pub(super) fn record_mtp_projection(&mut self, projection: &WeightMatrix) {
        self.project_given(projection, 0, &self.residual());
    }

    pub(super) fn record_mtp_streams(&mut self, projection: &WeightMatrix) {
        let (width, streams) =
            (self.config.hidden_size, self.float_rows(BufferId::Streams, self.config.streams_width()));
        for stream in 0..streams.columns / width {
            let shifted = |shard: &MatrixShard| MatrixShard { first_row: stream * width + shard.first_row, ..*shard };
            self.project_given(&projection.iter().map(shifted).collect(), 1 + stream, &streams);
        }
    }

    /// Multiplies the head's given rows, from one `part` on.
    fn project_given(&mut self, projection: &WeightMatrix, part: usize, out: &FloatRows) {
        let FloatRows { rows, pitch, .. } = self.float_rows(BufferId::MtpInput, row_pitch(self.config));
        let (start, columns) = (4 * part * part_pitch(self.config), projection[0].rows.columns);
        let given = FloatRows { rows: rows.slice(start, rows.bytes - start), columns, pitch };
        self.graph.push(self.kernels.make_input(&given, &Transform::None, &self.input(InputSlot::Hidden, columns)));
        self.multiply("mtp input", projection, None, InputSlot::Hidden, Epilogue::Store(out));
    }
}
