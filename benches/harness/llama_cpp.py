"""Run llama.cpp's programs, and read what they print.

A setting is a line of flags. As in a shell, it may start with variables, such as `GGML_CUDA_GRAPH_OPT=1`.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .commands import Commands, Run
from .timing import Timing

# llama-bench lacks this flag, so llama-completion times a setting that has it.
EXPERT_CACHE = "--moe-cache-mib"


def ffn_in_ram(layers: int) -> str:
    """The flag that keeps the first layers' feed-forward weights in RAM. llama-bench lacks `-ncffn`."""
    tens, ones = divmod(layers - 1, 10)
    return rf"-ot 'blk\.([0-{tens - 1}]?[0-9]|{tens}[0-{ones}])\.ffn_(up|gate|down)\.=CPU'"


@dataclass
class BenchTest:
    """One line of llama-bench's results."""

    is_prompt: bool
    tokens: int
    # The best repeat's, since the first can be slow.
    speed: float
    peak_vram_mib: int | None
    micro_batch: int
    device: str
    build: str


@dataclass(frozen=True)
class LlamaCpp:
    commands: Commands
    folder: Path
    # Added to each setting.
    flags: str

    def attempt(self, program: str, model: Path, setting: str, words: Sequence[object]) -> Run:
        # A build folder that was moved finds its libraries only this way.
        libraries = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]))
        variables, flags = {"LD_LIBRARY_PATH": libraries}, shlex.split(f"{setting} {self.flags}")
        while flags and not flags[0].startswith("-"):
            name, _, value = flags.pop(0).partition("=")
            variables[name] = value
        return self.commands.attempt([self.folder / program, "-m", model, *words, *flags], variables)

    def bench(
        self, model: Path, setting: str, prompt_tokens: int, tokens: int, repeats: int, depth: int = 0
    ) -> Iterator[BenchTest]:
        """Give each test that finished, with the peak VRAM since the one before, and then raise any failure."""
        sizes = ["-p", prompt_tokens, "-n", tokens, "-d", depth, "-r", repeats]
        run, start = self.attempt("llama-bench", model, setting, [*sizes, "-o", "jsonl"]), 0.0
        for end, line in run.lines:
            if line.startswith("{"):
                test = json.loads(line)
                yield BenchTest(
                    is_prompt=test["n_prompt"] > 0,
                    tokens=test["n_prompt"] or test["n_gen"],
                    speed=max(test["samples_ts"]),
                    peak_vram_mib=run.peak_vram_mib(start, end),
                    micro_batch=test["n_ubatch"],
                    device=test["gpu_info"] or test["cpu_info"],
                    build=test["build_commit"],
                )
                start = end
        run.require_success()

    def write(self, program: str, model: Path, setting: str, start: str, tokens: int, words: Sequence[object]) -> Run:
        reply = ["-p", start, "-n", tokens, "--seed", 1, "--ignore-eos", "-c", 4096]
        run = self.attempt(program, model, setting, [*reply, *words])
        run.require_success()
        return run

    def reply(self, model: Path, setting: str, start: str, tokens: int, sampler: Sequence[str]) -> Timing:
        run = self.write("llama-completion", model, setting, start, tokens, ["-no-cnv", *sampler])
        speed = float(re.findall(r"runs .* ([\d.]+) tokens per second", run.errors)[-1])
        return Timing(speed, tokens, run.peak_vram_mib(), [speed])

    def guess(
        self, model: Path, setting: str, start: str, tokens: int, sampler: Sequence[str], drafter: Path | None
    ) -> Timing:
        """Time a reply with guesses: a drafter's, or with None those of the model's MTP head."""
        source = ["draft-simple", "-ngld", "99", "-md", str(drafter)] if drafter else ["draft-mtp"]
        run = self.write("llama-speculative-simple", model, setting, start, tokens, [*sampler, "--spec-type", *source])
        said = run.output + run.errors
        speed = float(re.findall(r"decoded .* speed: *([\d.]+)", said)[-1])
        written, accepted = (int(re.findall(rf"{name} *= (\d+)", said)[-1]) for name in ("n_predict", "n_accept"))
        return Timing(speed, tokens, run.peak_vram_mib(), [speed], [written / (written - accepted)])
