#!/usr/bin/env python3
"""Grow the yardstick's workloads, check that Emberline computes them right, and time it beside llama.cpp.

Prints a Markdown table of speeds, each row as it finishes, then one of memory; progress and errors go to standard
error. Exits with 1 if a row failed.
Growing needs NumPy. models/yardstick/README.md explains the workloads and the check.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import page_cache

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "models/yardstick"
DEFAULT_TEXT = ROOT / "src/tools/bench.txt"
GSM8K_TEXT_SHA256 = "395217081c12c1bb1ee07505ba788778e990275857748152adae8de73ccaaf9d"
TOLERANCE = 0.02
PREPARE_SECONDS = 3600
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Workload:
    name: str
    small_model: str
    shape: str
    # The small model's quick check on the GSM8K text, by llama.cpp, PowerInfer or transformers.
    perplexity: float
    # The same with no predictor, for rows that are exact.
    exact_perplexity: float | None = None
    trial_shape: str = "small"
    # By llama.cpp, where the tokens that pad the vocabulary take enough probability to matter.
    padded_perplexity: float | None = None
    # A shape with that padding and few layers. The padding's share differs from one passage to the next.
    padded_shape: str | None = None


DENSE_7B = Workload("dense-7b", "dense.Q4_0.gguf", "llama2-7b", 7.022)
KQUANT_7B = Workload("kquant-7b", "dense.Q4_K_M.gguf", "mistral-7b", 6.551)
DENSE_70B = Workload("dense-70b", "dense.Q4_0.gguf", "llama2-70b", 7.022)
RELU_70B = Workload("relu-70b", "relu.Q4_0.powerinfer.gguf", "llama2-70b", 4.149)
FALCON_40B = Workload("falcon-40b", "falcon/falcon.Q4_0.powerinfer.gguf", "falcon-40b", 52.35, 54.09, "small-falcon")
PLAIN_FALCON_40B = Workload("plain-falcon-40b", "falcon/falcon.Q4_0.gguf", "falcon-40b", 54.19, None, "small-falcon")
OPT_66B = Workload("opt-66b", "opt/opt.Q4_0.powerinfer.gguf", "opt-66b", 68.87, 69.43, "small-opt")
MOE_30B = Workload(
    "moe-30b", "moe.Q4_0.gguf", "qwen3-30b-a3b", 9.248, None, "small-moe", 9.693, "qwen3-30b-a3b-4-layers"
)
HYBRID_27B = Workload("hybrid-27b", "hybrid.Q4_K_M.gguf", "qwen35-27b", 14.93, None, "small-hybrid")
HYBRID_35B = Workload("hybrid-35b", "hybrid-moe.Q4_K_M.gguf", "qwen35-35b-a3b", 15.57, None, "small-hybrid-moe")


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    budget_gib: float | None = None
    lanes: str | None = None
    context: int | None = None
    depth: int = 0
    tokens: int = 128
    prompt_tokens: int = 512
    repeats: int = 1
    # Each way to give llama.cpp the same VRAM.
    peers: tuple[str, ...] = ()
    # Shows that a budget holds. The quick check would take many times as long as the row.
    sizing: bool = False
    exact: bool = False
    # Prepares the model and skips by its sketches. That breaks a grown model's output, so the check is an exact run.
    fetch: float | None = None
    ram_gib: int | None = None
    # Also times a sampled reply, which is how llama.cpp's cache of experts must be timed.
    samples: bool = False
    # Also times so many sequences side by side, each number on a line of its own.
    parallel: tuple[int, ...] = ()

    def flags(self) -> list[str]:
        budget = ["--vram-budget", f"{self.budget_gib}GiB"] if self.budget_gib else []
        budget += ["--ram-budget", f"{self.ram_gib}GiB"] if self.ram_gib else []
        return budget + (["--lanes", self.lanes] if self.lanes else []) + (["--exact"] if self.exact else [])

    def context_flags(self) -> list[str]:
        return ["-c", str(self.context)] if self.context else []


def sizing_rows(workload: Workload, tokens: int) -> list[Row]:
    name = f"sizing-{workload.name}"
    rows = [Row(f"{name}-{gib}", workload, gib, tokens=tokens, sizing=True) for gib in (8, 12, 16, 24)]
    return [*rows, Row(f"{name}-24-long", workload, 24, context=24576, tokens=tokens, sizing=True)]


def sparse_and_exact_rows(workload: Workload, context: int | None = None) -> Iterator[Row]:
    for gib in (16, 22):
        yield Row(f"{workload.name}-{gib}", workload, gib, context=context, tokens=64)
        yield Row(f"{workload.name}-{gib}-exact", workload, gib, context=context, tokens=16, exact=True)


ALL_LAYERS = ("-ngl 99",)
# The first decodes quickest. The second keeps 43 layers' feed-forward weights in RAM, and is quickest on prompts.
IN_22_GIB = ("-ngl 46", r"-ngl 99 -lm none -ot 'blk\.([0-9]|[1-3][0-9]|4[0-2])\.ffn_(up|gate|down)\.=CPU'")
# llama-bench lacks this flag, so llama-completion times it.
EXPERT_CACHE = "--moe-cache-mib"
CACHED_EXPERTS = f"-ngl 99 -lm none -cmoe {EXPERT_CACHE} 5700"
IN_8000_MIB = ("-ngl 99 -lm none -ncmoe 30", CACHED_EXPERTS, f"{CACHED_EXPERTS} --moe-cache-cpu-share 0.5")
# llama.cpp reads a long prompt quickest in one pass, which takes VRAM from the weights.
ONE_PASS = "-ub 2048"
HYBRID_IN_VRAM = (f"-ngl 99 {ONE_PASS}",)
HYBRID_IN_11_GIB = ("-ngl 40 -lm none", f"-ngl 34 -lm none {ONE_PASS}")
HYBRID_IN_7_GIB = (f"-ngl 99 -lm none -ncmoe 34 {ONE_PASS}", f"-ngl 99 -lm none -cmoe {EXPERT_CACHE} 4400")
ROWS = [
    Row("dense-7b", DENSE_7B, repeats=5, peers=ALL_LAYERS, parallel=(4, 32)),
    Row("dense-7b-32k", DENSE_7B, context=32768, depth=32256, tokens=64),
    Row("kquant-7b", KQUANT_7B, repeats=5, peers=ALL_LAYERS),
    Row("kquant-7b-deep", KQUANT_7B, depth=3500, repeats=3, peers=ALL_LAYERS),
    Row("relu-70b-22", RELU_70B, 22, repeats=2, parallel=(4,)),
    *(Row(f"relu-70b-22-{lane}", RELU_70B, 22, lane, tokens=64) for lane in ("staged", "direct", "cpu")),
    *sizing_rows(RELU_70B, tokens=32),
    Row("dense-70b", DENSE_70B, tokens=64, peers=ALL_LAYERS),
    Row("dense-70b-22", DENSE_70B, 22, tokens=16, peers=IN_22_GIB, parallel=(8, 4)),
    Row("dense-70b-22-prepared", DENSE_70B, 22, tokens=32, repeats=2, fetch=0.6),
    *(Row(f"dense-70b-22-{it}", DENSE_70B, 22, it, tokens=4, sizing=True) for it in ("staged", "direct", "cpu")),
    *sizing_rows(DENSE_70B, tokens=4),
    *sparse_and_exact_rows(FALCON_40B),
    Row("plain-falcon-40b-16", PLAIN_FALCON_40B, 16, tokens=16, peers=("-ngl 42",)),
    Row("plain-falcon-40b-22", PLAIN_FALCON_40B, 22, tokens=16, peers=("-ngl 58",)),
    # OPT's cache takes 2.25 MiB a token.
    *sparse_and_exact_rows(OPT_66B, context=1024),
    Row("moe-30b", MOE_30B, repeats=3, peers=ALL_LAYERS),
    Row("moe-30b-8", MOE_30B, 8000 / 1024, tokens=512, peers=IN_8000_MIB, samples=True, parallel=(8,)),
    Row("moe-30b-disk", MOE_30B, 4, ram_gib=4),
    Row("hybrid-27b", HYBRID_27B, prompt_tokens=2048, repeats=2, peers=HYBRID_IN_VRAM),
    Row("hybrid-27b-11", HYBRID_27B, 11, tokens=32, prompt_tokens=2048, repeats=2, peers=HYBRID_IN_11_GIB),
    Row("hybrid-35b", HYBRID_35B, prompt_tokens=2048, repeats=3, peers=HYBRID_IN_VRAM),
    Row("hybrid-35b-7", HYBRID_35B, 7, tokens=512, prompt_tokens=2048, peers=HYBRID_IN_7_GIB, samples=True),
]


NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
# The variables that take features from Emberline and from llama.cpp on Vulkan, so that a card runs another's kernels.
WITHOUT = {
    "matrices": NO_MATRICES | {"EMBERLINE_TUNING": '{"matrix_side":0}'},
    "matrices,integers": NO_MATRICES
    | {"GGML_VK_DISABLE_INTEGER_DOT_PRODUCT": "1", "EMBERLINE_TUNING": '{"matrix_side":0,"integer_dot":false}'},
}


class StepError(Exception):
    """Ends one line of the table. The message goes into it."""


@dataclass
class Line:
    row: Row
    engine: str
    sequences: int = 1
    device: str = ""
    decode: float | None = None
    prompt: float | None = None
    # What Emberline's `bench` and `plan` print.
    bench: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)
    sampled_vram_mib: int | None = None
    sampled_ram_bytes: int | None = None
    check: str = ""
    problems: list[str] = field(default_factory=list)

    def speed_cells(self) -> dict[str, str]:
        return {
            "Row": self.row.name,
            "Engine": self.engine,
            "Device": self.device,
            "Sequences": str(self.sequences),
            "Decode, tokens/s": number(self.decode, ",.2f"),
            "Prompt, tokens": number(self.row.prompt_tokens if self.prompt else None, ","),
            "Prompt, tokens/s": number(self.prompt, ",.0f"),
            "Load, s": number(self.bench.get("load_seconds"), ".1f"),
            "Peak VRAM, MiB": number(self.sampled_vram_mib, ",.0f"),
            "Check": "; ".join(filter(None, [self.check, *(f"**failed: {it}**" for it in self.problems)])),
        }

    def memory_cells(self) -> dict[str, str]:
        def beside(measured: str, planned: str) -> str:
            return f"{measured or '?'} ({planned})"

        plan = self.plan.get
        return {
            "Row": self.row.name,
            "Hot ratio": number(plan("hot_ratio"), ".2f"),
            "Weights in VRAM, GiB": number(plan("vram_weight_bytes"), ".1f", GIB),
            "KV cache, GiB": number(plan("cache_bytes"), ".2f", GIB),
            "Peak VRAM (plan), MiB": beside(
                number(self.sampled_vram_mib, ","), number(plan("vram_bytes"), ",.0f", MIB)
            ),
            "RAM (plan), GiB": beside(
                number(self.sampled_ram_bytes, ".1f", GIB), number(plan("host_bytes"), ".1f", GIB)
            ),
            "Tokens/s (plan)": beside(number(self.decode, ".1f"), number(plan("expected_tokens_per_second"), ".1f")),
            "Cold MB a token": number(self.bench.get("cold_bytes_per_token"), ",.0f", 1e6),
            "Experts found in VRAM": number(self.bench.get("expert_hit_rate"), ".0%"),
            "Disk MB a token": number(self.bench.get("disk_bytes_per_token"), ",.0f", 1e6),
            "Share of the floor": number(self.bench.get("floor_share"), ".0%"),
        }


def number(value: float | None, style: str, unit: float = 1) -> str:
    return "" if value is None else format(value if unit == 1 else value / unit, style)


def print_heading(names: Sequence[str]) -> None:
    print_cells(names)
    print_cells(["---"] * len(names))


def print_cells(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


NVIDIA_SMI = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]


def idle_vram_mib() -> int | None:
    try:
        return int(subprocess.run(NVIDIA_SMI, capture_output=True, text=True, timeout=10, check=True).stdout)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


@contextlib.contextmanager
def watching_vram(line: Line | None, idle: int | None) -> Iterator[None]:
    """Add the first card's rise over `idle` to the line's peak. A process for each sample would slow the CPU lane."""
    if line is None or idle is None:
        yield
        return
    with subprocess.Popen([*NVIDIA_SMI, "--loop-ms=200"], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield
        finally:
            sampler.terminate()
        rises = [int(word) - idle for word in sampler.communicate()[0].split() if word.isdigit()]
    line.sampled_vram_mib = max([line.sampled_vram_mib or 0, *rises])


@contextlib.contextmanager
def watching_ram(line: Line | None, pid: int) -> Iterator[None]:
    """Add the RAM that Linux cannot reclaim from a process to the line's peak."""
    finished = threading.Event()

    def sample() -> None:
        while line and not finished.wait(0.2):
            with contextlib.suppress(OSError):
                sizes = re.findall(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                line.sampled_ram_bytes = max([line.sampled_ram_bytes or 0, *(int(size) << 10 for size in sizes)])

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def parallel_flags(sequences: int) -> list[str]:
    return ["--parallel", str(sequences)] if sequences > 1 else []


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.text: Path = options.text or DEFAULT_TEXT
        # Read once, before any run: the driver takes a moment to free what a process held.
        self.idle_vram = idle_vram_mib()
        self.perplexities: dict[tuple[str, ...], float] = {}
        self.last_errors = ""

    def run(
        self, command: Sequence[object], line: Line | None = None, env: dict[str, str] | None = None, timeout: float = 0
    ) -> str:
        """Return a command's output, and add its peaks of memory to `line`."""
        words = [str(word) for word in command]
        start, timeout = time.monotonic(), max(timeout, self.options.timeout)
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, errors="replace", env=env
            )
        except OSError as error:
            raise StepError(str(error)) from error
        with process, watching_vram(line, self.idle_vram), watching_ram(line, process.pid):
            try:
                output, errors = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                process.kill()
                output, errors = process.communicate()
                errors += f"\nstopped after {timeout:g} s"
        log(f"{time.monotonic() - start:6.1f} s  {shlex.join(words)}")
        self.last_errors = errors
        if process.returncode != 0 or self.options.verbose:
            log(errors.strip()[-2000:])
        if process.returncode != 0:
            last_words = errors.strip().rpartition("\n")[2][:200]
            raise StepError(f"exit status {process.returncode}, {last_words}")
        return output

    def shape(self, workload: Workload) -> str:
        return workload.trial_shape if self.options.shape else workload.shape

    def folder(self, workload: Workload) -> Path:
        return Path(self.options.folder, f"{workload.name}.{self.shape(workload)}")

    def grow(self, workload: Workload) -> Path:
        folder, small = self.folder(workload), MODELS / workload.small_model
        if not (folder / small.name).exists():
            # An interrupted file has its full size, so only a finished one may get the final name.
            unfinished = folder.with_name(f"{folder.name}.partial")
            try:
                unfinished.mkdir(parents=True, exist_ok=True)
                self.run([sys.executable, MODELS / "inflate.py", small, self.shape(workload), unfinished / small.name])
                shutil.rmtree(folder, ignore_errors=True)
                unfinished.rename(folder)
            except (OSError, StepError) as error:
                raise StepError(f"growing {folder}: {error}") from error
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
        return folder / small.name

    def perplexity(self, model: Path, flags: list[str], sequences: int) -> float:
        """Score one chunk for each sequence. Several have shorter chunks, so that the text holds them all."""
        key = (str(model), str(sequences), *flags)
        if key not in self.perplexities:
            size = 256 if sequences == 1 else 128
            quick = ["-f", self.text, "-c", size, "--chunks", sequences, *parallel_flags(sequences), "--json"]
            output = self.run([self.options.emberline, "eval", "perplexity", model, *quick, *flags])
            self.perplexities[key] = float(json.loads(output)["perplexity"])
        return self.perplexities[key]

    def expected_perplexity(self, row: Row, sequences: int) -> float:
        workload = row.workload
        known = workload.exact_perplexity if row.exact else workload.perplexity
        padded_shape = None if self.options.shape else workload.padded_shape
        if known and sequences == 1 and hashlib.sha256(self.text.read_bytes()).hexdigest() == GSM8K_TEXT_SHA256:
            return workload.padded_perplexity if padded_shape and workload.padded_perplexity else known
        flags = ["--device", "cpu", *(["--exact"] if row.exact else [])]
        if not padded_shape:
            return self.perplexity(MODELS / workload.small_model, flags, sequences)
        padded = replace(workload, shape=padded_shape)
        perplexity = self.perplexity(self.grow(padded), flags, sequences)
        shutil.rmtree(self.folder(padded))
        return perplexity

    def prepare(self, model: Path, flags: list[str], line: Line) -> Path:
        prepared, start = model.with_suffix(".prepared.gguf"), time.monotonic()
        self.run([self.options.emberline, "prepare", model, "-o", prepared, *flags], timeout=PREPARE_SECONDS)
        line.engine += f", prepared in {time.monotonic() - start:.0f} s"
        return prepared

    def sampling_flags(self, row: Row) -> list[object]:
        """Ask either engine for a sampled reply to the start of the text, with the same sampler."""
        start = self.text.read_bytes()[:600].decode(errors="ignore")
        sampler = ["--temp", 1, "--top-k", 40, "--top-p", 0.95, "--min-p", 0.05, "--seed", 1]
        return ["-p", start, "-n", row.tokens, *sampler, "--ignore-eos"]

    def bench(self, program: Path, model: Path, flags: list[str], line: Line) -> None:
        row = line.row
        # A prompt of the same text would warm the cache of what is on disk.
        prompt = 0 if row.sizing or row.ram_gib or line.sequences > 1 else row.prompt_tokens
        sizes = ["--prompt-tokens", prompt, "-n", row.tokens, "--depth", row.depth, "-r", row.repeats]
        sizes += parallel_flags(line.sequences)
        command = [program, "bench", model, "--text", self.text, *sizes, "--json", *flags]
        result = line.bench = json.loads(self.run(command, line))
        line.device = result["device"]
        line.decode, line.prompt = result["decode_tokens_per_second"], result["prompt_tokens_per_second"]

    def time_emberline(self, model: Path, line: Line) -> None:
        row = line.row
        flags = row.flags() + shlex.split(self.options.flags)
        skipping = ["--fetch", str(row.fetch)] if row.fetch else []
        line.engine = " ".join(["Emberline", *([f"`{shlex.join(flags + skipping)}`"] if flags else [])])
        line.engine += f", {page_cache.keep_out(model)}" if row.ram_gib else ""
        model = self.prepare(model, flags, line) if skipping else model
        if self.options.check == "all" or (self.options.check == "speed" and not row.sizing):
            expected, found = (
                self.expected_perplexity(row, line.sequences),
                self.perplexity(model, flags + (["--exact"] if skipping else []), line.sequences),
            )
            line.check = f"{found:.3f} against {expected:.3f}"
            if not abs(found / expected - 1) <= TOLERANCE:
                raise StepError(f"off by more than {TOLERANCE:.0%}, so not timed")
        else:
            line.check = "not checked"
        flags += skipping + row.context_flags()
        line.plan = json.loads(self.run([self.options.emberline, "plan", model, "--json", *flags]))
        self.bench(self.options.emberline, model, flags, line)
        if row.samples and line.sequences == 1:
            self.run([self.options.emberline, "run", model, "--raw", *self.sampling_flags(row), *flags])
            line.engine += (
                "; " + re.findall(r"reply: \d+ tokens at ([\d.]+ tokens/s)", self.last_errors)[0] + " sampled"
            )
        peak = max(line.bench["vram_peak_bytes"], (line.sampled_vram_mib or 0) * MIB)
        if row.budget_gib and peak > row.budget_gib * GIB:
            raise StepError("over the budget")

    def time_baseline(self, program: Path, model: Path, line: Line) -> None:
        line.check = "not checked"
        self.bench(program, model, line.row.flags() + line.row.context_flags() + shlex.split(self.options.flags), line)

    def time_llama(self, program: Path, placement: str, model: Path, line: Line) -> None:
        row = line.row
        flags = shlex.split(f"{placement} {self.options.llama_flags}")
        line.engine += f" `{shlex.join(flags)}`"
        sizes = ["-p", row.prompt_tokens, "-n", row.tokens, "-d", row.depth, "-r", row.repeats]
        # A build folder that was moved finds its libraries only this way.
        libraries = os.pathsep.join(filter(None, [str(program.parent), os.environ.get("LD_LIBRARY_PATH")]))
        env = os.environ | {"LD_LIBRARY_PATH": libraries}
        if EXPERT_CACHE in flags:
            completion = [program.with_name("llama-completion"), "-m", model, "-c", 4096, "-no-cnv"]
            self.run([*completion, *self.sampling_flags(row), *flags], line, env)
            line.engine += ", sampled"
            line.decode = float(re.findall(r"runs .* ([\d.]+) tokens per second", self.last_errors)[-1])
            return
        results: list[dict[str, Any]] = json.loads(
            self.run([program, "-m", model, *sizes, "-o", "json", *flags], line, env)
        )
        # The peer gets its best repeat, since its first can be slow, and the best of any values that flags list.
        line.decode = max(max(result["samples_ts"]) for result in results if result["n_gen"])
        line.prompt = max(max(result["samples_ts"]) for result in results if result["n_prompt"])
        line.device = results[0]["gpu_info"] or results[0]["cpu_info"]

    def lines(self, workload: Workload, rows: list[Row]) -> Iterator[Line]:
        """Run one workload's rows. A baseline comes right after the line that it is compared with."""
        jobs: list[tuple[Line, Callable[[Path, Line], None]]] = []
        for row in rows:
            if not self.options.peers_only:
                jobs.append((Line(row, "Emberline"), self.time_emberline))
            if not row.fetch:
                jobs += [(Line(row, str(it)), partial(self.time_baseline, it)) for it in self.options.baseline]
            for label, program in self.options.llama:
                jobs += [(Line(row, label), partial(self.time_llama, program, it)) for it in row.peers]
            if not self.options.peers_only:
                jobs += [(Line(row, "Emberline", sequences), self.time_emberline) for sequences in row.parallel]
        if not jobs:
            return
        try:
            model = self.grow(workload)
        except StepError as error:
            yield from (Line(line.row, line.engine, problems=[str(error)]) for line, _ in jobs)
            return
        for line, measure in jobs:
            try:
                measure(model, line)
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
    add("--baseline", type=Path, action="append", default=[], metavar="BINARY", help="another build; may be repeated")
    add("--flags", default="", help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama", type=llama_bench, action="append", default=[], metavar="[LABEL=]FOLDER", help="may be repeated")
    add("--llama-flags", default="-fa 1", metavar="FLAGS", help="for llama-bench (default: %(default)s)")
    add("--without", choices=WITHOUT, metavar="FEATURES", help="for both engines: matrices, or matrices,integers")
    add("--peers-only", action="store_true", help="leave Emberline out")
    add("--text", type=Path, metavar="FILE", help="the GSM8K text; any other is checked against the CPU back end")
    add("--check", choices=["all", "speed", "none"], default="speed", help="speed, the default, omits sizing rows")
    add("--shape", choices=["small"], help="grow every workload to this shape, for a trial with no GPU")
    add("--folder", type=Path, default=Path("/dev/shm/yardstick"), help="for the grown models (default: %(default)s)")
    add("--delete", action="store_true", help="delete each grown model after its last row; together they take 250 GB")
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
    os.environ.update(WITHOUT.get(options.without, {}))
    rows = list(dict.fromkeys(row for pattern in options.rows for row in ROWS if fnmatchcase(row.name, pattern)))
    runner, lines = Runner(options), []
    if options.shape:
        print(f"A trial at the shape `{options.shape}`: these are not the workloads' speeds.\n")
    print_heading(list(Line(rows[0], "").speed_cells()))
    for workload in dict.fromkeys(row.workload for row in rows):
        for line in runner.lines(workload, [row for row in rows if row.workload == workload]):
            print_cells(list(line.speed_cells().values()))
            lines.append(line)
    if planned := [line.memory_cells() for line in lines if line.plan and line.sequences == 1]:
        print()
        print_heading(list(planned[0]))
        for cells in planned:
            print_cells(list(cells.values()))
    return int(any(line.problems for line in lines))


if __name__ == "__main__":
    sys.exit(main())
