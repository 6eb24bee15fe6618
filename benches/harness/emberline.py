"""Run Emberline's commands, and read what they print."""

import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .commands import Commands, Run
from .timing import Timing


def parallel_flags(sequences: int) -> list[str]:
    return ["--parallel", str(sequences)] if sequences > 1 else []


@dataclass(frozen=True)
class Emberline:
    commands: Commands
    program: Path
    text: Path
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, *words: object) -> Run:
        return self.commands.run([self.program, *words], self.variables)

    def ask(self, *words: object) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(self.run(*words, "--json").output)
        return answer

    def plan(self, model: Path, flags: Sequence[str]) -> dict[str, Any]:
        """Plan the model as `bench` loads it, with no drafter."""
        return self.ask("plan", model, "--draft", "none", *flags)

    def bench(
        self, model: Path, prompt_tokens: int, tokens: int, repeats: int, flags: Sequence[str]
    ) -> tuple[dict[str, Any], Run]:
        sizes = ["--prompt-tokens", prompt_tokens, "-n", tokens, "-r", repeats]
        run = self.run("bench", model, "--text", self.text, *sizes, "--json", *flags)
        return json.loads(run.output), run

    def replies(
        self, model: Path, starts: Sequence[str], tokens: int, flags: Sequence[str], draft: str | Path = "none"
    ) -> Timing:
        """Time a reply to each start, one after another."""
        reply = ["-n", tokens, "--seed", 1, "--ignore-eos", "-c", 4096, "--parallel", 1, "--draft", draft]
        with tempfile.NamedTemporaryFile("w") as prompts:
            prompts.writelines(json.dumps(start) + "\n" for start in starts)
            prompts.flush()
            run = self.run("run", model, "--raw", "--batch", prompts.name, *reply, *flags)
        timings = [json.loads(line)["timings"] for _, line in run.lines]
        speeds = [it["predicted_per_second"] for it in timings]
        # The first token comes with the prompt.
        yields = [(it["predicted_n"] - 1) / (it["passes"] - 1) for it in timings]
        return Timing(statistics.harmonic_mean(speeds), tokens, run.peak_vram_mib(), speeds, yields)
