#!/usr/bin/env python3
"""Write a model of gpt-oss-20b's shape on random weights, with MXFP4 experts and its other matrices in Q8_0.

It needs NumPy only. The model costs the real one's bytes and arithmetic. It writes nonsense, and routes at random.
"""

import math

from gguf_file import FLOAT, MXFP4, Q8_0, STRING, U32, Field, LazyTensor
from random_weights import OUTPUT_GAIN, floats, matrix, named_keys, norm, tokenizer, write_as_asked

LAYERS, WIDTH, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE, WINDOW = 24, 2880, 201_088, 64, 8, 64, 128
EXPERTS, EXPERTS_USED, EXPERT_SIZE = 32, 4, 2880
# The size of a bias beside its matrix's product.
BIAS_GAIN = 0.1


def biased(name: str, shape: list[int], kind: int, gain: float = 1) -> list[LazyTensor]:
    return [matrix(name, shape, kind, gain), floats(f"{name}.bias", shape[1:], 0, BIAS_GAIN * gain)]


def layer_tensors(block: str) -> list[LazyTensor]:
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    return [
        norm(f"{block}.attn_norm", WIDTH),
        *biased(f"{block}.attn_q", [WIDTH, queries], Q8_0),
        *biased(f"{block}.attn_k", [WIDTH, keys], Q8_0),
        *biased(f"{block}.attn_v", [WIDTH, keys], Q8_0),
        *biased(f"{block}.attn_output", [queries, WIDTH], Q8_0, OUTPUT_GAIN),
        floats(f"{block}.attn_sinks.weight", [HEADS], 2, 1),
        norm(f"{block}.post_attention_norm", WIDTH),
        floats(f"{block}.ffn_gate_inp.weight", [WIDTH, EXPERTS], 0, WIDTH**-0.5),
        floats(f"{block}.ffn_gate_inp.bias", [EXPERTS], 0, BIAS_GAIN),
        *biased(f"{block}.ffn_gate_exps", [WIDTH, EXPERT_SIZE, EXPERTS], MXFP4),
        *biased(f"{block}.ffn_up_exps", [WIDTH, EXPERT_SIZE, EXPERTS], MXFP4),
        *biased(f"{block}.ffn_down_exps", [EXPERT_SIZE, WIDTH, EXPERTS], MXFP4, OUTPUT_GAIN),
    ]


def tensors_of(layers: int) -> list[LazyTensor]:
    tensors = [
        matrix("token_embd", [WIDTH, VOCABULARY], Q8_0, math.sqrt(WIDTH)),
        matrix("output", [WIDTH, VOCABULARY], Q8_0),
        norm("output_norm", WIDTH),
    ]
    for layer in range(layers):
        tensors += layer_tensors(f"blk.{layer}")
    return tensors


def keys_of(layers: int) -> dict[str, Field]:
    sizes = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": WIDTH,
        "feed_forward_length": EXPERT_SIZE,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.sliding_window": WINDOW,
        "expert_count": EXPERTS,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": EXPERT_SIZE,
        "rope.scaling.original_context_length": 4096,
    }
    numbers = {"rope.freq_base": 150_000, "rope.scaling.factor": 32, "attention.layer_norm_rms_epsilon": 1e-5}
    own = {name: Field(U32, size) for name, size in sizes.items()}
    own |= {name: Field(FLOAT, number) for name, number in numbers.items()}
    own["rope.scaling.type"] = Field(STRING, b"yarn")
    return named_keys("gpt-oss", own) | tokenizer(VOCABULARY)


if __name__ == "__main__":
    write_as_asked(__doc__, range(2, LAYERS + 1, 2), keys_of, tensors_of)
