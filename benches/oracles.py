#!/usr/bin/env python3
"""Check a built `emberline` against other people's code, on SmolLM2-135M-Instruct and -360M-Instruct.

  tokens      the same ids as `tokenizers`, from tokenizer.json and from a GGUF
  greedy      with --quant none, the same 32 greedy tokens as `transformers` in float32
  perplexity  within 1% of `llama-perplexity`, on GGUFs that llama.cpp converts and quantises

Needs torch, transformers and tokenizers, llama.cpp's programs, and to make the GGUFs its convert_hf_to_gguf.py.
GGUFs and reference values are kept in --folder. Prints a Markdown table, and exits with 1 on any mismatch.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from yardstick import DEFAULT_TEXT, ROOT, print_cells

SIZES = ("135M", "360M")
CHECKS = ("tokens", "greedy", "perplexity")
QUANTS = ("Q8_0", "Q4_0", "Q4_K_M")
PERPLEXITY_FLAGS = ("-c", "512", "--chunks", "2")
TOLERANCE = 0.01
GREEDY_TOKENS = 32
# Each with whether it goes through the chat template. No reply ends within GREEDY_TOKENS.
PROMPTS = (("Why is the sky blue?", True), ("In 1969, after 12 years of work, the engineers", False))
AWKWARD_TEXTS = (
    "Hello, world!",
    "  two spaces,\ttab,\r\nand three newlines\n\n\nend ",
    "3.14159 and 1234567 and 1,000,000th",
    "I'm sure they'VE said it's 'quoted'",
    "naïve café, Привет, 你好世界, こんにちは, مرحبا",
    "e\u0301 \u00a0 \u200d 🦀 👩‍👩‍👧 ½ ²",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|> <|im_",
    "def f(x):\n        return x**2  # square",
)

T = TypeVar("T")


class Greedy(TypedDict):
    prompt_tokens: list[int]
    tokens: list[int]
    # The lead of each token's logit over the runner-up's: a tiny one would excuse a mismatch.
    margins: list[float]


class Outcome(NamedTuple):
    passed: bool
    detail: str


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=True)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compare(found: Sequence[int], expected: Sequence[int], margins: Sequence[float] = ()) -> Outcome:
    if found == expected:
        return Outcome(True, f"the same {len(expected)} ids")
    at = next(i for i in range(len(expected) + 1) if found[i : i + 1] != expected[i : i + 1])
    margin = f", which led by {margins[at]:.4f}" if at < len(margins) else ""
    return Outcome(False, f"from position {at}: {found[at : at + 4]}, not {expected[at : at + 4]}{margin}")


class Checker:
    """The checks of one size of SmolLM2."""

    def __init__(self, size: str, options: argparse.Namespace) -> None:
        self.name = f"SmolLM2-{size}-Instruct"
        self.options = options
        files = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
        self.snapshot = Path(snapshot_download(f"HuggingFaceTB/{self.name}", allow_patterns=files))
        # Not through transformers, which drops this tokenizer's splitting of digits.
        self.tokenizer = Tokenizer.from_file(str(self.snapshot / "tokenizer.json"))

    def remembered(self, key: list[object], compute: Callable[[], T]) -> T:
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
        path = Path(self.options.folder, "references", f"{name}.json")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"key": key, "value": compute()}))
        value: T = json.loads(path.read_text())["value"]
        return value

    def gguf(self, quant: str) -> Path:
        path = Path(self.options.folder, f"{self.name}.{quant}.gguf")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".partial")
            if quant == "F16":
                converter = self.options.converter or self.options.llama / "convert_hf_to_gguf.py"
                run(sys.executable, converter, self.snapshot, "--outtype", "f16", "--outfile", unfinished)
            else:
                run(self.options.llama / "llama-quantize", self.gguf("F16"), unfinished, quant)
            unfinished.rename(path)
        return path

    def emberline(self, *arguments: object) -> str:
        return run(self.options.emberline, *arguments, "--json").stdout

    def tokens(self, model: Callable[[], Path]) -> Outcome:
        texts, count = [*AWKWARD_TEXTS, self.options.text.read_bytes().decode().rstrip("\n")], 0
        with tempfile.TemporaryDirectory() as folder:
            for text in texts:
                file = Path(folder, "text.txt")
                file.write_bytes(text.encode())
                found = json.loads(self.emberline("tokenize", model(), "-f", file))["tokens"]
                outcome = compare(found, self.tokenizer.encode(text).ids)
                if not outcome.passed:
                    return Outcome(False, f"{text[:30]!r} {outcome.detail}")
                count += len(found)
        return Outcome(True, f"the same {count} ids in {len(texts)} texts")

    def transformers_greedy(self, prompt: str, chat: bool) -> Greedy:
        if chat:
            template = AutoTokenizer.from_pretrained(self.snapshot).apply_chat_template
            prompt = template([{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True)
        result = Greedy(prompt_tokens=self.tokenizer.encode(prompt).ids, tokens=[], margins=[])
        model = AutoModelForCausalLM.from_pretrained(self.snapshot, dtype=torch.float32)
        ids, past = result["prompt_tokens"], None
        with torch.no_grad():
            for _ in range(GREEDY_TOKENS):
                output = model(torch.tensor([ids]), past_key_values=past, use_cache=True)
                logits, best = output.logits[0, -1].topk(2)
                ids, past = [int(best[0])], output.past_key_values
                result["tokens"] += ids
                result["margins"].append(float(logits[0] - logits[1]))
        assert model.config.eos_token_id not in result["tokens"], f"the reply to {prompt!r} is too short"
        return result

    def greedy(self, prompt: str, chat: bool) -> Outcome:
        key = ["transformers", self.snapshot.name, prompt, chat, GREEDY_TOKENS]
        expected = self.remembered(key, partial(self.transformers_greedy, prompt, chat))
        flags = ["--quant", "none", "--temp", 0, "-n", GREEDY_TOKENS, *([] if chat else ["--raw"])]
        found = json.loads(self.emberline("run", self.snapshot, "-p", prompt, *flags, *self.options.flags))
        if not (outcome := compare(found["prompt_tokens"], expected["prompt_tokens"])).passed:
            return Outcome(False, f"the prompt differs {outcome.detail}")
        return compare(found["tokens"], expected["tokens"], expected["margins"])

    def llama_perplexity(self, model: Path) -> float:
        program = self.options.llama / "llama-perplexity"
        result = run(program, "-m", model, "-f", self.options.text, *PERPLEXITY_FLAGS, "-b", 512, "--device", "none")
        match = re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)
        assert match, f"llama-perplexity gave no estimate: {result.stderr[-500:]}"
        return float(match[1])

    def perplexity(self, quant: str) -> Outcome:
        model, text = self.gguf(quant), self.options.text
        key: list[object] = ["llama-perplexity", digest(model), digest(text), PERPLEXITY_FLAGS]
        expected = self.remembered(key, partial(self.llama_perplexity, model))
        output = self.emberline("eval", "perplexity", model, "-f", text, *PERPLEXITY_FLAGS, *self.options.flags)
        found = json.loads(output)["perplexity"]
        error = found / expected - 1
        return Outcome(abs(error) <= TOLERANCE, f"{found:.4f} against {expected:.4f} ({error:+.2%})")

    def checks(self) -> Iterator[tuple[str, str, Callable[[], Outcome]]]:
        yield "tokens", "tokenizer.json", partial(self.tokens, lambda: self.snapshot)
        yield "tokens", "GGUF", partial(self.tokens, partial(self.gguf, QUANTS[0]))
        for prompt, chat in PROMPTS:
            yield "greedy", "chat" if chat else "raw", partial(self.greedy, prompt, chat)
        for quant in QUANTS:
            yield "perplexity", quant, partial(self.perplexity, quant)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", type=shlex.split, default=[], help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama", type=Path, required=True, metavar="FOLDER", help="holds llama-perplexity and llama-quantize")
    add("--converter", type=Path, metavar="SCRIPT", help="convert_hf_to_gguf.py, if it is not in that folder")
    add("--folder", type=Path, default=ROOT / "target/oracles", help="default: target/oracles")
    add("--text", type=Path, default=DEFAULT_TEXT, metavar="FILE", help="at least 1,024 tokens")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    return parser.parse_args()


def main() -> int:
    options, failed = parse_options(), False
    print_cells(["Model", "Check", "Case", "Result", "Detail"])
    print_cells(["---"] * 5)
    for size in options.sizes:
        checker = Checker(size, options)
        for check, case, perform in checker.checks():
            if check not in options.checks:
                continue
            try:
                outcome = perform()
            except subprocess.CalledProcessError as error:
                print(error.stderr[-2000:], file=sys.stderr)
                outcome = Outcome(False, f"{Path(error.cmd[0]).name} exited with {error.returncode}")
            except OSError as error:
                outcome = Outcome(False, str(error))
            print_cells([checker.name, check, case, "passed" if outcome.passed else "**failed**", outcome.detail])
            failed |= not outcome.passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
