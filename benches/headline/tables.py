"""The Markdown tables of the results. A figure that was not measured, or that does not count, is left out."""

from harness.markdown import number, table

from .comparisons import Comparison, comparisons, speed_text, test_text
from .results import Record, Results
from .rows import BY_NAME, DESKTOP_FLAGS, ROWS, Row, Test
from .steps import EMBERLINE, LLAMA

COMPARISON_NAMES = ["Workload", "Test", "Emberline, tokens/s", "llama.cpp, tokens/s", "Ratio"]


def comparison_cells(it: Comparison) -> list[str]:
    peer = speed_text(it.peer_speed()) or "not measured"
    return [it.row.label(), it.text(), speed_text(it.own_speed()), peer, it.ratio_text()]


def headlines(results: Results) -> str:
    return table(COMPARISON_NAMES, [comparison_cells(it) for it in comparisons(results) if it.is_headline()])


def check_text(results: Results, row: Row, flags: str = "") -> str:
    check = results.own_record(row, Test.CHECK, flags)
    if not check or not check.details:
        return "not checked"
    return f"{check.details['found']:.3f} ({check.details['expected']:.3f})"


def beside_llama(results: Results) -> str:
    lines = []
    for it in comparisons(results):
        check = check_text(results, it.row) if it.test == Test.DECODE else ""
        lines.append([*comparison_cells(it), f"{it.own.tokens:,}", number(it.own.peak_vram_mib, ","), check])
    return table([*COMPARISON_NAMES, "Emberline's tokens", "Its peak VRAM, MiB", "Perplexity (expected)"], lines)


def guessing_gain(results: Results, row: Row, test: Test) -> float | None:
    guessed, plain = results.own(row, test), results.own(row, Test.REPLY if Test.REPLY in row.guesses else Test.DECODE)
    return guessed.speed / plain.speed if guessed and plain else None


def guessing(results: Results) -> str:
    lines = []
    for row in ROWS:
        for test in row.guesses:
            if it := results.own(row, test):
                replies, gain = f"{len(it.speeds)} of {it.tokens}", number(guessing_gain(results, row, test), ".2f")
                yields = ", ".join(f"{value:.1f}" for value in it.yields)
                lines.append([row.label(), test_text(row, test), replies, speed_text(it.speed), gain, yields])
    names = ["Workload", "Test", "Replies and their tokens", "Tokens/s", "Gain", "Tokens a pass, by reply"]
    return table(names, lines)


def forecast(results: Results, row: Row, flags: str) -> float | None:
    record = results.own_record(row, Test.DECODE, flags)
    return record.details.get("plan", {}).get("expected_tokens_per_second") if record else None


def desktop(results: Results) -> str:
    lines = []
    for row in ROWS:
        for flags in ("", *DESKTOP_FLAGS) if row.budget_mib else ():
            if it := results.own(row, Test.DECODE, flags):
                planned = forecast(results, row, flags)
                error = f"{planned / it.speed - 1:+.0%}" if planned else ""
                speeds = [speed_text(it.speed), speed_text(planned), error]
                lines.append([row.label(), f"`{flags}`" if flags else "None", *speeds, check_text(results, row, flags)])
    names = ["Workload", "Flags", "Decode, tokens/s", "Forecast", "Forecast's error", "Perplexity (expected)"]
    return table(names, lines)


def peer_lines(results: Results, row: Row, record: Record) -> list[list[str]]:
    lines = []
    for it in record.figures:
        verdict = "The best" if it is results.best_peer(row, Test(it.test)) else ""
        verdict = verdict if it.fits(row) else "Over the budget"
        figures = [f"{it.tokens:,}", speed_text(it.speed), number(it.peak_vram_mib, ",")]
        lines.append([row.label(), test_text(row, it.test, it.tokens), f"`{it.setting}`", *figures, verdict])
    if record.error:
        lines.append([row.label(), test_text(row, record.tests[0]), f"`{record.setting}`", "", "", "", "Failed"])
    return lines


def llama_settings(results: Results) -> str:
    lines = []
    for row in ROWS:
        own_lines = [line for record in results.of(row, LLAMA) for line in peer_lines(results, row, record)]
        lines += sorted(own_lines, key=lambda cells: cells[1])
    return table(["Workload", "Test", "Setting", "Tokens", "Tokens/s", "Peak VRAM, MiB", "Note"], lines)


def own_failures(results: Results) -> list[str]:
    """A sentence for each of Emberline's steps that failed or exceeded its budget."""
    sentences = []
    for name, record in results.records.items():
        if record.engine != EMBERLINE:
            continue
        if record.error:
            sentences.append(f"`{name}` failed: {record.error}.")
        elif over := [it for it in record.figures if not it.fits(BY_NAME[record.row])]:
            sentences.append(f"`{name}` exceeded its budget, with {over[0].peak_vram_mib:,} MiB.")
    return sentences
