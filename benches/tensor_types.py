#!/usr/bin/env python3
"""Check each tensor type in a built `emberline` against llama.cpp's perplexity: within 1%, or 2% below 4 bits.

A case is a type, which `llama-quantize` gives to every matrix whose rows it fits, the embedding and the output head
too; or one of llama.cpp's mixtures; or `split`, a mixture that `llama-gguf-split` has cut into parts.

The IQ1, IQ2 and IQ3 types are made with an importance matrix, which has nothing on the embedding. So where
llama.cpp insists on one, the embedding stays Q8_0.

Q2_0 runs only when it is named. Few builds of llama.cpp have it, so they are given the same weights as Q4_0. It needs
a `gguf` that has the type, such as `gguf-py` in llama.cpp's source.

Needs the `gguf` package and llama.cpp's programs. Files and reference values are kept in --folder.
Prints a Markdown table, and exits with 1 on any mismatch.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
from harness.markdown import print_cells
from harness.workloads import DEFAULT_TEXT, ROOT
from numpy.typing import NDArray

TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
NEED_IMPORTANCE = ("IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")
CODEBOOK_TYPES = ("IQ3_S", *NEED_IMPORTANCE)
BELOW_4_BITS = {"Q2_K", "Q3_K", "Q2_0", *CODEBOOK_TYPES}
# Each with the type that most of its matrices have.
MIXTURES = {"Q3_K_M": "Q3_K", "Q5_K_M": "Q5_K", "IQ3_M": "IQ3_S", "IQ2_M": "IQ2_S"}
CASES = (*TYPES, *CODEBOOK_TYPES, *MIXTURES, "split")
SPLIT_MIXTURE = "Q3_K_M"

Bytes = NDArray[np.uint8]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{shlex.join(words)} exited with {result.returncode}:\n{result.stderr[-2000:]}")
    return result


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def matrices(path: Path) -> dict[str, tuple[int, str]]:
    """The row length and the type of each."""
    return {
        it.name: (int(it.shape[0]), it.tensor_type.name) for it in gguf.GGUFReader(path).tensors if len(it.shape) > 1
    }


def two_bit_levels(weights: NDArray[np.float32]) -> tuple[Bytes, NDArray[np.int8]]:
    """For each 64 weights, the bytes of an f16 scale, and levels from -1 to 2."""
    blocks = weights.reshape(-1, 64)
    scales = (1.2 * blocks.std(axis=1, keepdims=True)).astype(np.float16)
    levels = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-1, 2)
    return scales.view(np.uint8), levels.astype(np.int8)


def q2_0_blocks(scales: Bytes, levels: NDArray[np.int8]) -> tuple[Bytes, gguf.GGMLQuantizationType]:
    codes = (levels + 1).reshape(-1, 16, 4) @ np.array([1, 4, 16, 64])
    return np.hstack([scales, codes.astype(np.uint8)]), gguf.GGMLQuantizationType["Q2_0"]


def q4_0_blocks(scales: Bytes, levels: NDArray[np.int8]) -> tuple[Bytes, gguf.GGMLQuantizationType]:
    halves = (levels + 8).astype(np.uint8).reshape(-1, 2, 16)
    return np.hstack([scales.repeat(2, axis=0), halves[:, 0] | halves[:, 1] << 4]), gguf.GGMLQuantizationType.Q4_0


class Checker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.source = matrices(options.model)
        self.folder: Path = options.folder / digest(options.model)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.span = ["-f", options.text, "-c", options.context]

    def importance(self) -> Path:
        path = self.folder / "importance.gguf"
        if not path.exists():
            flags = ["-t", self.options.threads, "--chunks", self.options.chunks, "--process-output", "-o", path]
            run(self.options.llama / "llama-imatrix", "-m", self.options.model, *self.span, *flags)
        return path

    def quantised(self, name: str, preset: str, flags: list[str]) -> Path:
        path = self.folder / f"{name}.gguf"
        if not path.exists():
            program, unfinished = self.options.llama / "llama-quantize", path.with_suffix(".partial")
            if name.startswith(("IQ1", "IQ2", "IQ3")):
                flags = [*flags, "--imatrix", str(self.importance())]
            run(program, "--allow-requantize", *flags, self.options.model, unfinished, preset, self.options.threads)
            unfinished.rename(path)
        return path

    def of_type(self, kind: str) -> tuple[Path, Counter[str]]:
        """A preset falls back to other types without failing, so the type is forced, and then looked for."""
        block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
        fitting = [name for name, (length, _) in self.source.items() if length % block == 0]
        if kind in NEED_IMPORTANCE:
            fitting = [name for name in fitting if name != "token_embd.weight"]
        own_flags = {"token_embd.weight": "--token-embedding-type", "output.weight": "--output-tensor-type"}
        flags = []
        for name in fitting:
            flags += [own_flags[name], kind] if name in own_flags else ["--tensor-type", f"^{re.escape(name)}={kind}"]
        path = self.quantised(kind, "Q8_0", flags)
        held = matrices(path)
        if not fitting or any(held[name][1] != kind for name in fitting):
            sys.exit(f"{path} does not hold {kind} in every matrix that it fits")
        return path, Counter(kind for _, kind in held.values())

    def q2_0(self) -> tuple[Path, Path]:
        """The model in Q2_0, and one in Q4_0 that has exactly its weights."""
        reader = gguf.GGUFReader(self.options.model)
        paths = self.folder / "Q2_0.gguf", self.folder / "Q2_0-as-Q4_0.gguf"
        for path, encode in zip(paths, (q2_0_blocks, q4_0_blocks), strict=True):
            writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
            for key, field in reader.fields.items():
                if not key.startswith("GGUF.") and key != "general.architecture":
                    writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
            for tensor in reader.tensors:
                blocks, kind = tensor.data, tensor.tensor_type
                if len(tensor.shape) > 1 and tensor.shape[0] % 64 == 0:
                    blocks, kind = encode(*two_bit_levels(gguf.dequantize(blocks, kind)))
                    blocks = blocks.reshape(*tensor.data.shape[:-1], -1)
                writer.add_tensor(tensor.name, blocks, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
        return paths

    def mixture(self, preset: str) -> tuple[Path, Counter[str]]:
        path = self.quantised(preset, preset, [])
        held = Counter(kind for _, kind in matrices(path).values())
        if MIXTURES[preset] not in held or len(held) < 2:
            sys.exit(f"{path} is no mixture with {MIXTURES[preset]} in it")
        return path, held

    def split(self) -> tuple[Path, Counter[str]]:
        whole, held = self.mixture(SPLIT_MIXTURE)
        run(
            self.options.llama / "llama-gguf-split",
            "--split-max-tensors",
            len(self.source) // 2,
            whole,
            self.folder / "part",
        )
        first, _second, *_ = sorted(self.folder.glob("part-*.gguf"))
        return first, held

    def llama_perplexity(self, model: Path) -> float:
        key = f"{digest(model)}-{digest(self.options.text)}-{self.options.context}-{self.options.chunks}"
        remembered = self.folder / f"{key}.txt"
        if not remembered.exists():
            flags = ["-b", self.options.context, "-t", self.options.threads, "--device", "none", "--no-warmup"]
            # On a busy machine its logger drops the last lines at exit, so it is given a chunk more than is read.
            flags += ["--chunks", self.options.chunks + 1]
            result = run(self.options.llama / "llama-perplexity", "-m", model, *self.span, *flags)
            match = re.search(rf"\[{self.options.chunks}\]([\d.]+),", result.stdout)
            if not match:
                sys.exit(f"llama-perplexity did not score {self.options.chunks} chunks: {result.stderr[-500:]}")
            remembered.write_text(match[1])
        return float(remembered.read_text())

    def passes(self, case: str) -> bool:
        if case == "Q2_0":
            model, twin = self.q2_0()
            held = Counter(kind for _, kind in matrices(model).values())
        else:
            model, held = (
                self.split() if case == "split" else self.mixture(case) if case in MIXTURES else self.of_type(case)
            )
            twin = model
        expected = self.llama_perplexity(twin)
        flags = ["--chunks", self.options.chunks, "--json", *self.options.flags]
        result = run(self.options.emberline, "eval", "perplexity", model, *self.span, *flags)
        found: float = json.loads(result.stdout)["perplexity"]
        error = found / expected - 1
        passed = abs(error) <= (0.02 if held.keys() & BELOW_4_BITS else 0.01)
        types = ", ".join(f"{count} {kind}" for kind, count in held.most_common())
        print_cells(
            [case, types, f"{found:.4f}", f"{expected:.4f}", f"{error:+.2%}", "passed" if passed else "**failed**"]
        )
        return passed


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", type=shlex.split, default=[], help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama", type=Path, required=True, metavar="FOLDER", help="holds llama.cpp's programs")
    add("--threads", type=int, default=4, help="for llama.cpp")
    add("--model", type=Path, default=ROOT / "models/yardstick/dense.Q4_K_M.gguf", help="the GGUF to quantise")
    add("--folder", type=Path, default=ROOT / "target/tensor-types", help="default: target/tensor-types")
    add("--text", type=Path, default=DEFAULT_TEXT, metavar="FILE", help="long enough for a chunk to spare")
    add("--context", type=int, default=256)
    add("--chunks", type=int, default=4)
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, "Q2_0"}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    return options


def main() -> int:
    options = parse_options()
    checker = Checker(options)
    print_cells(["Case", "Matrices", "Emberline", "llama.cpp", "Difference", "Result"])
    print_cells(["---"] * 6)
    results = [checker.passes(case) for case in options.cases or CASES]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
