//! Records a layer's latent attention.

use super::attention;
use super::recorder::{Needs, Recorder};
use crate::format::block::GROUP;
use crate::gpu::kernels::{Epilogue, FloatRows, GpuRows, HeadRoutes, LatentRows, Transform};
use crate::model::{LatentSpec, Norm, NormSpec};
use crate::plan::routes::{ExpertBatch, Route, route_pitch};
use crate::plan::{BufferId, InputSlot, LatentLayout, LayerLayout, MatrixShard, PITCH};

/// The floats of a token's rows in [`BufferId::HeadRows`].
fn head_row_floats(spec: LatentSpec) -> usize {
    spec.heads * spec.nope_size.next_multiple_of(GROUP).max(spec.value_size)
}

/// The most columns of a head's input to either of its matrices.
fn head_columns(spec: LatentSpec) -> usize {
    spec.nope_size.max(spec.kv_rank)
}

pub(super) fn declare_activations(needs: &mut Needs, spec: LatentSpec) {
    attention::declare_activations(needs, spec.attention(), false);
    needs.hidden(spec.projected_width());
    needs.floats(BufferId::HeadRows, head_row_floats(spec));
    needs.input(InputSlot::Hidden, spec.heads, head_columns(spec));
    needs.input(InputSlot::Hidden, 1, spec.output_width());
    if let Some(rank) = spec.query_rank {
        needs.input(InputSlot::Hidden, 1, rank);
        needs.floats(BufferId::LatentQueries, spec.query_width());
    }
    needs.floats(BufferId::HeadRoutes, route_pitch(spec.heads) * size_of::<Route>() / 4);
    needs.floats(BufferId::HeadTokenIds, spec.heads);
    needs.workspace.need(BufferId::HeadBatches, spec.heads * size_of::<ExpertBatch>());
}

impl Recorder<'_> {
    pub(super) fn record_latent_attention(&mut self, index: usize, layer: &LayerLayout, latent: &LatentLayout) {
        let (spec, attention) = (latent.spec, self.attention(index, layer, latent.spec.attention()));
        let routes = HeadRoutes {
            heads: spec.heads,
            routes: self.per_token(BufferId::HeadRoutes, route_pitch(spec.heads) * size_of::<Route>()),
            batches: self.buffers.get(BufferId::HeadBatches),
            token_ids: self.buffers.get(BufferId::HeadTokenIds).slice(0, 4 * spec.heads * self.rows()),
        };
        if self.plan.layout.layers[..index].iter().all(|earlier| earlier.latent.is_none()) {
            self.graph.push(self.kernels.route_heads(&routes));
        }
        let rows = self.project_latent_rows(layer, latent);
        let input = self.input(InputSlot::Hidden, spec.heads * head_columns(spec).next_multiple_of(PITCH));
        for call in self.kernels.latent_rows(&rows, &attention, &routes, &input) {
            self.graph.push(call);
        }
        let queries =
            FloatRows { rows: attention.queries.clone(), columns: spec.kv_rank, pitch: attention.spec.head_size };
        self.multiply_heads("key up", &latent.key_up, &routes, &queries);
        for call in
            self.kernels.append(&attention).into_iter().chain(self.kernels.attend_by_head(&attention, &routes, &input))
        {
            self.graph.push(call);
        }
        let values = FloatRows { rows: rows.head_rows, columns: spec.value_size, pitch: spec.value_size };
        self.multiply_heads("value up", &latent.value_up, &routes, &values);
        let (all, width) = (self.float_rows(BufferId::HeadRows, spec.output_width()), spec.output_width());
        self.graph.push(self.kernels.make_input(&all, &Transform::None, &self.input(InputSlot::Hidden, width)));
    }

    /// Projects the layer's input to its queries, its latent and the rotated part of its key.
    fn project_latent_rows(&mut self, layer: &LayerLayout, latent: &LatentLayout) -> LatentRows {
        let (spec, projected) = (latent.spec, self.hidden(latent.spec.projected_width()));
        self.multiply("latent down", &layer.qkv, None, InputSlot::Stream, Epilogue::Store(&projected));
        let mut queries = projected.clone();
        if let Some((weights, matrix)) = &latent.query_up {
            let low_rank = FloatRows { columns: spec.latent_start(), ..queries };
            let norm = self.norm(weights, NormSpec { kind: Norm::Rms, epsilon: LatentSpec::EPSILON });
            self.graph.push(self.kernels.make_input(
                &low_rank,
                &norm,
                &self.input(InputSlot::Hidden, low_rank.columns),
            ));
            queries = self.float_rows(BufferId::LatentQueries, spec.query_width());
            self.multiply("query up", matrix, None, InputSlot::Hidden, Epilogue::Store(&queries));
        }
        let head_rows = self.per_token(BufferId::HeadRows, 4 * head_row_floats(spec));
        LatentRows { spec, projected, queries, norm: self.vector(&latent.latent_norm), head_rows }
    }

    fn multiply_heads(&mut self, label: &'static str, shard: &MatrixShard, routes: &HeadRoutes, out: &FloatRows) {
        let rows = GpuRows { place: self.fetch(shard.place, false), layout: shard.rows };
        let input = self.input(InputSlot::Hidden, routes.heads * shard.rows.columns.next_multiple_of(PITCH));
        self.graph.push(self.kernels.multiply_heads(&rows, routes, &input, out).labelled(label));
    }
}
