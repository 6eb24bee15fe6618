//! Tells the planner what every block needs.

use super::batching::most_gemv_rows;
use super::recorder::Needs;
use super::{
    attention, batch_io, expert_prefetch, ffn, head, indexer, latent, listed, moe, mtp, pages, post_norms, posting,
    recurrent, results, selectors, streams,
};
use crate::model::{Mixer, Weights};
use crate::plan::{
    ALIGNMENT, BufferId, Lane, SLOTS, STAGING_RING, Tier, Vector, Workspace, WorkspaceRules, WorkspaceShape,
};

pub(crate) const WORKSPACE_RULES: WorkspaceRules = WorkspaceRules { activations, all };

fn activations(weights: &Weights, chunk: usize, segments: usize, most_neurons: usize) -> Workspace {
    let mut needs = Needs { workspace: Workspace::default(), hidden_size: weights.config.hidden_size, chunk, segments };
    batch_io::declare_activations(&mut needs, &weights.config);
    if weights.is_mtp_head() {
        mtp::declare_activations(&mut needs, &weights.config);
    }
    head::declare_activations(&mut needs, if weights.is_mtp_head() { 0 } else { weights.config.vocab_size });
    streams::declare_activations(&mut needs, &weights.config);
    for (spec, layer) in weights.config.layers.iter().zip(&weights.layers) {
        match spec.mixer {
            Mixer::Attention(spec) => {
                attention::declare_activations(&mut needs, spec, layer.vectors.head_norms.is_some())
            }
            Mixer::Latent(spec) => latent::declare_activations(&mut needs, spec),
            Mixer::DeltaNet(_) | Mixer::Mamba(_) => recurrent::declare_activations(&mut needs, spec.mixer),
            Mixer::None => {}
        }
        post_norms::declare_activations(&mut needs, &weights.config, &layer.vectors);
        if let Some(indexer) = spec.indexer() {
            indexer::declare_activations(&mut needs, indexer);
        }
        if let Some(dense) = spec.ffn.dense() {
            selectors::declare_activations(&mut needs, dense, layer.predictor(), weights.sketches.is_some());
            ffn::declare_activations(&mut needs, dense.ffn_size.min(most_neurons));
        }
        if let Some(moe) = spec.ffn.moe() {
            moe::declare_activations(&mut needs, moe);
        }
    }
    needs.workspace
}

fn all(shape: &WorkspaceShape) -> Workspace {
    let shape = &WorkspaceShape { segments: most_gemv_rows(shape.layout, shape.segments), ..*shape };
    let mut workspace = activations(shape.weights, shape.chunk, shape.segments, shape.most_neurons);
    workspace.need(BufferId::Vectors, shape.layout.vectors.last().map_or(0, Vector::end));
    attention::declare(&mut workspace, shape);
    indexer::declare(&mut workspace, shape);
    recurrent::declare(&mut workspace, shape);
    selectors::declare(&mut workspace, shape);
    ffn::declare(&mut workspace, shape);
    listed::declare(&mut workspace, shape);
    posting::declare(&mut workspace, shape);
    moe::declare(&mut workspace, shape);
    expert_prefetch::declare(&mut workspace, shape);
    pages::declare(&mut workspace, shape);
    declare_parameters(&mut workspace, shape);
    declare_slots(&mut workspace, shape);
    // Their buffers hold copies of others, so these come last.
    batch_io::declare(&mut workspace);
    results::declare(&mut workspace, shape);
    workspace
}

fn declare_parameters(workspace: &mut Workspace, &WorkspaceShape { layout, slot_bytes, .. }: &WorkspaceShape) {
    // No matrix shard, and no slot's worth of units, takes more than 48 distinct calls in all the programs.
    let mut steps = layout.matrix_shards().count();
    steps +=
        layout.units().map(|units| if units.by_neuron { 4 + units.place.bytes / slot_bytes } else { 1 }).sum::<usize>();
    // A run of experts fills at least half of a slot.
    for shard in layout.moe_layers().flat_map(|moe| &moe.shards) {
        steps += 2 + shard.host_copy.map_or(0, |host_copy| 2 * host_copy.bytes / slot_bytes);
    }
    workspace.need(BufferId::Parameters, 48 * steps * ALIGNMENT);
}

/// The buffers that cold weights pass through.
fn declare_slots(workspace: &mut Workspace, &WorkspaceShape { layout, slot_bytes, .. }: &WorkspaceShape) {
    let Some(largest_cold) = layout.cold_places().map(|place| place.bytes).max() else { return };
    let bytes = slot_bytes.min(largest_cold);
    for slot in 0..SLOTS {
        workspace.need(BufferId::Slot(slot), bytes);
    }
    let unpinned = layout.bytes_in(Tier::Host) + layout.bytes_in(Tier::Disk);
    if unpinned > 0 || layout.layers.iter().any(|layer| layer.uses(Lane::Staged)) {
        for index in 0..STAGING_RING {
            workspace.need(BufferId::Staging(index), bytes);
        }
    }
}
