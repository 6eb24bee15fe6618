#!/usr/bin/env python3
"""Time guessing ahead on the yardstick's workloads, beside the same build with none and beside llama.cpp.

Prints a Markdown table, each line as it finishes. Each reply follows 600 bytes of the text. Look-up is never timed,
since these small models repeat themselves. Exits with 1 if a line failed.
"""

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yardstick
from yardstick import DENSE_70B, HYBRID_27B, HYBRID_35B, MODELS, Runner, StepError, Workload, number, print_cells

DRAFT_1B = Workload("draft-1b", "draft.Q4_0.gguf", "draft-1b", 11.79)
START_BYTES = 600


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    budget_gib: int | None
    # Whether the model's own head guesses, and not draft-1b.
    mtp: bool = False
    temperatures: tuple[float, ...] = (0,)
    # With no guesses, a dense model's speed does not depend on its text, so a short reply will do.
    plain_tokens: int | None = None
    # Each way to give llama.cpp the same VRAM, with the number of its guesses.
    peers: tuple[str, ...] = ()


ON_GPU = "-ngl 99 -lm none"
GUESSES = "--spec-draft-n-max"
# llama.cpp verifies 32 rows or more on the GPU, over the bus.
DENSE_PEERS = tuple(f"{ON_GPU} -ncffn 46 {GUESSES} {most}" for most in (3, 8, 31))
HYBRID_PEERS = tuple(f"{ON_GPU} -ncffn 44 {GUESSES} {most}" for most in (1, 3))
MIXTURE_PEERS = tuple(f"{ON_GPU} -cmoe --moe-cache-mib 3900 {GUESSES} {most}" for most in (1, 3))
ROWS = [
    Row("dense-70b-22", DENSE_70B, 22, False, (0, 0.8), 48, DENSE_PEERS),
    Row("dense-70b", DENSE_70B, None, plain_tokens=128),
    Row("hybrid-27b-11", HYBRID_27B, 11, True, plain_tokens=96, peers=HYBRID_PEERS),
    Row("hybrid-35b-7", HYBRID_35B, 7, True, peers=MIXTURE_PEERS),
]


@dataclass
class Line:
    engine: str
    temperature: float
    # One of each for every reply.
    speeds: list[float]
    yields: list[float]
    peak_vram_mib: int | None

    def speed(self) -> float:
        return len(self.speeds) / sum(1 / speed for speed in self.speeds)


