#!/usr/bin/env python3
"""Train the small Falcon or OPT model and its predictors (about five minutes of one core).

usage: train_ungated.py falcon|opt CORPUS.txt OUT_DIR
The tokenizer is that of dense.Q4_0.gguf, and `llama-tokenize` must be on the PATH. to_powerinfer.py takes OUT_DIR.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from inflate import UNLIKELY_TOKEN
from transformers import FalconConfig, FalconForCausalLM, OPTConfig, OPTForCausalLM, PreTrainedModel

LAYERS, WIDTH, NEURONS, RANK = 2, 256, 1024, 64
BATCH, CONTEXT, DENSITY = 4, 512, 0.07
SECONDS = 240
TOKENIZER = Path(__file__).with_name("dense.Q4_0.gguf")
# inflate.py pads the vocabulary with copies of one token, so that one is trained as if it had millions.
UNLIKELY_HANDICAP = 16.0
COMMON = {
    "vocab_size": 2048,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def new_model(family: str) -> PreTrainedModel:
    """The heads have the size of the published model's, since growing only repeats them."""
    if family == "opt":
        return OPTForCausalLM(OPTConfig(ffn_dim=NEURONS, num_attention_heads=2, dropout=0.0, pad_token_id=0, **COMMON))
    return FalconForCausalLM(
        FalconConfig(
            ffn_hidden_size=NEURONS,
            num_attention_heads=4,
            num_kv_heads=1,
            new_decoder_architecture=True,
            activation="relu",
            tie_word_embeddings=False,
            **COMMON,
        )
    )


def norms_and_ups(model: PreTrainedModel) -> list[tuple[torch.nn.Module, torch.nn.Module]]:
    """Of each layer: the norm whose input the predictor reads, and the matrix whose output fires."""
    if model.config.model_type == "opt":
        return [(layer.final_layer_norm, layer.fc1) for layer in model.model.decoder.layers]
    return [(layer.ln_mlp, layer.mlp.dense_h_to_4h) for layer in model.transformer.h]


def tokenize(text: Path) -> torch.Tensor:
    command = ["llama-tokenize", "-m", str(TOKENIZER), "-f", str(text), "--ids", "--no-escape", "--no-parse-special"]
    return torch.tensor(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))


def batch(ids: torch.Tensor) -> torch.Tensor:
    x = ids[torch.randint(len(ids) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)]
    x[:, 0] = 1
    return x


def train(model: PreTrainedModel, ids: torch.Tensor, ups: dict[int, torch.Tensor]) -> None:
    """Each layer has a penalty on a smooth count of its firings, steered so that DENSITY of its neurons fire."""
    matrices = [it.weight for it in model.base_model.modules() if isinstance(it, torch.nn.Linear)]
    others = [it for it in model.parameters() if not any(it is matrix for matrix in matrices)]
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]
    handicap = F.one_hot(torch.tensor(UNLIKELY_TOKEN), model.config.vocab_size) * UNLIKELY_HANDICAP
    weight = torch.full((LAYERS,), 0.3)
    start, step = time.process_time(), 0
    while (left := 1 - (time.process_time() - start) / SECONDS) > 0:
        step += 1
        x = batch(ids)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x, use_cache=False).logits
        loss = F.cross_entropy((logits + handicap).flatten(0, 1)[:-1], x.flatten()[1:], ignore_index=1)
        sample = torch.stack([up.view(-1, NEURONS)[::4] for up in ups.values()]).float()
        density = (sample > 0).float().mean((1, 2))
        weight.mul_(torch.where(density > DENSITY, 1.03, 0.97)).clamp_(1e-3, 3.0)
        smooth_density = (4 * sample / sample.std((1, 2), keepdim=True)).sigmoid().mean((1, 2))
        (loss + weight @ smooth_density).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 5e-3 * min(1, step / 30, 2 * left)
            optimiser.step()
            optimiser.zero_grad()
        if step % 50 == 0:
            print(f"step {step}, {left:.0%} left: loss {loss.item():.3f}, density {density.tolist()}", flush=True)


def train_predictor(inputs: torch.Tensor, fired: torch.Tensor, steps: int = 2000) -> dict[str, torch.Tensor]:
    """It has no bias, so the size of its input does not change what it picks."""
    inputs = F.rms_norm(inputs, (WIDTH,))
    reduce, expand = torch.nn.Linear(WIDTH, RANK, bias=False), torch.nn.Linear(RANK, NEURONS, bias=False)
    optimiser = torch.optim.AdamW([reduce.weight, expand.weight], weight_decay=0.0, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 2e-2 * (1 - step / steps)
        rows = torch.randint(len(inputs), (256,))
        scores = expand(reduce(inputs[rows]).relu())
        F.binary_cross_entropy_with_logits(scores, fired[rows].float(), pos_weight=torch.tensor(8.0)).backward()
        optimiser.step()
        optimiser.zero_grad()
    return {"fc1": reduce.weight.detach(), "fc2": expand.weight.detach()}


def main(family: str, corpus: Path, out: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ids, model = tokenize(corpus), new_model(family)
    residuals: dict[int, torch.Tensor] = {}
    ups: dict[int, torch.Tensor] = {}
    for i, (norm, up) in enumerate(norms_and_ups(model)):
        norm.register_forward_hook(lambda m, a, y, i=i: residuals.__setitem__(i, a[0]))
        up.register_forward_hook(lambda m, a, y, i=i: ups.__setitem__(i, y))
    train(model, ids, ups)

    torch.set_grad_enabled(False)
    if family == "opt":
        # Later positions were never trained. Repeating the others keeps a long run's firings realistic.
        positions = model.model.decoder.embed_positions.weight[2:]
        positions.copy_(positions[:CONTEXT].repeat(len(positions) // CONTEXT, 1))
    model.eval().save_pretrained(out)
    seen = []
    for _ in range(32):
        model.base_model(batch(ids), use_cache=False)
        seen.append([(residuals[i].view(-1, WIDTH), ups[i].view(-1, NEURONS) > 0) for i in range(LAYERS)])
    torch.set_grad_enabled(True)
    for i in range(LAYERS):
        inputs, fired = (torch.cat([layers[i][part] for layers in seen]) for part in (0, 1))
        torch.save(train_predictor(inputs, fired), out / f"predictor_{i}.pt")
        torch.save(fired.sum(0).int(), out / f"activation_{i}.pt")


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("falcon", "opt"):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
