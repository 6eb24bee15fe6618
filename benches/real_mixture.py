#!/usr/bin/env python3
"""Check a mixture of experts with published weights against transformers.

usage: real_mixture.py EMBERLINE FOLDER TEXT        (needs torch and transformers, and 8 GB of RAM)

The published Mixtrals are too large for that. Granite 3.1 1B-A400M is the same network but for four constant factors,
so this folds them into its weights and saves it in FOLDER as a Mixtral. Exits with 1 if a perplexity is off by 0.1%.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT = 512
RUNS: list[list[str]] = [[], ["--ram-budget", "1GiB"]]


def rewrite(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    # The residual stream runs at a fraction of its size, so that the embedding can stay the output head.
    stream = config.pop("embedding_multiplier")
    added = config.pop("residual_multiplier") / stream
    query = config.pop("attention_multiplier") * (config["hidden_size"] / config["num_attention_heads"]) ** 0.5
    factors = {"o_proj": added, "output_linear": added, "q_proj": query, "norm": 1 / config.pop("logits_scaling")}
    tensors: dict[str, torch.Tensor] = {}
    for name, stored in load_file(source / "model.safetensors").items():
        path, role, _ = name.rsplit(".", 2)
        values = stored * factors.get(role, 1)
        if role.endswith("_linear"):
            for expert, own in enumerate(values):
                parts = zip(("w1", "w3"), own.chunk(2), strict=True) if role == "input_linear" else [("w2", own)]
                tensors |= {f"{path}.experts.{expert}.{part}.weight": rows.clone() for part, rows in parts}
        else:
            tensors[name.replace("router.layer", "gate")] = values
    config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    config["rms_norm_eps"] /= stream**2
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def expected_perplexity(folder: Path, text: str) -> float:
    ids = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:CONTEXT])
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids[None]).logits[0]
    return float(torch.nn.functional.cross_entropy(logits[CONTEXT // 2 : -1], ids[CONTEXT // 2 + 1 :]).exp())


def main(emberline: str, folder: Path, text: Path) -> bool:
    torch.set_grad_enabled(False)
    if not folder.exists():
        rewrite(Path(snapshot_download(SOURCE, allow_patterns=["*.json", "*.safetensors"])), folder)
    expected, passed = expected_perplexity(folder, text.read_text(encoding="utf-8")), True
    for flags in RUNS:
        method = ["-f", str(text), "-c", str(CONTEXT), "--chunks", "1", "--quant", "none", "--json", *flags]
        output = subprocess.check_output([emberline, "eval", "perplexity", str(folder), *method])
        found = json.loads(output)["perplexity"]
        print(f"{found:.4f} against {expected:.4f}", *flags)
        passed &= abs(found / expected - 1) < 0.001
    return passed


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sys.exit(not main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
