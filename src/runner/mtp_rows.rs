//! The rows that an MTP head projects: the norm of a token's embedding, and then that of each stream before that token.

use crate::cpu::normalise;
use crate::model::{Config, MtpInput};
use crate::plan::PITCH;

/// The floats from one part of a row to the next. Several streams are multiplied one by one, so a GPU must be able to bind each.
pub(super) fn part_pitch(config: &Config) -> usize {
    if config.streams.is_some() { config.hidden_size.next_multiple_of(PITCH) } else { config.hidden_size }
}

/// The floats from one row to the next.
pub(super) fn row_pitch(config: &Config) -> usize {
    (1 + config.streams.map_or(1, |streams| streams.count)) * part_pitch(config)
}

/// Replaces `rows` with one for each row of `hidden`, which is `[token][streams_width]`. `embeddings` is `[token][hidden_size]`.
pub(super) fn make(config: &Config, input: &MtpInput, embeddings: &[f32], hidden: &[f32], rows: &mut Vec<f32>) {
    let (width, norm) = (config.hidden_size, config.output_norm);
    rows.clear();
    for (embedding, hidden) in embeddings.chunks(width).zip(hidden.chunks(config.streams_width())) {
        let streams = hidden.chunks(width).zip(input.hidden_norm.chunks(width));
        for (part, weights) in [(embedding, &*input.embedding_norm)].into_iter().chain(streams) {
            let start = rows.len();
            rows.extend(part);
            normalise(&mut rows[start..], norm.kind, weights, norm.epsilon);
            rows.resize(start + part_pitch(config), 0.0);
        }
    }
}
