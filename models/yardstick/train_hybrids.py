#!/usr/bin/env python3
"""Train a small hybrid with an MTP head, and write it as a GGUF in F16 (needs a GPU; about a minute).

usage: train_hybrids.py IDS.json hybrid|hybrid-moe OUT_DIR [STEPS]
IDS.json is the corpus as `llama-tokenize -m dense.Q4_0.gguf --ids` prints it, so the vocabulary is that model's.
Parameters have llama.cpp's tensor names. README.md says how to quantise the result.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from gguf_file import ARRAY, F16, F32, FLOAT, I32, STRING, U32, Array, Field, LazyTensor, read, write
from inflate import UNLIKELY_TOKEN
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, CONTEXT = (24, 1024) if DEVICE == "cuda" else (1, 128)
TOKENIZER = Path(__file__).with_name("dense.Q4_0.gguf")
VOCAB, BOS = 2048, 1
WIDTH, NEURONS = 256, 512
EXPERTS, TOP_K, EXPERT_NEURONS = 128, 4, 32
# Attention has one head, of which the first ROTATED values rotate.
HEAD, ROTATED, ROPE_BASE = 256, 64, 1e7
# The delta rule has one key head.
STATE, VALUE_HEADS, TAPS = 128, 2, 4
DELTA_CHUNK = 64
EPSILON = 1e-6
# The tokens that the MTP head is trained to guess in a row.
GUESSES = 2
SECONDS = 60


def matrix(outputs: int, inputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=0.03)
    return linear


def norm(size: int = WIDTH) -> nn.RMSNorm:
    return nn.RMSNorm(size, EPSILON)


def rotate(x: Tensor) -> Tensor:
    frequencies = ROPE_BASE ** (-torch.arange(0, ROTATED, 2, device=DEVICE) / ROTATED)
    angles = torch.arange(x.shape[1], device=DEVICE)[:, None] * frequencies
    low, high, rest = x.split([ROTATED // 2, ROTATED // 2, HEAD - ROTATED], -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin(), rest], -1)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """The chunked form. Each argument is [batch, head, token, values], with one value for the last two."""
    q, k, v, beta, log_decay = (it.float().unflatten(2, (-1, DELTA_CHUNK)) for it in (q, k, v, beta, log_decay))
    total = log_decay.cumsum(-2)
    between = (total - total.mT).tril().exp().tril()
    system = beta * (k @ k.mT) * between
    identity = torch.eye(DELTA_CHUNK, device=DEVICE).expand_as(system)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    values, keys = inverse @ (beta * v), inverse @ (beta * total.exp() * k)
    to_end = (k * (total[..., -1:, :] - total).exp()).mT
    kept, added = total[..., -1:, :].exp() * torch.eye(STATE, device=DEVICE) - to_end @ keys, to_end @ values
    states = [torch.zeros_like(added[:, :, 0])]
    for chunk_kept, chunk_added in zip(kept.unbind(2)[:-1], added.unbind(2), strict=False):
        states.append(chunk_kept @ states[-1] + chunk_added)
    state = torch.stack(states, 2)
    return ((q * total.exp()) @ state + ((q @ k.mT) * between) @ (values - keys @ state)).flatten(2, 3)


class Block(nn.Module):
    def __init__(self, attends: bool, has_experts: bool) -> None:
        super().__init__()
        self.attends, self.has_experts = attends, has_experts
        self.attn_norm, self.post_attention_norm = norm(), norm()
        if attends:
            self.attn_q, self.attn_k, self.attn_v = matrix(2 * HEAD, WIDTH), matrix(HEAD, WIDTH), matrix(HEAD, WIDTH)
            self.attn_q_norm, self.attn_k_norm, self.attn_output = norm(HEAD), norm(HEAD), matrix(WIDTH, HEAD)
        else:
            values, channels = VALUE_HEADS * STATE, (2 + VALUE_HEADS) * STATE
            self.attn_qkv, self.attn_gate = matrix(channels, WIDTH), matrix(values, WIDTH)
            self.ssm_beta, self.ssm_alpha = matrix(VALUE_HEADS, WIDTH), matrix(VALUE_HEADS, WIDTH)
            self.ssm_conv1d = nn.Conv1d(channels, channels, TAPS, groups=channels, bias=False)
            # The logarithm of minus what the file holds.
            self.ssm_a = nn.Parameter(torch.linspace(-3, 0, VALUE_HEADS))
            self.ssm_dt = nn.ParameterDict({"bias": torch.full((VALUE_HEADS,), -1.0)})
            self.ssm_norm, self.ssm_out = norm(STATE), matrix(WIDTH, values)
        if has_experts:
            self.ffn_gate_inp, self.ffn_gate_inp_shexp = matrix(EXPERTS, WIDTH), matrix(1, WIDTH)
            self.ffn_gate_exps, self.ffn_up_exps = (matrix(EXPERTS * EXPERT_NEURONS, WIDTH) for _ in range(2))
            self.ffn_down_exps = matrix(WIDTH, EXPERTS * EXPERT_NEURONS)
            self.ffn_gate_shexp, self.ffn_up_shexp = matrix(EXPERT_NEURONS, WIDTH), matrix(EXPERT_NEURONS, WIDTH)
            self.ffn_down_shexp = matrix(WIDTH, EXPERT_NEURONS)
        else:
            self.ffn_gate, self.ffn_up = matrix(NEURONS, WIDTH), matrix(NEURONS, WIDTH)
            self.ffn_down = matrix(WIDTH, NEURONS)
        # Of the last batch: 1 if it used all experts equally, and more if not.
        self.imbalance: Tensor | float = 1.0

    def attention(self, x: Tensor) -> Tensor:
        q, gate = self.attn_q(x).float().chunk(2, -1)
        heads = rotate(self.attn_q_norm(q)), rotate(self.attn_k_norm(self.attn_k(x).float())), self.attn_v(x)
        attended = F.scaled_dot_product_attention(*(it[:, None] for it in heads), is_causal=True)[:, 0]
        return self.attn_output(attended * gate.sigmoid())

    def delta_net(self, x: Tensor) -> Tensor:
        convolved = F.silu(self.ssm_conv1d(F.pad(self.attn_qkv(x).mT, (TAPS - 1, 0)))).float()
        q, k, v = convolved.unflatten(1, (-1, STATE)).mT.split([1, 1, VALUE_HEADS], 1)
        q, k = (it * (it.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for it in (q, k))
        log_decay = -self.ssm_a.exp() * F.softplus(self.ssm_alpha(x).float() + self.ssm_dt["bias"])
        beta = self.ssm_beta(x).sigmoid()
        with torch.autocast(DEVICE, enabled=False):
            out = delta_rule(q / math.sqrt(STATE), k, v, beta.mT[..., None], log_decay.mT[..., None])
        return self.ssm_out(self.ssm_norm(out).transpose(1, 2).flatten(2) * F.silu(self.attn_gate(x)))

    def experts(self, x: Tensor) -> Tensor:
        """Runs every expert, which at this size is quicker than gathering the chosen ones."""
        scores = self.ffn_gate_inp(x).float()
        best = scores.topk(TOP_K)
        weights = torch.zeros_like(scores).scatter(-1, best.indices, best.values.softmax(-1))
        self.imbalance = EXPERTS / TOP_K * ((weights > 0).float().mean((0, 1)) * scores.softmax(-1).mean((0, 1))).sum()
        hidden = (F.silu(self.ffn_gate_exps(x)) * self.ffn_up_exps(x)).unflatten(-1, (EXPERTS, -1))
        routed = self.ffn_down_exps((hidden * weights[..., None].to(hidden.dtype)).flatten(2))
        shared = self.ffn_down_shexp(F.silu(self.ffn_gate_shexp(x)) * self.ffn_up_shexp(x))
        return routed + shared * self.ffn_gate_inp_shexp(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        x = x + (self.attention if self.attends else self.delta_net)(self.attn_norm(x))
        normed = self.post_attention_norm(x)
        if self.has_experts:
            return x + self.experts(normed)
        return x + self.ffn_down(F.silu(self.ffn_gate(normed)) * self.ffn_up(normed))


class Hybrid(nn.Module):
    """A layer with the delta rule, a layer with attention, and the MTP block. The embedding is also the head."""

    def __init__(self, has_experts: bool) -> None:
        super().__init__()
        self.token_embd, self.output_norm = matrix(VOCAB, WIDTH), norm()
        self.blk = nn.ModuleList(Block(attends, has_experts) for attends in (False, True, True))
        norms = {name: norm() for name in ("enorm", "hnorm", "shared_head_norm")}
        self.blk[2].nextn = nn.ModuleDict({"eh_proj": matrix(WIDTH, 2 * WIDTH), **norms})

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        # Growing pads the vocabulary with copies of one token. So it is trained as if it had ten million already.
        copies = (torch.arange(VOCAB, device=DEVICE) == UNLIKELY_TOKEN) * math.log(1e7)
        return (self.token_embd(hidden).float() + copies).log_softmax(-1)

    def forward(self, ids: Tensor) -> list[Tensor]:
        """Return the log-probabilities of the token after each one: the trunk's, then each further guess's."""
        embedded, nextn = F.embedding(ids, self.token_embd.weight), self.blk[2].nextn
        hidden = self.output_norm(self.blk[1](self.blk[0](embedded)))
        results = [self.log_probabilities(hidden)]
        for ahead in range(1, GUESSES + 1):
            joined = torch.cat([nextn["enorm"](embedded[:, ahead:]), nextn["hnorm"](hidden[:, :-1])], -1)
            hidden = nextn["shared_head_norm"](self.blk[2](nextn["eh_proj"](joined).float()))
            results.append(self.log_probabilities(hidden))
        return results


def train(model: Hybrid, ids: Tensor, steps: int) -> None:
    """The trunk learns the text, and the MTP head learns what the trunk will say."""
    groups = [
        {"params": [it for it in model.parameters() if it.dim() > 1]},
        {"params": [it for it in model.parameters() if it.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1, fused=DEVICE == "cuda")
    start = time.time()
    for step in range(steps):
        done = max(step / steps, (time.time() - start) / SECONDS)
        if done >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = 4e-3 * min(1, (step + 1) / 50) * (0.51 + 0.49 * math.cos(math.pi * done))
        x = ids[torch.randint(len(ids) - CONTEXT, (BATCH, 1), device=DEVICE) + torch.arange(CONTEXT, device=DEVICE)]
        x[:, 0] = BOS
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            trunk, *guesses = model(x)
        loss = F.nll_loss(trunk[:, :-1].flatten(0, 1), x[:, 1:].flatten())
        taught = trunk.detach().exp()
        guessing = sum(-(taught[:, ahead:] * it).sum(-1).mean() for ahead, it in enumerate(guesses, 1))
        (loss + 0.2 * guessing + 0.003 * sum(block.imbalance for block in model.blk)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    agreement = [(it.argmax(-1) == trunk[:, ahead:].argmax(-1)).float().mean() for ahead, it in enumerate(guesses, 1)]
    print(f"steps {step}, loss {loss:.3f}, guesses that match the trunk's:", *(f"{it:.0%}" for it in agreement))


def file_tensor(name: str, values: Tensor) -> LazyTensor:
    role = name.removesuffix(".weight").rpartition(".")[2]
    if role == "ssm_a":
        values = -values.exp()
    elif role in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        values = values.squeeze()
    elif role == "ffn_down_exps":
        values = values.unflatten(1, (EXPERTS, -1)).transpose(0, 1)
    elif role.endswith("_exps"):
        values = values.unflatten(0, (EXPERTS, -1))
    kind = F32 if values.dim() == 1 or role in ("ssm_conv1d", "ffn_gate_inp") else F16
    data = values.contiguous().numpy().astype(np.float32 if kind == F32 else np.float16)
    return LazyTensor(name, list(reversed(values.shape)), kind, data.nbytes, lambda: data.view(np.uint8))


def model_keys(name: str, has_experts: bool) -> dict[str, Field]:
    arch = "qwen35moe" if has_experts else "qwen35"
    experts = {
        "expert_count": EXPERTS,
        "expert_used_count": TOP_K,
        "expert_feed_forward_length": EXPERT_NEURONS,
        "expert_shared_feed_forward_length": EXPERT_NEURONS,
    }
    counts = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "rope.dimension_count": ROTATED,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": STATE,
        "ssm.group_count": 1,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.inner_size": VALUE_HEADS * STATE,
    } | (experts if has_experts else {"feed_forward_length": NEURONS})
    return {
        "general.architecture": Field(STRING, arch.encode()),
        "general.name": Field(STRING, name.encode()),
        **{f"{arch}.{key}": Field(U32, count) for key, count in counts.items()},
        f"{arch}.attention.layer_norm_rms_epsilon": Field(FLOAT, EPSILON),
        f"{arch}.rope.freq_base": Field(FLOAT, ROPE_BASE),
        f"{arch}.rope.dimension_sections": Field(ARRAY, Array(I32, [11, 11, 10, 0])),
    }


def main(ids: Path, name: str, out: Path, steps: int = 3000) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    out.mkdir(parents=True, exist_ok=True)
    has_experts = name == "hybrid-moe"
    model = Hybrid(has_experts).to(DEVICE)
    train(model, torch.tensor(json.loads(ids.read_text()), device=DEVICE), steps)
    vocabulary = {key: field for key, field in read(TOKENIZER)[1].items() if key.startswith("tokenizer.")}
    keys = model_keys(name, has_experts) | vocabulary
    write(out / f"{name}.F16.gguf", b"GGUF", keys, [file_tensor(*it) for it in model.cpu().state_dict().items()])


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5) or sys.argv[2] not in ("hybrid", "hybrid-moe"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
