#!/usr/bin/env python3
"""Write a model from train_ungated.py as a PowerInfer file, and print what transformers makes of the same weights.

usage: to_powerinfer.py TRAINED_DIR TEXT.txt OUT_DIR
For Falcon it also writes a plain GGUF that llama.cpp can run.
"""

import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Kind
from train_ungated import TOKENIZER, norms_and_ups, tokenize
from transformers import AutoModelForCausalLM, PreTrainedModel

# Of each layer: `fc1` and `fc2`.
Predictors = list[dict[str, torch.Tensor]]
Tensors = dict[str, torch.Tensor]

# llama.cpp gives Falcon a GELU, and GELU(s x) / s tends to ReLU(x).
GELU_SHARPNESS = 32
NAMES = {
    "embed_tokens": "token_embd",
    "word_embeddings": "token_embd",
    "embed_positions": "position_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "ln_f": "output_norm",
    "final_layer_norm": "output_norm",
}
LAYER_NAMES = {
    "attn_norm": ["input_layernorm", "self_attn_layer_norm", "ln_mlp"],
    "attn_norm_2": ["ln_attn"],
    "attn_q": ["q_proj"],
    "attn_k": ["k_proj"],
    "attn_v": ["v_proj"],
    "attn_qkv": ["query_key_value"],
    "attn_output": ["o_proj", "out_proj", "dense"],
    "ffn_norm": ["post_attention_layernorm", "final_layer_norm"],
    "ffn_gate": ["gate_proj"],
    "ffn_up": ["up_proj", "fc1", "dense_h_to_4h"],
    "ffn_down": ["down_proj", "fc2", "dense_4h_to_h"],
}


def parameters(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Each under its name in GGUF, but as the model holds it."""
    for name, values in model.named_parameters():
        *path, module, suffix = name.split(".")
        if layer := next(filter(str.isdigit, path), None):
            role = next(role for role, modules in LAYER_NAMES.items() if module in modules)
            yield f"blk.{layer}.{role}.{suffix}", values.data
        else:
            yield f"{NAMES[module]}.{suffix}", values.data


def by_neuron(tensors: Tensors, predictors: Predictors) -> Tensors:
    """Turn `down` on its side, and add the predictors. The results are views."""
    turned = {
        name.replace("ffn_down", "ffn_down_t"): it.t() if "ffn_down" in name else it for name, it in tensors.items()
    }
    return turned | {f"blk.{i}.{name}.weight": it for i, layer in enumerate(predictors) for name, it in layer.items()}


def kv_heads(model: PreTrainedModel) -> int:
    config = model.config
    return int(getattr(config, "num_kv_heads", getattr(config, "num_key_value_heads", config.num_attention_heads)))


def reordered(name: str, values: torch.Tensor, model: PreTrainedModel, architecture: str) -> torch.Tensor:
    """The rows in the order of PowerInfer's converters."""
    head_size = model.config.hidden_size // model.config.num_attention_heads
    if "attn_qkv" in name:
        groups = values.unflatten(0, (kv_heads(model), -1, head_size))
        return torch.cat([part.flatten(0, 2) for part in (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])])
    if architecture == "bamboo" and ("attn_q." in name or "attn_k." in name):
        return values.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
    return values


