//! Which formats the CPU lane is timed in. With few threads, decoding a K-quant or an IQ type holds it well below the speed of its
//! memory.

use crate::format::block::Format;
use crate::model::{Down, Matrix, Weights};

/// A format for each equal part of a model's feed-forward bytes. Q4_0 stands for floats and for MXFP4, since the made-up
/// layer's bytes would give them subnormal values, which are slow.
pub(super) type Blend = [Format; 8];

pub(super) const PLAIN: Blend = [Format::Q4_0; 8];

pub(super) fn blend_of(weights: &Weights) -> Blend {
    let sized = |matrix: &Matrix, copies: usize| (matrix.format, copies * matrix.packed_bytes());
    let mut matrices = Vec::new();
    for dense in weights.dense_blocks() {
        let (Down::ByOutput(down) | Down::ByNeuron(down)) = &dense.down;
        matrices.extend([&dense.gate, down].into_iter().chain(&dense.up).map(|matrix| sized(matrix, 1)));
    }
    for layer in &weights.layers {
        let experts = layer.moe.as_ref().map_or(0, |moe| moe.experts.len());
        matrices.extend(layer.expert_matrices().map(|matrix| sized(matrix, experts)));
    }
    blend(matrices)
}

/// Each part takes the format of its middle byte, once the `matrices`, as (format, bytes), are sorted by format.
fn blend(mut matrices: Vec<(Format, usize)>) -> Blend {
    matrices.sort_by_key(|&(format, _)| format as usize);
    let total: usize = matrices.iter().map(|(_, bytes)| bytes).sum();
    std::array::from_fn(|part| {
        let (middle, mut end) = (total / (2 * PLAIN.len()) * (2 * part + 1), 0);
        for &(format, bytes) in &matrices {
            end += bytes;
            if middle < end {
                return if format.is_quantised() && format != Format::MXFP4 { format } else { Format::Q4_0 };
            }
        }
        Format::Q4_0
    })
}

/// What tells a blend's remembered rates from those of another. It is empty for the plain one.
pub(super) fn suffix(blend: Blend) -> String {
    let runs = blend.chunk_by(|a, b| a == b).filter(|run| run[0] != Format::Q4_0);
    runs.map(|run| format!("-{}x{}", run.len(), run[0])).collect()
}

#[test]
fn quantised_formats_are_timed_in_proportion_to_their_bytes() {
    use Format::{F16, IQ1_S, IQ2_XS, IQ3_S, MXFP4, Q4_0, Q4_K, Q6_K};
    assert_eq!(blend(vec![(Q4_0, 400), (MXFP4, 300), (F16, 300), (IQ1_S, 10)]), PLAIN);
    assert_eq!(suffix(PLAIN), "");
    assert_eq!(suffix(blend(vec![(Q6_K, 250), (Q4_K, 750)])), "-6xQ4_K-2xQ6_K");
    let mixed = blend(vec![(IQ3_S, 2000), (Q4_0, 3000), (IQ2_XS, 1000), (IQ3_S, 2000)]);
    assert_eq!(suffix(mixed), "-4xIQ3_S-1xIQ2_XS");
}
