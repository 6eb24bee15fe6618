//! The kinds of attention.

use crate::format::block::GROUP;

/// The largest head of attention, and the largest latent with its rotated key.
pub(crate) const MAX_KEY_SIZE: usize = 576;
/// The most query heads of an indexer. A GPU holds a token's in the memory of one workgroup.
pub(crate) const MAX_INDEXER_HEADS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// A multiple of 8, at most [`MAX_KEY_SIZE`]; `heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// What the product of a query and a key is multiplied by.
    pub score_scale: f32,
    /// How many positions a token sees, its own included, or `None` for all.
    pub window: Option<usize>,
    /// Whether queries and keys get the model's rotations.
    pub has_rope: bool,
    /// Whether the result is multiplied by the sigmoid of a gate, whose rows follow V's. It needs norms over heads.
    pub has_gate: bool,
    /// What the norms over heads cover, in a layer that has weights for them.
    pub head_norm: HeadNorm,
    pub kv_source: KvSource,
    /// What chooses the positions that a token sees, if attention is sparse. There is then no `window`.
    pub indexer: Option<IndexerSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadNorm {
    /// Each query head and each key head has a norm.
    QueriesAndKeys,
    /// The same, but the file has no weights for them.
    Unweighted,
    /// Each value head has one too, with no weights.
    WithValues,
    /// One norm spans all the query heads, and another all the key heads.
    AcrossHeads,
}

/// Where attention's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KvSource {
    Own,
    /// The layer has only queries, and reads the cache of this earlier layer.
    Layer(usize),
    /// The cache holds only keys, whose first `value_size` numbers also serve as the values.
    Keys {
        value_size: usize,
    },
}

/// Multi-head latent attention (DeepSeek-AI, 2024). A token caches one latent and one rotated key, which all heads share.
///
/// No head's key or value is ever computed. A query is instead mapped into the latent's space, attends to the latents, and
/// only its result is mapped to a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LatentSpec {
    pub heads: usize,
    /// The rank of the queries' projection, unless that is one matrix.
    pub query_rank: Option<usize>,
    /// The size of the latent; a multiple of 8.
    pub kv_rank: usize,
    /// The part of a query head that RoPE leaves alone, and the part that follows it and turns. Both are multiples of 8.
    pub nope_size: usize,
    pub rope_size: usize,
    pub value_size: usize,
    /// What the product of a query and a key is multiplied by.
    pub score_scale: f32,
}

/// Block-sparse attention. A token sees the whole blocks of positions that score highest, and its own unfinished block.
///
/// A block's key is the norm of the mean of its tokens' keys, rotated to its first position. Its score is the sum, over the
/// token's query heads, of the ReLU of their product with that key. Of blocks with equal scores, the earlier is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IndexerSpec {
    /// The query heads, which share one key.
    pub heads: usize,
    /// A multiple of 8, at most 256, and no less than the values that RoPE turns.
    pub head_size: usize,
    /// The positions in a block; at most 64.
    pub block_tokens: usize,
    /// How many whole blocks a token sees.
    pub top_blocks: usize,
}

impl AttentionSpec {
    /// Dense attention over every position, with RoPE and the usual scale.
    pub(crate) fn new(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            score_scale: (head_size as f32).sqrt().recip(),
            window: None,
            has_rope: true,
            has_gate: false,
            head_norm: HeadNorm::QueriesAndKeys,
            kv_source: KvSource::Own,
            indexer: None,
        }
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    /// The size of a head's result.
    pub(crate) fn value_size(&self) -> usize {
        match self.kv_source {
            KvSource::Keys { value_size } => value_size,
            KvSource::Own | KvSource::Layer(_) => self.head_size,
        }
    }

    pub(crate) fn output_width(&self) -> usize {
        self.heads * self.value_size()
    }

    /// The heads of keys and of values that a token adds to this layer's own cache.
    pub(crate) fn appended_heads(&self) -> usize {
        match self.kv_source {
            KvSource::Own => 2 * self.kv_heads,
            KvSource::Layer(_) => 0,
            KvSource::Keys { .. } => self.kv_heads,
        }
    }

    /// The layer whose cache the layer at `index` reads.
    pub(crate) fn cache_layer(&self, index: usize) -> usize {
        match self.kv_source {
            KvSource::Layer(earlier) => earlier,
            KvSource::Own | KvSource::Keys { .. } => index,
        }
    }

    /// The rows of Q, and of any K and V, together.
    pub(crate) fn qkv_width(&self) -> usize {
        self.query_width() + self.appended_heads() * self.head_size
    }

    /// The rows of Q, K, V and any gate.
    pub(crate) fn projected_width(&self) -> usize {
        self.qkv_width() + if self.has_gate { self.query_width() } else { 0 }
    }
}

impl LatentSpec {
    /// The epsilon of the norms over the latent and the low-rank queries, whatever that of the model's other norms.
    pub(crate) const EPSILON: f32 = 1e-6;

    /// The latent's size in the cache, where zeros pad it to whole groups.
    pub(crate) fn padded_rank(&self) -> usize {
        self.kv_rank.next_multiple_of(GROUP)
    }

    /// The attention that runs over the cache.
    pub(crate) fn attention(&self) -> AttentionSpec {
        AttentionSpec {
            score_scale: self.score_scale,
            has_rope: false,
            kv_source: KvSource::Keys { value_size: self.padded_rank() },
            ..AttentionSpec::new(self.heads, 1, self.padded_rank() + self.rope_size)
        }
    }

    /// The size of a token's queries, before they are mapped into the latent's space.
    pub(crate) fn query_width(&self) -> usize {
        self.heads * (self.nope_size + self.rope_size)
    }

    /// Where the latent starts in a token's projection. The queries or their low rank come first, and the rotated key last.
    pub(crate) fn latent_start(&self) -> usize {
        self.query_rank.unwrap_or(self.query_width())
    }

    pub(crate) fn projected_width(&self) -> usize {
        self.latent_start() + self.kv_rank + self.rope_size
    }

    pub(crate) fn output_width(&self) -> usize {
        self.heads * self.value_size
    }
}

impl IndexerSpec {
    /// The rows of the queries and then the key.
    pub(crate) fn projected_width(&self) -> usize {
        (self.heads + 1) * self.head_size
    }

    /// The most positions that a token sees. Up to so many, attention is dense.
    pub(crate) fn most_visible(&self) -> usize {
        (self.top_blocks + 1) * self.block_tokens - 1
    }

    /// How many positions dense attention of this `query_width` would see in the time that a token takes to choose
    /// among so many `positions`, and to attend to its choice.
    pub(crate) fn as_dense(&self, positions: usize, query_width: usize) -> usize {
        let scoring = positions / self.block_tokens * self.heads * self.head_size;
        positions.min(self.most_visible()) + scoring / query_width
    }
}
