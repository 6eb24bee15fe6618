//! What the steps of a pass on the CPU work with.

use std::ops::Range;

use super::cache::MixerCache;
use crate::Result;
use crate::cpu::{Activations, BlockSelector, Sketcher, Streams};
use crate::lanes::{HostFfn, Reader};
use crate::model::{Config, LatentSpec, Mixer, NormSpec, StreamsSpec, Weights};
use crate::plan::routes::{CacheEntry, Route};
use crate::plan::{CacheLayout, Capture, LayerLayout, MAX_SEGMENTS, MoeLayout, Plan};
use crate::runner::backend::Pass;

/// The KV cache, and scratch that is as large as any layer needs.
pub(super) struct State {
    pub hidden_size: usize,
    pub output_norm: NormSpec,
    pub capture: Option<Capture>,
    pub caches: Vec<MixerCache>,
    /// `[layer][row][projected_width]` of the last tentative pass, for the recurrent layers.
    pub guessed: Vec<Vec<f32>>,
    /// One layer's state for one sequence, which a tentative pass advances in place of the real one.
    pub tentative_state: Vec<f32>,
    pub input: Activations,
    /// The input of the products that run while `input` must be kept.
    pub passing_input: Activations,
    pub ffn: HostFfn,
    /// `[token][projected_width]`
    pub qkv: Vec<f32>,
    /// `[token][output_width]`
    pub attended: Vec<f32>,
    /// `[token][rank]` of a predictor, the router's scores, a layer's gated embedding, or one token's gates and ups when energy is captured.
    pub hidden: Vec<f32>,
    /// `[token][ffn_size]`, from the predictor or the sketch.
    pub scores: Vec<f32>,
    /// One for each layer that has a sketch.
    pub sketchers: Vec<Option<Sketcher>>,
    /// A bit for each neuron that a decoded row runs.
    pub mask: Vec<u32>,
    /// `[token][top_k]`
    pub routes: Vec<Route>,
    /// The cache of experts, as a GPU with the same hot ratio would have it.
    pub cache_entries: Vec<CacheEntry>,
    /// `[token][hidden_size]`: a block's output that is not added straight to the residual stream, or gathered rows.
    pub block_output: Vec<f32>,
    /// `[token][hidden_size]`: the routed experts' output, in a layer where it has a norm of its own.
    pub routed_output: Vec<f32>,
    /// `[token][layer_embeddings_width]`
    pub layer_projections: Vec<f32>,
    pub latent: LatentScratch,
    /// There are some in a model with several residual streams.
    pub streams: Option<StreamState>,
    pub visibility: Visibility,
}

impl State {
    pub(super) fn new(weights: &Weights, plan: &Plan, capture: Option<Capture>) -> Self {
        let (config, rows) = (&weights.config, plan.pace.chunk + MAX_SEGMENTS - 1);
        let (width, output_width) = (config.hidden_size, config.most(|layer| layer.mixer.output_width()));
        let given_width = if weights.is_mtp_head() { 2 * width } else { width };
        let ffn_size = config.most(|layer| layer.ffn.dense_size());
        let rank = weights.layers.iter().filter_map(|layer| Some(layer.predictor()?.reduce.rows)).max().unwrap_or(0);
        let router_rows = config.most(|layer| layer.ffn.moe().map_or(0, |moe| 2 * moe.experts + 1));
        let top_k = config.most_top_k();
        let sketcher = |layer: &LayerLayout| {
            let dense = layer.spec.ffn.dense().filter(|_| layer.sketch.is_some());
            dense.map(|dense| Sketcher::new(width, dense))
        };
        Self {
            hidden_size: width,
            output_norm: config.output_norm,
            capture,
            caches: (0..plan.cache.layers.len()).map(|index| MixerCache::new(config, &plan.cache, index)).collect(),
            guessed: vec![Vec::new(); config.layers.len()],
            tentative_state: Vec::new(),
            input: Activations::new(rows, width),
            passing_input: Activations::new(
                rows,
                given_width.max(output_width).max(rank).max(config.layer_embedding_size),
            ),
            ffn: HostFfn::new(config, rows, plan.summary.threads),
            qkv: vec![0.0; rows * config.most(|layer| layer.mixer.projected_width())],
            attended: vec![0.0; rows * output_width],
            hidden: vec![0.0; (rows * rank.max(router_rows).max(config.layer_embedding_size)).max(2 * ffn_size)],
            scores: vec![0.0; rows * ffn_size],
            sketchers: plan.layout.layers.iter().map(sketcher).collect(),
            mask: vec![0; ffn_size.div_ceil(32)],
            routes: vec![Route::default(); rows * top_k],
            cache_entries: plan.layout.moe_layers().flat_map(MoeLayout::cache_entries).collect(),
            block_output: vec![0.0; rows * width],
            routed_output: vec![0.0; rows * width],
            layer_projections: vec![0.0; rows * config.layer_embeddings_width()],
            latent: LatentScratch::new(config, rows),
            streams: config.streams.map(|spec| StreamState::new(config, spec, rows)),
            visibility: Visibility::new(config, &plan.cache, rows),
        }
    }
}

