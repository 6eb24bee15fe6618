#!/usr/bin/env python3
"""Make a tiny random model of each family, with the logits that transformers gives.

usage: make.py CONVERT_HF_TO_GGUF.py [FOLDER...]        (needs torch, transformers and gguf)

Each folder gets reference.safetensors, which holds `tokens` and the `logits` after the last few, and one or both of:
- the model as transformers saves it;
- model.gguf, from llama.cpp's converter or in PowerInfer's format. The converter leaves out sliding windows, so a model
  that has one also gets `gguf_logits`, from transformers without it.
"""

import importlib
import itertools
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "models/yardstick"))
from to_powerinfer import by_neuron, mask_neurons, parameters, write  # noqa: E402
from train_ungated import norms_and_ups  # noqa: E402

# Past one page of the cache, and past every window and original context below.
TOKENS, SCORED = 80, 12
END = "<|endoftext|>"
Config = dict[str, Any]

COMMON: Config = {
    "vocab_size": 258,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "bos_token_id": 257,
    "eos_token_id": 257,
}
GATED: Config = {"intermediate_size": 96, "num_key_value_heads": 2}
LLAMA: Config = {"model_type": "llama", **GATED}
FALCON_40B: Config = {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2}
OPT: Config = {"model_type": "opt", "ffn_dim": 96}
SCALED: Config = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}

CONVERTED: dict[str, Config] = {
    "llama2": {
        **LLAMA,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "llama3": {
        **LLAMA,
        # The converter looks for it only here.
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
    },
    "mistral": {"model_type": "mistral", **GATED, "sliding_window": 11},
    "qwen2": {
        "model_type": "qwen2",
        **GATED,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "yarn", **SCALED},
    },
    "qwen3": {
        "model_type": "qwen3",
        **GATED,
        "head_dim": 24,
        "attention_bias": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "beta_fast": 3.0,
            "beta_slow": 0.5,
            "attention_factor": 1.25,
            **SCALED,
        },
    },
    "smollm3": {"model_type": "smollm3", **GATED, "num_hidden_layers": 5, "pad_token_id": None},
    "falcon-7b": {"model_type": "falcon", "hidden_size": 96, "num_attention_heads": 3, "num_kv_heads": 1},
    "falcon-40b": FALCON_40B,
}
# The converter has no OPT, fails on Falcon's biases, and would drop a ReLU.
UNCONVERTED: dict[str, Config] = {
    "llama-relu": {**LLAMA, "hidden_act": "relu"},
    "falcon-relu": {**FALCON_40B, "activation": "relu", "bias": True, "ffn_hidden_size": 96},
    "opt": OPT,
}
EXPERTS: Config = {"num_key_value_heads": 2, "moe_intermediate_size": 32}
MIXTRAL: Config = {
    "model_type": "mixtral",
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
}
CONVERTED |= {
    "mixtral": {**MIXTRAL, "sliding_window": 11},
    "qwen2-moe": {
        "model_type": "qwen2_moe",
        **EXPERTS,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 96,
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        **EXPERTS,
        "head_dim": 24,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
}
# llama.cpp has no dense layers in these families.
UNCONVERTED |= {
    "qwen2-moe-dense-first": {
        **CONVERTED["qwen2-moe"],
        "num_hidden_layers": 3,
        "mlp_only_layers": [0],
        "intermediate_size": 160,
    },
    "qwen3-moe-alternating": {
        **CONVERTED["qwen3-moe"],
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "intermediate_size": 96,
    },
}
UNCONVERTED |= {"mixtral-relu": {**MIXTRAL, "hidden_act": "relu"}, "turbosparse": {**MIXTRAL, "hidden_act": "relu"}}
POWERINFER: dict[str, Config] = {
    "bamboo": {**LLAMA, "hidden_act": "relu"},
    "falcon": {**FALCON_40B, "activation": "relu", "ffn_hidden_size": 96},
    "opt": OPT,
}


def new_model(config: Config, seed: int = 0, relu_on_up: bool = False) -> PreTrainedModel:
    """Every weight, bias and norm is random and fits an f16. The same shapes and seed give the same weights."""
    settings = AutoConfig.for_model(**COMMON | config)
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager", experts_implementation="eager")
    for layer in model.model.layers if relu_on_up else []:
        # The gate is a view of the product that holds up too.
        layer.mlp.experts.act_fn.register_forward_hook(
            lambda module, gates, out: gates[0]._base.relu_().chunk(2, -1)[0]
        )
    return randomised(model, seed)


def randomised(model: PreTrainedModel, seed: int) -> PreTrainedModel:
    torch.manual_seed(seed)
    for name, values in model.named_parameters():
        if name.endswith("bias"):
            values.normal_(0, 0.3)
        elif values.dim() == 1:
            values.uniform_(0.5, 1.5)
        else:
            # Embeddings are off centre, so that a LayerNorm has a mean to take off.
            values.normal_(0.05 if "embed" in name else 0, values.shape[-1] ** -0.5)
        values.copy_(values.half())
    return model.float().eval()


def logits(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens[None], use_cache=False).logits[0, -SCORED:].contiguous()


def routes_firmly(model: PreTrainedModel, tokens: torch.Tensor) -> bool:
    """Whether no choice of an expert, if there are any, could turn on rounding."""
    if not (used := getattr(model.config, "num_experts_per_tok", 0)):
        return True
    ranked = torch.cat(model(tokens[None], use_cache=False, output_router_logits=True).router_logits).sort().values
    return bool((ranked[:, -used] - ranked[:, -used - 1]).min() > 0.006)


def save(model: PreTrainedModel, folder: Path) -> None:
    model.half().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("t", "h")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END).save_pretrained(folder)


