//! The steps of latent attention that come before and after the attention itself.

use super::experts::with_route_constants;
use super::{Attention, Epilogue, FloatRows, GpuRows, Input, Kernels, Tokens, Transform};
use crate::format::block::GROUP;
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::LatentSpec;

const THREADS: usize = 64;

/// Routes that send every token to each head. With them, the experts' products multiply each head by its own matrix.
pub(crate) struct HeadRoutes {
    pub heads: usize,
    pub routes: Binding,
    pub batches: Binding,
    pub token_ids: Binding,
}

impl HeadRoutes {
    fn bind(&self, call: Call) -> Call {
        let call = with_route_constants(call).number("TOP_K", self.heads).bind("routes", &self.routes);
        let call = call.bind("expert_batches", &self.batches).bind("token_ids", &self.token_ids);
        call.param("token_id_pitch", self.token_ids.bytes / 4 / self.heads).param("first_batch", 0)
    }
}

/// What one layer's latent attention has projected, and its scratch.
pub(crate) struct LatentRows {
    pub spec: LatentSpec,
    pub projected: FloatRows,
    /// The query heads, which may be the start of `projected`.
    pub queries: FloatRows,
    /// The weights of the RMS norm over the latent.
    pub norm: Binding,
    /// Scratch with a row for each token and head.
    pub head_rows: Binding,
}

impl Kernels<'_> {
    pub(crate) fn route_heads(&self, routes: &HeadRoutes) -> Call {
        routes.bind(self.call("route_heads", THREADS)).grid(routes.heads.div_ceil(THREADS), Height::PerTokens(1))
    }

    /// Appends each token's key, and leaves the parts of its queries that do not turn in `input`, for `multiply_heads`.
    pub(crate) fn latent_rows(
        &self,
        rows: &LatentRows,
        attention: &Attention,
        routes: &HeadRoutes,
        input: &Input,
    ) -> [Call; 2] {
        let (spec, padded) = (rows.spec, rows.spec.nope_size.next_multiple_of(GROUP));
        let call = attention
            .bind_to_append(self.call("latent_rows", THREADS))
            .number("RANK_PAIRS", spec.kv_rank / 2)
            .number("NOPE_PAIRS", spec.nope_size / 2)
            .number("PADDED_NOPE_PAIRS", padded / 2)
            .bind("projected", &rows.projected.rows)
            .param("projected_pitch", rows.projected.pitch)
            .param("latent_start", spec.latent_start())
            .bind("projected_queries", &rows.queries.rows)
            .param("query_pitch", rows.queries.pitch)
            .bind("norm_weights", &rows.norm)
            .float_param("epsilon", LatentSpec::EPSILON)
            .bind("head_rows", &rows.head_rows)
            .grid(spec.heads + 1, Height::PerTokens(1))
            .labelled("latent rows");
        [call, self.make_head_input(&rows.head_rows, padded, routes, input)]
    }

    /// Attends, and leaves each head's result in `input`, for `multiply_heads`.
    pub(crate) fn attend_by_head(&self, attention: &Attention, routes: &HeadRoutes, input: &Input) -> Vec<Call> {
        if !self.tokens.is_many() {
            return self.attend(attention, input);
        }
        let (mut calls, result) = self.attend_to_floats(attention, input);
        calls.push(self.make_head_input(&result.rows, attention.spec.value_size(), routes, input));
        calls
    }

    /// Multiplies each head of each token by its part of the stacked `rows`. `out` has a row for each token and head.
    pub(crate) fn multiply_heads(&self, rows: &GpuRows, routes: &HeadRoutes, input: &Input, out: &FloatRows) -> Call {
        let (heads, mut own) = (routes.heads, rows.clone());
        own.layout.rows /= heads;
        // Each row of a GEMV's grid runs one head of one token.
        let products = Self { tokens: if self.tokens.is_many() { self.tokens } else { Tokens::ONE }, ..self.clone() };
        let call = routes.bind(products.matmul(&own, input, Epilogue::Store(out), 0));
        let call = call.flag("ROUTED", true).flag("OWN_INPUTS", true).param("expert_chunks", own.layout.bytes() / 16);
        let call = Call { weight_bytes: heads * call.weight_bytes, ..call };
        if self.tokens.is_many() {
            return Call { depth: heads, ..call };
        }
        let call = call.param("first_route", 0).param("first_expert", 0).param("end_expert", heads);
        Call { grid: (call.grid.0, Height::Fixed(self.tokens.most() * heads)), ..call }
    }

    /// `source` has so many `columns` for each head of each token. They are whole groups.
    fn make_head_input(&self, source: &Binding, columns: usize, routes: &HeadRoutes, input: &Input) -> Call {
        let rows = |columns| FloatRows { rows: source.clone(), columns, pitch: columns };
        if !self.tokens.is_many() {
            return self.make_input(&rows(routes.heads * columns), &Transform::None, input);
        }
        let call = routes.bind(self.make_input(&rows(columns), &Transform::None, input));
        Call { depth: routes.heads, ..call.flag("ROUTED", true).param("expert_chunks", 0) }
    }
}
