"""The rows of yardstick.py: a workload, its budgets, and the settings of llama.cpp to time beside it."""

from collections.abc import Iterator
from dataclasses import dataclass

from .llama_cpp import EXPERT_CACHE, ffn_in_ram
from .workloads import (
    DENSE_7B,
    DENSE_70B,
    FALCON_40B,
    HYBRID_27B,
    HYBRID_35B,
    KQUANT_7B,
    MOE_30B,
    OPT_66B,
    PLAIN_FALCON_40B,
    RELU_70B,
    Workload,
)


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    budget_gib: float | None = None
    lanes: str | None = None
    context: int | None = None
    depth: int = 0
    tokens: int = 128
    prompt_tokens: int = 512
    repeats: int = 1
    # Each way to give llama.cpp the same VRAM.
    peers: tuple[str, ...] = ()
    # Shows that a budget holds. The quick check would take many times as long as the row.
    sizing: bool = False
    exact: bool = False
    # Prepares the model and skips by its sketches. That breaks a grown model's output, so the check is an exact run.
    fetch: float | None = None
    ram_gib: int | None = None
    # Also times a sampled reply, which is how llama.cpp's cache of experts must be timed.
    samples: bool = False
    # Also times so many sequences side by side, each number on a line of its own.
    parallel: tuple[int, ...] = ()

    def flags(self) -> list[str]:
        budget = ["--vram-budget", f"{self.budget_gib}GiB"] if self.budget_gib else []
        budget += ["--ram-budget", f"{self.ram_gib}GiB"] if self.ram_gib else []
        return budget + (["--lanes", self.lanes] if self.lanes else []) + (["--exact"] if self.exact else [])

    def context_flags(self) -> list[str]:
        return ["-c", str(self.context)] if self.context else []


def sizing_rows(workload: Workload, tokens: int) -> list[Row]:
    name = f"sizing-{workload.name}"
    rows = [Row(f"{name}-{gib}", workload, gib, tokens=tokens, sizing=True) for gib in (8, 12, 16, 24)]
    return [*rows, Row(f"{name}-24-long", workload, 24, context=24576, tokens=tokens, sizing=True)]


def sparse_and_exact_rows(workload: Workload, context: int | None = None) -> Iterator[Row]:
    for gib in (16, 22):
        yield Row(f"{workload.name}-{gib}", workload, gib, context=context, tokens=64)
        yield Row(f"{workload.name}-{gib}-exact", workload, gib, context=context, tokens=16, exact=True)


ALL_LAYERS = ("-ngl 99",)
# The first decodes quickest. The second keeps 43 layers' feed-forward weights in RAM, and is quickest on prompts.
IN_22_GIB = ("-ngl 46", f"-ngl 99 -lm none {ffn_in_ram(43)}")
CACHED_EXPERTS = f"-ngl 99 -lm none -cmoe {EXPERT_CACHE} 5700"
IN_8000_MIB = ("-ngl 99 -lm none -ncmoe 30", CACHED_EXPERTS, f"{CACHED_EXPERTS} --moe-cache-cpu-share 0.5")
# llama.cpp reads a long prompt quickest in one pass, which takes VRAM from the weights.
ONE_PASS = "-ub 2048"
HYBRID_IN_VRAM = (f"-ngl 99 {ONE_PASS}",)
HYBRID_IN_11_GIB = ("-ngl 40 -lm none", f"-ngl 34 -lm none {ONE_PASS}")
HYBRID_IN_7_GIB = (f"-ngl 99 -lm none -ncmoe 34 {ONE_PASS}", f"-ngl 99 -lm none -cmoe {EXPERT_CACHE} 4400")
ROWS = [
    Row("dense-7b", DENSE_7B, repeats=5, peers=ALL_LAYERS, parallel=(4, 32)),
    Row("dense-7b-32k", DENSE_7B, context=32768, depth=32256, tokens=64),
    Row("kquant-7b", KQUANT_7B, repeats=5, peers=ALL_LAYERS),
    Row("kquant-7b-deep", KQUANT_7B, depth=3500, repeats=3, peers=ALL_LAYERS),
    Row("relu-70b-22", RELU_70B, 22, repeats=2, parallel=(4,)),
    *(Row(f"relu-70b-22-{lane}", RELU_70B, 22, lane, tokens=64) for lane in ("staged", "direct", "cpu")),
    *sizing_rows(RELU_70B, tokens=32),
    Row("dense-70b", DENSE_70B, tokens=64, peers=ALL_LAYERS),
    Row("dense-70b-22", DENSE_70B, 22, tokens=16, peers=IN_22_GIB, parallel=(8, 4)),
    Row("dense-70b-22-prepared", DENSE_70B, 22, tokens=32, repeats=2, fetch=0.6),
    *(Row(f"dense-70b-22-{it}", DENSE_70B, 22, it, tokens=4, sizing=True) for it in ("staged", "direct", "cpu")),
    *sizing_rows(DENSE_70B, tokens=4),
    *sparse_and_exact_rows(FALCON_40B),
    Row("plain-falcon-40b-16", PLAIN_FALCON_40B, 16, tokens=16, peers=("-ngl 42",)),
    Row("plain-falcon-40b-22", PLAIN_FALCON_40B, 22, tokens=16, peers=("-ngl 58",)),
    # OPT's cache takes 2.25 MiB a token.
    *sparse_and_exact_rows(OPT_66B, context=1024),
    Row("moe-30b", MOE_30B, repeats=3, peers=ALL_LAYERS),
    Row("moe-30b-8", MOE_30B, 8000 / 1024, tokens=512, peers=IN_8000_MIB, samples=True, parallel=(8,)),
    Row("moe-30b-disk", MOE_30B, 4, ram_gib=4),
    Row("hybrid-27b", HYBRID_27B, prompt_tokens=2048, repeats=2, peers=HYBRID_IN_VRAM),
    Row("hybrid-27b-11", HYBRID_27B, 11, tokens=32, prompt_tokens=2048, repeats=2, peers=HYBRID_IN_11_GIB),
    Row("hybrid-35b", HYBRID_35B, prompt_tokens=2048, repeats=3, peers=HYBRID_IN_VRAM),
    Row("hybrid-35b-7", HYBRID_35B, 7, tokens=512, prompt_tokens=2048, peers=HYBRID_IN_7_GIB, samples=True),
]
