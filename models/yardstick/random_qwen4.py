#!/usr/bin/env python3
"""Write a model of Qwen4-35B's shape on random weights, at about Q4_K_M, with its n-gram table in a part of its own.

It needs NumPy only. The model costs the real one's bytes and arithmetic. It writes nonsense, and routes at random.
"""

import argparse
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gguf_file import (
    ARRAY,
    BLOCKS,
    FLOAT,
    I32,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
    U32,
    U64,
    Array,
    Field,
    LazyTensor,
    expect,
    write,
)
from random_weights import OUTPUT_GAIN, RANDOM, floats, matrix, named_keys, norm, pool, tokenizer


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    experts: int
    expert_size: int
    vocabulary: int
    # Of each head of the n-gram table.
    table_rows: int
    # The tokens in the blocks that sparse attention sees.
    budget: int


REAL = Shape(40, 2048, 16, 16, 256, 512, 248_320, 10_000_000, 2048)
TINY = Shape(4, 512, 2, 2, 16, 256, 4096, 1000, 64)
HEAD_SIZE, KV_HEADS, DELTA_HEAD_SIZE, TAPS, EXPERTS_USED = 256, 2, 128, 4, 8
STREAMS, RANK, INDEXER_HEADS, INDEXER_HEAD_SIZE, BLOCK_TOKENS, TABLE_HEADS = 4, 320, 4, 128, 4, 16
U16 = 2


def connection(name: str, shape: Shape, injects: bool) -> list[LazyTensor]:
    wide, down = STREAMS * shape.width, ("down_inject", RANK + STREAMS) if injects else ("down", RANK)
    return [
        norm(f"{name}_norm", wide),
        matrix(f"{name}_{down[0]}", [wide, down[1]]),
        matrix(f"{name}_up", [RANK, wide], Q8_0),
    ]


def attention(block: str, shape: Shape) -> list[LazyTensor]:
    width, queries, keys = shape.width, shape.heads * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    return [
        matrix(f"{block}.attn_q", [width, 2 * queries]),
        matrix(f"{block}.attn_k", [width, keys]),
        matrix(f"{block}.attn_v", [width, keys], Q6_K),
        matrix(f"{block}.attn_output", [queries, width], gain=OUTPUT_GAIN),
        matrix(f"{block}.indexer.q_proj", [width, INDEXER_HEADS * INDEXER_HEAD_SIZE]),
        matrix(f"{block}.indexer.k_proj", [width, INDEXER_HEAD_SIZE]),
        *(norm(f"{block}.attn_{part}_norm", HEAD_SIZE) for part in "qk"),
        *(norm(f"{block}.indexer.{part}_norm", INDEXER_HEAD_SIZE) for part in "qk"),
    ]


def delta_rule(block: str, shape: Shape) -> list[LazyTensor]:
    value_heads = 2 * shape.key_heads
    values, channels = value_heads * DELTA_HEAD_SIZE, (2 * shape.key_heads + value_heads) * DELTA_HEAD_SIZE
    return [
        matrix(f"{block}.attn_qkv_gate", [shape.width, channels + values]),
        matrix(f"{block}.ssm_beta_alpha", [shape.width, 2 * value_heads]),
        matrix(f"{block}.ssm_out", [values, shape.width], gain=OUTPUT_GAIN),
        floats(f"{block}.ssm_conv1d.weight", [TAPS, channels], 0, 0.5),
        floats(f"{block}.ssm_a", [value_heads], -0.2),
        floats(f"{block}.ssm_dt.bias", [value_heads], 0),
        norm(f"{block}.ssm_norm", DELTA_HEAD_SIZE),
    ]


def experts(block: str, shape: Shape, down_kind: int) -> list[LazyTensor]:
    width, size = shape.width, shape.expert_size
    tensors = [
        floats(f"{block}.ffn_gate_inp.weight", [width, shape.experts], 0, width**-0.5),
        floats(f"{block}.ffn_gate_inp_shexp.weight", [width], 0, width**-0.5),
    ]
    for suffix, copies in [("exps", [shape.experts]), ("shexp", [])]:
        tensors += [matrix(f"{block}.ffn_{part}_{suffix}", [width, size, *copies]) for part in ("gate", "up")]
        tensors.append(matrix(f"{block}.ffn_down_{suffix}", [size, width, *copies], down_kind, OUTPUT_GAIN))
    return tensors


