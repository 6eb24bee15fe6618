#!/usr/bin/env python3
"""Grow the yardstick's workloads, check that Emberline computes them right, and time it beside llama.cpp.

Prints one Markdown table, each row as it finishes; progress and errors go to standard error. Exits with 1 if a
row failed. Growing needs NumPy. models/yardstick/README.md explains the workloads and the check.
"""

import argparse
import contextlib
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "models/yardstick"
DEFAULT_TEXT = ROOT / "src/tools/bench.txt"
GSM8K_TEXT_SHA256 = "395217081c12c1bb1ee07505ba788778e990275857748152adae8de73ccaaf9d"
TOLERANCE = 0.02
PROMPT_TOKENS = 512
MIB = 1 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    small_model: str
    shape: str
    # The small model's quick check on the GSM8K text, by llama.cpp or PowerInfer.
    perplexity: float


DENSE_7B = Workload("dense-7b", "dense.Q4_0.gguf", "llama2-7b", 7.022)
KQUANT_7B = Workload("kquant-7b", "dense.Q4_K_M.gguf", "mistral-7b", 6.551)
DENSE_70B = Workload("dense-70b", "dense.Q4_0.gguf", "llama2-70b", 7.022)
RELU_70B = Workload("relu-70b", "relu.Q4_0.powerinfer.gguf", "llama2-70b", 4.149)


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    budget_gib: int | None = None
    lanes: str | None = None
    depth: int = 0
    tokens: int = 128
    repeats: int = 1
    # llama.cpp's -ngl for the same VRAM, or None to leave llama.cpp out.
    peer_layers: int | None = None
    # Shows that a budget holds. The quick check would take many times as long as the row.
    sizing: bool = False

    def flags(self) -> list[str]:
        budget = ["--vram-budget", f"{self.budget_gib}GiB"] if self.budget_gib else []
        return budget + (["--lanes", self.lanes] if self.lanes else [])


def sizing_rows(workload: Workload, tokens: int) -> list[Row]:
    return [Row(f"sizing-{workload.name}-{gib}", workload, gib, tokens=tokens, sizing=True) for gib in (8, 12, 16, 24)]


ALL_LAYERS = 99
ROWS = [
    Row("dense-7b", DENSE_7B, repeats=3, peer_layers=ALL_LAYERS),
    Row("kquant-7b", KQUANT_7B, repeats=3, peer_layers=ALL_LAYERS),
    Row("kquant-7b-deep", KQUANT_7B, depth=3500, repeats=3, peer_layers=ALL_LAYERS),
    Row("relu-70b-22", RELU_70B, 22),
    *(Row(f"relu-70b-22-{lane}", RELU_70B, 22, lane, tokens=64) for lane in ("staged", "direct", "cpu")),
    *sizing_rows(RELU_70B, tokens=16),
    Row("dense-70b", DENSE_70B, tokens=64, peer_layers=ALL_LAYERS),
    Row("dense-70b-22", DENSE_70B, 22, tokens=16, peer_layers=46),
    *sizing_rows(DENSE_70B, tokens=4),
]


class StepError(Exception):
    """Ends one line of the table. The message goes into it."""


@dataclass
class Line:
    row: Row
    engine: str
    device: str = ""
    decode: float | None = None
    prompt: float | None = None
    cold_bytes: float | None = None
    load_seconds: float | None = None
    counted_vram_bytes: int | None = None
    sampled_vram_mib: int | None = None
    check: str = ""
    problems: list[str] = field(default_factory=list)

    def cells(self) -> dict[str, str]:
        def number(value: float | None, style: str, unit: float = 1) -> str:
            return "" if value is None else format(value / unit, style)

        return {
            "Row": self.row.name,
            "Engine": self.engine,
            "Device": self.device,
            "Decode, tokens/s": number(self.decode, ",.2f"),
            f"Prompt of {PROMPT_TOKENS}, tokens/s": number(self.prompt, ",.0f"),
            "Cold MB a token": number(self.cold_bytes, ",.0f", 1e6),
            "Load, s": number(self.load_seconds, ".1f"),
            "Own count of VRAM, MiB": number(self.counted_vram_bytes, ",.0f", MIB),
            "Peak VRAM by nvidia-smi, MiB": number(self.sampled_vram_mib, ",.0f"),
            "Check": "; ".join(filter(None, [self.check, *(f"**failed: {it}**" for it in self.problems)])),
        }


