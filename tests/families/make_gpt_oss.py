#!/usr/bin/env python3
"""Make two tiny random models of gpt-oss, as make.py does for the other families.

usage: make_gpt_oss.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

gpt-oss has its experts in MXFP4, as published. gpt-oss-bf16 has them as transformers saves them, and has no GGUF.
"""

import torch
from make import Config
from recipe import FULL, SLIDING, UNTIED, Recipe, Tensors, make_all
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

GPT_OSS: Config = {
    **UNTIED,
    "model_type": "gpt_oss",
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "attention_bias": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 13,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}
QUANTISED: Config = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
EXPERT_MATRICES = ("experts.gate_up_proj", "experts.down_proj")
# The standard deviation of the gates and ups, so that about one in twelve passes the limit on each side.
SPREAD = 5


def quantised(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The MXFP4 blocks and scales that are nearest to experts' matrices of [expert, input, output]."""
    blocks = matrices.float().transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / max(FP4_VALUES)).log2().ceil()
    codes = ((blocks / exponents[..., None].exp2())[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte().contiguous(), (exponents + 127).byte().contiguous()


def adjust(name: str, values: torch.Tensor) -> None:
    if name.endswith("sinks"):
        # A sink weighs about as much as all the keys of a window.
        values.normal_(3, 1)
    elif name.endswith("gate_up_proj"):
        values.normal_(0, SPREAD * values.shape[1] ** -0.5)
    elif name.endswith("down_proj"):
        values.normal_(0, SPREAD**-2 * values.shape[1] ** -0.5)
    values.copy_(values.half().bfloat16())


def adjust_to_mxfp4(name: str, values: torch.Tensor) -> None:
    adjust(name, values)
    if name.endswith(EXPERT_MATRICES):
        values.copy_(convert_moe_packed_tensors(*quantised(values), dtype=torch.float32))


def publish_bf16(tensors: Tensors) -> None:
    tensors.update({name: values.bfloat16() for name, values in tensors.items()})


def publish_mxfp4(tensors: Tensors) -> None:
    publish_bf16(tensors)
    for name in [name for name in tensors if name.endswith(EXPERT_MATRICES)]:
        matrices = tensors.pop(name)
        blocks, scales = quantised(matrices)
        assert torch.equal(convert_moe_packed_tensors(blocks, scales), matrices)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}


RECIPES = {
    "gpt-oss": Recipe(GPT_OSS | {"quantization_config": QUANTISED}, adjust_to_mxfp4, publish_mxfp4),
    "gpt-oss-bf16": Recipe(
        GPT_OSS | {"hidden_size": 32, "intermediate_size": 64, "num_local_experts": 3},
        adjust,
        publish_bf16,
        has_gguf=False,
    ),
}

if __name__ == "__main__":
    make_all(RECIPES, __doc__)
