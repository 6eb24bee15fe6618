// Groups a batch's routes by expert, with a thread for each, and warms the cache: each shelf is to keep
// the hottest of the experts that it holds or that the batch brings in.

#import batch
#import shelves

#buffer read routes: array<Route> // [token][ROUTE_PITCH]
#buffer write members: array<u32> // [EXPERTS][member_pitch] of token * USED + choice
// For each shelf: its experts in the order of their slots, then the others.
#buffer write visits: array<Visit>
#param member_pitch

var<workgroup> may_stay: array<bool, EXPERTS>;
// Whether an expert enters the cache or leaves it.
var<workgroup> moves: array<bool, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32) {
    let is_real = id < EXPERTS;
    var own = Resident(ABSENT, 0u);
    var tokens = 0u;
    if is_real {
        own = residents[params.first_resident + id];
        for (var token = 0u; token < batch.tokens; token++) {
            var member = ABSENT;
            for (var choice = 0u; choice < USED; choice++) {
                member = select(member, token * USED + choice, routes[token * ROUTE_PITCH + choice].expert == id);
            }
            if member != ABSENT {
                members[id * params.member_pitch + tokens] = member;
                tokens++;
            }
            own.heat = heated(own.heat, member != ABSENT);
        }
        found[id] = own;
        may_stay[id] = own.slot != ABSENT || tokens > 0u;
    }
    workgroupBarrier();

    let shelf = shelf_of(min(id, EXPERTS - 1u));
    let is_held = own.slot != ABSENT;
    var slots = 0u;
    var hotter = 0u;
    var absent_before = 0u;
    for (var other = shelf.x; other < shelf.y; other++) {
        let it = found[other];
        slots += u32(it.slot != ABSENT);
        absent_before += u32(it.slot == ABSENT && other < id);
        hotter += u32(may_stay[other] && (it.heat > own.heat || (it.heat == own.heat && other > id)));
    }
    let stays = (is_held || tokens > 0u) && hotter < slots;
    if is_real {
        moves[id] = stays != is_held;
    }
    workgroupBarrier();

    var turn = 0u;
    for (var other = shelf.x; other < min(id, shelf.y); other++) {
        turn += u32(moves[other] && (found[other].slot != ABSENT) == is_held);
    }
    if is_held && !stays {
        victims[shelf.x + turn] = id;
    }
    workgroupBarrier();

    if is_real {
        var kept_in = ABSENT;
        if stays && !is_held {
            kept_in = found[victims[shelf.x + turn]].slot;
        }
        visits[shelf.x + select(slots + absent_before, own.slot, is_held)] = Visit(id, tokens, kept_in, 0u);
        residents[params.first_resident + id] = Resident(select(kept_in, own.slot, stays && is_held), own.heat);
    }
}