def write(
    path: Path,
    model: PreTrainedModel,
    architecture: str,
    tensors: Tensors,
    kind: Callable[[str], Kind],
    tokenizer: Path,
) -> None:
    """`kind` gives each matrix's type, and the GGUF file `tokenizer` the vocabulary."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    writer.add_name(architecture)
    writer.add_context_length(2050 if architecture == "opt" else 2048)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(len(tensors["blk.0.ffn_up.weight"]))
    writer.add_head_count(config.num_attention_heads)
    if architecture != "opt":
        writer.add_head_count_kv(kv_heads(model))
    if architecture == "falcon":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    if architecture == "bamboo":
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for key, field in gguf.GGUFReader(tokenizer).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, values in tensors.items():
        own_kind = kind(name) if values.dim() == 2 else Kind.F32
        rows = reordered(name, values, model, architecture).contiguous().numpy()
        writer.add_tensor(name, gguf.quantize(rows, own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if "blk.0.fc1.weight" in tensors:
        path.write_bytes(b"PWRI" + path.read_bytes()[4:])


def mask_neurons(
    layers: list[tuple[torch.nn.Module, torch.nn.Module]], predictors: Predictors
) -> tuple[list[torch.utils.hooks.RemovableHandle], dict[int, tuple[torch.Tensor, torch.Tensor]]]:
    """Make each layer skip as PowerInfer does. Returns the hooks, and where each layer leaves its scores and gates."""
    hooks = []
    scores: dict[int, torch.Tensor] = {}
    seen: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for i, (norm, up) in enumerate(layers):

        def predict(_: torch.nn.Module, inputs: tuple[torch.Tensor], i: int = i) -> None:
            scores[i] = F.linear(F.linear(inputs[0], predictors[i]["fc1"]).relu(), predictors[i]["fc2"])

        def skip(_: torch.nn.Module, inputs: tuple[torch.Tensor], out: torch.Tensor, i: int = i) -> torch.Tensor:
            seen[i] = scores[i], out
            return out * (scores[i] >= 0)

        hooks += [norm.register_forward_pre_hook(predict), up.register_forward_hook(skip)]
    return hooks, seen


def perplexity(model: PreTrainedModel, ids: torch.Tensor, context: int, chunks: int) -> float:
    """As llama-perplexity has it: over the second half of each chunk, which starts with BOS."""
    x = ids[: context * chunks].view(chunks, context).clone()
    x[:, 0] = 1
    logits = model(x, use_cache=False).logits[:, context // 2 : -1]
    return float(F.cross_entropy(logits.flatten(0, 1), x[:, context // 2 + 1 :].flatten()).exp())


def quantised_kind(name: str) -> Kind:
    return Kind.Q8_0 if name == "output.weight" else Kind.Q4_0


def main(trained: Path, text: Path, out: Path) -> None:
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32).eval()
    family, layers = model.config.model_type, range(model.config.num_hidden_layers)
    predictors = [torch.load(trained / f"predictor_{i}.pt") for i in layers]
    (out / "activation").mkdir(parents=True, exist_ok=True)
    for i in layers:
        shutil.copy(trained / f"activation_{i}.pt", out / "activation")
    plain = dict(parameters(model))
    if family == "falcon":
        factors = {"ffn_up": GELU_SHARPNESS, "ffn_down": 1 / GELU_SHARPNESS}
        sharpened = {name: it * factors.get(name.split(".")[-2], 1) for name, it in plain.items()}
        write(out / "falcon.Q4_0.gguf", model, family, sharpened, quantised_kind, TOKENIZER)
    tensors = by_neuron(plain, predictors)
    write(out / f"{family}.Q4_0.powerinfer.gguf", model, family, tensors, quantised_kind, TOKENIZER)

    for name, values in tensors.items():
        if values.dim() == 2:
            kind = quantised_kind(name)
            values.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(values.contiguous().numpy(), kind), kind)))
    ids = tokenize(text)
    print(f"every neuron: quick {perplexity(model, ids, 256, 1):.4f}, full {perplexity(model, ids, 512, 4):.4f}")
    _, seen = mask_neurons(norms_and_ups(model), predictors)
    print(f"predicted: quick {perplexity(model, ids, 256, 1):.4f}, full {perplexity(model, ids, 512, 4):.4f}")
    picked = torch.stack([scores >= 0 for scores, _ in seen.values()])
    fired = torch.stack([ups > 0 for _, ups in seen.values()])
    recall = (fired & picked).sum() / fired.sum()
    print(f"fired {fired.float().mean():.1%}, picked {picked.float().mean():.1%}, recall {recall:.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
