// The tokens of a product for many: all of the batch, or with ROUTED those that use one expert.

#if ROUTED
#import experts

#buffer read visits: array<Visit>
#buffer read members: array<u32> // [expert][member_pitch] of token * USED + choice
#param first_visit
#param member_pitch
#param expert_chunks

var<private> visit: Visit;
var<private> expert_start: u32;

// Each layer of the grid takes one visit. The experts lie in the same order.
fn take_tokens(index: u32) {
    visit = visits[params.first_visit + index];
    expert_start = index * params.expert_chunks;
}

fn token_count() -> u32 {
    return visit.tokens;
}

fn output_row(token: u32) -> u32 {
    return members[visit.expert * params.member_pitch + token];
}

fn input_row(token: u32) -> u32 {
#if OWN_INPUTS
    return output_row(token);
#else
    return output_row(token) / USED;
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
