#!/usr/bin/env python3
"""Make a tiny random model of Granite, Mistral 3, Phi-3 and Muse Glimmer, as make.py does for the other families.

usage: make_llama_kin.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

mistral3 and muse-glimmer lie inside multimodal checkpoints. The reference of phi3 also has `short_logits`, after only
as many tokens as its original context holds, on which transformers takes RoPE's short factors.
"""

from pathlib import Path

import torch
from make import COMMON, GATED, Config, logits
from recipe import FULL, SLIDING, UNTIED, VISION, Recipe, make_all
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

ORIGINAL_CONTEXT = 32
GRANITE: Config = {
    **COMMON,
    **GATED,
    "model_type": "granite",
    "hidden_size": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "rope_scaling": None,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE_MOE: Config = {
    **GRANITE,
    "model_type": "granitemoe",
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
MISTRAL3: Config = {
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 8},
    "text_config": {
        **UNTIED,
        **GATED,
        "model_type": "ministral3",
        "hidden_size": 32,
        "head_dim": 24,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "type": "yarn",
            "rope_theta": 100.0,
            "factor": 8.0,
            "original_max_position_embeddings": 16,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
}
PHI3: Config = {
    **COMMON,
    **GATED,
    "model_type": "phi3",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 257,
    "rms_norm_eps": 1e-5,
    "sliding_window": 21,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "rope_theta": 100.0,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.125, 1.25, 1.5, 1.75, 2.0],
        "long_factor": [1.25, 1.5, 2.25, 3.0, 4.5, 6.0],
    },
}
MUSE_GLIMMER: Config = {
    "model_type": "muse_glimmer",
    "out_hidden_size": 32,
    "projector_hidden_size": 8,
    "vision_config": VISION,
    "text_config": {
        **UNTIED,
        "model_type": "muse_glimmer_text",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "layer_types": [SLIDING, SLIDING, SLIDING, FULL],
        "layer_rope_theta": [500.0, 500.0, 500.0, 0],
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "sliding_window": 13,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": 1.5,
        "output_multiplier": 1.75,
        "final_logit_softcapping": 3.0,
    },
}


def add_short_logits(folder: Path, model: PreTrainedModel, tokens: torch.Tensor) -> None:
    path = folder / "reference.safetensors"
    save_file(load_file(path) | {"short_logits": logits(model, tokens[:ORIGINAL_CONTEXT])}, path)


def adjust_muse(name: str, values: torch.Tensor) -> None:
    if name.endswith("layernorm.weight"):
        # These are stored less 1.
        values.sub_(1)
    elif name.endswith(("o_proj.weight", "down_proj.weight")):
        # A sublayer's output is faint enough to tell the epsilon of the norm after it from that of the others.
        values.div_(64)


RECIPES = {
    "granite": Recipe(GRANITE),
    "granite-moe": Recipe(GRANITE_MOE),
    "mistral3": Recipe(MISTRAL3),
    "phi3": Recipe(PHI3, extend=add_short_logits),
    "muse-glimmer": Recipe(MUSE_GLIMMER, adjust_muse),
}

if __name__ == "__main__":
    make_all(RECIPES, __doc__)
