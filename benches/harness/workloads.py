"""The yardstick's workloads: each small model, the shape that it grows to, and its known perplexity."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "models/yardstick"
DEFAULT_TEXT = ROOT / "src/tools/bench.txt"


@dataclass(frozen=True)
class Workload:
    name: str
    small_model: str
    shape: str
    # Of the grown file.
    gigabytes: float
    # The small model's quick check on the GSM8K text, by llama.cpp, PowerInfer or transformers.
    perplexity: float | None
    # The same with no predictor, for rows that are exact.
    exact_perplexity: float | None = None
    trial_shape: str = "small"
    # By llama.cpp, where the tokens that pad the vocabulary take enough probability to matter.
    padded_perplexity: float | None = None
    # A shape with that padding and few layers. The padding's share differs from one passage to the next.
    padded_shape: str | None = None


DENSE_7B = Workload("dense-7b", "dense.Q4_0.gguf", "llama2-7b", 3.8, 7.022)
KQUANT_7B = Workload("kquant-7b", "dense.Q4_K_M.gguf", "mistral-7b", 4.4, 6.551)
DENSE_70B = Workload("dense-70b", "dense.Q4_0.gguf", "llama2-70b", 38.8, 7.022)
RELU_70B = Workload("relu-70b", "relu.Q4_0.powerinfer.gguf", "llama2-70b", 41.4, 4.149)
FALCON_40B = Workload(
    "falcon-40b", "falcon/falcon.Q4_0.powerinfer.gguf", "falcon-40b", 26.6, 52.35, 54.09, "small-falcon"
)
PLAIN_FALCON_40B = Workload(
    "plain-falcon-40b", "falcon/falcon.Q4_0.gguf", "falcon-40b", 23.8, 54.19, None, "small-falcon"
)
OPT_66B = Workload("opt-66b", "opt/opt.Q4_0.powerinfer.gguf", "opt-66b", 40.8, 68.87, 69.43, "small-opt")
MOE_30B = Workload(
    "moe-30b", "moe.Q4_0.gguf", "qwen3-30b-a3b", 17.2, 9.248, None, "small-moe", 9.693, "qwen3-30b-a3b-4-layers"
)
HYBRID_27B = Workload("hybrid-27b", "hybrid.Q4_K_M.gguf", "qwen35-27b", 17.1, 14.93, None, "small-hybrid")
HYBRID_35B = Workload("hybrid-35b", "hybrid-moe.Q4_K_M.gguf", "qwen35-35b-a3b", 21.8, 15.57, None, "small-hybrid-moe")
DRAFT_1B = Workload("draft-1b", "draft.Q4_0.gguf", "draft-1b", 0.6, None)
