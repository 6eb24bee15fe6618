#!/usr/bin/env python3
"""Record which experts a model routes a text to, and replay that through several policies for a cache.

usage: expert_cache.py MODEL TEXT...        (needs torch, transformers, accelerate and gguf)

MODEL is a Hugging Face name or folder, or a Qwen3-MoE GGUF. The table gives the share of uses that miss. The first
passage only warms the cache. `heat N` is Emberline's policy if N is COOLING in src/plan/routes.rs.
The last lines say how well a layer's misses are guessed by giving its router the previous router's input.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from gguf import GGUFReader
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PASSAGE, PASSAGES = 256, 4
SHARES = (0.25, 0.375, 0.5, 0.75)

# Whether each token uses each expert: [token][expert].
Uses = NDArray[np.bool_]
# What each expert is worth once each token has run. The cache gives up the least.
Worth = NDArray[np.float64]


def record(name: str, texts: list[str]) -> tuple[Uses, Worth, int]:
    """Returns the uses as [token][layer][expert], with the texts' passages in turn; each layer's scores by the previous
    layer's input, from the second layer on; and how many uses a token makes."""
    where, file = (str(Path(name).parent), {"gguf_file": Path(name).name}) if name.endswith(".gguf") else (name, {})
    tokenizer = AutoTokenizer.from_pretrained(where, **file)
    config = AutoConfig.from_pretrained(where, **file)
    if file:
        # Transformers reads neither from a Qwen3-MoE file.
        config.moe_intermediate_size = GGUFReader(name).fields["qwen3moe.expert_feed_forward_length"].contents()
        config.norm_topk_prob = True
    model = AutoModelForCausalLM.from_pretrained(where, config=config, dtype=torch.float32, **file)
    used = model.config.num_experts_per_tok
    router_inputs: list[torch.Tensor] = []
    scores, early_scores = [], []

    def keep(router: torch.nn.Module, inputs: tuple[torch.Tensor], _: object) -> None:
        weights = next(router.parameters()).T
        if router_inputs:
            early_scores.append(router_inputs[-1] @ weights)
        router_inputs.append(inputs[0].flatten(0, -2))
        scores.append(router_inputs[-1] @ weights)

    for path, module in model.named_modules():
        if path.endswith((".gate", ".router")):
            module.register_forward_hook(keep)
    passages, early_passages = [], []
    for text in texts:
        ids = tokenizer(text[: 16 * PASSAGE * PASSAGES], return_tensors="pt").input_ids
        for passage in ids[:, : PASSAGE * PASSAGES].split(PASSAGE, 1):
            model.model(passage, use_cache=False)
            layers = torch.stack(scores, 1)
            passages.append(torch.zeros_like(layers).scatter(2, layers.topk(used).indices, 1).bool().numpy())
            early_passages.append(torch.stack(early_scores, 1).double().numpy())
            for gathered in (router_inputs, scores, early_scores):
                gathered.clear()
    return np.concatenate(passages), np.concatenate(early_passages), used


def last_use(uses: Uses) -> Worth:
    return np.maximum.accumulate(np.where(uses, np.arange(len(uses))[:, None], -1), 0).astype(np.float64)


def next_use(uses: Uses) -> Worth:
    """Belady's rule, which needs the future."""
    return last_use(uses[::-1])[::-1]


def heat(cooling: float) -> Callable[[Uses], Worth]:
    def worth(uses: Uses) -> Worth:
        heats = uses.astype(np.float64)
        for token in range(1, len(heats)):
            heats[token] += heats[token - 1] * (1 - 2**-cooling)
        return heats

    return worth


def miss_rate(uses: Uses, worth: Worth, slots: int, layers: int = 1) -> float:
    """Several layers share the cache if their experts lie side by side. They then run one after another."""
    held, misses = np.arange(uses.shape[1]) < slots, 0
    layer_of = np.arange(uses.shape[1]) * layers // uses.shape[1]
    for token, (wanted, values) in enumerate(zip(uses, worth, strict=True)):
        for layer in range(layers):
            own = wanted & (layer_of == layer)
            missed, may_go = np.flatnonzero(own & ~held), np.flatnonzero(held & ~own)
            known = np.where(layer_of <= layer, values, worth[max(token - 1, 0)])
            held[may_go[np.argsort(known[may_go], kind="stable")[: len(missed)]]] = False
            held[missed] = True
            misses += len(missed) * (token >= PASSAGE)
    return misses / float(uses[PASSAGE:].sum())


def show_prefetching(uses: Uses, early_scores: Worth, used: int) -> None:
    """Prints how good the early guesses are, when the more used half of each layer's experts is cached."""
    uses = uses[:, 1:]
    absent = np.argsort(np.argsort(uses.sum(0), 1), 1) < uses.shape[2] // 2
    guessed = np.argsort(np.argsort(-early_scores, 2), 2) < used
    missed, fetched = uses & absent, guessed & absent
    best = fetched & (early_scores == np.where(fetched, early_scores, -np.inf).max(2, keepdims=True))
    print(f"\nMisses that are guessed: {(missed & fetched).sum() / missed.sum():.1%}")
    print(f"Guessed misses that are used: {(missed & fetched).sum() / fetched.sum():.1%}")
    print(f"Layers with a miss whose best guessed miss is used: {(missed & best).sum() / missed.any(2).sum():.1%}")


def main(name: str, paths: list[str]) -> None:
    torch.set_grad_enabled(False)
    uses, early_scores, used = record(name, [Path(path).read_text(encoding="utf-8") for path in paths])
    tokens, layers, experts = uses.shape
    sizes = [round(share * experts) for share in SHARES]
    by_layer = list(uses.swapaxes(0, 1))
    print(f"{tokens} tokens, {layers} layers, {used} of {experts} experts\n")
    print("| Policy | " + " | ".join(f"{share:.1%} cached" for share in SHARES) + " |\n" + "|---" * 5 + "|")

    def show(policy: str, rates: list[float]) -> None:
        print(f"| {policy} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)

    counts = np.sort(uses[PASSAGE:].sum(0), 1)[:, ::-1]
    show("the best fixed set", [1 - counts[:, :slots].sum() / counts.sum() for slots in sizes])
    policies = {"least recently used": last_use} | {f"heat {cooling}": heat(cooling) for cooling in (2, 3, 4, 5, 6, 8)}
    for policy, worth_of in (policies | {"the best possible": next_use}).items():
        worths = [(layer, worth_of(layer)) for layer in by_layer]
        show(policy, [float(np.mean([miss_rate(*layer, slots) for layer in worths])) for slots in sizes])
    together = uses.reshape(tokens, -1)
    worth = heat(6)(together)
    show("heat 6, one cache for all layers", [miss_rate(together, worth, slots * layers, layers) for slots in sizes])
    show_prefetching(uses, early_scores, used)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
