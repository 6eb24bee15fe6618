#!/usr/bin/env python3
"""Make two tiny random models of Qwen4, as make_hybrids.py does for the earlier hybrids.

usage: make_qwen4.py CONVERT_HF_TO_GGUF.py        (needs torch, transformers and gguf)

Like the published models, each has an MTP head, and qwen4 lies inside a multimodal checkpoint.
qwen4-odd has awkward sizes and another gate. It has no GGUF, which could not name that gate.
"""

import itertools
import json
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from make import COMMON, Config, convert, fresh_folder, logits, save
from make_hybrids import DELTA, FULL, MIXTURE, TOKENS, inside_multimodal, new_hybrid, widen_rates
from make_mtp import add_head, guesses, new_head
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel

USUAL: Config = {
    **MIXTURE,
    "model_type": "qwen4_exp_text",
    "hidden_size": 32,
    "layer_types": [FULL, DELTA, FULL],
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 16,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 64,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 24,
    "split_ngram_parts": 12,
}
ODD: Config = {
    **USUAL,
    "model_type": "qwen4_moe_text",
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "layer_types": [DELTA, FULL],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "partial_rotary_factor": 1.0,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "norm_topk_prob": False,
    "output_gate_type": None,
    "hc_count": 3,
    "hc_lowrank": 5,
    "indexer_n_heads": 3,
    "indexer_head_dim": 24,
    "indexer_budget": 15,
    "indexer_compress_ratio": 3,
    "ple_layer_ids": [1],
    "ple_embed_dim": 15,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 1,
    "split_ngram_parts": 1,
}
# The positions of the token that ends a text, past which no n-gram reaches.
ENDS = [17, 29, 131, 132, 136]
# The least gap between the last choice of an expert or a block and the first that is passed over.
FIRM_GAP = 0.02
# The guesses that are recorded. The third is the first that follows two rows which are never committed.
GUESSES = 3
# What a head's logits are multiplied by, since Emberline does not go on from a guess that is very unlikely.
SHARPNESS = 8


def new_qwen4(config: Config) -> PreTrainedModel:
    model = new_hybrid(config, 0)
    for name, values in model.named_parameters():
        if ".ple.norm_" in name:
            # These are stored less 1 too.
            values.sub_(1)
    return model


@contextmanager
def noting_gaps(model: PreTrainedModel, part: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Lists each token's gap in every choice of blocks, and in every choice of experts by a part of the model."""
    module, found = sys.modules[type(model).__module__], []

    def note_gaps(scores: torch.Tensor, kept: int) -> None:
        ranked = scores.flatten(0, -2).sort(descending=True).values
        found.append((ranked[:, kept - 1] - ranked[:, kept]).nan_to_num(torch.inf))

    def select(scores: torch.Tensor, kept: int) -> torch.Tensor:
        note_gaps(scores, kept)
        return original(scores, kept)

    def note_routes(_router: torch.nn.Module, _inputs: object, outputs: tuple[torch.Tensor, ...]) -> None:
        note_gaps(outputs[0], model.config.num_experts_per_tok)

    original = module.select_topk_indices
    hooks = [it.register_forward_hook(note_routes) for name, it in part.named_modules() if name.endswith("mlp.gate")]
    with mock.patch.object(module, "select_topk_indices", select):
        yield found
    for hook in hooks:
        hook.remove()


def gaps(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    """For each token, the least gap in any layer's choice of experts or of blocks."""
    with noting_gaps(model, model) as found:
        model(tokens[None], use_cache=False)
    return torch.stack(found).min(0).values


def firm_tokens(model: PreTrainedModel) -> torch.Tensor:
    """A text in which no choice could turn on rounding."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(256, (TOKENS,), generator=generator, dtype=torch.int32)
    tokens[ENDS] = COMMON["eos_token_id"]
    while len(infirm := (gaps(model, tokens) < FIRM_GAP).nonzero()):
        position = max(at for at in range(int(infirm[0]) + 1) if at not in ENDS)
        tokens[position] = torch.randint(256, (), generator=generator)
    return tokens


def sharp_head(model: PreTrainedModel, seed: int) -> MtpModel:
    head = new_head(model, seed)
    mixer = head.layers[0].hyper_connection_mixer
    norm, down = mixer.hc_norm.weight, mixer.input_mix_weight_down.weight
    # The norm is stored less 1. Its gates stay as they were.
    norm.copy_(((norm + 1) * SHARPNESS - 1).half())
    down.copy_((down / SHARPNESS).half())
    return head


def is_firm(model: PreTrainedModel, head: MtpModel, tokens: torch.Tensor) -> bool:
    """Whether no guess could turn on rounding. A head has one layer, so only its last row's choices count."""
    with noting_gaps(model, head) as found:
        likeliest = guesses(model, head, tokens, GUESSES).topk(2).values
    return all(gap >= FIRM_GAP for gap in [*(each[-1] for each in found), *(likeliest[:, 0] - likeliest[:, 1])])


def write_as_published(folder: Path) -> None:
    """The published configs name the layers that have attention as the earlier hybrids do."""
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["layer_types"] = USUAL["layer_types"]
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def make(converter: dict[str, Any], config: Config, folder: Path) -> None:
    model = new_qwen4(config)
    tokens = firm_tokens(model)
    whole = inside_multimodal(model, config) if config is USUAL else model
    reference = {"logits": logits(whole, tokens), "tokens": tokens}
    head = next(it for it in (sharp_head(model, seed) for seed in itertools.count()) if is_firm(model, it, tokens))
    guessed = {"logits": guesses(model, head, tokens, GUESSES)}
    save(whole, folder)
    add_head(folder, head)
    if config is USUAL:
        write_as_published(folder)
        widen_rates(folder)
        # Transformers would rename those layers again, and the converter would then give them no size of block.
        with mock.patch("transformers.AutoConfig.from_pretrained", side_effect=ValueError("read config.json itself")):
            convert(converter, folder)
    save_file(reference, folder / "reference.safetensors")
    save_file(guessed, folder / "mtp_reference.safetensors")


def main(converter_path: str) -> None:
    torch.set_grad_enabled(False)
    sys.path.append(str(Path(converter_path).parent))
    converter = runpy.run_path(converter_path)
    make(converter, USUAL, fresh_folder("qwen4"))
    make(converter, ODD, fresh_folder("qwen4-odd"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