def print_cells(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def nvidia_smi(query: str) -> list[list[int]]:
    """The lines of a query that hold only numbers: none if there is no such tool, or it fails."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    lines = [[cell.strip() for cell in line.split(",")] for line in output.splitlines()]
    return [[int(cell) for cell in line] for line in lines if all(cell.isdigit() for cell in line)]


def used_on_cards() -> int | None:
    cards = nvidia_smi("--query-gpu=memory.used")
    return sum(used for (used,) in cards) if cards else None


class VramSampler:
    """The peak of one process, in MiB. Where the driver does not list it, as in a container, the cards' rise."""

    def __init__(self, idle: int | None) -> None:
        self.idle = idle
        self.by_process: list[int] = []
        self.by_card: list[int] = []

    @contextlib.contextmanager
    def watching(self, pid: int) -> Iterator[None]:
        finished = threading.Event()

        def sample() -> None:
            while self.idle is not None and not finished.wait(0.1):
                processes = nvidia_smi("--query-compute-apps=pid,used_memory")
                if own := [used for listed, used in processes if listed == pid]:
                    self.by_process.append(sum(own))
                elif (used := used_on_cards()) is not None:
                    self.by_card.append(max(used - self.idle, 0))

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    def peak(self) -> int | None:
        return max(self.by_process or self.by_card, default=None)


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.text: Path = options.text or DEFAULT_TEXT
        # Read once, before any run: the driver takes a moment to free what a process held.
        self.idle_vram = used_on_cards()
        self.perplexities: dict[tuple[str, ...], float] = {}

    def run(self, command: Sequence[object], line: Line | None = None, env: dict[str, str] | None = None) -> str:
        """Return a command's output, and add its peak of VRAM to `line`."""
        words = [str(word) for word in command]
        sampler, start = VramSampler(self.idle_vram if line else None), time.monotonic()
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, errors="replace", env=env
            )
        except OSError as error:
            raise StepError(str(error)) from error
        with process, sampler.watching(process.pid):
            try:
                output, errors = process.communicate(timeout=self.options.timeout)
            except subprocess.TimeoutExpired:
                process.kill()
                output, errors = process.communicate()
                errors += f"\nstopped after {self.options.timeout:g} s"
        log(f"{time.monotonic() - start:6.1f} s  {shlex.join(words)}")
        if line and (peak := sampler.peak()) is not None:
            line.sampled_vram_mib = max(peak, line.sampled_vram_mib or 0)
        if process.returncode != 0 or self.options.verbose:
            log(errors.strip()[-2000:])
        if process.returncode != 0:
            last_words = errors.strip().rpartition("\n")[2][:200]
            raise StepError(f"exit status {process.returncode}, {last_words}")
        return output

    def folder(self, workload: Workload) -> Path:
        return Path(self.options.folder, f"{workload.name}.{self.options.shape or workload.shape}")

    def grow(self, workload: Workload) -> Path:
        folder = self.folder(workload)
        if not (folder / workload.small_model).exists():
            # An interrupted file has its full size, so only a finished one may get the final name.
            partial = folder.with_name(f"{folder.name}.partial")
            try:
                partial.mkdir(parents=True, exist_ok=True)
                shape, name = self.options.shape or workload.shape, workload.small_model
                self.run([sys.executable, MODELS / "inflate.py", MODELS / name, shape, partial / name])
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            except (OSError, StepError) as error:
                raise StepError(f"growing {folder}: {error}") from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return folder / workload.small_model

    def perplexity(self, model: Path, flags: list[str], line: Line | None = None) -> float:
        key = (str(model), *flags)
        if key not in self.perplexities:
            quick = ["-f", self.text, "-c", 256, "--chunks", 1, "--json"]
            output = self.run([self.options.emberline, "eval", "perplexity", model, *quick, *flags], line)
            self.perplexities[key] = float(json.loads(output)["perplexity"])
        return self.perplexities[key]

    def expected_perplexity(self, workload: Workload) -> float:
        if hashlib.sha256(self.text.read_bytes()).hexdigest() == GSM8K_TEXT_SHA256:
            return workload.perplexity
        return self.perplexity(MODELS / workload.small_model, ["--device", "cpu"])

    def time_emberline(self, model: Path, line: Line) -> None:
        row = line.row
        flags = row.flags() + shlex.split(self.options.flags)
        line.engine = " ".join(["Emberline", *([f"`{shlex.join(flags)}`"] if flags else [])])
        if self.options.check == "all" or (self.options.check == "speed" and not row.sizing):
            expected, found = self.expected_perplexity(row.workload), self.perplexity(model, flags, line)
            line.check = f"{found:.3f} against {expected:.3f}"
            if not abs(found / expected - 1) <= TOLERANCE:
                raise StepError(f"off by more than {TOLERANCE:.0%}, so not timed")
        else:
            line.check = "not checked"
        sizes = ["--prompt-tokens", PROMPT_TOKENS, "-n", row.tokens, "--depth", row.depth, "-r", row.repeats]
        command = [self.options.emberline, "bench", model, "--text", self.text, *sizes, "--json", *flags]
        result = json.loads(self.run(command, line))
        line.device = result["device"]
        line.decode, line.prompt = result["decode_tokens_per_second"], result["prompt_tokens_per_second"]
        line.cold_bytes, line.load_seconds = result["cold_bytes_per_token"], result["load_seconds"]
        line.counted_vram_bytes = result["vram_peak_bytes"]
        peak = max(line.counted_vram_bytes or 0, (line.sampled_vram_mib or 0) * MIB)
        if row.budget_gib and peak > row.budget_gib << 30:
            raise StepError("over the budget")

    def time_llama(self, program: Path, model: Path, line: Line) -> None:
        row = line.row
        flags = ["-ngl", str(row.peer_layers), *shlex.split(self.options.llama_flags)]
        line.engine += f" `{shlex.join(flags)}`"
        sizes = ["-p", PROMPT_TOKENS, "-n", row.tokens, "-d", row.depth, "-r", row.repeats]
        # A build folder that was moved finds its libraries only this way.
        libraries = os.pathsep.join(filter(None, [str(program.parent), os.environ.get("LD_LIBRARY_PATH")]))
        env = os.environ | {"LD_LIBRARY_PATH": libraries}
        results: list[dict[str, Any]] = json.loads(
            self.run([program, "-m", model, *sizes, "-o", "json", *flags], line, env)
        )
        # Flags may list several values, and then the peer gets its best.
        line.decode = max(result["avg_ts"] for result in results if result["n_gen"])
        line.prompt = max(result["avg_ts"] for result in results if result["n_prompt"])
        line.device = results[0]["gpu_info"] or results[0]["cpu_info"]

    def lines(self, workload: Workload, rows: list[Row]) -> Iterator[Line]:
        """Run one workload's rows, with None standing for Emberline among the programs."""
        engines: list[tuple[str, Path | None]] = [] if self.options.peers_only else [("Emberline", None)]
        jobs = [
            (Line(row, label), program)
            for row in rows
            for label, program in engines + (self.options.llama if row.peer_layers else [])
        ]
        if not jobs:
            return
        try:
            model = self.grow(workload)
        except StepError as error:
            yield from (Line(line.row, line.engine, problems=[str(error)]) for line, _ in jobs)
            return
        for line, program in jobs:
            try:
                if program:
                    self.time_llama(program, model, line)
                else:
                    self.time_emberline(model, line)
            except StepError as error:
                line.problems.append(str(error))
            except (LookupError, TypeError, ValueError) as error:
                line.problems.append(f"unexpected output, {error!r}")
            yield line
        if self.options.delete:
            shutil.rmtree(self.folder(workload))


