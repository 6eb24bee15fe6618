#!/usr/bin/env python3
"""Grow the yardstick's workloads, check that Emberline computes them right, and time it beside llama.cpp.

Prints a Markdown table of speeds, each row as it finishes, then one of memory; progress and errors go to standard
error. Exits with 1 if a row failed.
Growing needs NumPy. models/yardstick/README.md explains the workloads and the check.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import page_cache
from harness import arguments
from harness.check import TOLERANCE, Checker, passes
from harness.commands import FAILURES, Commands, StepError, describe
from harness.emberline import Emberline, parallel_flags
from harness.growing import Models
from harness.llama_cpp import EXPERT_CACHE, LlamaCpp
from harness.markdown import number, print_cells, print_heading
from harness.prompts import SAMPLER, starts_of
from harness.workloads import Workload
from harness.yardstick_rows import ROWS, Row

PREPARE_SECONDS = 3600
MIB = 1 << 20
GIB = 1 << 30

NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
# The variables that take features from Emberline and from llama.cpp on Vulkan, so that a card runs another's kernels.
WITHOUT = {
    "matrices": NO_MATRICES | {"EMBERLINE_TUNING": '{"matrix_side":0}'},
    "matrices,integers": NO_MATRICES
    | {"GGML_VK_DISABLE_INTEGER_DOT_PRODUCT": "1", "EMBERLINE_TUNING": '{"matrix_side":0,"integer_dot":false}'},
}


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


class Timer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.commands = Commands(options.timeout, options.verbose)
        self.models = Models(self.commands, options.folder, is_trial=bool(options.shape))
        self.emberline = Emberline(self.commands, options.emberline, options.text)
        self.checker = Checker(self.emberline, self.models)
        self.start = starts_of(options.text)[0]

    def prepare(self, model: Path, flags: list[str], line: Line) -> Path:
        prepared = model.with_suffix(".prepared.gguf")
        command = [self.options.emberline, "prepare", model, "-o", prepared, *flags]
        line.engine += f", prepared in {self.commands.run(command, timeout=PREPARE_SECONDS).seconds:.0f} s"
        return prepared

    def check(self, model: Path, flags: list[str], line: Line) -> None:
        expected = self.checker.expected(line.row.workload, line.row.exact, line.sequences)
        found = self.checker.perplexity(model, flags, line.sequences)
        line.check = f"{found:.3f} against {expected:.3f}"
        if not passes(found, expected):
            raise StepError(f"off by more than {TOLERANCE:.0%}, so not timed")

    def bench(self, emberline: Emberline, model: Path, flags: list[str], line: Line) -> None:
        row = line.row
        # A prompt of the same text would warm the cache of what is on disk.
        prompt = 0 if row.sizing or row.ram_gib or line.sequences > 1 else row.prompt_tokens
        sizes = ["--depth", str(row.depth), *parallel_flags(line.sequences)]
        line.bench, run = emberline.bench(model, prompt, row.tokens, row.repeats, sizes + flags)
        line.sampled_vram_mib, line.sampled_ram_bytes = run.peak_vram_mib(), run.peak_ram_bytes
        line.device = line.bench["device"]
        line.decode, line.prompt = line.bench["decode_tokens_per_second"], line.bench["prompt_tokens_per_second"]

    def time_emberline(self, model: Path, line: Line) -> None:
        row = line.row
        flags = row.flags() + shlex.split(self.options.flags)
        skipping = ["--fetch", str(row.fetch)] if row.fetch else []
        line.engine = " ".join(["Emberline", *([f"`{shlex.join(flags + skipping)}`"] if flags else [])])
        line.engine += f", {page_cache.keep_out(model)}" if row.ram_gib else ""
        model = self.prepare(model, flags, line) if skipping else model
        if self.options.check == "all" or (self.options.check == "speed" and not row.sizing):
            self.check(model, flags + (["--exact"] if skipping else []), line)
        else:
            line.check = "not checked"
        flags += skipping + row.context_flags()
        line.plan = self.emberline.plan(model, flags)
        self.bench(self.emberline, model, flags, line)
        if row.samples and line.sequences == 1:
            reply = self.emberline.replies(model, [self.start], row.tokens, [*SAMPLER, *flags])
            line.engine += f"; {reply.speed:.1f} tokens/s sampled"
        peak = max(line.bench["vram_peak_bytes"], (line.sampled_vram_mib or 0) * MIB)
        if row.budget_gib and peak > row.budget_gib * GIB:
            raise StepError("over the budget")

    def time_baseline(self, program: Path, model: Path, line: Line) -> None:
        line.check = "not checked"
        flags = line.row.flags() + line.row.context_flags() + shlex.split(self.options.flags)
        self.bench(Emberline(self.commands, program, self.options.text), model, flags, line)

    def time_llama(self, folder: Path, placement: str, model: Path, line: Line) -> None:
        row, llama = line.row, LlamaCpp(self.commands, folder, self.options.llama_flags)
        line.engine += f" `{placement} {self.options.llama_flags}`"
        if EXPERT_CACHE in placement:
            line.engine += ", sampled"
            reply = llama.reply(model, placement, self.start, row.tokens, SAMPLER)
            line.decode, line.sampled_vram_mib = reply.speed, reply.peak_vram_mib
            return
        tests = list(llama.bench(model, placement, row.prompt_tokens, row.tokens, row.repeats, row.depth))
        # The peer gets the best of any values that its flags list.
        line.decode = max(test.speed for test in tests if not test.is_prompt)
        line.prompt = max(test.speed for test in tests if test.is_prompt)
        line.sampled_vram_mib = max(test.peak_vram_mib or 0 for test in tests) or None
        line.device = tests[0].device

    def lines(self, workload: Workload, rows: list[Row]) -> Iterator[Line]:
        """Run one workload's rows. A baseline comes right after the line that it is compared with."""
        jobs: list[tuple[Line, Callable[[Path, Line], None]]] = []
        for row in rows:
            if not self.options.peers_only:
                jobs.append((Line(row, "Emberline"), self.time_emberline))
            if not row.fetch:
                jobs += [(Line(row, str(it)), partial(self.time_baseline, it)) for it in self.options.baseline]
            for label, folder in self.options.llama:
                jobs += [(Line(row, label), partial(self.time_llama, folder, it)) for it in row.peers]
            if not self.options.peers_only:
                jobs += [(Line(row, "Emberline", sequences), self.time_emberline) for sequences in row.parallel]
        if not jobs:
            return
        try:
            model = self.models.grow(workload)
        except StepError as error:
            yield from (Line(line.row, line.engine, problems=[str(error)]) for line, _ in jobs)
            return
        for line, measure in jobs:
            try:
                measure(model, line)
            except FAILURES as error:
                line.problems.append(describe(error))
            yield line
        if self.options.delete:
            self.models.delete(workload)