/// Where some `rows` are in an array of `[row][width]`.
pub(super) fn part(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

/// Where the blocks of a `layer` add their outputs.
pub(super) fn output_of<'a>(
    layer: &LayerLayout,
    block_output: &'a mut [f32],
    residual: &'a mut [f32],
) -> &'a mut [f32] {
    if layer.has_post_norms() { &mut block_output[..residual.len()] } else { residual }
}

/// One pass under way.
pub(super) struct Run<'a, 'pass> {
    pub state: &'a mut State,
    pub weights: Reader<'a>,
    pub pass: Pass<'pass>,
    /// After a failed read, the steps that read the disk do nothing.
    pub outcome: Result<()>,
}

/// Which positions each row of a batch sees in the layer in hand. It is empty in a model with no indexer.
pub(super) struct Visibility {
    pub selector: BlockSelector,
    /// `[token][projected_width]` of the indexer.
    pub projected: Vec<f32>,
    /// `[token][pages]` of a bit for each position.
    pub masks: Vec<u64>,
    pub pages: usize,
}

impl Visibility {
    fn new(config: &Config, cache: &CacheLayout, rows: usize) -> Self {
        let blocks = config.most(|layer| layer.indexer().map_or(0, |indexer| cache.context / indexer.block_tokens));
        let width = config.most(|layer| layer.indexer().map_or(0, |indexer| indexer.projected_width()));
        let pages = if width > 0 { cache.table_length() } else { 0 };
        Self {
            selector: BlockSelector::new(blocks),
            projected: vec![0.0; rows * width],
            masks: vec![0; rows * pages],
            pages,
        }
    }

    pub(super) fn masks_of(&self, rows: &Range<usize>) -> &[u64] {
        &self.masks[part(rows, self.pages)]
    }
}

/// The rows of latent attention. They are empty in a model that has none.
pub(super) struct LatentScratch {
    /// The input of each product after the first.
    pub input: Activations,
    /// `[token][query_width]`, as they are projected from their low rank.
    pub queries: Vec<f32>,
    /// Each token's queries and key as attention takes them, and its result.
    pub rows: Vec<f32>,
    pub attended: Vec<f32>,
}

impl LatentScratch {
    fn new(config: &Config, rows: usize) -> Self {
        let most = |size: fn(LatentSpec) -> usize| {
            config.most(|layer| if let Mixer::Latent(spec) = layer.mixer { size(spec) } else { 0 })
        };
        Self {
            input: Activations::new(rows, most(|it| it.query_rank.unwrap_or(0).max(it.kv_rank).max(it.nope_size))),
            queries: vec![0.0; rows * most(|it| it.query_width())],
            rows: vec![0.0; rows * most(|it| it.attention().projected_width())],
            attended: vec![0.0; rows * most(|it| it.attention().output_width())],
        }
    }
}

pub(super) struct StreamState {
    pub streams: Streams,
    /// The input of each product over the streams or the n-grams.
    pub input: Activations,
    /// The result of that product: the low rank, the streams' gates, or the n-grams' keys and value.
    pub product: Vec<f32>,
}

impl StreamState {
    fn new(config: &Config, spec: StreamsSpec, rows: usize) -> Self {
        let widest = (config.streams_width() + config.hidden_size).max(spec.rank + spec.count);
        Self {
            streams: Streams::new(spec, config.hidden_size, rows),
            input: Activations::new(rows, widest.max(config.ngrams.map_or(0, |ngrams| ngrams.width()))),
            product: vec![0.0; rows * widest],
        }
    }
}
