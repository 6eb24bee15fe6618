// Keeps the end of a segment in its state, for the convolution of the tokens that will follow.
// Needs `projected`, its pitch, and `states`.

#import batch
#import recurrent_state

// Keeps four channels of the segment's last tokens.
fn remember(segment: Segment, chunk: u32) {
    for (var back = 1u; back <= min(HISTORY, segment.end_row - segment.first_row); back++) {
        let token = segment.end_row - back;
        let row = batch.rows[token];
        states[history_start(row.state, row.position) + chunk] = projected[token * params.projected_pitch / 4u + chunk];
    }
}