def labelled_llama(argument: str) -> tuple[str, Path]:
    label, _, folder = argument.rpartition("=")
    return f"llama.cpp {label or Path(folder).name}", arguments.llama_folder(folder)


def parse_options() -> argparse.Namespace:
    parser = arguments.parser(__doc__, [row.name for row in ROWS])
    add = parser.add_argument
    add("--baseline", type=Path, action="append", default=[], metavar="BINARY", help="another build; may be repeated")
    add("--llama", type=labelled_llama, action="append", default=[], metavar="[LABEL=]FOLDER", help="may be repeated")
    add("--without", choices=WITHOUT, metavar="FEATURES", help="for both engines: matrices, or matrices,integers")
    add("--peers-only", action="store_true", help="leave Emberline out")
    add("--check", choices=["all", "speed", "none"], default="speed", help="speed, the default, omits sizing rows")
    add("--delete", action="store_true", help="delete each grown model after its last row; together they take 250 GB")
    options = parser.parse_intermixed_args()
    if options.peers_only and not options.llama:
        parser.error("--peers-only needs --llama")
    if not options.peers_only:
        arguments.require_emberline(parser, options)
    return options


def main() -> int:
    options = parse_options()
    os.environ.update(WITHOUT.get(options.without, {}))
    rows = arguments.chosen(ROWS, options.rows)
    timer, lines = Timer(options), []
    if options.shape:
        print(f"A trial at the shape `{options.shape}`: these are not the workloads' speeds.\n")
    print_heading(list(Line(rows[0], "").speed_cells()))
    for workload in dict.fromkeys(row.workload for row in rows):
        for line in timer.lines(workload, [row for row in rows if row.workload == workload]):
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
