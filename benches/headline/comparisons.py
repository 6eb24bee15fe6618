"""Pair each of Emberline's figures with llama.cpp's best."""

from dataclasses import dataclass

from .results import Figure, Results
from .rows import ROWS, TEMPERATURES, Row, Test

COMPARED = (Test.DECODE, Test.PROMPT, Test.GREEDY, Test.SAMPLED)


def speed_text(speed: float | None) -> str:
    """Three digits, or more for a whole number."""
    if speed is None:
        return ""
    return f"{speed:,.0f}" if speed >= 99.95 else f"{speed:#.3g}"


def test_text(row: Row, test: str, tokens: int | None = None) -> str:
    drafter = "the 1B-shaped drafter" if row.drafter else "the MTP head"
    return {
        Test.DECODE: "Decode",
        Test.PROMPT: f"Prompt of {tokens or row.prompt_tokens:,}",
        Test.REPLY: "Reply with no guesses",
        Test.GREEDY: f"Reply with {drafter}",
        Test.SAMPLED: f"Reply with {drafter}, at temperature {TEMPERATURES[Test.SAMPLED]}",
        Test.WRONG: "Reply with guesses that are always wrong",
    }[Test(test)]


@dataclass
class Comparison:
    row: Row
    test: Test
    own: Figure
    peer: Figure | None

    def text(self) -> str:
        return test_text(self.row, self.test, self.own.tokens)

    def own_speed(self) -> float:
        return self.own.first_speed()

    def peer_speed(self) -> float | None:
        return self.peer.speed if self.peer else None

    def ratio_text(self) -> str:
        return f"{self.own_speed() / self.peer.speed:.2f}" if self.peer else ""

    def is_headline(self) -> bool:
        is_wanted = self.test == Test.DECODE or (self.test == Test.GREEDY and bool(self.row.budget_mib))
        return is_wanted and self.peer is not None


def comparisons(results: Results) -> list[Comparison]:
    return [
        Comparison(row, test, own, results.best_peer(row, test))
        for row in ROWS
        for test in COMPARED
        if (own := results.own(row, test))
    ]
