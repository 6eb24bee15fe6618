"""Every measurement of the headline rows, with the most important first."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.workloads import Workload

from .rows import BY_NAME, DESKTOP_FLAGS, ROWS, Peer, Row, Test

EMBERLINE, LLAMA = "Emberline", "llama.cpp"
PARTS = {
    "offloading": "the 70B and 30B shapes with no guesses, and llama.cpp's decoding of the 70B shape in 22 GiB",
    "plain": "every other speed with no guesses",
    "guessing": "both engines with guesses",
    "desktop": "the offloaded rows with fewer threads, and with the direct lane alone",
    "extra": "wrong drafters for the 70B shape, llama.cpp's less promising settings, and the desktop lines' checks",
}
OFFLOADING_ROWS = ("relu-70b-22", "dense-70b", "dense-70b-22", "moe-30b", "moe-30b-8")


@dataclass(frozen=True)
class Step:
    part: str
    row: Row
    tests: tuple[Test, ...]
    # Emberline's flags beyond the row's.
    flags: str = ""
    peer: Peer | None = None

    @property
    def engine(self) -> str:
        return LLAMA if self.peer else EMBERLINE

    @property
    def setting(self) -> str:
        return self.peer.setting if self.peer else self.flags

    @property
    def name(self) -> str:
        return f"{self.row.name} {self.engine} {'+'.join(self.tests)} {self.setting}".strip()

    def workloads(self) -> list[Workload]:
        drafter = self.row.drafter if self.tests[0] in self.row.guesses else None
        return [self.row.workload, *filter(None, [drafter])]


def plain_steps(part: str, row: Row) -> Iterator[Step]:
    yield Step(part, row, (Test.CHECK,))
    if not row.prompt_tokens:
        yield Step(part, row, (Test.DECODE,))
    elif row.caches_experts:
        # A long prompt lengthens the context, which would leave decoding a smaller cache of experts.
        yield Step(part, row, (Test.DECODE,))
        yield Step(part, row, (Test.PROMPT,))
    else:
        yield Step(part, row, (Test.DECODE, Test.PROMPT))


def peer_steps(row: Row) -> Iterator[Step]:
    for peer in row.peers:
        if peer.is_extra:
            part = "extra"
        elif peer.tests[0] in row.guesses:
            part = "guessing"
        elif row.name == "dense-70b-22" and Test.DECODE in peer.tests:
            part = "offloading"
        else:
            part = "plain"
        yield Step(part, row, peer.tests, peer=peer)


def steps_of(row: Row) -> Iterator[Step]:
    yield from plain_steps("offloading" if row.name in OFFLOADING_ROWS else "plain", row)
    for test in row.guesses:
        yield Step("extra" if test == Test.WRONG and row.drafter else "guessing", row, (test,))
    yield from peer_steps(row)
    for flags in DESKTOP_FLAGS if row.budget_mib else ():
        yield Step("desktop", row, (Test.DECODE,), flags)
        yield Step("extra", row, (Test.CHECK,), flags)


def all_steps() -> list[Step]:
    rows = dict.fromkeys([*(BY_NAME[name] for name in OFFLOADING_ROWS), *ROWS])
    steps = [step for row in rows for step in steps_of(row)]

    def rank(step: Step) -> tuple[int, bool]:
        # The ReLU model's desktop lines take less time than growing it a second time would.
        if step.row.name == "relu-70b-22" and step.part == "desktop":
            return 0, False
        # Each figure gets one setting of llama.cpp before any gets a second.
        is_later_setting = bool(step.peer) and step.peer != next(it for it in step.row.peers if it.tests == step.tests)
        is_check = step.part == "extra" and step.tests == (Test.CHECK,)
        return list(PARTS).index(step.part), is_later_setting or is_check

    return sorted(steps, key=rank)
