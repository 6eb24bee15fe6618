//! The families of models that run. Each has a file, which says what its tensors are called and what its layers are.

mod blocks;
mod falcon;
mod family;
mod hybrid;
mod llama;
mod mixtral;
mod names;
mod opt;
mod qwen;
mod qwen35;
mod qwen3next;
mod qwen4;
mod qwen_moe;
mod role;
mod smollm3;

pub(super) use family::{Family, GgufLayer};
pub(super) use role::{Block, ConnectionPart, FIRST_POSITION_ROW, Role};

pub(super) const GGUF_FAMILIES: &[Family] = &[
    llama::LLAMA,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen_moe::QWEN2_MOE,
    qwen_moe::QWEN3_MOE,
    qwen3next::QWEN3_NEXT,
    qwen35::QWEN35,
    qwen35::QWEN35_MOE,
    qwen4::QWEN4,
    smollm3::SMOLLM3,
    falcon::FALCON,
    opt::OPT,
    llama::BAMBOO,
];

pub(super) const SAFETENSORS_FAMILIES: &[Family] = &[
    llama::LLAMA_FOLDER,
    llama::MISTRAL_FOLDER,
    qwen::QWEN2_FOLDER,
    qwen::QWEN3_FOLDER,
    mixtral::MIXTRAL_FOLDER,
    mixtral::TURBO_SPARSE_FOLDER,
    qwen_moe::QWEN2_MOE_FOLDER,
    qwen_moe::QWEN3_MOE_FOLDER,
    qwen3next::QWEN3_NEXT_FOLDER,
    qwen35::QWEN35_FOLDER,
    qwen35::QWEN35_MOE_FOLDER,
    qwen4::QWEN4_EXP_FOLDER,
    qwen4::QWEN4_MOE_FOLDER,
    smollm3::SMOLLM3_FOLDER,
    falcon::FALCON_FOLDER,
    opt::OPT_FOLDER,
];
