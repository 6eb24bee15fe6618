#!/usr/bin/env python3
"""Make tiny random models of Gemma 3 and Gemma 4, as make.py does for the other families.

usage: make_gemma.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

gemma3 and gemma4-moe lie inside multimodal checkpoints. gemma4-512 has global heads of the published size.
The activations of gemma3-loud overflow an f16, as those of the published models do. It has no GGUF, which could name
neither its scale of scores nor its pattern of layers.
"""

import torch
from make import COMMON, Config
from recipe import FULL, SLIDING, VISION, Recipe, Tensors, make_all

GEMMA: Config = {
    **COMMON,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 13,
}
# As in the published files, the bases of RoPE and the pattern of layers are left to their defaults.
GEMMA3: Config = {
    **GEMMA,
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "intermediate_size": 32,
    "query_pre_attn_scalar": 32,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3_LOUD: Config = {
    **GEMMA,
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 24,
    "sliding_window_pattern": 2,
    "rope_theta": 1000.0,
    "rope_local_base_freq": 100.0,
}
GEMMA4: Config = {
    **GEMMA,
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 258,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
}
TWO_LAYERS: Config = {**GEMMA4, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
GEMMA4_MOE: Config = {
    **TWO_LAYERS,
    "intermediate_size": 96,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "use_bidirectional_attention": "vision",
}
# Layers 3 and 4 read the caches of layers 1 and 2.
GEMMA4_E: Config = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_512: Config = {**TWO_LAYERS, "num_attention_heads": 2, "global_head_dim": 512}
# What gemma3-loud's FFN activations and residual are multiplied by.
LOUDNESS = 2**15


def adjust_gemma3(name: str, values: torch.Tensor) -> None:
    if name.endswith("norm.weight"):
        # These are stored less 1.
        values.sub_(1)


def adjust_loud(name: str, values: torch.Tensor) -> None:
    if "up_proj" in name or ".post_" in name:
        values.mul_(LOUDNESS)
    adjust_gemma3(name, values)


def adjust_gemma4(name: str, values: torch.Tensor) -> None:
    if name.endswith("k_norm.weight"):
        # Nothing else scales the scores.
        values.mul_(len(values) ** -0.5)
    elif name.endswith("router.proj.weight"):
        # The router divides its input by the root of the width.
        values.mul_(values.shape[1] ** 0.5)


def add_unused_keys_and_values(tensors: Tensors) -> None:
    """A layer that shares another's cache may still have these tensors, unused. Layer 3 gets them, and 4 does not."""
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{part}.weight"] = tensors[f"model.layers.0.self_attn.{part}.weight"].clone()


RECIPES = {
    "gemma3": Recipe({"model_type": "gemma3", "text_config": GEMMA3, "vision_config": VISION}, adjust_gemma3),
    "gemma3-loud": Recipe(GEMMA3_LOUD, adjust_loud, has_gguf=False),
    "gemma4": Recipe(GEMMA4, adjust_gemma4),
    "gemma4-moe": Recipe(
        {"model_type": "gemma4", "text_config": GEMMA4_MOE, "vision_config": VISION | {"num_key_value_heads": 1}},
        adjust_gemma4,
    ),
    "gemma4-e": Recipe(GEMMA4_E, adjust_gemma4, add_unused_keys_and_values),
    "gemma4-512": Recipe(GEMMA4_512, adjust_gemma4),
}

if __name__ == "__main__":
    make_all(RECIPES, __doc__)
