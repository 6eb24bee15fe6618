"""The headline rows: each workload, its budget, and the settings of llama.cpp that are tried on it."""

from dataclasses import dataclass
from enum import StrEnum

from harness.llama_cpp import EXPERT_CACHE, ffn_in_ram
from harness.workloads import DENSE_7B, DENSE_70B, DRAFT_1B, HYBRID_27B, HYBRID_35B, MOE_30B, RELU_70B, Workload


class Test(StrEnum):
    CHECK = "check"
    DECODE = "decode"
    PROMPT = "prompt"
    # Greedy replies with no guesses.
    REPLY = "reply"
    # Replies with guesses: greedy, at a temperature of 0.8, and from a drafter that is always wrong.
    GREEDY = "greedy"
    SAMPLED = "sampled"
    WRONG = "wrong"


TEMPERATURES = {Test.REPLY: "0", Test.GREEDY: "0", Test.SAMPLED: "0.8", Test.WRONG: "0"}


@dataclass(frozen=True)
class Peer:
    """A setting of llama.cpp. With both DECODE and PROMPT, one process times the two."""

    tests: tuple[Test, ...]
    setting: str
    # Seldom the best, so it is tried last.
    is_extra: bool = False
    # A shorter reply for `--quick`, where the setting is slow.
    quick_tokens: int | None = None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    workload: Workload
    budget_mib: int | None
    # To decode: in full, and with `--quick`.
    tokens: tuple[int, int]
    prompt_tokens: int = 0
    # Of `bench`: in full, and with `--quick`.
    repeats: tuple[int, int] = (3, 1)
    # Whether experts are cached in VRAM, which makes the speed depend on the text.
    caches_experts: bool = False
    guesses: tuple[Test, ...] = ()
    # None where the model's own MTP head guesses.
    drafter: Workload | None = None
    quick_reply_tokens: int = 256
    peers: tuple[Peer, ...] = ()
    # The row whose figures of llama.cpp stand for this one's.
    peers_from: str | None = None

    def flags(self) -> list[str]:
        return ["--vram-budget", f"{self.budget_mib}MiB"] if self.budget_mib else []

    def starts_without_guesses(self, starts: list[str]) -> list[str]:
        """With no guess accepted, only a cache of experts makes one reply differ from another in speed."""
        return starts if self.caches_experts else starts[:1]

    def where(self) -> str:
        if not self.budget_mib:
            return "in VRAM"
        return f"in {self.budget_mib:,} MiB" if self.budget_mib % 1024 else f"in {self.budget_mib // 1024} GiB"

    def label(self) -> str:
        return f"{self.title}, {self.where()}"


DECODE, PROMPT, BOTH = (Test.DECODE,), (Test.PROMPT,), (Test.DECODE, Test.PROMPT)
GREEDY, SAMPLED = (Test.GREEDY,), (Test.SAMPLED,)
# `-lm none` pins the weights that stay in RAM, which makes their uploads several times as fast.
PINNED = "-ngl 99 -lm none"
GUESSES = "--spec-draft-n-max"
# llama.cpp uploads cold weights for a batch of 32 rows, and leaves a smaller one to the CPU. These lower that size.
UPLOADS_ALWAYS, UPLOADS_TO_VERIFY = "GGML_OP_OFFLOAD_MIN_BATCH=1", "GGML_OP_OFFLOAD_MIN_BATCH=2"
CONCURRENT = "GGML_CUDA_GRAPH_OPT=1"

