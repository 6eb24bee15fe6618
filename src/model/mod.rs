//! What a model is, whatever file it came from: its config, and its weights by role.

mod activation;
mod attention_reader;
mod cache_type;
mod checks;
mod config;
mod config_json;
mod contents;
mod counts;
mod delta_net_reader;
mod families;
mod fingerprint;
mod from_folder;
mod from_gguf;
mod gguf_attention;
mod gguf_keys;
mod gguf_rope;
mod indexer_reader;
mod inventory;
mod json_rope;
mod latent_reader;
mod layer_embedding_reader;
mod layer_reader;
pub(crate) mod made_up;
mod mamba_reader;
mod matrix;
mod moe_reader;
pub(crate) mod mtp;
mod neutral;
mod ngram_reader;
mod ngram_table;
pub(crate) mod prepared;
#[cfg(test)]
pub(crate) mod published;
mod quantisation;
mod relu_names;
mod rope;
pub(crate) mod sketch;
mod source;
mod spare;
mod streams_reader;
mod tensor_names;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod vectors;
mod weights;

pub(crate) use activation::{Activation, TAIL_COEFFICIENTS, TAIL_SCALE, TANH_GELU_COEFFICIENTS};
pub use cache_type::CacheType;
pub(crate) use config::{
    AttentionSpec, Config, DeltaNetSpec, DenseSpec, ExpertGroups, Ffn, HeadNorm, IndexerSpec, KvSource, LatentSpec,
    LayerSpec, LongRope, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_INDEXER_HEADS, MAX_KEY_SIZE, MAX_NGRAM_ROW, MambaSpec, Mixer,
    MoeSpec, NgramSpec, Norm, NormSpec, QueryTemperature, RopeSpec, RotationLayout, Scalars, Scoring, SharedJoin,
    StreamsSpec,
};
pub(crate) use contents::Contents;
pub(crate) use matrix::Matrix;
pub(crate) use ngram_table::NgramTable;
pub use quantisation::Quantisation;
pub(crate) use vectors::{BranchNorms, LayerVectors, MoeVectors, PostNorms, RecurrentVectors};
pub(crate) use weights::{
    DenseWeights, Down, Expert, GateBias, HyperConnection, IndexerWeights, LatentWeights, LayerEmbeddingWeights,
    LayerEmbeddings, LayerWeights, MoeWeights, MtpInput, NgramWeights, Predictor, Weights,
};
