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
    /// The gate on attention's result, in a family that does not keep it among the rows of `Query`.
    AttentionGate,
    Sinks,
    AttentionOutput,
    PostAttentionNorm,
    /// The two factors of latent attention's queries, and the norm between them.
    QueryDown,
    QueryDownNorm,
    QueryUp,
    /// The latent, and then the rotated key.
    LatentDown,
    LatentNorm,
    /// The up-projection from the latent. Each head has the rows of its key, and then those of its value.
    LatentUp,
    /// The parts of `LatentUp`, with the keys' transposed.
    LatentKeyUp,
    LatentValueUp,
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
    DeltaOutput,
    /// Mamba-2's z, x, B, C and dt.
    MambaInput,
    /// Mamba-2's D.
    MambaSkip,
    MambaOutput,
    /// The convolution of a recurrent mixer.
    Convolution,
    /// Each head's rate of decay, which is negative, or else the logarithm of its size.
    DecayRate,
    DecayLogRate,
    StepBias,
    RecurrentNorm,
    FfnNorm,
    /// The matrix whose output is activated. Families with no `Up` call this one "up".
    Gate,
    Up,
    /// `Gate` and then `Up`, in one matrix.
    StackedGateUp,
    Down,
    DownByNeuron,
    PostFfnNorm,
    /// One number, which multiplies the residual stream at the end of a layer.
    LayerScale,
    PredictorReduce,
    PredictorExpand,
    Router,
    /// What is added to each expert's score, only to choose among them.
    ChoiceBias,
    /// What each expert's weight is multiplied by.
    ExpertScales,
    /// The norms around a shared expert and routed ones that run side by side.
    RouterNorm,
    ExpertsNorm,
    PostSharedExpertNorm,
    PostExpertsNorm,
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
    /// One tensor for all experts, in which gate and up rows alternate, and one for their `down`. Each matrix is either
    /// transposed, or in MXFP4 under this name with `_blocks` and `_scales`. The biases have `_bias`.
    ExpertInterleavedGateUp,
    ExpertTransposedDown,
    /// The table of the layers' embeddings, their projection from the usual one, and the norm of that.
    LayerEmbeddingTable,
    LayerEmbeddingProjection,
    LayerEmbeddingNorm,
    /// The block by which a layer's embedding joins the residual stream.
    LayerEmbeddingGate,
    LayerEmbeddingOutput,
    PostLayerEmbeddingNorm,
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
    /// What they are divided by in a text that outgrows the original context.
    LongRopeDivisors,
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
