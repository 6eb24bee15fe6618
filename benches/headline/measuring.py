"""Carry out one step with either engine."""

import argparse
import json
import re
import shlex
import time
from dataclasses import asdict
from pathlib import Path

from harness.check import TOLERANCE, Checker, passes
from harness.commands import FAILURES, Commands, StepError, describe
from harness.emberline import Emberline
from harness.growing import Models
from harness.llama_cpp import EXPERT_CACHE, LlamaCpp
from harness.prompts import SAMPLER, starts_of
from harness.timing import Timing

from .results import Figure, Record
from .rows import TEMPERATURES, Peer, Row, Test
from .steps import Step

SPOIL_FIELD = "spoilt_guess_percent"
REPLY_TOKENS = 256
# The prompt that fills a cache of experts before decoding is timed.
WARMING_TOKENS = 512
# A trial's lengths are so many times shorter.
TRIAL_DIVISOR = 16


def figure(test: Test, setting: str, timing: Timing) -> Figure:
    return Figure(test, setting, **asdict(timing))


class Measurer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.commands = Commands(options.timeout, options.verbose)
        self.models = Models(self.commands, options.folder, is_trial=bool(options.shape))
        self.llama = LlamaCpp(self.commands, options.llama, options.llama_flags)
        self.starts = starts_of(options.text)

    def measure(self, step: Step, run: int) -> Record:
        """A failure goes into the record, beside any figures that came before it."""
        record = Record(step.row.name, step.engine, list(step.tests), step.setting, run)
        start, earlier_commands = time.monotonic(), len(self.commands.history)
        try:
            model = self.models.grow(step.row.workload)
            if step.peer:
                self.time_peer(step.row, step.peer, model, record)
            elif step.tests == (Test.CHECK,):
                self.check(step, model, record)
            elif step.tests[0] in step.row.guesses:
                record.figures.append(figure(step.tests[0], step.flags, self.reply(step, model)))
            else:
                self.bench(step, model, record)
        except FAILURES as error:
            record.error = describe(error)
        record.seconds, record.commands = time.monotonic() - start, self.commands.history[earlier_commands:]
        return record

    def emberline(self, row: Row) -> Emberline:
        tuning = json.dumps({SPOIL_FIELD: round(100 * self.options.spoil)})
        variables = {"EMBERLINE_TUNING": tuning} if row.caches_experts else {}
        return Emberline(self.commands, self.options.emberline, self.options.text, variables)

    def flags(self, step: Step) -> list[str]:
        return step.row.flags() + shlex.split(f"{step.flags} {self.options.flags}")

    def length(self, tokens: int) -> int:
        return max(tokens // TRIAL_DIVISOR, 4) if self.options.shape else tokens

    def bench_sizes(self, row: Row, tests: tuple[Test, ...]) -> tuple[int, int, int]:
        """The tokens of the prompt, the tokens to decode, and the repeats."""
        prompt = self.length(row.prompt_tokens) if Test.PROMPT in tests else 0
        tokens = self.length(row.tokens[self.options.quick]) if Test.DECODE in tests else 0
        return prompt, tokens, row.repeats[self.options.quick]

    def reply_tokens(self, row: Row) -> int:
        usual = row.quick_reply_tokens if self.options.quick else REPLY_TOKENS
        return self.options.tokens or self.length(usual)

    def check(self, step: Step, model: Path, record: Record) -> None:
        checker = Checker(self.emberline(step.row), self.models)
        expected, found = checker.expected(step.row.workload), checker.perplexity(model, self.flags(step))
        record.details = {"found": found, "expected": expected}
        if not passes(found, expected):
            raise StepError(f"a perplexity of {found:.3f} is not within {TOLERANCE:.0%} of {expected:.3f}")

    def bench(self, step: Step, model: Path, record: Record) -> None:
        row, emberline, flags = step.row, self.emberline(step.row), self.flags(step)
        prompt, tokens, repeats = self.bench_sizes(row, step.tests)
        if row.caches_experts and not prompt:
            prompt = self.length(WARMING_TOKENS)
        if row.budget_mib and tokens:
            record.details["plan"] = emberline.plan(model, flags)
        result, run = emberline.bench(model, prompt, tokens, repeats, flags)
        record.details["bench"] = result
        peak = run.peak_vram_mib() or result["vram_peak_bytes"] >> 20
        for test in step.tests:
            timing = Timing(result[f"{test}_tokens_per_second"], result[f"{test}_tokens"], peak)
            record.figures.append(figure(test, step.flags, timing))
        if result["disk_bytes_per_token"]:
            raise StepError("RAM was short, so weights were read from disk")

    def reply(self, step: Step, model: Path) -> Timing:
        row, (test,) = step.row, step.tests
        emberline, tokens = self.emberline(row), self.reply_tokens(row)
        flags = ["--temp", TEMPERATURES[test], *self.flags(step)]
        if test == Test.REPLY:
            return emberline.replies(model, self.starts, tokens, flags)
        if test != Test.WRONG:
            return emberline.replies(model, self.starts, tokens, flags, self.drafter(row) or "mtp")
        starts = row.starts_without_guesses(self.starts)
        with self.models.always_wrong(row.workload, row.drafter) as (target, draft):
            return emberline.replies(target, starts, tokens, flags, draft)

    def drafter(self, row: Row) -> Path | None:
        return self.models.grow(row.drafter) if row.drafter else None

    def time_peer(self, row: Row, peer: Peer, model: Path, record: Record) -> None:
        test, start = peer.tests[0], self.starts[0]
        prompt, tokens, repeats = self.bench_sizes(row, peer.tests)
        if test in row.guesses:
            short = peer.quick_tokens if self.options.quick else None
            tokens = self.length(short) if short else self.reply_tokens(row)
            sampler = ["--temp", TEMPERATURES[test]]
            timing = self.llama.guess(model, peer.setting, start, tokens, sampler, self.drafter(row))
            record.figures.append(figure(test, peer.setting, timing))
        elif EXPERT_CACHE in peer.setting:
            timing = self.llama.reply(model, peer.setting, start, tokens, SAMPLER)
            record.figures.append(figure(test, peer.setting, timing))
        else:
            for it in self.llama.bench(model, peer.setting, prompt, tokens, repeats):
                setting = re.sub(r"-ub [\d,]+", f"-ub {it.micro_batch}", peer.setting)
                timing = Timing(it.speed, it.tokens, it.peak_vram_mib)
                record.figures.append(figure(Test.PROMPT if it.is_prompt else Test.DECODE, setting, timing))
                record.details["build"] = it.build
