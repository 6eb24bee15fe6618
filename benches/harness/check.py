"""The quick check: a grown model must have its small model's perplexity."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .emberline import Emberline, parallel_flags
from .growing import Models
from .workloads import MODELS, Workload

GSM8K_TEXT_SHA256 = "395217081c12c1bb1ee07505ba788778e990275857748152adae8de73ccaaf9d"
TOLERANCE = 0.02


def passes(found: float, expected: float) -> bool:
    return abs(found / expected - 1) <= TOLERANCE


def is_gsm8k(text: Path) -> bool:
    return hashlib.sha256(text.read_bytes()).hexdigest() == GSM8K_TEXT_SHA256


class Checker:
    def __init__(self, emberline: Emberline, models: Models) -> None:
        self.emberline, self.models = emberline, models
        self.perplexities: dict[tuple[str, ...], float] = {}

    def perplexity(self, model: Path, flags: Sequence[str], sequences: int = 1) -> float:
        """Score one chunk for each sequence. Several have shorter chunks, so that the text holds them all."""
        key = (str(model), str(sequences), *flags)
        if key not in self.perplexities:
            size = 256 if sequences == 1 else 128
            quick = ["-f", self.emberline.text, "-c", size, "--chunks", sequences, *parallel_flags(sequences)]
            answer = self.emberline.ask("eval", "perplexity", model, *quick, *flags)
            self.perplexities[key] = float(answer["perplexity"])
        return self.perplexities[key]

    def expected(self, workload: Workload, is_exact: bool = False, sequences: int = 1) -> float:
        """The known answer, or where the text or the chunks have none, the CPU back end's."""
        known = workload.exact_perplexity if is_exact else workload.perplexity
        padded_shape = None if self.models.is_trial else workload.padded_shape
        if known and sequences == 1 and is_gsm8k(self.emberline.text):
            return workload.padded_perplexity if padded_shape and workload.padded_perplexity else known
        flags = ["--device", "cpu", *(["--exact"] if is_exact else [])]
        if not padded_shape:
            return self.perplexity(MODELS / workload.small_model, flags, sequences)
        padded = replace(workload, shape=padded_shape)
        perplexity = self.perplexity(self.models.grow(padded), flags, sequences)
        self.models.delete(padded)
        return perplexity