def llama_bench(argument: str) -> tuple[str, Path]:
    label, _, folder = argument.rpartition("=")
    for program in (Path(folder, "llama-bench"), Path(folder, "bin/llama-bench")):
        if program.is_file():
            return f"llama.cpp {label or Path(folder).name}", program.absolute()
    raise argparse.ArgumentTypeError(f"there is no llama-bench in {folder} or its bin folder")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], metavar="ROW", help="names, or patterns such as 'sizing-*' (default: all)")
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", default="", help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama", type=llama_bench, action="append", default=[], metavar="[LABEL=]FOLDER", help="may be repeated")
    add("--llama-flags", default="-fa 1", metavar="FLAGS", help="for llama-bench (default: %(default)s)")
    add("--peers-only", action="store_true", help="leave Emberline out")
    add("--text", type=Path, metavar="FILE", help="the GSM8K text; any other is checked against the CPU back end")
    add("--check", choices=["all", "speed", "none"], default="speed", help="speed, the default, omits sizing rows")
    add("--shape", choices=["small"], help="grow every workload to this shape, for a trial with no GPU")
    add("--folder", type=Path, default=Path("/dev/shm/yardstick"), help="for the grown models (default: %(default)s)")
    add("--delete", action="store_true", help="delete each grown model after its last row; together they take 88 GB")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for one command (default: %(default)s)")
    add("--verbose", action="store_true", help="show what each command wrote to standard error")
    options = parser.parse_intermixed_args()
    for pattern in options.rows:
        if not any(fnmatchcase(row.name, pattern) for row in ROWS):
            parser.error(f"no row is named {pattern}: see --help")
    if options.peers_only and not options.llama:
        parser.error("--peers-only needs --llama")
    if not options.peers_only and not options.emberline.is_file():
        parser.error(f"there is no {options.emberline}: run `cargo build --release`, or give --emberline")
    if options.text and not options.text.is_file():
        parser.error(f"there is no {options.text}")
    options.emberline = options.emberline.absolute()
    return options


def main() -> int:
    options = parse_options()
    rows = list(dict.fromkeys(row for pattern in options.rows for row in ROWS if fnmatchcase(row.name, pattern)))
    runner, failed = Runner(options), False
    if options.shape:
        print(f"A trial at the shape `{options.shape}`: these are not the workloads' speeds.\n")
    headings = list(Line(rows[0], "").cells())
    print_cells(headings)
    print_cells(["---"] * len(headings))
    for workload in dict.fromkeys(row.workload for row in rows):
        for line in runner.lines(workload, [row for row in rows if row.workload == workload]):
            print_cells(list(line.cells().values()))
            failed |= bool(line.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