def convert(converter: dict[str, Any], folder: Path) -> None:
    # It knows splitting rules only by the fingerprints of published vocabularies.
    importlib.import_module("conversion").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv = ["convert", str(folder), "--outtype", "f16", "--outfile", str(folder / "model.gguf")]
    converter["main"]()


def steady_predictor(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Each neuron follows the sign of one of two directions, so that few scores lie near the threshold."""
    neurons = len(dict(parameters(model))["blk.0.ffn_up.weight"])
    directions = torch.randn(2, model.config.hidden_size).half().float()
    follows = torch.eye(2).repeat(neurons // 2, 2)
    return {"fc1": torch.cat([directions, -directions]), "fc2": follows * (torch.rand(neurons, 4) - 0.3).sign()}


def make_powerinfer(architecture: str, config: Config, tokens: torch.Tensor, folder: Path) -> dict[str, torch.Tensor]:
    model = new_model(config)
    if architecture == "bamboo":
        layers = [(layer.post_attention_layernorm, layer.mlp.gate_proj) for layer in model.model.layers]
        for layer in model.model.layers:
            layer.mlp.up_proj.register_forward_hook(lambda module, inputs, out: out.relu())
    else:
        layers = norms_and_ups(model)
    while True:
        predictors = [steady_predictor(model) for _ in layers]
        hooks, seen = mask_neurons(layers, predictors)
        expected = logits(model, tokens)
        if all(scores.abs().min() > 0.005 * scores.std() for scores, _ in seen.values()):
            break
        for hook in hooks:
            hook.remove()
    tensors, vocabulary = by_neuron(dict(parameters(model)), predictors), HERE / "llama3/model.gguf"
    write(folder / "model.gguf", model, architecture, tensors, lambda _: GGMLQuantizationType.F16, vocabulary)
    (folder / "activation").mkdir()
    for i, (_, gates) in seen.items():
        torch.save((gates > 0).flatten(0, -2).sum(0).int(), folder / f"activation/activation_{i}.pt")
    return {"logits": expected}


def fresh_folder(name: str) -> Path:
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    return HERE / name


def main(converter_path: str, only: list[str]) -> None:
    torch.set_grad_enabled(False)
    sys.path.append(str(Path(converter_path).parent))
    converter = runpy.run_path(converter_path)
    tokens = torch.randint(256, (TOKENS,), generator=torch.Generator().manual_seed(1), dtype=torch.int32)
    for name, config in (CONVERTED | UNCONVERTED).items():
        if only and name not in only:
            continue
        forms = {"logits": config}
        if "sliding_window" in config:
            forms["gguf_logits"] = config | {"sliding_window": TOKENS}
        for seed in itertools.count():
            made = {key: new_model(form, seed, relu_on_up=name == "turbosparse") for key, form in forms.items()}
            if all(routes_firmly(model, tokens) for model in made.values()):
                break
        folder, reference = fresh_folder(name), {key: logits(model, tokens) for key, model in made.items()}
        save(made["logits"], folder)
        if name == "turbosparse":
            settings = folder / "config.json"
            settings.write_text(settings.read_text().replace('"mixtral"', '"turbosparsemixtral"'))
        if name in CONVERTED:
            convert(converter, folder)
        save_file(reference | {"tokens": tokens}, folder / "reference.safetensors")
    for architecture, config in POWERINFER.items():
        if only and f"powerinfer-{architecture}" not in only:
            continue
        folder = fresh_folder(f"powerinfer-{architecture}")
        reference = make_powerinfer(architecture, config, tokens, folder)
        save_file(reference | {"tokens": tokens}, folder / "reference.safetensors")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