def tensors_of(shape: Shape) -> list[LazyTensor]:
    """All but the n-gram table."""
    width, wide = shape.width, STREAMS * shape.width
    tensors = [
        matrix("token_embd", [width, shape.vocabulary], gain=math.sqrt(width)),
        matrix("output", [width, shape.vocabulary], Q6_K),
        *connection("output_hc", shape, injects=False),
        matrix("blk.1.ple_key", [width, wide]),
        matrix("blk.1.ple_value", [width, width]),
        floats("blk.1.ple_conv1d.weight", [TAPS, wide], 0, 0.5),
        *(norm(f"blk.1.ple_norm_{part}", wide) for part in ("key", "query", "conv")),
    ]
    for layer in range(shape.layers):
        block = f"blk.{layer}"
        tensors += connection(f"{block}.hc_attn", shape, injects=True)
        tensors += attention(block, shape) if layer % 4 == 3 else delta_rule(block, shape)
        tensors += connection(f"{block}.hc_ffn", shape, injects=True)
        tensors += experts(block, shape, Q6_K if layer % 2 else Q4_K)
    return tensors


def keys_of(shape: Shape) -> dict[str, Field]:
    keys = tokenizer(shape.vocabulary)
    sizes = {
        "block_count": shape.layers,
        "context_length": 262_144,
        "embedding_length": shape.width,
        "embedding_length_per_layer_input": shape.width // TABLE_HEADS,
        "full_attention_interval": 4,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.indexer.head_count": INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_HEAD_SIZE,
        "attention.indexer.top_k": shape.budget,
        "rope.dimension_count": HEAD_SIZE // 4,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_HEAD_SIZE,
        "ssm.group_count": shape.key_heads,
        "ssm.time_step_rank": 2 * shape.key_heads,
        "ssm.inner_size": 2 * shape.key_heads * DELTA_HEAD_SIZE,
        "expert_count": shape.experts,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": shape.expert_size,
        "expert_shared_feed_forward_length": shape.expert_size,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": TABLE_HEADS // 2,
        "ple.conv_kernel": TAPS,
        "ple.eos_token_id": expect(int, keys["tokenizer.ggml.eos_token_id"].value),
    }
    lists = {
        "rope.dimension_sections": Array(I32, [11, 11, 10, 0]),
        "attention.compress_ratios": Array(I32, [BLOCK_TOKENS * (layer % 4 == 3) for layer in range(shape.layers)]),
        "ple.layers": Array(I32, [1]),
        "ple.layer_multipliers": Array(U64, [2 * int(half) + 1 for half in RANDOM.integers(1 << 44, size=3)]),
        "ple.head_offsets": Array(U64, [head * shape.table_rows for head in range(TABLE_HEADS)]),
        "ple.head_vocab_sizes": Array(U64, [shape.table_rows - 2 * head - 1 for head in range(TABLE_HEADS)]),
    }
    own = {name: Field(U32, size) for name, size in sizes.items()}
    own |= {name: Field(ARRAY, items) for name, items in lists.items()}
    own |= {"rope.freq_base": Field(FLOAT, 1e7), "attention.layer_norm_rms_epsilon": Field(FLOAT, 1e-6)}
    return named_keys("qwen4exp", own) | keys


def write_table(path: Path, keys: dict[str, Field], shape: Shape) -> None:
    """The table is too large to make in RAM, so its bytes are added after a header that lists it."""
    columns, rows, blocks = shape.width // TABLE_HEADS, TABLE_HEADS * shape.table_rows, pool(Q4_0, 1)
    write(
        path, b"GGUF", keys, [LazyTensor("per_layer_token_embd.weight", [columns, rows], Q4_0, 0, blocks[0, :0].copy)]
    )
    width, block_bytes, _ = BLOCKS[Q4_0]
    start, size, piece = path.stat().st_size, rows * columns // width * block_bytes, blocks.tobytes()
    with path.open("r+b") as file, ThreadPoolExecutor(os.cpu_count()) as threads:

        def write_piece(offset: int) -> int:
            return os.pwrite(file.fileno(), piece[: size - offset], start + offset)

        if sum(threads.map(write_piece, range(0, size, len(piece)))) != size:
            raise OSError(f"{path} was not written whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stem", help="writes STEM-00001-of-00002.gguf, and the table as STEM-00002-of-00002.gguf")
    parser.add_argument("--tiny", action="store_true", help="write a small shape, for a trial")
    arguments = parser.parse_args()
    shape = TINY if arguments.tiny else REAL
    tensors = tensors_of(shape)
    model, table = (Path(f"{arguments.stem}-0000{number}-of-00002.gguf") for number in (1, 2))
    split = {"split.count": Field(U16, 2), "split.tensors.count": Field(I32, len(tensors) + 1)}
    write(model, b"GGUF", keys_of(shape) | split | {"split.no": Field(U16, 0)}, tensors)
    write_table(table, split | {"split.no": Field(U16, 1)}, shape)
    print(model)


if __name__ == "__main__":
    main()