class Timer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.runner = options, Runner(options)
        text = self.runner.text.read_bytes()
        offsets = [index * len(text) // 3 for index in range(options.starts)]
        self.starts = [text[offset : offset + START_BYTES].decode(errors="ignore") for offset in offsets]

    def always_wrong(self, row: Row) -> Line:
        """Time a row whose drafter has its last norm negated, so that it is sure of the least likely tokens."""
        sys.path.append(str(MODELS))
        from gguf_file import read

        workload, suffix = (row.workload, "shared_head_norm.weight") if row.mtp else (DRAFT_1B, "output_norm.weight")
        small = MODELS / workload.small_model
        norm = next(tensor.blocks for name, tensor in read(small)[2].items() if name.endswith(suffix))
        with tempfile.TemporaryDirectory(dir=self.options.folder) as folder:
            spoilt, grown = Path(folder, "small.gguf"), Path(folder, "wrong.gguf")
            spoilt.write_bytes(small.read_bytes().replace(norm.tobytes(), (-norm.view("<f4")).tobytes()))
            self.runner.run([sys.executable, MODELS / "inflate.py", spoilt, self.runner.shape(workload), grown])
            models = (grown, "mtp") if row.mtp else (self.runner.grow(row.workload), grown)
            starts = self.starts[:1] if row.plain_tokens else self.starts
            line = self.emberline(row, models, 0, starts, self.options.wrong)
        return replace(line, engine="Emberline, always wrong")

    def emberline(
        self, row: Row, models: tuple[Path, str | Path], temperature: float, starts: list[str], tokens: int
    ) -> Line:
        """Time the first of `models`, with the second as its `--draft`."""
        model, draft = models
        flags = [*(["--vram-budget", f"{row.budget_gib}GiB"] if row.budget_gib else []), "--draft", draft]
        reply = ["-n", tokens, "--temp", temperature, "--seed", 1, "--ignore-eos", "-c", 4096, "--parallel", 1]
        peaks = yardstick.Line(yardstick.Row(row.name, row.workload), "")
        with tempfile.NamedTemporaryFile("w") as prompts:
            prompts.writelines(json.dumps(start) + "\n" for start in starts)
            prompts.flush()
            command = [self.options.emberline, "run", model, "--raw", "--batch", prompts.name]
            output = self.runner.run([*command, *reply, *flags, *shlex.split(self.options.flags)], peaks)
        timings: list[dict[str, Any]] = [json.loads(line)["timings"] for line in output.splitlines()]
        speeds = [it["predicted_per_second"] for it in timings]
        # The first token comes with the prompt.
        yields = [(it["predicted_n"] - 1) / (it["passes"] - 1) for it in timings]
        return Line(f"Emberline `--draft {Path(draft).name}`", temperature, speeds, yields, peaks.sampled_vram_mib)

    def llama(self, row: Row, placement: str, folder: Path) -> Line:
        source = ["--spec-type", "draft-mtp"] if row.mtp else ["--spec-type", "draft-simple", "-ngld", "99"]
        flags = [*shlex.split(f"{placement} {self.options.llama_flags}"), *source]
        drafter = [] if row.mtp else ["-md", self.runner.grow(DRAFT_1B)]
        tokens = self.options.llama_tokens or self.options.tokens
        reply = ["-p", self.starts[0], "-n", tokens, "--temp", 0, "--ignore-eos", "-c", 4096]
        libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        peaks = yardstick.Line(yardstick.Row(row.name, row.workload), "")
        command = [folder / "llama-speculative-simple", "-m", self.runner.grow(row.workload), *drafter, *reply, *flags]
        said = self.runner.run(command, peaks, os.environ | {"LD_LIBRARY_PATH": libraries}) + self.runner.last_errors
        speed = float(re.findall(r"decoded .* speed: *([\d.]+)", said)[-1])
        written, accepted = (int(re.findall(rf"{name} *= (\d+)", said)[-1]) for name in ("n_predict", "n_accept"))
        engine = f"llama.cpp `{shlex.join(flags)}`"
        return Line(engine, 0, [speed], [written / (written - accepted)], peaks.sampled_vram_mib)

    def lines(self, row: Row) -> Iterator[Line]:
        """The first has no guesses."""
        model, tokens = self.runner.grow(row.workload), self.options.tokens
        draft = "mtp" if row.mtp else self.runner.grow(DRAFT_1B)
        starts = self.starts[:1] if row.plain_tokens else self.starts
        yield self.emberline(row, (model, "none"), 0, starts, row.plain_tokens or tokens)
        for temperature in row.temperatures:
            yield self.emberline(row, (model, draft), temperature, self.starts, tokens)
        if self.options.wrong:
            yield self.always_wrong(row)
        for placement in row.peers if self.options.llama else ():
            yield self.llama(row, placement, self.options.llama)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="+", choices=[row.name for row in ROWS], metavar="ROW", help=", ".join(it.name for it in ROWS))
    add("--emberline", type=Path, default=yardstick.ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", default="", help="more flags for Emberline, as in --flags='--draft-rows 64'")
    add("--llama", type=Path, metavar="FOLDER", help="the folder of llama-speculative-simple")
    add("--llama-flags", default="-fa 1", metavar="FLAGS", help="more flags for that (default: %(default)s)")
    add("--llama-tokens", type=int, metavar="N", help="in its one reply (default: as --tokens)")
    add("--text", type=Path, metavar="FILE", help="the GSM8K text")
    add("--starts", type=int, choices=[1, 2, 3], default=3, help="the replies in a line (default: %(default)s)")
    add("--tokens", type=int, default=256, help="in each reply (default: %(default)s)")
    add("--wrong", type=int, metavar="TOKENS", help="also time a reply of so many with a drafter that is always wrong")
    add("--shape", choices=["small"], help="grow every workload to this shape, for a trial with no GPU")
    add("--folder", type=Path, default=Path("/dev/shm/yardstick"), help="for the grown models (default: %(default)s)")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for one command (default: %(default)s)")
    add("--verbose", action="store_true", help="show what each command wrote to standard error")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    timer, has_failed = Timer(options), False
    yardstick.print_heading(
        ["Row", "Engine", "Temperature", "Tokens/s", "Times none", "Each reply's", "Tokens a pass", "Peak VRAM, MiB"]
    )
    for row in (row for name in options.rows for row in ROWS if row.name == name):
        plain = None
        try:
            for line in timer.lines(row):
                plain = plain or line.speed()
                figures = [f"{line.temperature:g}", f"{line.speed():.2f}", f"{line.speed() / plain:.2f}"]
                each = [", ".join(f"{value:.2f}" for value in values) for values in (line.speeds, line.yields)]
                print_cells([row.name, line.engine, *figures, *each, number(line.peak_vram_mib, ",")])
        except (StepError, LookupError) as error:
            print_cells([row.name, f"**failed: {error!r}**"])
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
