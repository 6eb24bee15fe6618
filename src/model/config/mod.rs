//! An architecture as data: everything that the forward pass needs beside the weights.

mod attention;
mod ffn;
mod recurrent;
mod rope;

pub(crate) use attention::{
    AttentionSpec, HeadNorm, IndexerSpec, KvSource, LatentSpec, MAX_INDEXER_HEADS, MAX_KEY_SIZE,
};
pub(crate) use ffn::{DenseSpec, ExpertGroups, Ffn, MAX_EXPERTS, MoeSpec, Scoring, SharedJoin};
pub(crate) use recurrent::{DeltaNetSpec, MambaSpec};
pub(crate) use rope::{LongRope, QueryTemperature, RopeSpec, RotationLayout};

/// The largest head of a recurrent mixer or of an indexer.
pub(crate) const MAX_HEAD_SIZE: usize = 256;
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
    /// The rotations of the layers that have a sliding window, if they have their own.
    pub window_rope: Option<RopeSpec>,
    pub scalars: Scalars,
    /// There is at least one.
    pub layers: Vec<LayerSpec>,
    pub output_norm: NormSpec,
    /// `None` for the usual single residual stream.
    pub streams: Option<StreamsSpec>,
    /// Only a model with several `streams` has any.
    pub ngrams: Option<NgramSpec>,
    /// The size of the embedding that each layer has of each token, or 0 if the layers have none. It is a multiple of 8.
    pub layer_embedding_size: usize,
}

/// What becomes of a token's embedding, and of its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scalars {
    /// Whether the embedding passes through the output's kind of norm, with no weights.
    pub normalises_embedding: bool,
    pub embedding_scale: f32,
    pub logit_scale: f32,
    /// The soft cap on the logits: each scaled logit z becomes `cap tanh(z / cap)`.
    pub logit_cap: Option<f32>,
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

/// Embeddings of the n-grams that end at a token, which join the streams before one layer. Their files call them PLE.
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
    /// The epsilon of the RMS norms after the blocks, in a layer that has weights for those.
    pub post_norm_epsilon: f32,
    /// Whether the feed-forward block and its predictor read the layer's input, without the mixer's output.
    pub parallel: bool,
}

/// The block through which a token sees earlier ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(AttentionSpec),
    Latent(LatentSpec),
    DeltaNet(DeltaNetSpec),
    Mamba(MambaSpec),
    /// The layer has only a feed-forward block.
    None,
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

impl Config {
    /// The greatest `size` of any layer.
    pub(crate) fn most(&self, size: impl Fn(&LayerSpec) -> usize) -> usize {
        self.layers.iter().map(size).max().unwrap_or(0)
    }

    /// The most experts that a token uses in one layer, or 0 if the model has none.
    pub(crate) fn most_top_k(&self) -> usize {
        self.most(|layer| layer.ffn.moe().map_or(0, |moe| moe.top_k))
    }

    /// The widest row of queries in any layer's attention. A layer with no attention counts as 1.
    pub(crate) fn most_query_width(&self) -> usize {
        self.most(|layer| layer.attention().map_or(1, |attention| attention.query_width()))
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
        self.ngrams.is_some() || self.layers.iter().any(|layer| layer.mixer.is_recurrent() || layer.indexer().is_some())
    }

    /// The floats that the host reads for each token from a table on disk: that of the n-grams, or of the layers' embeddings.
    pub(crate) fn table_pitch(&self) -> usize {
        self.ngrams.map_or(self.layer_embeddings_width(), |ngrams| ngrams.pitch())
    }

    /// The size of a token's embeddings for all the layers together.
    pub(crate) fn layer_embeddings_width(&self) -> usize {
        self.layers.len() * self.layer_embedding_size
    }

    /// Whether a gate that is not positive switches its neuron off, in every layer.
    pub(crate) fn is_relu(&self) -> bool {
        self.layers.iter().all(|layer| layer.ffn.is_relu())
    }
}

impl Scalars {
    pub(crate) const NONE: Self =
        Self { normalises_embedding: false, embedding_scale: 1.0, logit_scale: 1.0, logit_cap: None };
}

impl LayerSpec {
    /// A layer whose blocks run one after the other, and add straight to the residual stream.
    pub(crate) fn new(mixer: Mixer, ffn: Ffn, norm: NormSpec) -> Self {
        Self { mixer, ffn, norm, post_norm_epsilon: norm.epsilon, parallel: false }
    }

    /// The attention that runs over this layer's cache, or over one that it shares.
    pub(crate) fn attention(&self) -> Option<AttentionSpec> {
        match self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Latent(latent) => Some(latent.attention()),
            Mixer::DeltaNet(_) | Mixer::Mamba(_) | Mixer::None => None,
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
            Self::Latent(latent) => latent.projected_width(),
            Self::DeltaNet(delta_net) => delta_net.projected_width(),
            Self::Mamba(mamba) => mamba.projected_width(),
            Self::None => 0,
        }
    }

    /// The columns of the output matrix.
    pub(crate) fn output_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.output_width(),
            Self::Latent(latent) => latent.output_width(),
            Self::DeltaNet(delta_net) => delta_net.value_width(),
            Self::Mamba(mamba) => mamba.inner_width(),
            Self::None => 0,
        }
    }

    /// The floats of a sequence's recurrent state, or 0 if the mixer has none.
    pub(crate) fn state_floats(&self) -> usize {
        match self {
            Self::DeltaNet(delta_net) => delta_net.state_floats(),
            Self::Mamba(mamba) => mamba.state_floats(),
            Self::Attention(_) | Self::Latent(_) | Self::None => 0,
        }
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.state_floats() > 0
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
