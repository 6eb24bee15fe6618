#!/usr/bin/env python3
"""Time guessing ahead on the headline rows with lengths of your choice, beside no guesses and beside llama.cpp.

It is for tuning, so it checks nothing and saves nothing; headlines.py does both. Prints a Markdown table, each line as
it finishes. Each reply follows 600 bytes of the text. Look-up is never timed, since these small models repeat
themselves. Exits with 1 if a line failed.
"""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial

from harness import arguments
from harness.commands import FAILURES, Commands, describe
from harness.emberline import Emberline
from harness.growing import Models
from harness.llama_cpp import LlamaCpp
from harness.markdown import number, print_cells, print_heading
from harness.prompts import STARTS, starts_of
from harness.timing import Timing
from headline.rows import ROWS, TEMPERATURES, Row, Test

GUESSING_ROWS = [row for row in ROWS if row.guesses]


class Timer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        commands = Commands(options.timeout, options.verbose)
        self.models = Models(commands, options.folder, is_trial=bool(options.shape))
        self.emberline = Emberline(commands, options.emberline, options.text)
        self.llama = LlamaCpp(commands, options.llama, options.llama_flags)
        self.starts = starts_of(options.text)[: options.starts]

    def time_emberline(self, row: Row, test: Test) -> Timing:
        model, tokens = self.models.grow(row.workload), self.options.tokens
        flags = ["--temp", TEMPERATURES[test], *row.flags(), *shlex.split(self.options.flags)]
        unguessed_starts = row.starts_without_guesses(self.starts)
        if test == Test.REPLY:
            tokens = tokens if row.caches_experts else min(tokens, row.tokens[0])
            return self.emberline.replies(model, unguessed_starts, tokens, flags)
        if test == Test.WRONG:
            with self.models.always_wrong(row.workload, row.drafter) as (target, draft):
                return self.emberline.replies(target, unguessed_starts, self.options.wrong, flags, draft)
        draft = self.models.grow(row.drafter) if row.drafter else "mtp"
        return self.emberline.replies(model, self.starts, tokens, flags, draft)

    def time_llama(self, row: Row, test: Test, setting: str) -> Timing:
        model, drafter = self.models.grow(row.workload), self.models.grow(row.drafter) if row.drafter else None
        tokens = self.options.llama_tokens or self.options.tokens
        return self.llama.guess(model, setting, self.starts[0], tokens, ["--temp", TEMPERATURES[test]], drafter)

    def lines(self, row: Row) -> Iterator[tuple[str, Test, Callable[[], Timing]]]:
        """Each line's engine, its test, and what times it. The first has no guesses."""
        names = {Test.REPLY: "Emberline, no guesses", Test.WRONG: "Emberline, always wrong"}
        for test in dict.fromkeys([Test.REPLY, *row.guesses]):
            if test != Test.WRONG or self.options.wrong:
                yield names.get(test, "Emberline"), test, partial(self.time_emberline, row, test)
        for peer in row.peers if self.options.llama else ():
            if (test := peer.tests[0]) in row.guesses:
                yield f"llama.cpp `{peer.setting}`", test, partial(self.time_llama, row, test, peer.setting)


def parse_options() -> argparse.Namespace:
    parser = arguments.parser(__doc__, [row.name for row in GUESSING_ROWS])
    add = parser.add_argument
    add("--llama", type=arguments.llama_folder, metavar="FOLDER", help="a build with llama-speculative-simple")
    add("--llama-tokens", type=int, metavar="N", help="in llama.cpp's one reply (default: as --tokens)")
    add("--starts", type=int, choices=range(1, STARTS + 1), default=STARTS, help="replies in a line (default: all)")
    add("--tokens", type=int, default=256, help="in each reply (default: %(default)s)")
    add("--wrong", type=int, metavar="TOKENS", help="also time a reply of so many with a drafter that is always wrong")
    options = parser.parse_intermixed_args()
    arguments.require_emberline(parser, options)
    return options


def main() -> int:
    options = parse_options()
    timer, has_failed = Timer(options), False
    print_heading(
        ["Row", "Engine", "Temperature", "Tokens/s", "Gain", "Each reply's", "Tokens a pass", "Peak VRAM, MiB"]
    )
    for row in arguments.chosen(GUESSING_ROWS, options.rows):
        plain = None
        for engine, test, time in timer.lines(row):
            try:
                timing = time()
            except FAILURES as error:
                print_cells([row.name, engine, f"**failed: {describe(error)}**"])
                has_failed = True
                continue
            plain = timing.speed if test == Test.REPLY else plain
            figures = [TEMPERATURES[test], f"{timing.speed:.2f}", f"{timing.speed / plain:.2f}" if plain else ""]
            each = [", ".join(f"{value:.2f}" for value in values) for values in (timing.speeds, timing.yields)]
            print_cells([row.name, engine, *figures, *each, number(timing.peak_vram_mib, ",")])
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
