#!/usr/bin/env python3
"""Make a tiny random model of each of Qwen's hybrids, as make.py does for the other families.

usage: make_hybrids.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

Each has an MTP head, as the published models do. qwen35 lies inside a multimodal checkpoint.
"""

import itertools
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from make import COMMON, Config, convert, fresh_folder, logits, new_model, routes_firmly, save
from make_mtp import add_head, guesses, new_head
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel

# More than a chunk of a prompt on the CPU.
TOKENS = 140
DELTA, FULL = "linear_attention", "full_attention"

HYBRID: Config = {
    "max_position_embeddings": 1024,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MIXTURE: Config = {
    **HYBRID,
    "num_hidden_layers": 3,
    "layer_types": [DELTA, FULL, DELTA],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MODELS: dict[str, Config] = {
    "qwen35": {
        **HYBRID,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "intermediate_size": 96,
        "linear_num_value_heads": 6,
    },
    "qwen35-moe": {**MIXTURE, "model_type": "qwen3_5_moe_text", "partial_rotary_factor": 0.5},
    "qwen3-next": {**MIXTURE, "model_type": "qwen3_next", "tie_word_embeddings": False},
}
VISION: Config = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "num_position_embeddings": 4,
}


def new_hybrid(config: Config, seed: int) -> PreTrainedModel:
    model = new_model(config, seed)
    for name, values in model.named_parameters():
        if name.endswith("A_log"):
            # Some heads remember the whole text.
            values.copy_(values.uniform_(-5, 0.5).half())
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            # These are stored less 1.
            values.sub_(1)
    return model


def inside_multimodal(model: PreTrainedModel, config: Config) -> PreTrainedModel:
    vision = VISION | {"out_hidden_size": model.config.hidden_size}
    settings = AutoConfig.for_model(
        config["model_type"].removesuffix("_text"),
        text_config=COMMON | config,
        vision_config=vision,
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(settings, attn_implementation="eager")
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole.float().eval()


def widen_rates(folder: Path) -> None:
    """The converter takes their exponential in the type that they are stored in, which as f16 would round them."""
    tensors = load_file(folder / "model.safetensors")
    wide = {name: values.float() for name, values in tensors.items() if name.endswith("A_log")}
    save_file(tensors | wide, folder / "model.safetensors", {"format": "pt"})


def make(converter: dict[str, Any], config: Config, folder: Path, is_multimodal: bool) -> None:
    tokens = torch.randint(256, (TOKENS,), generator=torch.Generator().manual_seed(1), dtype=torch.int32)
    model = next(it for it in (new_hybrid(config, seed) for seed in itertools.count()) if routes_firmly(it, tokens))
    whole = inside_multimodal(model, config) if is_multimodal else model
    reference = {"logits": logits(whole, tokens), "tokens": tokens}
    head = new_head(model)
    guessed = {"logits": guesses(model, head, tokens)}
    save(whole, folder)
    add_head(folder, head)
    widen_rates(folder)
    convert(converter, folder)
    save_file(reference, folder / "reference.safetensors")
    save_file(guessed, folder / "mtp_reference.safetensors")


def main(converter_path: str, only: list[str]) -> None:
    torch.set_grad_enabled(False)
    sys.path.append(str(Path(converter_path).parent))
    converter = runpy.run_path(converter_path)
    for name, config in MODELS.items():
        if not only or name in only:
            make(converter, config, fresh_folder(name), is_multimodal=name == "qwen35")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
