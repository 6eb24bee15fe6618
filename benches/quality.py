#!/usr/bin/env python3
"""Measure what skipping costs, beside what a smaller quantisation costs. Prints the tables of docs/quality.md.

  text         perplexity and KL of the exact, sparse and 3-bit models, against a barely quantised one
  tasks        MMLU and GSM8K for the exact and sparse models, and their HumanEval samples, which are never run here
  classifiers  the small ReLU model with its own classifiers and with refitted ones
  adaptive     --adaptive-threshold against a fixed threshold that picks as many neurons

Results are kept in --folder, by command and input file, so delete it to measure another build.
Every ± is one standard error: over pieces of the text, or over questions.
"""

import argparse
import hashlib
import json
import math
import re
import shlex
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.markdown import print_cells
from harness.workloads import ROOT

RELU = ROOT / "models/yardstick/relu.Q4_0.powerinfer.gguf"
SPARSE_FLAGS = ("--hot-ratio", "0.5", "--fetch", "0.6")
# Each is llama-quantize's preset, then its flags. Where rows are no multiple of 256 a preset falls back to larger
# types, so the second forces Q3_K on the one matrix that can always take it here.
SMALLER = {"Q3_K_M": ("Q3_K_M",), "Q4_0, Q3_K down": ("Q4_0", "--tensor-type", "ffn_down=q3_k")}
# No usual text has longer tokens on average.
CHARACTERS_A_TOKEN = 8

Result = dict[str, Any]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=True)


def header(*names: str) -> None:
    print()
    print_cells(list(names))
    print_cells(["---"] * len(names))


def with_error(values: Sequence[float], form: str, scale: float = 1) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{scale * statistics.mean(values):{form}} ± {scale * error:{form.lstrip('+')}}"


def mean(results: Sequence[Result], field: str) -> float:
    return statistics.mean(float(result[field]) for result in results)


def perplexity(results: Sequence[Result], field: str = "perplexity") -> float:
    return statistics.geometric_mean(result[field] for result in results)


