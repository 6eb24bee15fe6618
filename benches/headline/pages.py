"""Put the tables between their marker comments in the manual, and write the chart beside it."""

from pathlib import Path

from harness.workloads import ROOT

from . import method, tables
from .chart import chart
from .comparisons import comparisons
from .results import Results

MANUAL_PAGE, README, CHART = ROOT / "docs/performance.md", ROOT / "README.md", ROOT / "docs/headlines.svg"


def sections(results: Results) -> dict[str, str]:
    """The manual's generated text, by the name in its markers."""
    failures = "\n".join(f"- {sentence}" for sentence in tables.own_failures(results))
    return {
        "beside llama.cpp": "\n\n".join(filter(None, [method.full(results), tables.beside_llama(results), failures])),
        "guessing": tables.guessing(results),
        "desktop": tables.desktop(results),
        "settings": tables.llama_settings(results),
    }


def filled(page: Path, contents: dict[str, str]) -> str:
    text = page.read_text()
    for name, content in contents.items():
        before, opening, rest = text.partition(f"<!-- {name} -->")
        _, closing, after = rest.partition(f"<!-- /{name} -->")
        if not closing:
            raise ValueError(f"{page} lacks <!-- {name} --> or the <!-- /{name} --> after it")
        text = f"{before}{opening}\n{content}\n\n{closing}{after}"
    return text


def write(results: Results) -> None:
    """Write nothing unless both pages have their markers."""
    image = f"![Tokens a second of Emberline and of llama.cpp, for each workload]({CHART.name})"
    manual_page = filled(MANUAL_PAGE, sections(results) | {"chart": image})
    readme = filled(README, {"headlines": f"{tables.headlines(results)}\n\n{method.short(results)}"})
    MANUAL_PAGE.write_text(manual_page)
    README.write_text(readme)
    CHART.write_text(chart([it for it in comparisons(results) if it.is_headline()], method.cards(results)))
