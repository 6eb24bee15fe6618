//! Routing, the cache of experts, and the products over the experts that were chosen.

use std::ops::{Range, RangeInclusive};

use super::{Bias, Epilogue, FULL_WORKGROUP, FloatRows, GpuRows, Input, Kernels, Prefetch, Tokens, Transform};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::{MoeSpec, Scoring, SharedJoin};
use crate::plan::routes::{ABSENT, CACHED, COOLING, HEAT_OF_USE, ON_HOST, REUSED, ROUNDING_STEP, UPLOADED};
use crate::plan::{ExpertRows, GEMV_TOKENS, MAX_CHUNK, WHOLE_SHARE};

/// A GEMM's grid has room for an expert with so many times its even share of the tokens. The workgroups of a busier one
/// take several turns. Room for all tokens would make most workgroups start only to find that they have none.
const BUSY_EXPERT: usize = 4;

/// What the steps of a layer's mixture share. The buffers are those of [`crate::plan::BufferId`].
pub(crate) struct ExpertWork {
    pub spec: MoeSpec,
    pub rows: ExpertRows,
    pub layer: usize,
    pub first_cache_entry: usize,
    /// The experts in each shard but the last.
    pub shard_experts: usize,
    pub routes: Binding,
    pub cache_entries: Binding,
    pub expert_batches: Binding,
    pub token_ids: Binding,
    pub misses: Binding,
    /// A row for each token and choice, before `down` and after it.
    pub hidden: FloatRows,
    pub outputs: FloatRows,
    pub shared_output: Option<Binding>,
    /// These two are as in [`MoeVectors`](crate::model::MoeVectors).
    pub adjustments: Option<Binding>,
    pub biases: Option<Binding>,
}

/// Experts that lie side by side in VRAM.
pub(crate) struct Experts {
    pub place: Binding,
    /// The experts of the shard that has these slots, in decoding. In a prompt it is a range of expert batches.
    pub range: Range<usize>,
    /// The tokens that GEMVs run. A GEMM runs all that use its experts.
    pub tokens: Range<usize>,
    /// The shard's host copy, if decoding's kernels fetch the missed experts themselves.
    pub host_copy: Option<Binding>,
    /// The start of one expert, which those kernels need not fetch again.
    pub prefetched: Option<Prefetch>,
}

/// How the tokens of a GEMV find their experts in a cache.
#[derive(Clone, Copy)]
pub(crate) struct LookUp {
    /// The part of the misses that is given slots, out of [`WHOLE_SHARE`].
    pub fill_share: usize,
    /// The tokens whose experts are in the cache at once.
    pub group_tokens: usize,
}

/// A way for the experts of a run to move.
pub(crate) enum Moving<'a> {
    /// The host copy starts with `first_expert`. Only a batch with such a number of `tokens` moves anything.
    FromHost {
        host_copy: &'a Binding,
        first_expert: usize,
        tokens: RangeInclusive<usize>,
    },
    IntoCache(&'a Binding),
}

/// Defines what `lib/experts.wgsl` and the kernels that read routes need.
pub(super) fn with_route_constants(call: Call) -> Call {
    let constants = [
        ("ABSENT", ABSENT),
        ("CACHED", CACHED),
        ("UPLOADED", UPLOADED),
        ("ON_HOST", ON_HOST),
        ("REUSED", REUSED),
        ("COOLING", COOLING),
        ("HEAT_OF_USE", HEAT_OF_USE),
    ];
    constants.into_iter().fold(call, |call, (name, value)| call.number(name, value as usize))
}

impl ExpertWork {
    fn bind(&self, call: Call) -> Call {
        with_route_constants(call)
            .number("TOP_K", self.spec.top_k)
            .bind("routes", &self.routes)
            .bind("expert_batches", &self.expert_batches)
            .bind("token_ids", &self.token_ids)
            .param("token_id_pitch", self.token_ids.bytes / 4 / self.spec.experts)
            .param("expert_chunks", self.rows.bytes() / 16)
    }
}

