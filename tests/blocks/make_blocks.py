#!/usr/bin/env python3
"""Write blocks.gguf: random blocks of each tensor type, and the floats that the `gguf` package decodes them to.

Needs NumPy, and a `gguf` that has Q2_0, such as `gguf-py` in llama.cpp's source. Every bit is random, the scales'
too, so that no field can be misread unseen.

So few blocks would miss most of a codebook's entries. The key `TYPE.codebook` is a checksum of them all.
"""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

FLOATS = ("F32", "F16", "BF16")
SMALL_BLOCKS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4")
LARGE_BLOCKS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
CODEBOOKS = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")
WEIGHTS = 768
# How the first small blocks start: as f16 scales, 0, -0, subnormal and large; as exponents, 0, 1, 2 and large.
EDGES = ((0, 0), (0, 0x80), (1, 0), (2, 0x83), (0xFB, 0x7B))


def finite_block(
    kind: gguf.GGMLQuantizationType, start: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """The bits of a NaN depend on the processor, so a block that decodes to one is drawn again."""
    while True:
        block: NDArray[np.uint8] = rng.integers(0, 256, gguf.GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
        block[: len(start)] = start
        with np.errstate(all="ignore"):
            if np.isfinite(gguf.dequantize(block, kind)).all():
                return block


def codebook_checksum(name: str) -> int:
    """A polynomial hash of the level that each weight of each entry has, by its rank among the levels."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    checksum = 0
    for level in quant.grid.ravel():
        checksum = (31 * checksum + quant.grid_map.index(level)) % 2**32
    return checksum


def main() -> None:
    rng = np.random.default_rng(1)
    writer = gguf.GGUFWriter(Path(__file__).with_name("blocks.gguf"), "none")
    for name in FLOATS + SMALL_BLOCKS + LARGE_BLOCKS + CODEBOOKS + ("Q2_0",):
        kind = gguf.GGMLQuantizationType[name]
        starts: list[tuple[int, ...]] = [()] * (WEIGHTS // gguf.GGML_QUANT_SIZES[kind][0])
        if name in (*SMALL_BLOCKS, "Q2_0"):
            starts[: len(EDGES)] = EDGES
        row = np.concatenate([finite_block(kind, start, rng) for start in starts])
        writer.add_tensor(name, row, raw_dtype=kind)
        writer.add_tensor(f"{name}.decoded", gguf.dequantize(row, kind))
    for name in CODEBOOKS:
        writer.add_uint32(f"{name}.codebook", codebook_checksum(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
