//! The parts that a tensor can play in a model.

/// What a tensor is for. Its bias, if it has one, is named as it is, with `.bias` for `.weight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::model) enum Role {
    Embedding,
    /// Learned positions, which are added to the embedding.
    Positions,
    /// The norm before attention. A parallel layer that lacks it uses `FfnNorm`.
    AttentionNorm,
    Query,
    Key,
    Value,
    /// All of Q, then K, then V.
    StackedQkv,
    /// One matrix that holds the queries, the key and the value of each KV head in turn.
    GroupedQkv,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    IndexerQuery,
    IndexerKey,
    /// `IndexerQuery` and then `IndexerKey`, in one matrix.
    IndexerStackedQueryKey,
    IndexerQueryNorm,
    IndexerKeyNorm,
    /// A delta rule's Q, then K, then V.
    DeltaQkv,
    /// The gate on a delta rule's output, which is called z.
    DeltaGate,
    /// `DeltaQkv` and `DeltaGate` in one matrix: one after the other, or for each key head in turn.
    DeltaStackedQkvz,
    DeltaGroupedQkvz,
    DeltaBeta,
    DeltaAlpha,
    /// `DeltaBeta` and `DeltaAlpha` in one matrix: one after the other, or for each key head in turn.
    DeltaStackedBetaAlpha,
    DeltaGroupedBetaAlpha,
    DeltaConvolution,
    /// Each value head's rate of decay, which is negative, or else the logarithm of its size.
    DeltaRate,
    DeltaLogRate,
    DeltaAlphaBias,
    DeltaNorm,
    DeltaOutput,
    FfnNorm,
    /// The matrix whose output is activated. Families with no `Up` call this one "up".
    Gate,
    Up,
    Down,
    DownByNeuron,
    PredictorReduce,
    PredictorExpand,
    Router,
    /// One row, whose sigmoid scales the shared expert's output.
    SharedGate,
    SharedExpertGate,
    SharedExpertUp,
    SharedExpertDown,
    /// One tensor for all of a layer's experts, or one for each, where `@` stands for the expert.
    ExpertGate,
    ExpertUp,
    ExpertDown,
    /// One tensor that holds, for each expert, its gate and then its up.
    ExpertGateUp,
    /// A part of a hyper-connection. Its norm has the role of the norm that it replaces.
    Connection(Block, ConnectionPart),
    /// One tensor, or several that each hold some of the rows, where `@` stands for the shard.
    NgramTable,
    NgramKey,
    NgramValue,
    NgramKeyNorm,
    NgramQueryNorm,
    NgramConvolutionNorm,
    NgramConvolution,
    /// The constants of the n-grams' hash, which a GGUF has among its keys.
    NgramMultipliers,
    NgramHeadSizes,
    NgramHeadOffsets,
    OutputNorm,
    Output,
    /// What each RoPE frequency is divided by.
    RopeDivisors,
}

/// What reads the residual streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::model) enum Block {
    Mixer,
    Ffn,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::model) enum ConnectionPart {
    Down,
    Inject,
    /// `Down` and then `Inject`, in one matrix.
    StackedDownInject,
    Up,
}

/// Names of tensors, in which `#` stands for the layer.
pub(super) type Names = &'static [(Role, &'static str)];

/// The row of [`Role::Positions`] that the first token reads.
pub(in crate::model) const FIRST_POSITION_ROW: usize = 2;
