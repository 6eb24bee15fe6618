#!/usr/bin/env python3
"""Make tiny random models of DeepSeek and of the families that took its router, as make.py does for the others.

usage: make_deepseek_kin.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

Each of GLM's has an MTP head, with mtp_reference.safetensors as make_hybrids.py makes it.
"""

import copy
import itertools
from pathlib import Path

import torch
from firmness import FIRM_GAP, Gaps
from make import Config
from make_hybrids import widen_rates
from make_mtp import guesses, published
from make_qwen4 import GUESSES, SHARPNESS
from recipe import UNTIED, Recipe, make_all
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel

MIXTURE: Config = {
    **UNTIED,
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "hidden_act": "silu",
    "rope_theta": 100.0,
}
LATENT: Config = {
    **MIXTURE,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-6,
}
YARN: Config = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
GLM4_MOE: Config = {
    **MIXTURE,
    "model_type": "glm4_moe",
    "num_key_value_heads": 2,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "use_qk_norm": True,
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
}
GLM4_MOE_LITE: Config = {
    **LATENT,
    "model_type": "glm4_moe_lite",
    "topk_method": "noaux_tc",
    "partial_rotary_factor": 1.0,
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK_V3: Config = {
    **LATENT,
    "model_type": "deepseek_v3",
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
DEEPSEEK_V2: Config = {
    **LATENT,
    "model_type": "deepseek_v2",
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "v_head_dim": 48,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "moe_layer_freq": 1,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
MINIMAX_M2: Config = {
    **UNTIED,
    "model_type": "minimax_m2",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
}
NEMOTRON_H_MOE: Config = {
    **UNTIED,
    "model_type": "nemotron_h",
    "hidden_size": 32,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "MEM*E",
    "num_key_value_heads": 2,
    "head_dim": 16,
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "chunk_size": 16,
    "mlp_hidden_act": "relu2",
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# GLM's names for a head's own tensors, within the layer after the last, by Qwen's.
HEAD_NAMES = {
    "mtp.fc.weight": "eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "hnorm.weight",
    "mtp.norm.weight": "shared_head.norm.weight",
}


def new_head(model: PreTrainedModel, seed: int) -> MtpModel:
    model = copy.deepcopy(model)
    # A head's layer has experts, though transformers numbers it 0.
    model.config.num_mtp_layers, model.config.first_k_dense_replace = 1, 0
    model.config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel(model, 1).float().eval()
    torch.manual_seed(seed)
    for name, values in head.layers.state_dict().items():
        if name.endswith("bias"):
            values.normal_(0, 0.15)
        elif values.dim() == 1:
            values.uniform_(0.5, 1.5).mul_(SHARPNESS if "post_norm" in name else 1)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
        values.copy_(values.half())
    return head


def is_firm(model: PreTrainedModel, head: MtpModel, tokens: torch.Tensor) -> bool:
    """Whether no guess could turn on rounding. A head has one layer, so only its last row's choices count."""
    with Gaps() as gaps:
        rows = guesses(model, head, tokens, GUESSES)
    likeliest = rows.topk(2).values
    return all(gap >= FIRM_GAP for gap in [*(each[-1] for each in gaps.found), *(likeliest[:, 0] - likeliest[:, 1])])


def add_head(folder: Path, model: PreTrainedModel, tokens: torch.Tensor) -> None:
    head = next(it for it in (new_head(model, seed) for seed in itertools.count()) if is_firm(model, it, tokens))
    tensors, layer = load_file(folder / "model.safetensors"), f"model.layers.{model.config.num_hidden_layers}."
    for name, values in published(head).items():
        tensors[layer + HEAD_NAMES.get(name, name.removeprefix("mtp.layers.0."))] = values
    if model.config.model_type == "glm4_moe":
        # Some published heads carry copies of these two.
        tensors[layer + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[layer + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_file({"logits": guesses(model, head, tokens, GUESSES)}, folder / "mtp_reference.safetensors")


def adjust_mamba(name: str, values: torch.Tensor) -> None:
    if name.endswith("A_log"):
        # The first head remembers the whole text, and the last hardly a token.
        values.uniform_(-0.5, 0.5).add_(torch.linspace(-5, 0, len(values)))


RECIPES = {
    "glm4-moe": Recipe(GLM4_MOE, extend=add_head),
    "minimax-m2": Recipe(MINIMAX_M2),
    "glm4-moe-lite": Recipe(GLM4_MOE_LITE, extend=add_head),
    "deepseek-v3": Recipe(DEEPSEEK_V3),
    "deepseek-v2": Recipe(DEEPSEEK_V2),
    "nemotron-h-moe": Recipe(NEMOTRON_H_MOE, adjust_mamba, extend=lambda folder, *_: widen_rates(folder)),
}

if __name__ == "__main__":
    make_all(RECIPES, __doc__)
