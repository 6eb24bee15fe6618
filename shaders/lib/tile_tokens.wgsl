// The tokens of a GEMM: all of the batch, or with ROUTED those that use one expert.

#if ROUTED
#import experts

#buffer read expert_batches: array<ExpertBatch>
#buffer read token_ids: array<u32> // [expert][token_id_pitch] of token * TOP_K + choice
#param first_batch
#param token_id_pitch
#param expert_chunks

var<private> expert_batch: ExpertBatch;
var<private> expert_start: u32;

// Each layer of the grid takes one expert batch. The experts lie in the same order.
fn take_tokens(index: u32) {
    expert_batch = expert_batches[params.first_batch + index];
    expert_start = index * params.expert_chunks;
}

// As `token_count` after `take_tokens(index)`, in a form in which naga sees that the whole workgroup agrees.
fn uniform_token_count(index: u32) -> u32 {
    return expert_batches[params.first_batch + index].tokens;
}

fn token_count() -> u32 {
    return expert_batch.tokens;
}

fn output_row(token: u32) -> u32 {
    return token_ids[expert_batch.expert * params.token_id_pitch + token];
}

fn input_row(token: u32) -> u32 {
#if OWN_INPUTS
    return output_row(token);
#else
    return output_row(token) / TOP_K;
#endif
}
#else
#import batch

fn take_tokens(index: u32) {}

fn token_count() -> u32 {
    return batch.tokens;
}

fn output_row(token: u32) -> u32 {
    return token;
}

fn input_row(token: u32) -> u32 {
    return token;
}
#endif
