//! An architecture as data: everything that the forward pass needs beside the weights.

use super::Activation;

/// The GPU routes with a thread for each expert, in one workgroup.
pub(crate) const MAX_EXPERTS: usize = 512;
/// The largest head of any mixer.
pub(crate) const MAX_HEAD_SIZE: usize = 256;
/// The most query heads of an indexer. A GPU holds a token's in the memory of one workgroup.
pub(crate) const MAX_INDEXER_HEADS: usize = 16;
/// The most values in a row of an n-gram table, which is read into a buffer on the stack.
pub(crate) const MAX_NGRAM_ROW: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    /// The length of the residual stream; a multiple of 32.
    pub hidden_size: usize,
    /// The rows of the embedding and of the output head.
    pub vocab_size: usize,
    /// The longest context that the model was trained for, in tokens.
    pub max_context: usize,
    pub rope: RopeSpec,
    /// There is at least one.
    pub layers: Vec<LayerSpec>,
    pub output_norm: NormSpec,
    /// `None` for the usual single residual stream.
    pub streams: Option<StreamsSpec>,
    /// Only a model with several `streams` has any.
    pub ngrams: Option<NgramSpec>,
}

/// Several residual streams, joined by hyper-connections (Zhu et al., 2024). They start as copies of the embedding. Each
/// block reads a gated mean of their norms, and its output joins each stream by a gain from 0 to 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamsSpec {
    /// At least 2.
    pub count: usize,
    /// The rank of the product that gives the gates.
    pub rank: usize,
}

/// Embeddings of the n-grams that end at a token, which join the streams before one layer. They are also called
/// per-layer embeddings, or PLE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NgramSpec {
    pub layer: usize,
    /// The tokens in the longest n-gram; at least 2. The taps of the convolution are as many positions apart.
    pub longest: usize,
    /// How many rows of the table a token reads for each length of n-gram.
    pub heads_per_length: usize,
    /// At most [`MAX_NGRAM_ROW`].
    pub row_width: usize,
    /// How many tokens the convolution sees, its own included; at least 2.
    pub taps: usize,
    /// No n-gram reaches back past this token, and it stands in for those that are missing.
    pub end_token: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    pub mixer: Mixer,
    pub ffn: Ffn,
    /// The norm before each of the two blocks.
    pub norm: NormSpec,
    /// Whether the feed-forward block and its predictor read the layer's input, without the mixer's output.
    pub parallel: bool,
}

/// The block through which a token sees earlier ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// A multiple of 8, at most 256; `heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// How many positions a token sees, its own included, or `None` for all.
    pub window: Option<usize>,
    /// Whether queries and keys get the model's rotations.
    pub has_rope: bool,
    /// Whether the result is multiplied by the sigmoid of a gate, whose rows follow V's. It needs norms over heads.
    pub has_gate: bool,
    /// What chooses the positions that a token sees, if attention is sparse. There is then no `window`.
    pub indexer: Option<IndexerSpec>,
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

/// The gated delta rule (Yang et al., 2024). A sequence has a recurrent state of fixed size, and no keys or values.
///
/// A token's input is projected to `[q | k | v | z | beta | alpha]`: heads of queries, keys, values and output gates, and
/// then two numbers for each value head, which set how much its state learns and how much it forgets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeltaNetSpec {
    /// There are as many query heads. It divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of 8, at most 256; `value_heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// How many tokens the convolution over Q, K and V sees, its own included; at least 2.
    pub taps: usize,
    /// Whether value heads take the key heads in turn. Otherwise neighbours share one.
    pub cycles_key_heads: bool,
    /// Whether the output is multiplied by the sigmoid of z, and not by its SiLU.
    pub has_sigmoid_gate: bool,
}

/// The feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ffn {
    Dense(DenseSpec),
    Moe(MoeSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DenseSpec {
    /// The number of neurons; a multiple of 32.
    pub ffn_size: usize,
    pub activation: Activation,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MoeSpec {
    /// At most [`MAX_EXPERTS`].
    pub experts: usize,
    /// How many experts a token uses: those with the highest scores, weighted by a softmax.
    pub top_k: usize,
    /// Whether the softmax is over the experts that are used, and not over all.
    pub renormalises: bool,
    pub expert: DenseSpec,
    /// An expert that every token uses, behind a gate of its own.
    pub shared: Option<DenseSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NormSpec {
    pub kind: Norm,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Norm {
    Rms,
    /// Takes off the mean first, and adds a bias last.
    Layer,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    /// Radians a position for each pair `(2 i, 2 i + 1)` of a head, or zero for a pair that does not turn.
    /// Files that pair the two halves of a head are reordered on load, so one rotation serves all.
    pub frequencies: Vec<f32>,
    /// What the pairs that turn are multiplied by.
    pub scale: f32,
    /// How many of a head's first values belong to pairs that turn.
    pub rotated: usize,
}

impl Config {
    /// The greatest `size` of any layer.
    pub(crate) fn most(&self, size: impl Fn(&LayerSpec) -> usize) -> usize {
        self.layers.iter().map(size).max().unwrap_or(0)
    }

    /// The mixture of each layer that has one.
    pub(crate) fn moe_layers(&self) -> impl Iterator<Item = MoeSpec> {
        self.layers.iter().filter_map(|layer| layer.ffn.moe())
    }

    /// The floats of a token's residual streams together.
    pub(crate) fn streams_width(&self) -> usize {
        self.streams.map_or(1, |streams| streams.count) * self.hidden_size
    }

    /// Whether a sequence has a state, which follows one chain of tokens and cannot be cut back.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.has_delta_rule() || self.ngrams.is_some() || self.layers.iter().any(|layer| layer.indexer().is_some())
    }

    pub(crate) fn has_delta_rule(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Mixer::DeltaNet(_)))
    }

    /// Whether a gate that is not positive switches its neuron off, in every layer.
    pub(crate) fn is_relu(&self) -> bool {
        self.layers.iter().all(|layer| layer.ffn.activation().is_relu())
    }
}

impl LayerSpec {
    pub(crate) fn attention(&self) -> Option<AttentionSpec> {
        match self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        }
    }

    pub(crate) fn indexer(&self) -> Option<IndexerSpec> {
        self.attention()?.indexer
    }
}

