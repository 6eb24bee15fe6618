"""Run a command under a time limit, and keep what it printed and the memory that it took."""

import math
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from . import memory


class StepError(Exception):
    """Ends one measurement. The message goes into the table."""


# What a command that fails or prints something unforeseen can raise.
FAILURES = (StepError, LookupError, TypeError, ValueError, ZeroDivisionError)


def describe(failure: Exception) -> str:
    return str(failure) if isinstance(failure, StepError) else f"unexpected output, {failure!r}"


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass
class Run:
    seconds: float
    # Each line of standard output, with the Unix time at which it came.
    lines: list[tuple[float, str]]
    errors: str
    failure: str | None
    vram_samples: list[tuple[float, int]]
    peak_ram_bytes: int | None

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    def peak_vram_mib(self, start: float = 0, end: float = math.inf) -> int | None:
        """The peak between two Unix times, or that of the whole run if no sample lies between them."""
        within = [used for moment, used in self.vram_samples if start <= moment <= end]
        return max(within or [used for _, used in self.vram_samples], default=None)

    def require_success(self) -> None:
        if self.failure:
            raise StepError(self.failure)


def stamp_lines(stream: IO[str], lines: list[tuple[float, str]]) -> None:
    for line in stream:
        lines.append((time.time(), line))


class Commands:
    def __init__(self, timeout: float, is_verbose: bool) -> None:
        self.timeout, self.is_verbose = timeout, is_verbose
        # Read once, before any run: the driver takes a moment to free what a process held.
        self.idle_vram_mib = memory.used_vram_mib()
        # Each command line so far, with the variables that it was given.
        self.history: list[str] = []

    def run(self, command: Sequence[object], variables: Mapping[str, str] = {}, timeout: float = 0) -> Run:
        """Run a command that must succeed. `timeout` can only lengthen the usual limit."""
        run = self.attempt(command, variables, timeout)
        run.require_success()
        return run

    def attempt(self, command: Sequence[object], variables: Mapping[str, str] = {}, timeout: float = 0) -> Run:
        words = [str(word) for word in command]
        shown = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
        self.history.append(shown)
        try:
            run = self.watch(words, {**os.environ, **variables}, max(timeout, self.timeout))
        except OSError as error:
            raise StepError(str(error)) from error
        log(f"{run.seconds:6.1f} s  {shown}")
        if run.failure or self.is_verbose:
            log(run.errors.strip()[-2000:])
        return run

    def watch(self, words: list[str], environment: dict[str, str], timeout: float) -> Run:
        start, failure = time.monotonic(), None
        lines: list[tuple[float, str]] = []
        with (
            tempfile.TemporaryFile("w+", errors="replace") as error_file,
            memory.sampling_vram(self.idle_vram_mib) as vram,
            subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=error_file,
                errors="replace",
                env=environment,
            ) as process,
            memory.sampling_ram(process.pid) as ram,
        ):
            reader = threading.Thread(target=stamp_lines, args=(process.stdout, lines))
            reader.start()
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                failure = f"stopped after {timeout:g} s"
            finally:
                process.kill()
                reader.join()
            error_file.seek(0)
            errors = error_file.read()
        if process.returncode != 0 and not failure:
            last_words = errors.strip().rpartition("\n")[2][:200]
            failure = f"exit status {process.returncode}, {last_words}"
        return Run(time.monotonic() - start, lines, errors, failure, vram, max(ram, default=None))
