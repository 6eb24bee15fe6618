//! The kinds of feed-forward block.

use crate::model::Activation;

/// The GPU routes with a thread for each expert, in one workgroup.
pub(crate) const MAX_EXPERTS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ffn {
    Dense(DenseSpec),
    Moe(MoeSpec),
    /// The layer has only a mixer.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DenseSpec {
    /// The number of neurons; a multiple of 32.
    pub ffn_size: usize,
    pub activation: Activation,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeSpec {
    /// At most [`MAX_EXPERTS`].
    pub experts: usize,
    /// How many experts a token uses: those with the highest scores.
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the weights of the experts that are used add up to 1, before they are scaled.
    pub renormalises: bool,
    /// What every expert's weight is multiplied by.
    pub weight_scale: f32,
    pub groups: Option<ExpertGroups>,
    pub expert: DenseSpec,
    /// An expert that every token uses.
    pub shared: Option<DenseSpec>,
    pub shared_join: SharedJoin,
}

/// What turns a router's logits into weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scoring {
    Softmax,
    /// Each expert also has a bias, which counts in the choice but not in the weight.
    Sigmoid,
}

/// Runs of neighbouring experts, of which a token may use only the best. Under a softmax a group scores as its best expert
/// does, and under a sigmoid as its two best together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExpertGroups {
    /// Divides the number of experts.
    pub count: usize,
    pub kept: usize,
}

/// How a shared expert's output joins that of the routed ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SharedJoin {
    Added,
    /// It is multiplied by the sigmoid of one more row of the router.
    Gated,
    /// The shared expert, the router and the routed experts each have a norm before them, and both outputs have one after.
    Normed,
}

impl MoeSpec {
    /// What is added to the sum of the chosen weights, since sigmoids may all be zero.
    pub(crate) const LEAST_TOTAL: f32 = 1e-20;

    /// Experts under a plain softmax, with none shared.
    pub(crate) fn new(experts: usize, top_k: usize, renormalises: bool, expert: DenseSpec) -> Self {
        Self {
            experts,
            top_k,
            scoring: Scoring::Softmax,
            renormalises,
            weight_scale: 1.0,
            groups: None,
            expert,
            shared: None,
            shared_join: SharedJoin::Added,
        }
    }

    /// The same, beside a shared expert of `ffn_size` neurons.
    pub(crate) fn with_shared(self, ffn_size: usize, shared_join: SharedJoin) -> Self {
        Self { shared: Some(DenseSpec { ffn_size, ..self.expert }), shared_join, ..self }
    }
}

impl Ffn {
    /// The neurons that no router chooses among: the whole of a dense block, or a mixture's shared expert.
    pub(crate) fn dense(&self) -> Option<DenseSpec> {
        match self {
            Self::Dense(dense) => Some(*dense),
            Self::Moe(moe) => moe.shared,
            Self::None => None,
        }
    }

    /// The number of neurons in [`Self::dense`].
    pub(crate) fn dense_size(&self) -> usize {
        self.dense().map_or(0, |dense| dense.ffn_size)
    }

    pub(crate) fn moe(&self) -> Option<MoeSpec> {
        match self {
            Self::Moe(moe) => Some(*moe),
            Self::Dense(_) | Self::None => None,
        }
    }

    pub(crate) fn activation(&self) -> Option<Activation> {
        match self {
            Self::Dense(dense) => Some(dense.activation),
            Self::Moe(moe) => Some(moe.expert.activation),
            Self::None => None,
        }
    }

    /// Whether a gate that is not positive switches its neuron off.
    pub(crate) fn is_relu(&self) -> bool {
        self.activation().is_some_and(Activation::is_relu)
    }

    /// The most neurons that one token runs in one step.
    pub(crate) fn neurons_at_once(&self) -> usize {
        let routed = self.moe().map_or(0, |moe| moe.top_k * moe.expert.ffn_size);
        routed.max(self.dense_size())
    }
}