impl Mixer {
    /// The rows of the stacked matrices that the layer's input is multiplied by.
    pub(crate) fn projected_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.projected_width(),
            Self::DeltaNet(delta_net) => delta_net.projected_width(),
        }
    }

    /// The columns of the output matrix.
    pub(crate) fn output_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.query_width(),
            Self::DeltaNet(delta_net) => delta_net.value_width(),
        }
    }
}

impl AttentionSpec {
    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    /// The rows of Q, K and V together.
    pub(crate) fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The rows of Q, K, V and any gate.
    pub(crate) fn projected_width(&self) -> usize {
        self.qkv_width() + if self.has_gate { self.query_width() } else { 0 }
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

impl NgramSpec {
    /// The least size of a stream's score whose square root is taken.
    pub(crate) const LEAST_SCORE: f32 = 1e-6;

    /// The rows of the table that a token reads.
    pub(crate) fn heads(&self) -> usize {
        (self.longest - 1) * self.heads_per_length
    }

    /// The values of a token's rows, end to end.
    pub(crate) fn width(&self) -> usize {
        self.heads() * self.row_width
    }

    /// The floats from one token's rows to the next one's.
    pub(crate) fn pitch(&self) -> usize {
        self.width().next_multiple_of(4)
    }

    /// How many positions back the convolution reaches.
    pub(crate) fn reach(&self) -> usize {
        (self.taps - 1) * self.longest
    }
}

impl DeltaNetSpec {
    /// What is added to the squared length of a query or a key before it is scaled to a length of 1.
    pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

    pub(crate) fn key_width(&self) -> usize {
        self.key_heads * self.head_size
    }

    pub(crate) fn value_width(&self) -> usize {
        self.value_heads * self.head_size
    }

    /// The rows of Q, K and V together, which are the channels of the convolution.
    pub(crate) fn qkv_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Where beta starts in a token's projection.
    pub(crate) fn beta_start(&self) -> usize {
        self.qkv_width() + self.value_width()
    }

    pub(crate) fn projected_width(&self) -> usize {
        self.beta_start() + 2 * self.value_heads
    }

    /// The head of queries and keys that a value head reads.
    pub(crate) fn key_head_of(&self, value_head: usize) -> usize {
        if self.cycles_key_heads {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }

    /// The floats in the square matrices of a sequence's state: one for each value head.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.value_width() * self.head_size
    }

    /// The floats of a sequence's state: its matrices, and then the convolution's earlier inputs.
    pub(crate) fn state_floats(&self) -> usize {
        self.matrix_floats() + (self.taps - 1) * self.qkv_width()
    }
}

impl Ffn {
    /// The neurons that no router chooses among: the whole of a dense block, or a mixture's shared expert.
    pub(crate) fn dense(&self) -> Option<DenseSpec> {
        match self {
            Self::Dense(dense) => Some(*dense),
            Self::Moe(moe) => moe.shared,
        }
    }

    /// The number of neurons in [`Self::dense`].
    pub(crate) fn dense_size(&self) -> usize {
        self.dense().map_or(0, |dense| dense.ffn_size)
    }

    pub(crate) fn moe(&self) -> Option<MoeSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(moe) => Some(*moe),
        }
    }

    pub(crate) fn activation(&self) -> Activation {
        match self {
            Self::Dense(dense) => dense.activation,
            Self::Moe(moe) => moe.expert.activation,
        }
    }

    /// The most neurons that one token runs in one step.
    pub(crate) fn neurons_at_once(&self) -> usize {
        let routed = self.moe().map_or(0, |moe| moe.top_k * moe.expert.ffn_size);
        routed.max(self.dense_size())
    }
}

impl RopeSpec {
    /// Writes the `[cos, sin]` of each pair of a head at `position`.
    pub(crate) fn rotations(&self, position: usize, out: &mut [[f32; 2]]) {
        for (frequency, rotation) in self.frequencies.iter().zip(out) {
            let (sin, cos) = (position as f64 * f64::from(*frequency)).sin_cos();
            let scale = if *frequency == 0.0 { 1.0 } else { self.scale };
            *rotation = [cos as f32 * scale, sin as f32 * scale];
        }
    }
}
