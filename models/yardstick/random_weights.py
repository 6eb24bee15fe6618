"""Random tensors and a padded vocabulary, for the scripts that write a published shape on random weights."""

import argparse
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from gguf_file import (
    BLOCKS,
    F32,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q6_K,
    Q8_0,
    STRING,
    Array,
    Blocks,
    Field,
    LazyTensor,
    Value,
    expect,
    read,
    write,
)

UNUSED_TYPE = 5
# The standard deviation of a type's random weights when its scale is 1.
CODE_DEVIATIONS = {Q4_0: 4.6, Q5_0: 9.2, Q8_0: 74, MXFP4: 2.9}
# The blocks that a tensor repeats. The number is prime, so that rows seldom do.
POOL_BLOCKS = 100_003
# The size of a block's output beside the embedding's. It is small, so that each token keeps experts of its own.
OUTPUT_GAIN = 0.1
RANDOM = np.random.default_rng(0)


@cache
def pool(kind: int, deviation: float) -> Blocks:
    """Random blocks whose weights have a mean of about 0, and this standard deviation."""
    _, size, offsets = BLOCKS[kind]
    blocks = RANDOM.integers(256, size=(POOL_BLOCKS, size), dtype=np.uint8)
    if kind == Q4_K:
        # Each group's scale and minimum are 8.
        blocks[:, 4:12], blocks[:, 12:16] = 8, 0x88
        scales = [deviation / (8 * 4.6), 7.5 * deviation / (8 * 4.6)]
    elif kind == Q6_K:
        blocks[:, 192:208] = np.resize(np.array([2, -2], np.int8).view(np.uint8), 16)
        scales = [deviation / (2 * 18.5)]
    elif kind == MXFP4:
        # The scale is a power of two, so the deviation is only within a factor of 1.5.
        blocks[:, 0], scales = 127 + round(math.log2(deviation / CODE_DEVIATIONS[kind])), []
    else:
        scales = [deviation / CODE_DEVIATIONS[kind]]
    for offset, scale in zip(offsets, scales, strict=True):
        blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks


@cache
def repeated(kind: int, deviation: float, count: int) -> Blocks:
    """The pool again and again, so that `count` blocks may start anywhere in the first."""
    return np.resize(pool(kind, deviation), (POOL_BLOCKS + count, BLOCKS[kind][1]))


def matrix(name: str, shape: list[int], kind: int = Q4_K, gain: float = 1) -> LazyTensor:
    """The length of a row comes first in `shape`. The product's values are `gain` times as large as its input's."""
    width, size, _ = BLOCKS[kind]
    count, first = math.prod(shape) // width, int(RANDOM.integers(POOL_BLOCKS))
    blocks = repeated(kind, gain / math.sqrt(shape[0]), count)[first : first + count]
    return LazyTensor(f"{name}.weight", shape, kind, count * size, lambda: blocks)


def floats(name: str, shape: list[int], mean: float, deviation: float = 0) -> LazyTensor:
    values = mean + deviation * RANDOM.standard_normal(math.prod(shape), np.float32)
    return LazyTensor(name, shape, F32, values.nbytes, lambda: values.view(np.uint8))


def norm(name: str, length: int, weight: float = 1) -> LazyTensor:
    return floats(f"{name}.weight", [length], weight)


def tokenizer(vocabulary: int) -> dict[str, Field]:
    """That of the small trained models, with unused tokens after its own."""
    _, small, _ = read(Path(__file__).with_name("dense.Q4_0.gguf"))
    keys = {key: field for key, field in small.items() if key.startswith("tokenizer.")}
    unused = range(len(expect(Array, keys["tokenizer.ggml.tokens"].value).items), vocabulary)
    padding: dict[str, list[Value]] = {
        "tokens": [b"<unused%d>" % token for token in unused],
        "scores": [-1e9] * len(unused),
        "token_type": [UNUSED_TYPE] * len(unused),
    }
    for key, items in padding.items():
        expect(Array, keys[f"tokenizer.ggml.{key}"].value).items += items
    return keys


def named_keys(architecture: str, own: dict[str, Field]) -> dict[str, Field]:
    """An architecture's name, and its own keys under that name."""
    prefixed = {f"{architecture}.{name}": field for name, field in own.items()}
    return {"general.architecture": Field(STRING, architecture.encode())} | prefixed


def write_as_asked(
    description: str | None,
    layer_counts: range,
    keys_of: Callable[[int], dict[str, Field]],
    tensors_of: Callable[[int], list[LazyTensor]],
) -> None:
    """Write the file that the command line names. The last of `layer_counts` is the published model's."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("path", type=Path, help="the GGUF file to write")
    parser.add_argument("--layers", type=int, choices=layer_counts, default=layer_counts[-1], help="fewer, for a trial")
    arguments = parser.parse_args()
    write(arguments.path, b"GGUF", keys_of(arguments.layers), tensors_of(arguments.layers))