IN_VRAM = (Peer(BOTH, f"{CONCURRENT} -ngl 99"),)
DENSE_70B_IN_VRAM = (
    *IN_VRAM,
    Peer(GREEDY, f"-ngl 99 {GUESSES} 4"),
    Peer(GREEDY, f"-ngl 99 {GUESSES} 7", is_extra=True),
)
DENSE_70B_IN_22_GIB = (
    Peer(DECODE, "-ngl 48"),
    Peer(DECODE, f"{UPLOADS_ALWAYS} {PINNED} {ffn_in_ram(41)}"),
    # A long prompt is quickest in one pass, which takes VRAM from the weights.
    Peer(PROMPT, f"{PINNED} {ffn_in_ram(56)} -b 4096 -ub 4096"),
    Peer(PROMPT, f"{PINNED} {ffn_in_ram(50)} -b 4096 -ub 4096", is_extra=True),
    Peer(GREEDY, f"{UPLOADS_TO_VERIFY} {PINNED} -ncffn 47 {GUESSES} 15"),
    Peer(GREEDY, f"{UPLOADS_TO_VERIFY} {PINNED} -ncffn 46 {GUESSES} 7"),
    Peer(SAMPLED, f"{UPLOADS_TO_VERIFY} {PINNED} -ncffn 47 {GUESSES} 7", quick_tokens=48),
)
MOE_30B_IN_8000_MIB = (
    Peer(DECODE, f"{PINNED} -cmoe {EXPERT_CACHE} 5800"),
    Peer(DECODE, f"{PINNED} -cmoe {EXPERT_CACHE} 5800 --moe-cache-cpu-share 0.5", is_extra=True),
    Peer(PROMPT, f"{PINNED} -ncmoe 40 -b 4096 -ub 2048,4096"),
    Peer(PROMPT, f"{PINNED} -ncmoe 48 -b 8192 -ub 4096,8192", is_extra=True),
)
HYBRID_27B_IN_11_GIB = (
    Peer(DECODE, "-ngl 43 -lm none"),
    Peer(DECODE, f"{UPLOADS_ALWAYS} {PINNED} {ffn_in_ram(33)}"),
    Peer(GREEDY, f"{UPLOADS_TO_VERIFY} {PINNED} -ncffn 41 {GUESSES} 3", quick_tokens=128),
    Peer(GREEDY, f"{UPLOADS_TO_VERIFY} {PINNED} -ncffn 45 {GUESSES} 6", quick_tokens=128),
)
HYBRID_35B_IN_7_GIB = (
    Peer(DECODE, f"{PINNED} -cmoe {EXPERT_CACHE} 4400"),
    Peer(GREEDY, f"{PINNED} -cmoe {EXPERT_CACHE} 3900 {GUESSES} 3"),
    Peer(GREEDY, f"{PINNED} -cmoe {EXPERT_CACHE} 4000 {GUESSES} 2", is_extra=True),
)

DENSE_70B_TITLE, MOE_30B_TITLE = "70B-shaped, dense", "30B-A3B-shaped mixture"
ROWS = [
    Row("relu-70b-22", "70B-shaped, ReLU", RELU_70B, 22 << 10, (128, 64), peers_from="dense-70b-22"),
    Row(
        "dense-70b-22",
        DENSE_70B_TITLE,
        DENSE_70B,
        22 << 10,
        tokens=(32, 16),
        prompt_tokens=4096,
        guesses=(Test.GREEDY, Test.SAMPLED, Test.WRONG),
        drafter=DRAFT_1B,
        quick_reply_tokens=96,
        peers=DENSE_70B_IN_22_GIB,
    ),
    Row(
        "moe-30b-8",
        MOE_30B_TITLE,
        MOE_30B,
        8000,
        tokens=(512, 512),
        prompt_tokens=8192,
        # A second repeat would find the same text's experts in the cache.
        repeats=(1, 1),
        caches_experts=True,
        peers=MOE_30B_IN_8000_MIB,
    ),
    Row(
        "hybrid-27b-11",
        "27B-shaped hybrid",
        HYBRID_27B,
        11 << 10,
        tokens=(64, 32),
        guesses=(Test.GREEDY, Test.WRONG),
        peers=HYBRID_27B_IN_11_GIB,
    ),
    Row(
        "hybrid-35b-7",
        "35B-A3B-shaped hybrid",
        HYBRID_35B,
        7 << 10,
        tokens=(512, 256),
        repeats=(1, 1),
        caches_experts=True,
        guesses=(Test.REPLY, Test.GREEDY, Test.WRONG),
        peers=HYBRID_35B_IN_7_GIB,
    ),
    Row(
        "dense-70b",
        DENSE_70B_TITLE,
        DENSE_70B,
        None,
        tokens=(128, 64),
        prompt_tokens=512,
        repeats=(3, 2),
        guesses=(Test.GREEDY, Test.WRONG),
        drafter=DRAFT_1B,
        peers=DENSE_70B_IN_VRAM,
    ),
    Row("moe-30b", MOE_30B_TITLE, MOE_30B, None, (128, 128), 512, (5, 3), peers=IN_VRAM),
    Row("dense-7b", "7B-shaped, dense", DENSE_7B, None, (128, 128), 512, (5, 3), peers=IN_VRAM),
]
BY_NAME = {row.name: row for row in ROWS}
# The flags that make an offloaded row more like a desktop's: fewer cores, and the bus alone.
DESKTOP_FLAGS = ("-t 6", "--lanes direct")
