//! A layer's norms, biases and other short vectors. `V` is their values, or where a back end keeps them.

use std::sync::Arc;

/// A layer's norms, and its biases but the gate's. A [`Norm::Layer`](super::Norm) is its weights and then its biases.
#[derive(Clone, Debug)]
pub(crate) struct LayerVectors<V = Arc<[f32]>> {
    /// The weights of the norm before the mixer. With several streams, it and `ffn_norm` hold each stream's in turn.
    pub attention_norm: V,
    /// In the order of the rows of Q, K and V.
    pub qkv_bias: Option<V>,
    /// The weights of the RMS norm over queries, and then those of the one over keys. Each has one head's worth, or under
    /// [`HeadNorm::AcrossHeads`](super::HeadNorm) all the heads'.
    pub head_norms: Option<V>,
    /// A score for each head, which counts in its softmax but has no value.
    pub sinks: Option<V>,
    pub recurrent: Option<RecurrentVectors<V>>,
    pub attention_output_bias: Option<V>,
    pub ffn_norm: V,
    pub down_bias: Option<V>,
    pub post_norms: Option<PostNorms<V>>,
    pub moe: MoeVectors<V>,
}

/// The vectors of the delta rule or of Mamba-2.
#[derive(Clone, Debug)]
pub(crate) struct RecurrentVectors<V = Arc<[f32]>> {
    /// `[tap][channel]`, the oldest token's tap first. Mamba-2 has one more row, of biases.
    pub convolution: V,
    /// `[head]` of rate and bias. Each token multiplies the state by `exp(rate * softplus(step + bias))`, where the step is
    /// its alpha or its dt. Mamba-2 adds to each pair D, by which the head's input joins its output, and a zero.
    pub decay: V,
    /// The weights of an RMS norm: over each head of the delta rule's output, or for all of Mamba-2's, over each group.
    pub norm: V,
}

/// The weights of the RMS norms that each block's output passes through before it joins the residual stream.
#[derive(Clone, Debug)]
pub(crate) struct PostNorms<V = Arc<[f32]>> {
    pub attention: V,
    pub ffn: V,
    /// What the whole residual stream is multiplied by at the end of the layer.
    pub layer_scale: f32,
}

/// The vectors of a mixture. A layer with no experts has none of them.
#[derive(Clone, Debug)]
pub(crate) struct MoeVectors<V = Arc<[f32]>> {
    /// What is added to the router's logits.
    pub router_bias: Option<V>,
    /// `[expert]` of a bias that counts only in the choice, and a factor of the weight.
    pub adjustments: Option<V>,
    /// `[expert]` of the biases of its gate, its up and its down rows.
    pub expert_biases: Option<V>,
    pub branch_norms: Option<BranchNorms<V>>,
}

/// The weights of the RMS norms of [`SharedJoin::Normed`](super::SharedJoin). The shared expert reads the layer's `ffn_norm`.
#[derive(Clone, Debug)]
pub(crate) struct BranchNorms<V = Arc<[f32]>> {
    pub router: V,
    pub experts: V,
    /// For the shared expert's output, and then for the routed experts'.
    pub outputs: V,
}

impl<V> MoeVectors<V> {
    pub(crate) const NONE: Self =
        Self { router_bias: None, adjustments: None, expert_biases: None, branch_norms: None };
}

impl<V> RecurrentVectors<V> {
    pub(crate) fn map<T>(self, mut convert: impl FnMut(V) -> T) -> RecurrentVectors<T> {
        RecurrentVectors {
            convolution: convert(self.convolution),
            decay: convert(self.decay),
            norm: convert(self.norm),
        }
    }
}

impl<V> LayerVectors<V> {
    /// The vectors of a layer that has only a norm before each block.
    pub(super) fn new(attention_norm: V, ffn_norm: V) -> Self {
        Self {
            attention_norm,
            qkv_bias: None,
            head_norms: None,
            sinks: None,
            recurrent: None,
            attention_output_bias: None,
            ffn_norm,
            down_bias: None,
            post_norms: None,
            moe: MoeVectors::NONE,
        }
    }

    pub(crate) fn map<T>(self, mut convert: impl FnMut(V) -> T) -> LayerVectors<T> {
        LayerVectors {
            attention_norm: convert(self.attention_norm),
            qkv_bias: self.qkv_bias.map(&mut convert),
            head_norms: self.head_norms.map(&mut convert),
            sinks: self.sinks.map(&mut convert),
            recurrent: self.recurrent.map(|vectors| vectors.map(&mut convert)),
            attention_output_bias: self.attention_output_bias.map(&mut convert),
            ffn_norm: convert(self.ffn_norm),
            down_bias: self.down_bias.map(&mut convert),
            post_norms: self.post_norms.map(|norms| PostNorms {
                attention: convert(norms.attention),
                ffn: convert(norms.ffn),
                layer_scale: norms.layer_scale,
            }),
            moe: MoeVectors {
                router_bias: self.moe.router_bias.map(&mut convert),
                adjustments: self.moe.adjustments.map(&mut convert),
                expert_biases: self.moe.expert_biases.map(&mut convert),
                branch_norms: self.moe.branch_norms.map(|norms| BranchNorms {
                    router: convert(norms.router),
                    experts: convert(norms.experts),
                    outputs: convert(norms.outputs),
                }),
            },
        }
    }
}
