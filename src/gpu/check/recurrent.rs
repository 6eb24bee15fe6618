//! Runs a recurrent mixer over some texts, to compare it with plain arithmetic.

use super::{Bench, Measure, Table};
use crate::Result;
use crate::gpu::Extent;
use crate::gpu::kernels::{BatchRecord, FloatRows, Recurrent, RowRecord, convolved_width};
use crate::model::{Mixer, RecurrentVectors};

pub(super) const EPSILON: f32 = 1e-6;

/// Runs a batch with the first half of each text's projected rows, and then another, which goes on from its states.
pub(super) fn in_two_passes(
    bench: &Bench,
    mixer: Mixer,
    vectors: &RecurrentVectors<Vec<f32>>,
    texts: &[Table],
    expected: &[Table],
) -> Result<Measure> {
    let segments: Vec<_> = texts.iter().map(|text| text.len() / 2).collect();
    let extent = Extent { segments: segments.iter().copied().collect(), ..Extent::default() };
    let (tokens, columns) = (extent.tokens(), mixer.output_width());
    // A sequence must not see what its page held before.
    let states = bench.buffer(&vec![f32::NAN; segments.len() * mixer.state_floats()])?;
    let (mut all_actual, mut all_expected) = (Table::new(), Table::new());
    for pass in 0..2 {
        let (mut batch, mut projected) = (BatchRecord::new(0, 0), Table::new());
        batch.clear();
        for (index, &rows) in segments.iter().enumerate() {
            // The states lie in their pool backwards.
            let (positions, state) = (pass * rows..(pass + 1) * rows, (segments.len() - 1 - index) as u32);
            batch.push(positions.clone().map(|at| RowRecord { position: at as u32, state, ..RowRecord::default() }));
            projected.extend_from_slice(&texts[index][positions.clone()]);
            all_expected.extend_from_slice(&expected[index][positions]);
        }
        let out = FloatRows { rows: bench.zeros(tokens * columns)?, columns, pitch: columns };
        let layer = Recurrent {
            mixer,
            vectors: RecurrentVectors {
                convolution: bench.buffer(&vectors.convolution)?,
                decay: bench.buffer(&vectors.decay)?,
                norm: bench.buffer(&vectors.norm)?,
            },
            epsilon: EPSILON,
            projected: bench.source(&projected)?,
            convolved: bench.source(&vec![vec![f32::NAN; convolved_width(mixer)]; tokens])?,
            states: states.clone(),
            out: out.rows.clone(),
        };
        bench.run_over(&extent, bench.kernels_for(batch, tokens)?.recurrent(&layer))?;
        all_actual.extend(bench.read(&out, tokens)?);
    }
    // No matrix unit rounds anything here, however many tokens there are.
    Ok(Measure::of_worst(&all_actual, &all_expected, bench.rounding(1)))
}