def perplexity_change(results: Sequence[Result]) -> str:
    """In pairs, since pieces differ far more than models do."""
    logs = [math.log(result["perplexity"] / result["exact_perplexity"]) for result in results]
    ratio, error = math.exp(statistics.mean(logs)), statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{100 * (ratio - 1):+.1f} ± {100 * ratio * error:.1f}%"


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder: Path = options.folder
        self.folder.mkdir(parents=True, exist_ok=True)

    def emberline(self, *arguments: object, writes: Path | None = None) -> Result:
        words = [*arguments, *self.options.flags]
        stamps = [word.stat().st_mtime_ns for word in words if isinstance(word, Path)]
        words += ["-o", writes] if writes else []
        kept = self.folder / f"{hashlib.sha256(repr((words, stamps)).encode()).hexdigest()[:16]}.json"
        if not kept.exists() or (writes and not writes.exists()):
            kept.write_text(run(self.options.emberline, *words, "--json").stdout)
        result: Result = json.loads(kept.read_text())
        return result

    def pieces(self, source: Path) -> list[Path]:
        """Evenly spaced stretches, each of which gives one chunk."""
        text, count = source.read_text(encoding="utf-8"), self.options.pieces
        paths = []
        for index in range(count):
            piece = text[len(text) * index // count : len(text) * (index + 1) // count]
            data = piece[: CHARACTERS_A_TOKEN * self.options.context].encode()
            paths.append(self.folder / f"{hashlib.sha256(data).hexdigest()[:16]}.txt")
            if not paths[-1].exists():
                paths[-1].write_bytes(data)
        return paths

    def kl(self, text: Path, *arguments: object) -> list[Result]:
        flags = ("-c", self.options.context, "--chunks", 1)
        return [self.emberline("eval", "kl", *arguments, "-f", piece, *flags) for piece in self.pieces(text)]

    def quantised(self, name: str) -> tuple[Path, str]:
        """The file, and the types that it really holds."""
        (preset, *flags), source = SMALLER[name], self.options.f16
        path = self.folder / f"{source.stem}.{re.sub(r'[, ]+', '-', name)}.gguf"
        log = path.with_suffix(".log")
        if not log.exists():
            log.write_text(run(self.options.llama / "llama-quantize", *flags, source, path, preset, 1).stderr)
        types = Counter(kind.upper() for kind in re.findall(r"converting to (\w+)", log.read_text()))
        return path, ", ".join(f"{count} {kind}" for kind, count in types.most_common())

    def runs(self) -> dict[str, tuple[object, ...]]:
        sparse = {"Sparse": (self.options.prepared, *SPARSE_FLAGS)} if self.options.prepared else {}
        return {"Exact": (self.options.model, "--exact"), **sparse}

    def text(self) -> None:
        runs = self.runs()
        for name in SMALLER if self.options.f16 else ():
            path, types = self.quantised(name)
            runs[f"{name} ({types})"] = (path,)
        header("Run", "File, MB", "Cold MB a token", "Perplexity", "Over the reference", "KL", "Same top token")
        for name, (model, *flags) in runs.items():
            # The same share of each file is hot, so that the cold bytes can be compared.
            hot = () if SPARSE_FLAGS[0] in flags else SPARSE_FLAGS[:2]
            found = self.kl(self.options.text[0], model, *flags, *hot, "--against", self.options.reference)
            sizes = [f"{Path(str(model)).stat().st_size / 1e6:.0f}", f"{mean(found, 'cold_bytes_per_token') / 1e6:.1f}"]
            kl, top = (
                with_error([it["kl"] for it in found], ".3f"),
                with_error([it["top1"] for it in found], ".1f", 100),
            )
            print_cells([name, *sizes, f"{perplexity(found):.2f}", perplexity_change(found), kl, f"{top}%"])

    def tasks(self) -> None:
        runs, options = self.runs(), self.options
        header("Task", "Questions", *runs, *(["Sparse less exact", "Outcomes that differ"] if len(runs) > 1 else []))
        for task, limit in zip(("mmlu", "gsm8k"), options.limits, strict=False):
            if data := getattr(options, task):
                found = [self.emberline("eval", task, *it, "--data", data, "--limit", limit) for it in runs.values()]
                exact, *others = marks = [[float(right) for right in result["correct"]] for result in found]
                cells = [f"{with_error(values, '.1f', 100)}%" for values in marks]
                for other in others:
                    changes = [after - before for before, after in zip(exact, other, strict=True)]
                    cells += [with_error(changes, "+.1f", 100), str(sum(change != 0 for change in changes))]
                print_cells([task.upper(), str(len(exact)), *cells])
        for name, arguments in runs.items() if options.humaneval else ():
            samples, flags = self.folder / f"humaneval-{name.lower()}.jsonl", ("--limit", options.limits[2])
            self.emberline("eval", "humaneval", *arguments, "--data", options.humaneval, *flags, writes=samples)
            print(f"HumanEval's samples are in {samples}", file=sys.stderr)

    def relu_models(self) -> dict[str, Path]:
        models, calibration = {"The model's own": RELU}, self.options.calibration
        texts = {"the default text": (), **({calibration.name: ("--text", calibration)} if calibration else {})}
        for index, (name, flags) in enumerate(texts.items()):
            path = self.folder / f"relu-{index}.gguf"
            layers = self.emberline("prepare", RELU, "--refit", *flags, writes=path)["layers"]
            models[f"Fitted to {name} (ranks {', '.join(str(layer['rank']) for layer in layers)})"] = path
        return models

    def classifiers(self) -> None:
        header("Classifiers", "Scored on", "Picked", "Energy kept", "Perplexity over exact", "KL")
        for name, model in self.relu_models().items():
            for text in self.options.text:
                found = self.kl(text, model)
                picked, energy, kl = ([it[field] for it in found] for field in ("picked", "energy_kept", "kl"))
                shares = [f"{with_error(picked, '.1f', 100)}%", f"{with_error(energy, '.2f', 100)}%"]
                print_cells([name, text.name, *shares, perplexity_change(found), with_error(kl, ".4f")])

    def adaptive(self) -> None:
        header("Classifiers", "Scored on", "Picked", "Adaptive KL", "Fixed threshold", "Picked", "KL", "Difference")
        for name, model in list(self.relu_models().items())[:2]:
            for text in self.options.text:
                adaptive = self.kl(text, model, "--adaptive-threshold")
                threshold, fixed = self.as_many_picks(text, model, mean(adaptive, "picked"))
                first, second = ([f"{mean(it, 'picked'):.1%}", f"{mean(it, 'kl'):.4f}"] for it in (adaptive, fixed))
                changes = [left["kl"] - right["kl"] for left, right in zip(adaptive, fixed, strict=True)]
                print_cells([name, text.name, *first, str(threshold), *second, with_error(changes, "+.4f")])

    def as_many_picks(self, text: Path, model: Path, picked: float) -> tuple[float, list[Result]]:
        """By the secant method, on the threshold's logit."""
        tried, logit = [(0.0, mean(self.kl(text, model), "picked"))], -0.5
        for _ in range(8):
            threshold = round(1 / (1 + math.exp(-logit)), 3)
            found = self.kl(text, model, "--threshold", threshold)
            tried.append((logit, mean(found, "picked")))
            if abs(tried[-1][1] / picked - 1) < 0.003:
                return threshold, found
            (before, low), (_, high) = tried[-2:]
            logit += (picked - high) * (logit - before) / (high - low)
        sys.exit(f"no fixed threshold picks {picked:.1%} of the neurons")


TABLES: dict[str, Callable[[Bench], None]] = {
    table.__name__: table for table in (Bench.text, Bench.tasks, Bench.classifiers, Bench.adaptive)
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("tables", nargs="+", choices=TABLES)
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", type=shlex.split, default=[], help="more flags for Emberline, as in --flags='--device cpu'")
    add("--folder", type=Path, default=ROOT / "target/quality", help="default: target/quality")
    add("--model", type=Path, metavar="GGUF", help="the exact model")
    add("--prepared", type=Path, metavar="GGUF", help="what `emberline prepare` made of it")
    add("--reference", type=Path, metavar="GGUF", help="the same model at 8 bits or more")
    add("--f16", type=Path, metavar="GGUF", help="the same model, for llama.cpp to quantise to 3 bits")
    add("--llama", type=Path, metavar="FOLDER", help="holds llama-quantize")
    add("--text", type=Path, nargs="+", metavar="FILE", help="to score; the `text` table takes the first")
    add("--calibration", type=Path, metavar="FILE", help="a text to fit classifiers to, beside the default one")
    add("--pieces", type=int, default=8, metavar="N", help="of each text; default: 8")
    add("--context", type=int, default=256, metavar="N", help="tokens in a piece, half of them scored; default: 256")
    for task in ("mmlu", "gsm8k", "humaneval"):
        add(f"--{task}", type=Path, metavar="PATH", help=f"as for `emberline eval {task} --data`")
    add("--limits", type=int, nargs=3, default=[100, 20, 20], metavar="N", help="questions of each; default: 100 20 20")
    options = parser.parse_args()
    needs = {"text": ["model", "reference", "text", *(["llama"] if options.f16 else [])], "tasks": ["model"]}
    for table in options.tables:
        if missing := [name for name in needs.get(table, ["text"]) if not getattr(options, name)]:
            parser.error(f"the table `{table}` needs --{missing[0]}")
    if min(options.pieces, *options.limits) < 2:
        parser.error("a standard error needs at least two pieces or questions")
    return options


def main() -> None:
    options = parse_options()
    try:
        bench = Bench(options)
        for table in options.tables:
            TABLES[table](bench)
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(error.cmd)} exited with {error.returncode}:\n{error.stderr[-2000:]}")
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
