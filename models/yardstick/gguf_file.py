"""Reads and writes GGUF files as whole quantised blocks, with NumPy alone."""

import math
import mmap
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

F32, F16, Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, MXFP4 = 0, 1, 2, 6, 8, 12, 14, 39
# type id: weights in a block, bytes in a block, offsets of its f16 scales
BLOCKS: dict[int, tuple[int, int, tuple[int, ...]]] = {
    F32: (1, 4, ()),
    Q4_0: (32, 18, (0,)),
    Q5_0: (32, 22, (0,)),
    Q8_0: (32, 34, (0,)),
    Q4_K: (256, 144, (0, 2)),
    13: (256, 176, (0, 2)),  # Q5_K
    Q6_K: (256, 210, (208,)),
    16: (256, 66, (0,)),  # IQ2_XXS
    17: (256, 74, (0,)),  # IQ2_XS
    18: (256, 98, (0,)),  # IQ3_XXS
    21: (256, 110, (0,)),  # IQ3_S
    22: (256, 82, (0,)),  # IQ2_S
    23: (256, 136, (0,)),  # IQ4_XS
    MXFP4: (32, 17, ()),
}
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
U32, I32, FLOAT, BOOL, STRING, ARRAY, U64 = 4, 5, 6, 7, 8, 9, 10

T = TypeVar("T")
Value: TypeAlias = "int | float | bytes | Array"
# experts x rows x blocks x bytes
Blocks: TypeAlias = NDArray[np.uint8]


@dataclass
class Array:
    kind: int
    items: list[Value]


@dataclass
class Field:
    kind: int
    value: Value


class Tensor(NamedTuple):
    shape: list[int]
    kind: int
    blocks: Blocks


class LazyTensor(NamedTuple):
    name: str
    shape: list[int]
    kind: int
    size: int
    make: Callable[[], Blocks]


def expect(kind: type[T], value: Value) -> T:
    assert isinstance(value, kind), f"{value!r} is no {kind.__name__}"
    return value


def read(path: Path) -> tuple[bytes, dict[str, Field], dict[str, Tensor]]:
    """Return the magic, the keys and the tensors."""
    return parse(path.read_bytes())


def parse(data: bytes | mmap.mmap) -> tuple[bytes, dict[str, Field], dict[str, Tensor]]:
    """As `read`. The tensors are views of `data`, so those of a mapped file can be changed in place."""
    at = 8

    def value(kind: int) -> Value:
        nonlocal at
        if kind == ARRAY:
            inner = integer(U32)
            return Array(inner, [value(inner) for _ in range(integer(U64))])
        code = f"<{integer(U64)}s" if kind == STRING else "<" + SCALARS[kind]
        scalar: Value = struct.unpack_from(code, data, at)[0]
        at += struct.calcsize(code)
        return scalar

    def integer(kind: int) -> int:
        return expect(int, value(kind))

    def string() -> str:
        return expect(bytes, value(STRING)).decode()

    tensor_count, key_count = integer(U64), integer(U64)
    meta = {}
    for _ in range(key_count):
        key, kind = string(), integer(U32)
        meta[key] = Field(kind, value(kind))
    table = [
        (string(), [integer(U64) for _ in range(integer(U32))], integer(U32), integer(U64)) for _ in range(tensor_count)
    ]
    start, tensors = at + -at % 32, {}
    for name, shape, kind, offset in table:
        width, size, _ = BLOCKS[kind]
        blocks = np.frombuffer(data, np.uint8, math.prod(shape) // width * size, start + offset)
        tensors[name] = Tensor(shape, kind, blocks.reshape(-1, shape[1] if shape[1:] else 1, shape[0] // width, size))
    return data[:4], meta, tensors


def encode(kind: int, value: Value) -> bytes:
    if isinstance(value, Array):
        return struct.pack("<IQ", value.kind, len(value.items)) + b"".join(encode(value.kind, v) for v in value.items)
    if isinstance(value, bytes):
        return struct.pack("<Q", len(value)) + value
    return struct.pack("<" + SCALARS[kind], value)


def write(path: Path, magic: bytes, meta: dict[str, Field], tensors: list[LazyTensor]) -> int:
    """Return the bytes that the tensors take."""
    head = magic + struct.pack("<IQQ", 3, len(tensors), len(meta))
    for key, field in meta.items():
        head += encode(STRING, key.encode()) + encode(U32, field.kind) + encode(field.kind, field.value)
    offsets, end = [], 0
    for name, shape, kind, size, _ in tensors:
        head += encode(STRING, name.encode()) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, end)
        offsets.append(end)
        end += size + -size % 32
    head += bytes(-len(head) % 32)
    with path.open("wb") as file:
        file.write(head)
        file.truncate(len(head) + end)

        def write_tensor(offset: int, tensor: LazyTensor) -> None:
            written = os.pwrite(file.fileno(), np.ascontiguousarray(tensor.make()).data, len(head) + offset)
            assert written == tensor.size, tensor.name

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(write_tensor, offsets, tensors))
    return end
