"""The ratios that the project aims for, beside those that were measured."""

from collections.abc import Iterator

from harness.markdown import table

from .comparisons import test_text
from .results import Figure, Results
from .rows import BY_NAME, DESKTOP_FLAGS, ROWS, Test
from .tables import forecast, guessing_gain

# A row and its test, and the least multiple of llama.cpp's best.
OVER_LLAMA = [
    ("relu-70b-22", Test.DECODE, 11.7),
    ("dense-70b-22", Test.GREEDY, 2),
    ("hybrid-27b-11", Test.GREEDY, 1.5),
    ("hybrid-35b-7", Test.GREEDY, 1.3),
]
# An offloaded row and its test, the row that has the model in VRAM, and the least share of that row's speed.
OF_VRAM = [
    ("moe-30b-8", Test.DECODE, "moe-30b", 0.68),
    ("moe-30b-8", Test.PROMPT, "moe-30b", 0.8),
    ("dense-70b-22", Test.PROMPT, "dense-70b", 0.9),
]
# A row and its test, and the least multiple of the speed with no guesses.
OVER_PLAIN = [
    ("dense-70b-22", Test.GREEDY, 2.3),
    ("dense-70b-22", Test.SAMPLED, 1.7),
    ("dense-70b", Test.GREEDY, 1.6),
    ("hybrid-27b-11", Test.GREEDY, 1.6),
    ("hybrid-35b-7", Test.GREEDY, 1),
    *((row.name, Test.WRONG, 0.95) for row in ROWS if Test.WRONG in row.guesses),
]
FORECAST_TOLERANCE = 0.2


def ratio(figure: Figure | None, other: Figure | None) -> float | None:
    return figure.first_speed() / other.first_speed() if figure and other else None


def cells(name: str, test: Test, against: str, measured: float | None, least: float) -> list[str]:
    verdict = (
        ["", "not measured"] if measured is None else [f"{measured:.2f}", "met" if measured >= least else "missed"]
    )
    return [name, test_text(BY_NAME[name], test), against, f"{least:g} or more", *verdict]


def forecast_lines(results: Results) -> Iterator[list[str]]:
    for row in ROWS:
        for flags in ("", *DESKTOP_FLAGS) if row.budget_mib else ():
            figure, planned, verdict = results.own(row, Test.DECODE, flags), forecast(results, row, flags), []
            if figure and planned:
                error = planned / figure.speed - 1
                verdict = [f"{error:+.0%}", "met" if abs(error) <= FORECAST_TOLERANCE else "missed"]
            aim = f"within {FORECAST_TOLERANCE:.0%}"
            yield [row.name, f"Forecast {flags}".strip(), "Decode", aim, *(verdict or ["", "not measured"])]


def targets(results: Results) -> str:
    lines = []
    for name, test, least in OVER_LLAMA:
        measured = ratio(results.own(BY_NAME[name], test), results.best_peer(BY_NAME[name], test))
        lines.append(cells(name, test, "llama.cpp's best", measured, least))
    for name, test, in_vram, least in OF_VRAM:
        measured = ratio(results.own(BY_NAME[name], test), results.own(BY_NAME[in_vram], test))
        lines.append(cells(name, test, f"{test_text(BY_NAME[in_vram], test)} in VRAM", measured, least))
    for name, test, least in OVER_PLAIN:
        lines.append(cells(name, test, "No guesses", guessing_gain(results, BY_NAME[name], test), least))
    return table(["Row", "Test", "Against", "Target", "Measured", "Verdict"], [*lines, *forecast_lines(results)])
