//! The families of models that run. Each has a file, which says what its tensors are called and what its layers are.

mod blocks;
mod deepseek2;
mod falcon;
mod family;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod hybrid;
mod llama;
mod minimax_m2;
mod mistral3;
mod mixtral;
mod muse_glimmer;
mod names;
mod nemotron_h;
mod opt;
mod phi3;
mod qwen;
mod qwen35;
mod qwen3next;
mod qwen4;
mod qwen_moe;
mod role;
mod scaled_moe;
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
    granite::GRANITE,
    granite::GRANITE_MOE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    mistral3::MISTRAL3,
    phi3::PHI3,
    muse_glimmer::MUSE_GLIMMER,
    glm4_moe::GLM4_MOE,
    minimax_m2::MINIMAX_M2,
    deepseek2::DEEPSEEK2,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_MOE,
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
    granite::GRANITE_FOLDER,
    granite::GRANITE_MOE_FOLDER,
    gemma3::GEMMA3_FOLDER,
    gemma4::GEMMA4_FOLDER,
    gemma4::GEMMA4_UNIFIED_FOLDER,
    gpt_oss::GPT_OSS_FOLDER,
    mistral3::MINISTRAL3_FOLDER,
    phi3::PHI3_FOLDER,
    muse_glimmer::MUSE_GLIMMER_FOLDER,
    glm4_moe::GLM4_MOE_FOLDER,
    minimax_m2::MINIMAX_M2_FOLDER,
    deepseek2::DEEPSEEK_V2_FOLDER,
    deepseek2::DEEPSEEK_V3_FOLDER,
    deepseek2::GLM4_MOE_LITE_FOLDER,
    nemotron_h::NEMOTRON_H_FOLDER,
    falcon::FALCON_FOLDER,
    opt::OPT_FOLDER,
];
