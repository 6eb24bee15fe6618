#!/usr/bin/env python3
"""Measure every headline row beside llama.cpp at its best, and write the manual's tables and chart.

The results are saved after each step, and a later run goes on from them. The tables and the targets are printed at the
end; progress goes to standard error. Exits with 1 if one of Emberline's steps failed. Growing needs NumPy.
docs/performance.md has the method.
"""

import argparse
import math
import sys
import time
from pathlib import Path

from harness import arguments
from harness.commands import FAILURES, describe, log
from harness.emberline import Emberline
from headline import pages
from headline.comparisons import speed_text
from headline.machine import describe_run
from headline.measuring import Measurer
from headline.results import Record, Results
from headline.room import Room
from headline.rows import ROWS
from headline.steps import PARTS, Step, all_steps
from headline.tables import own_failures
from headline.targets import targets


def parse_options() -> argparse.Namespace:
    parser = arguments.parser(__doc__, [row.name for row in ROWS])
    parser.epilog = f"{parser.epilog}\n\nparts, in order:\n" + "\n".join(f"  {it}: {PARTS[it]}" for it in PARTS)
    add = parser.add_argument
    add("--results", type=Path, required=True, metavar="FILE", help="the JSON file to write, or to go on from")
    add("--llama", type=arguments.llama_folder, metavar="FOLDER", help="a CUDA build; without it, only Emberline runs")
    add("--part", action="append", choices=PARTS, metavar="PART", help="may be repeated (default: all)")
    add("--quick", action="store_true", help="fewer tokens and repeats")
    add("--tokens", type=int, metavar="N", help="in each reply (default: 256, and fewer for a slow row with --quick)")
    add("--seconds", type=float, default=math.inf, metavar="N", help="start nothing new after so long")
    add("--again", action="store_true", help="also repeat the chosen steps that the results have, failed or not")
    add("--room", type=float, metavar="GB", help="the most that grown models take at once (default: RAM less 32 GiB)")
    add("--build", metavar="LABEL", help="names Emberline's build beside its version, such as by its commit")
    spoil_help = "of the early guesses of experts to spoil in an offloaded mixture (default: %(default)s)"
    add("--spoil", type=float, default=0.19, metavar="SHARE", help=spoil_help)
    add("--no-measuring", action="store_true", help="only show or write the results that there are")
    add("--write-docs", action="store_true", help="update docs/performance.md, docs/headlines.svg and README.md")
    options = parser.parse_intermixed_args()
    if not options.no_measuring:
        arguments.require_emberline(parser, options)
    elif not options.results.is_file():
        parser.error(f"there is no {options.results}")
    return options


def remaining_steps(options: argparse.Namespace, results: Results) -> list[Step]:
    rows, parts = arguments.chosen(ROWS, options.rows), options.part or PARTS
    steps = [step for step in all_steps() if step.row in rows and step.part in parts]
    steps = [step for step in steps if options.llama or not step.peer]
    return [step for step in steps if options.again or step.name not in results.records]


def summary(record: Record) -> str:
    figures = [f"{it.test} {speed_text(it.speed)} tokens/s, {it.peak_vram_mib or '?'} MiB" for it in record.figures]
    check = f"{record.details['found']:.3f}" if "found" in record.details else None
    return "; ".join(filter(None, [*figures, check, record.error and f"FAILED: {record.error}"]))


def measure(options: argparse.Namespace, results: Results) -> None:
    start, steps = time.monotonic(), remaining_steps(options, results)
    if not steps:
        return
    if any(run["trial"] != bool(options.shape) for run in results.runs):
        sys.exit(f"a trial and real shapes cannot share {options.results}: give another --results")
    measurer = Measurer(options)
    try:
        results.runs.append(describe_run(Emberline(measurer.commands, options.emberline, options.text), options))
    except FAILURES as error:
        sys.exit(f"listing the devices: {describe(error)}")
    results.save(options.results)
    room = Room(measurer.models, options.room)
    while steps and time.monotonic() - start < options.seconds:
        room.prepare(steps)
        if time.monotonic() - start >= options.seconds:
            break
        step = steps.pop(0)
        record = results.records[step.name] = measurer.measure(step, len(results.runs) - 1)
        results.save(options.results)
        log(f"== {time.monotonic() - start:.0f} s, {step.name}: {summary(record)}")
    if steps:
        log(f"Out of time, with {len(steps)} steps left. The same command goes on from {steps[0].name}.")


def main() -> int:
    options = parse_options()
    try:
        results = Results.load(options.results) if options.results.exists() else Results()
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"{options.results} is no file of results: {error!r}")
    if not options.no_measuring:
        measure(options, results)
    if not results.records:
        sys.exit("nothing has been measured")
    print(*pages.sections(results).values(), targets(results), sep="\n\n")
    if options.write_docs:
        try:
            pages.write(results)
        except ValueError as error:
            sys.exit(str(error))
    return int(bool(own_failures(results)))


if __name__ == "__main__":
    sys.exit(main())
