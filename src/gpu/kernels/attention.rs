//! Attention over the cache.

use super::{BlockSearch, Epilogue, FloatRows, Input, Kernels, NARROWEST_TOKENS, Transform};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::{AttentionSpec, CacheType, HeadNorm, KvSource, RotationLayout};
use crate::plan::{GEMV_TOKENS, MAX_TREE_ROWS, PAGE_TOKENS, cached_head_bytes};

/// The most queries that a workgroup of `attention` takes.
const QUERIES: usize = 4;

/// A layer's table in each token's row of rotations.
pub(crate) struct Rotations {
    pub rows: Binding,
    pub layout: RotationLayout,
}

/// One layer's attention.
pub(crate) struct Attention {
    pub spec: AttentionSpec,
    pub context: usize,
    pub cache_type: CacheType,
    pub rotations: Option<Rotations>,
    /// A score for each head, which counts in its softmax but has no value.
    pub sinks: Option<Binding>,
    pub queries: Binding,
    pub cache: Binding,
    /// The pool of pages that `cache` belongs to, and each segment's pages in it. In sparse attention, each token's
    /// list of visible slots stands in for those.
    pub pool: usize,
    pub page_tables: Binding,
    /// The projected rows, which hold the gate after V, if the spec has one.
    pub gates: Option<FloatRows>,
    /// Scratch, for the result and for the weight of each split of the context.
    pub attended: Binding,
    pub split_weights: Binding,
}

impl Attention {
    pub(super) fn bind(&self, call: Call) -> Call {
        let AttentionSpec { heads, kv_heads, head_size, .. } = self.spec;
        let call = call.number("HEADS", heads).number("KV_HEADS", kv_heads).number("HEAD_SIZE", head_size);
        let call = call.number("VALUE_SIZE", self.spec.value_size()).number("CACHED_HEADS", self.cached_heads());
        let call =
            call.float_param("score_scale", self.spec.score_scale).bind_if_any("SINKS", "sinks", self.sinks.as_ref());
        let call = call.flag("Q8_0", self.cache_type == CacheType::Q8_0);
        let call = call.number("HEAD_BYTES", cached_head_bytes(self.cache_type, head_size));
        let call = call.number("WINDOW", self.spec.window.filter(|&window| window < self.context).unwrap_or(0));
        let call =
            call.number("PAGE_TOKENS", PAGE_TOKENS).bind("page_tables", &self.page_tables).param("pool", self.pool);
        let call = call.bind("queries", &self.queries).bind("cache", &self.cache);
        match self.spec.indexer {
            Some(indexer) => BlockSearch::new(indexer, self.context).with_list_sizes(call),
            None => call,
        }
    }

    /// Readies a call that rotates queries and keys, and appends to the cache.
    pub(super) fn bind_to_append(&self, call: Call) -> Call {
        let call = self.bind(call).bind("cache", self.fresh());
        let Some(Rotations { rows, layout }) = &self.rotations else { return call };
        let call = call.flag("ROTATES", true).flag("QUERY_FACTOR", layout.has_query_factor).bind("rotations", rows);
        call.param("rotation_pitch", layout.pitch).param("first_rotation", layout.first_pair)
    }

    /// The heads of keys and of values that the cache holds for each position.
    fn cached_heads(&self) -> usize {
        match self.spec.kv_source {
            KvSource::Keys { .. } => self.spec.kv_heads,
            KvSource::Own | KvSource::Layer(_) => 2 * self.spec.kv_heads,
        }
    }

    /// Makes a call that turns the result into an input multiply it by any gate.
    fn gated(&self, call: Call) -> Call {
        let Some(gates) = &self.gates else { return call };
        let call = call.flag("OUTPUT_GATE", true).bind("gates", &gates.rows);
        call.param("gate_pitch", gates.pitch).param("first_gate", self.spec.qkv_width())
    }

    /// The heads of one token that a workgroup takes, which share their keys and values.
    fn heads_together(&self) -> usize {
        let sharing = self.spec.heads / self.spec.kv_heads;
        (1..=QUERIES).rfind(|&it| sharing.is_multiple_of(it)).unwrap_or(1)
    }

    /// Where new keys and values go as f16.
    fn fresh(&self) -> &Binding {
        if self.cache_type == CacheType::F16 { &self.cache } else { &self.attended }
    }
}

