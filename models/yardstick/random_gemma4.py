#!/usr/bin/env python3
"""Write a model of Gemma 4 26B-A4B's shape on random weights, with the types that llama.cpp's Q4_K_M gives it.

It needs NumPy only. The model costs the real one's bytes and arithmetic. It writes nonsense, and routes at random.
"""

import numpy as np
from gguf_file import ARRAY, BOOL, F32, FLOAT, I32, Q4_K, Q5_0, Q6_K, Q8_0, U32, Array, Field, LazyTensor
from random_weights import OUTPUT_GAIN, floats, matrix, named_keys, norm, tokenizer, write_as_asked

LAYERS, WIDTH, VOCABULARY, HEADS, WINDOW = 30, 2816, 262_144, 16, 1024
SLIDING_HEAD_SIZE, SLIDING_KV_HEADS, GLOBAL_HEAD_SIZE, GLOBAL_KV_HEADS = 256, 8, 512, 2
FFN_SIZE, EXPERTS, EXPERTS_USED, EXPERT_SIZE = 2112, 128, 8, 704
# The pairs of a global head that RoPE turns.
TURNED_PAIRS = 64


def slides(layer: int) -> bool:
    return layer % 6 != 5


def has_more_bits(index: int, count: int) -> bool:
    """Whether Q4_K_M gives a wider type to this one of `count` matrices: an eighth at each end, and every third."""
    first, last = count // 8, 7 * count // 8
    return not first <= index < last or (index - first) % 3 == 2


def attention(layer: int, layers: int) -> list[LazyTensor]:
    block = f"blk.{layer}"
    size, kv_heads = (SLIDING_HEAD_SIZE, SLIDING_KV_HEADS) if slides(layer) else (GLOBAL_HEAD_SIZE, GLOBAL_KV_HEADS)
    tensors = [
        norm(f"{block}.attn_norm", WIDTH),
        matrix(f"{block}.attn_q", [WIDTH, HEADS * size]),
        matrix(f"{block}.attn_k", [WIDTH, kv_heads * size]),
        matrix(f"{block}.attn_output", [HEADS * size, WIDTH]),
        norm(f"{block}.attn_q_norm", size),
        # Nothing else scales the scores.
        norm(f"{block}.attn_k_norm", size, size**-0.5),
        norm(f"{block}.post_attention_norm", WIDTH, OUTPUT_GAIN),
    ]
    # A global layer takes its values from its keys.
    if slides(layer):
        sliding = list(filter(slides, range(layers)))
        kind = Q6_K if has_more_bits(sliding.index(layer), len(sliding)) else Q4_K
        tensors.append(matrix(f"{block}.attn_v", [WIDTH, kv_heads * size], kind))
    return tensors


def feed_forward(layer: int, layers: int) -> list[LazyTensor]:
    block = f"blk.{layer}"
    # A row of `down` is no multiple of 256, so these types stand in for Q6_K and Q4_K.
    down_kind = Q8_0 if has_more_bits(layer, layers) else Q5_0
    return [
        *(
            norm(f"{block}.{name}", WIDTH)
            for name in ("ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        ),
        norm(f"{block}.post_ffw_norm", WIDTH, OUTPUT_GAIN),
        norm(f"{block}.layer_output_scale", 1),
        matrix(f"{block}.ffn_gate", [WIDTH, FFN_SIZE]),
        matrix(f"{block}.ffn_up", [WIDTH, FFN_SIZE]),
        matrix(f"{block}.ffn_down", [FFN_SIZE, WIDTH], down_kind),
        floats(f"{block}.ffn_gate_inp.weight", [WIDTH, EXPERTS], 0, 1),
        floats(f"{block}.ffn_gate_inp.scale", [WIDTH], 1),
        matrix(f"{block}.ffn_gate_up_exps", [WIDTH, 2 * EXPERT_SIZE, EXPERTS]),
        matrix(f"{block}.ffn_down_exps", [EXPERT_SIZE, WIDTH, EXPERTS], down_kind),
        floats(f"{block}.ffn_down_exps.scale", [EXPERTS], 1, 0.1),
    ]


def tensors_of(layers: int) -> list[LazyTensor]:
    divisors = np.where(np.arange(GLOBAL_HEAD_SIZE // 2) < TURNED_PAIRS, 1, 1e30).astype(np.float32)
    tensors = [
        matrix("token_embd", [WIDTH, VOCABULARY], Q6_K),
        # The head is the embedding, so without random signs here each token would predict itself.
        floats("output_norm.weight", [WIDTH], 0, 1),
        LazyTensor("rope_freqs.weight", [len(divisors)], F32, divisors.nbytes, lambda: divisors.view(np.uint8)),
    ]
    for layer in range(layers):
        tensors += attention(layer, layers) + feed_forward(layer, layers)
    return tensors


def keys_of(layers: int) -> dict[str, Field]:
    sizes = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": FFN_SIZE,
        "attention.head_count": HEADS,
        "attention.sliding_window": WINDOW,
        "attention.shared_kv_layers": 0,
        "expert_count": EXPERTS,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": EXPERT_SIZE,
    }
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        sizes |= {name: GLOBAL_HEAD_SIZE, f"{name}_swa": SLIDING_HEAD_SIZE}
    numbers = {
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "final_logit_softcapping": 30,
    }
    pattern = [slides(layer) for layer in range(layers)]
    lists = {
        "attention.sliding_window_pattern": Array(BOOL, [*pattern]),
        "attention.head_count_kv": Array(I32, [SLIDING_KV_HEADS if flag else GLOBAL_KV_HEADS for flag in pattern]),
    }
    own = {name: Field(U32, size) for name, size in sizes.items()}
    own |= {name: Field(FLOAT, number) for name, number in numbers.items()}
    own |= {name: Field(ARRAY, items) for name, items in lists.items()}
    return named_keys("gemma4", own) | tokenizer(VOCABULARY)


if __name__ == "__main__":
    write_as_asked(__doc__, range(6, LAYERS + 1, 6), keys_of, tensors_of)
