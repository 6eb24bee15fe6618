"""Sentences that say where and how the results were measured."""

from typing import Any

from .measuring import SPOIL_FIELD
from .results import Results
from .rows import BY_NAME
from .steps import EMBERLINE


def used_runs(results: Results, engine: str | None = None) -> list[dict[str, Any]]:
    indices = {record.run for record in results.records.values() if engine in (None, record.engine)}
    return [results.runs[index] for index in sorted(indices)]


def listed(values: list[str]) -> str:
    return " and ".join(dict.fromkeys(values))


def cards(results: Results) -> str:
    return listed([run["card"] for run in used_runs(results)])


def warnings(results: Results) -> list[str]:
    if any(run["trial"] for run in used_runs(results)):
        return ["**This is a trial on small shapes, so these are not the workloads' speeds.**"]
    return []


def spoiling(results: Results) -> list[str]:
    records = [it for it in results.records.values() if it.engine == EMBERLINE and BY_NAME[it.row].caches_experts]
    shares = [results.runs[record.run]["spoil"] for record in records]
    if not any(shares):
        return []
    return [
        f"For the offloaded mixtures, {listed([f'{share:.0%}' for share in shares])} of Emberline's early guesses of "
        f"experts are spoilt on purpose (`{SPOIL_FIELD}` in `EMBERLINE_TUNING`), since a grown model makes them look "
        "perfect. That matters only where the planner turns on [prefetching](experts-and-disk.md#prefetching)."
    ]


def lane_speeds(run: dict[str, Any]) -> str:
    return ", ".join(f"{lane} {speed / 1e9:.0f}" for lane, speed in run["lane_bytes_per_second"].items())


def machine(run: dict[str, Any]) -> str:
    driver = f"driver {run['driver']}, " if run["driver"] else ""
    return f"{run['card']} ({driver}{run['cores']} cores) on {run['date'][:10]}"


def short(results: Results) -> str:
    peer = "llama.cpp runs on CUDA in the best setting that was tried, and its ReLU figure is the dense model's."
    return " ".join([*warnings(results), f"Measured on {cards(results)}.", peer])


def full(results: Results) -> str:
    runs = used_runs(results)
    sentences = [*warnings(results), f"Measured on {listed([machine(run) for run in runs])}."]
    if speeds := [lane_speeds(run) for run in used_runs(results, EMBERLINE)]:
        sentences.append(f"The lanes' speeds in GB/s were {listed(speeds)}.")
    if builds := [run["build"] for run in used_runs(results, EMBERLINE)]:
        sentences.append(f"Emberline is {listed(builds)}.")
    if builds := [record.details["build"] for record in results.records.values() if "build" in record.details]:
        flags = listed([f"`{run['llama_flags']}`" for run in runs])
        sentences.append(f"llama.cpp is {listed(builds)}, with {flags} beside each setting.")
    if any(run["quick"] for run in runs):
        sentences.append("The run used `--quick`, which has fewer repeats, and the shorter tests that the tables show.")
    if not all(run["text_is_gsm8k"] for run in runs):
        sentences.append("The text is not GSM8K's, so the expected perplexities are those of the CPU back end.")
    if not all(run["driver"] for run in runs):
        sentences.append("With no `nvidia-smi`, llama.cpp's peak VRAM is unknown and was not held to the budgets.")
    return " ".join([*sentences, *spoiling(results)])
