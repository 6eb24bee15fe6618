"""The JSON file of raw results, and the figures in it that count."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.check import passes

from .rows import BY_NAME, Row, Test
from .steps import EMBERLINE, LLAMA


@dataclass
class Figure:
    test: str
    setting: str
    # The fields of a `Timing`.
    speed: float
    tokens: int
    peak_vram_mib: int | None
    speeds: list[float]
    yields: list[float]

    def first_speed(self) -> float:
        """The speed to compare between engines: of several replies, llama.cpp writes only the first."""
        return self.speeds[0] if self.speeds else self.speed

    def fits(self, row: Row) -> bool:
        return not row.budget_mib or (self.peak_vram_mib or 0) <= row.budget_mib


@dataclass
class Record:
    """What one step did."""

    row: str
    engine: str
    tests: list[str]
    setting: str
    # An index into `Results.runs`.
    run: int
    seconds: float = 0
    commands: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # The check's perplexities, llama.cpp's build, or what Emberline's `bench` and `plan` printed.
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Results:
    # The machine, the build and the options of each command that added records.
    runs: list[dict[str, Any]] = field(default_factory=list)
    # By the name of their step.
    records: dict[str, Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        records = {name: Record(**fields) for name, fields in saved["records"].items()}
        for name, record in records.items():
            record.figures = [Figure(**fields) for fields in saved["records"][name]["figures"]]
        return cls(saved["runs"], records)

    def save(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.partial")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    def of(self, row: Row, engine: str) -> list[Record]:
        return [it for it in self.records.values() if (it.row, it.engine) == (row.name, engine)]

    def own_record(self, row: Row, test: Test, flags: str = "") -> Record | None:
        return next((it for it in self.of(row, EMBERLINE) if test in it.tests and it.setting == flags), None)

    def passed(self, row: Row, flags: str = "") -> bool:
        check = self.own_record(row, Test.CHECK, flags)
        return check is not None and not check.error and passes(check.details["found"], check.details["expected"])

    def own(self, row: Row, test: Test, flags: str = "") -> Figure | None:
        """Emberline's figure, if it kept to the budget and the row passed its check. Other flags may lack a check."""
        record = self.own_record(row, test, flags)
        if not record or record.error or not self.passed(row):
            return None
        if self.own_record(row, Test.CHECK, flags) and not self.passed(row, flags):
            return None
        return next((it for it in record.figures if it.test == test and it.fits(row)), None)

    def best_peer(self, row: Row, test: Test) -> Figure | None:
        """llama.cpp's quickest figure within the budget."""
        records = self.of(BY_NAME[row.peers_from or row.name], LLAMA)
        figures = [it for record in records for it in record.figures if it.test == test and it.fits(row)]
        return max(figures, key=lambda it: it.speed, default=None)