impl Kernels<'_> {
    /// Does what [`Epilogue::Rope`] does with the stacked `heads`, once the queries and keys are normalised.
    pub(crate) fn head_norms(&self, heads: &FloatRows, weights: &Binding, epsilon: f32, attention: &Attention) -> Call {
        let spec = attention.spec;
        let call = self.call("head_norms", (spec.head_size / 2).next_power_of_two().max(64));
        let call = call.bind("source", &heads.rows).param("source_pitch", heads.pitch).bind("norm_weights", weights);
        let call = call.param("epsilon", epsilon.to_bits() as usize).labelled("head norms");
        let call = call.flag("NORMS_VALUES", spec.head_norm == HeadNorm::WithValues);
        let call = call.flag("ACROSS_HEADS", spec.head_norm == HeadNorm::AcrossHeads);
        let call = call.grid(spec.heads + spec.appended_heads(), Height::PerTokens(1));
        Epilogue::Rope(attention).apply(call, 0)
    }

    /// Quantises the batch's keys and values into a cache that needs it.
    pub(crate) fn append(&self, attention: &Attention) -> Option<Call> {
        const THREADS: usize = 64;
        let call = attention.bind(self.call("append", THREADS)).bind("fresh", attention.fresh());
        let threads = attention.spec.appended_heads() * attention.spec.head_size.div_ceil(64);
        (attention.cache_type == CacheType::Q8_0 && threads > 0)
            .then(|| call.grid(threads.div_ceil(THREADS), Height::PerTokens(1)))
    }

    /// Attends, and leaves the result in `input`.
    pub(crate) fn attend(&self, attention: &Attention, input: &Input) -> Vec<Call> {
        if !self.tokens.is_many() {
            return self.attend_in_splits(attention, input).into();
        }
        let (mut calls, result) = self.attend_to_floats(attention, input);
        let ready = self.make_input(&result, &Transform::None, input);
        // A merge of splits has applied any gate already.
        calls.push(if self.tokens.most() <= NARROWEST_TOKENS { ready } else { attention.gated(ready) });
        calls
    }

    /// Attends for a batch that GEMMs take, and says where the result lies. It may overwrite `input`.
    pub(super) fn attend_to_floats(&self, attention: &Attention, input: &Input) -> (Vec<Call>, FloatRows) {
        let columns = attention.spec.output_width();
        if self.tokens.most() <= NARROWEST_TOKENS {
            // The queries have been used, so their buffer takes the merged splits.
            let merged = FloatRows { rows: attention.queries.clone(), columns, pitch: columns };
            let [attend, merge] = self.attend_in_splits(attention, input);
            let merge = merge.flag("FLOATS_ONLY", true).bind("input", &merged.rows).param("input_pitch", columns);
            return (vec![attend, merge], merged);
        }
        let attend = self.attend_sparsely(attention).unwrap_or_else(|| self.attend_to_prompt(attention));
        (vec![self.in_trees(attend)], FloatRows { rows: attention.attended.clone(), columns, pitch: columns })
    }

    /// Moves the keys and values of each segment's last row, and of its ancestors, to the segment's first places.
    pub(crate) fn keep_path(&self, attention: &Attention) -> Call {
        attention.bind(self.call("keep_path", 64)).grid(attention.cached_heads(), Height::PerSegments(1))
    }

    /// Makes a call of attention heed the rows' masks, if the batch could hold a tree. With no matrix units, the widest
    /// program takes those batches too.
    fn in_trees(&self, call: Call) -> Call {
        call.flag("TREES", self.tokens.most() <= MAX_TREE_ROWS || self.tuning.matrix_side == 0)
    }

    /// Splits each token's context among several workgroups, and then merges their results.
    fn attend_in_splits(&self, attention: &Attention, input: &Input) -> [Call; 2] {
        let spec = attention.spec;
        // The splits set the order of the sums, so a few tokens have those of one. More fill the GPU with fewer.
        let splits = self.tuning.attention_splits / self.tokens.most().div_ceil(GEMV_TOKENS);
        let splits = splits.clamp(1, attention.context.div_ceil(self.tuning.attention_tile));
        let queries = attention.heads_together();
        let attend = self.in_trees(self.attend_plainly(attention, splits)).number("QUERIES", queries);
        let merge = self.in_splits(self.gemv_input(spec.output_width(), input), attention, splits).flag("MERGE", true);
        [
            Call { depth: splits, ..attend.grid(spec.heads / queries, Height::PerTokens(1)) },
            attention.gated(merge).bind("split_outputs", &attention.attended).labelled("attention merge"),
        ]
    }

    /// For a prompt whose tokens each see other positions. `None` if attention is dense.
    fn attend_sparsely(&self, attention: &Attention) -> Option<Call> {
        attention.spec.indexer?;
        let queries = attention.heads_together();
        let call = self.attend_plainly(attention, 1).flag("UNSPLIT", true).number("QUERIES", queries);
        Some(call.grid(attention.spec.heads / queries, Height::PerTokens(1)))
    }

    fn in_splits(&self, call: Call, attention: &Attention, splits: usize) -> Call {
        let call = attention.bind(call).number("SPLITS", splits).number("POSITION_TILE", self.tuning.attention_tile);
        call.bind("split_weights", &attention.split_weights)
    }

    fn attend_plainly(&self, attention: &Attention, splits: usize) -> Call {
        let (threads, tile) = (self.tuning.attention_threads, self.tuning.attention_tile);
        let (chunks, value_chunks) = (attention.spec.head_size / 8, attention.spec.value_size() / 8);
        self.in_splits(self.call("attention", threads), attention, splits)
            .number("KEY_STEPS", chunks.div_ceil(threads / tile))
            .number("VALUE_STEPS", tile.div_ceil(threads / value_chunks))
            .bind("out", &attention.attended)
    }
}