impl Kernels<'_> {
    fn for_each_expert(&self, kernel: &'static str, work: &ExpertWork) -> Call {
        let experts = work.spec.experts;
        work.bind(self.call(kernel, experts.next_power_of_two().max(64)))
            .number("EXPERTS", experts)
            .bind("cache_entries", &work.cache_entries)
            .param("first_cache_entry", work.first_cache_entry)
            .param("shard_experts", work.shard_experts)
    }

    /// Chooses each token's experts, and with a `look_up` finds them in the cache. The last of the `scores` is any shared
    /// expert's.
    pub(crate) fn route(&self, scores: &FloatRows, look_up: Option<LookUp>, work: &ExpertWork) -> Call {
        let MoeSpec { experts, top_k, scoring, renormalises, groups, shared_join, .. } = work.spec;
        let total_over = match (renormalises, scoring) {
            (true, _) => top_k,
            (false, Scoring::Softmax) => experts,
            (false, Scoring::Sigmoid) => 0,
        };
        self.for_each_expert("route", work)
            .flag("SIGMOID", scoring == Scoring::Sigmoid)
            .number("TOTAL_OVER", total_over)
            .float_param("least_total", MoeSpec::LEAST_TOTAL)
            .number("GROUP_COUNT", groups.map_or(0, |groups| groups.count))
            .number("KEPT_GROUPS", groups.map_or(0, |groups| groups.kept))
            .bind_if_any("ADJUSTED", "adjustments", work.adjustments.as_ref())
            .flag("SHARED_GATE", shared_join == SharedJoin::Gated)
            .number("WHOLE_SHARE", WHOLE_SHARE)
            .number("ROUNDING_STEP", ROUNDING_STEP)
            .flag("SHARED", work.shared_output.is_some())
            .flag("LOOKS_UP", look_up.is_some())
            .number("GEMV_TOKENS", GEMV_TOKENS)
            .bind("scores", &scores.rows)
            .bind("misses", &work.misses)
            .param("score_pitch", scores.pitch)
            .param("experts", experts)
            .param("shared_score", scores.columns - 1)
            .param("layer", work.layer)
            .param("fill_share", look_up.map_or(0, |it| it.fill_share))
            .param("group_tokens", look_up.map_or(0, |it| it.group_tokens))
            .grid(1, if look_up.is_some() { Height::Fixed(1) } else { Height::PerTokens(1) })
    }

    /// Has a `route` with a look-up also guess the next mixture's experts, whose scores follow the layer's own. For one token it
    /// names the best guess that is missed in any buffer for `prefetched` bytes.
    pub(crate) fn with_guesses(&self, route: Call, prefetched: Option<&Binding>) -> Call {
        let call = route.flag("GUESSES", true).number("SPOILT_PERCENT", self.tuning.spoilt_guess_percent);
        call.bind_if_any("PREFETCHED_GUESS", "next_prefetched", prefetched).grid(2, Height::Fixed(1))
    }

    /// Lists the order in which the experts will run, as if each had a token.
    pub(crate) fn order_experts(&self, work: &ExpertWork) -> Call {
        self.for_each_expert("order_experts", work).labelled("order experts")
    }

    /// Lists each expert's tokens, and the order in which the experts run.
    pub(crate) fn group(&self, work: &ExpertWork) -> Call {
        self.for_each_expert("group", work)
    }

    /// Moves those `bytes` of a run, whose first expert is that of `first_batch`.
    pub(crate) fn move_experts(
        &self,
        moving: Moving,
        run: &Binding,
        first_batch: usize,
        bytes: Range<usize>,
        work: &ExpertWork,
    ) -> Call {
        let call = work.bind(self.call("move_experts", FULL_WORKGROUP)).param("first_batch", first_batch);
        let call = call.param("first_chunk", bytes.start / 16).param("end_chunk", bytes.end / 16);
        let (call, first_expert, tokens, workgroups) = match moving {
            Moving::FromHost { host_copy, first_expert, tokens } => {
                (call.bind("source", host_copy).bind("out", run), first_expert, tokens, self.tuning.copy_workgroups)
            }
            Moving::IntoCache(cache) => {
                let workgroups = bytes.len().div_ceil(64 * FULL_WORKGROUP).min(self.tuning.list_workgroups);
                let call = call.flag("KEEP", true).bind("source", run).bind("out", cache);
                (call.labelled("keep experts"), 0, 1..=MAX_CHUNK, workgroups)
            }
        };
        let call = call.param("least_tokens", *tokens.start()).param("most_tokens", *tokens.end());
        call.param("first_expert", first_expert).grid(workgroups, Height::Fixed(1))
    }

    /// Leaves the outputs of those of the `experts` that are used, unweighted. `passing` takes their hidden values.
    pub(crate) fn experts(&self, experts: &Experts, input: &Input, passing: &Input, work: &ExpertWork) -> Vec<Call> {
        let (hidden, activation, top_k) = (&work.hidden, work.spec.expert.activation, work.spec.top_k);
        let in_place = |layout| GpuRows { place: experts.place.clone(), layout };
        let (gate, down, neurons) = (in_place(work.rows.gate), in_place(work.rows.down), work.rows.gate.rows);
        let biased = |call: Call, first_row| {
            let call =
                call.flag("ROUTED_BY_BATCH", self.tokens.is_many()).param("expert_bias_pitch", work.rows.bias_floats());
            Bias { values: work.biases.clone(), first_row }.add_to(call)
        };
        let routed = |call: Call, fills: bool| {
            let call = work.bind(call).flag("ROUTED", true).param("first_batch", experts.range.start);
            if self.tokens.is_many() {
                let depth = experts.range.len();
                let grid = (call.grid.0, call.grid.1.divided(work.spec.experts / (top_k * BUSY_EXPERT)));
                return Call { grid, depth, weight_bytes: depth * call.weight_bytes, ..call };
            }
            let call = call.param("first_expert", experts.range.start).param("end_expert", experts.range.end);
            let call = call.bind_if_any("FILLS", "host_copy", experts.host_copy.as_ref().filter(|_| fills));
            let call = match &experts.prefetched {
                Some(prefetched) if fills => prefetched.read_by(call),
                _ => call,
            };
            let (call, routes) =
                (call.param("first_route", experts.tokens.start * top_k), experts.tokens.len() * top_k);
            Call { grid: (call.grid.0, Height::Fixed(routes)), weight_bytes: routes * call.weight_bytes, ..call }
        };

        // Each row of a GEMV's grid runs one route.
        let products = Self { tokens: if self.tokens.is_many() { self.tokens } else { Tokens::ONE }, ..self.clone() };
        let mut calls = Vec::new();
        match work.rows.up.map(in_place) {
            Some(up) if up.layout.format == gate.layout.format => {
                let both = products.paired_matmul(&gate, up.layout.start, input, Epilogue::Glu(hidden, activation));
                calls.push(routed(biased(both, 0), true).labelled("experts' gate and up"));
            }
            Some(up) => {
                // The up rows lie between the gate's, and come in with them.
                let gates = products.matmul(&gate, input, Epilogue::Store(hidden), 0);
                calls.push(routed(biased(gates, 0), true).labelled("experts' gate"));
                let ups = products.matmul(&up, input, Epilogue::Gated(hidden, activation, None), 0);
                calls.push(routed(biased(ups, neurons), false).labelled("experts' up"));
            }
            None => {
                let gates = products.matmul(&gate, input, Epilogue::Activate(hidden, activation, None), 0);
                calls.push(routed(biased(gates, 0), true).labelled("experts' gate"));
            }
        }
        calls.push(if self.tokens.is_many() {
            // A row is quickly done, so here the grid has room only for an even share.
            let call = routed(self.make_input(hidden, &Transform::None, passing), false);
            Call { grid: (1, call.grid.1.divided(BUSY_EXPERT)), ..call }
        } else {
            let all = FloatRows { columns: top_k * hidden.columns, pitch: top_k * hidden.pitch, ..hidden.clone() };
            self.make_input(&all, &Transform::None, passing)
        });
        let down = products.matmul(&down, passing, Epilogue::Store(&work.outputs), 0).flag("OWN_INPUTS", true);
        calls.push(routed(biased(down, 2 * neurons), true).labelled("experts' down"));
        calls
    }

    /// Adds the experts' outputs, and any `cpu_sum`, to the residual stream.
    pub(crate) fn combine(&self, residual: &FloatRows, cpu_sum: Option<&Binding>, work: &ExpertWork) -> Call {
        const THREADS: usize = 64;
        let call = work.bind(self.call("combine", THREADS)).bind("residual", &residual.rows);
        let call = call.bind("outputs", &work.outputs.rows).param("chunks", residual.columns / 4);
        let call = call.bind_if_any("SHARED", "shared_output", work.shared_output.as_ref());
        let call = call.bind_if_any("CPU_LANE", "cpu_sum", cpu_sum);
        call.grid(residual.columns.div_ceil(4 * THREADS), Height::PerTokens(1))
    }
}
