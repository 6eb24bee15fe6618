"""Markdown tables."""

from collections.abc import Sequence


def number(value: float | None, style: str, unit: float = 1) -> str:
    return "" if value is None else format(value if unit == 1 else value / unit, style)


def table_line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(names: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(table_line, [names, ["---"] * len(names), *lines]))


def print_heading(names: Sequence[str]) -> None:
    print(table(names, []), flush=True)


def print_cells(cells: Sequence[str]) -> None:
    print(table_line(cells), flush=True)
