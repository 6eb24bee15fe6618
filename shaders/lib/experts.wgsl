// The records of src/plan/routes.rs.

struct Route { expert: u32, weight: f32, slot: u32, source: u32 }
struct CacheEntry { slot: u32, heat: u32 }
struct ExpertBatch { expert: u32, tokens: u32, kept_in: u32, padding: u32 }

// A token's routes are followed by one whose weight is the shared expert's, and then by its guesses for the next mixture.
const FIRST_GUESS = TOP_K + 1u;
const ROUTE_PITCH = FIRST_GUESS + TOP_K;

fn heated(heat: u32, used: bool) -> u32 {
    return heat - (heat >> COOLING) + select(0u, HEAT_OF_USE, used);
}
