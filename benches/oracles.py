#!/usr/bin/env python3
"""Check a built `emberline` against other people's code, on published models.

  tokens      the same ids as `tokenizers`, from tokenizer.json and from a GGUF
  greedy      with --quant none, the same 32 greedy tokens as `transformers` in float32
  perplexity  within 1% of `llama-perplexity`, on GGUFs that llama.cpp converts and quantises

A mixture of experts takes the last two again with several shares of its experts in VRAM, if it runs on a GPU, and again
with too little RAM, so that experts are read from disk. llama.cpp rounds activations to 8 bits, which on two chunks of
the default text moves Granite's perplexity by 2%. So give Granite the yardstick's GSM8K text, and --chunks 4.

Needs torch, transformers and tokenizers, llama.cpp's programs, and to make the GGUFs its convert_hf_to_gguf.py.
SmolLM3 takes 13 GB of RAM in transformers. GGUFs and reference values are kept in --folder, and a later run that finds
them runs Emberline alone. Prints a Markdown table, and exits with 1 on any mismatch.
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
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from harness.markdown import print_cells
from harness.workloads import DEFAULT_TEXT, ROOT
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

CHECKS = ("tokens", "greedy", "perplexity")
CONTEXT_FLAGS = ("-c", "512")
# The shares of a mixture's experts that stay in VRAM, and the shares of its weights' size that it gets as RAM.
HOT_RATIOS, RAM_SHARES = (0, 0.25, 0.5, 0.75), (0.3, 0.6)
# A model whose plan tells whether the user's flags lead to a GPU.
SMALL_MIXTURE = ROOT / "models/yardstick/moe.Q4_0.gguf"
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


class Model(NamedTuple):
    repository: str
    quants: tuple[str, ...]
    # A system message that keeps today's date out of the chat prompt, so that a reference value stays good.
    system: str | None = None
    has_experts: bool = False
    # False where llama.cpp's converter names a rule for splitting text that is not the one in tokenizer.json.
    gguf_splits_alike: bool = True


MODELS = {
    "smollm2-135m": Model("HuggingFaceTB/SmolLM2-135M-Instruct", ("Q8_0", "Q4_0", "Q4_K_M")),
    "smollm2-360m": Model("HuggingFaceTB/SmolLM2-360M-Instruct", ("Q8_0", "Q4_0", "Q4_K_M")),
    "smollm3": Model("HuggingFaceTB/SmolLM3-3B", ("Q4_K_M",), "You are a teacher. /system_override"),
    "granite": Model(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        ("Q4_K_M",),
        "You are a teacher.",
        has_experts=True,
        gguf_splits_alike=False,
    ),
}


class Placement(NamedTuple):
    """Where a model's experts lie. None leaves a choice to Emberline."""

    hot_ratio: float | None = None
    ram_share: float | None = None

    def describe(self, case: str) -> str:
        if self.ram_share is not None:
            return f"{case}, RAM for {self.ram_share:.0%}"
        return case if self.hot_ratio is None else f"{case}, {self.hot_ratio:.0%} in VRAM"


class Greedy(TypedDict):
    prompt_tokens: list[int]
    tokens: list[int]
    # The lead of each token's logit over the runner-up's: a tiny one would excuse a mismatch.
    margins: list[float]


class Outcome(NamedTuple):
    passed: bool
    detail: str


class PlacementError(Exception):
    """Emberline would not put the experts where a check needs them."""


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=True)


@cache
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
    """The checks of one model."""

    def __init__(self, model: Model, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        self.method = (*CONTEXT_FLAGS, "--chunks", str(options.chunks))
        self.name = model.repository.partition("/")[2]
        self.snapshot = Path(
            snapshot_download(model.repository, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
        )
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
        # Importing these takes longer than many checks.
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        if chat:
            messages = [{"role": "system", "content": self.model.system}] if self.model.system else []
            messages.append({"role": "user", "content": prompt})
            template = AutoTokenizer.from_pretrained(self.snapshot).apply_chat_template
            prompt = template(messages, tokenize=False, add_generation_prompt=True)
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

    def expected_greedy(self, prompt: str, chat: bool) -> Greedy:
        key: list[object] = ["transformers", self.snapshot.name, self.model.system, prompt, chat, GREEDY_TOKENS]
        return self.remembered(key, partial(self.transformers_greedy, prompt, chat))

    def plan(self, model: Path, *flags: object) -> dict[str, float]:
        plan: dict[str, float] = json.loads(self.emberline("plan", model, "--quant", "none", *CONTEXT_FLAGS, *flags))
        return plan

    def placing(self, model: Path, placement: Placement) -> list[object]:
        """The user's flags, and those that put a model's experts in this placement."""
        flags: list[object] = [*self.options.flags]
        if placement.hot_ratio is not None:
            flags += ["--hot-ratio", placement.hot_ratio]
        if placement.ram_share is not None:
            size = sum(file.stat().st_size for file in ([model] if model.is_file() else model.glob("*.safetensors")))
            flags += ["--ram-budget", f"{round(placement.ram_share * size / 2**20)}MiB"]
            if not self.plan(model, *flags)["disk_bytes"]:
                raise PlacementError("nothing would be read from disk")
        return flags

    def placements(self) -> list[Placement]:
        if not self.model.has_experts:
            return [Placement()]
        if not self.plan(SMALL_MIXTURE, *self.options.flags)["vram_bytes"]:
            return [Placement(), *(Placement(None, share) for share in RAM_SHARES)]
        cached = [Placement(ratio) for ratio in HOT_RATIOS]
        return [Placement(), *cached, *(Placement(HOT_RATIOS[1], share) for share in RAM_SHARES)]

    def greedy(self, prompt: str, chat: bool, placement: Placement) -> Outcome:
        expected = self.expected_greedy(prompt, chat)
        flags = ["--quant", "none", "--temp", 0, "-n", GREEDY_TOKENS, *CONTEXT_FLAGS]
        if not chat:
            flags.append("--raw")
        elif self.model.system:
            flags += ["--system", self.model.system]
        found = json.loads(
            self.emberline("run", self.snapshot, "-p", prompt, *flags, *self.placing(self.snapshot, placement))
        )
        if not (outcome := compare(found["prompt_tokens"], expected["prompt_tokens"])).passed:
            return Outcome(False, f"the prompt differs {outcome.detail}")
        return compare(found["tokens"], expected["tokens"], expected["margins"])

    def llama_perplexity(self, model: Path) -> float:
        program = self.options.llama / "llama-perplexity"
        result = run(program, "-m", model, "-f", self.options.text, *self.method, "-b", 512, "--device", "none")
        match = re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)
        assert match, f"llama-perplexity gave no estimate: {result.stderr[-500:]}"
        return float(match[1])

    def expected_perplexity(self, quant: str) -> float:
        model = self.gguf(quant)
        key: list[object] = ["llama-perplexity", digest(model), digest(self.options.text), self.method]
        return self.remembered(key, partial(self.llama_perplexity, model))

    def perplexity(self, quant: str, placement: Placement) -> Outcome:
        model, text, expected = self.gguf(quant), self.options.text, self.expected_perplexity(quant)
        output = self.emberline("eval", "perplexity", model, "-f", text, *self.method, *self.placing(model, placement))
        found = json.loads(output)["perplexity"]
        error = found / expected - 1
        return Outcome(abs(error) <= TOLERANCE, f"{found:.4f} against {expected:.4f} ({error:+.2%})")

    def checks(self) -> Iterator[tuple[str, str, Callable[[], Outcome]]]:
        yield "tokens", "tokenizer.json", partial(self.tokens, lambda: self.snapshot)
        if self.model.gguf_splits_alike:
            yield "tokens", "GGUF", partial(self.tokens, partial(self.gguf, self.model.quants[0]))
        for placement in self.placements():
            for prompt, chat in PROMPTS:
                case = placement.describe("chat" if chat else "raw")
                yield "greedy", case, partial(self.greedy, prompt, chat, placement)
            for quant in self.model.quants:
                yield "perplexity", placement.describe(quant), partial(self.perplexity, quant, placement)

    def keep_references(self) -> None:
        for quant in self.model.quants:
            print(self.name, quant, self.expected_perplexity(quant), flush=True)
        for prompt, chat in PROMPTS:
            print(self.name, repr(self.tokenizer.decode(self.expected_greedy(prompt, chat)["tokens"])), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", type=shlex.split, default=[], help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama", type=Path, required=True, metavar="FOLDER", help="holds llama-perplexity and llama-quantize")
    add("--converter", type=Path, metavar="SCRIPT", help="convert_hf_to_gguf.py, if it is not in that folder")
    add("--folder", type=Path, default=ROOT / "target/oracles", help="default: target/oracles")
    add("--text", type=Path, default=DEFAULT_TEXT, metavar="FILE", help="512 tokens a chunk, and 1,024 at least")
    add("--chunks", type=int, default=2, help="of the text, for a perplexity (default: %(default)s)")
    add("--models", nargs="+", choices=MODELS, default=["smollm2-135m", "smollm2-360m"], help="default: SmolLM2's two")
    add("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    add("--references-only", action="store_true", help="make the GGUFs and reference values, and run no Emberline")
    return parser.parse_args()


def check_all(checker: Checker, checks: Sequence[str]) -> bool:
    """Prints a row for each case, and returns whether all passed."""
    passed = True
    for check, case, perform in checker.checks():
        if check not in checks:
            continue
        try:
            outcome = perform()
        except subprocess.CalledProcessError as error:
            print(error.stderr[-2000:], file=sys.stderr)
            outcome = Outcome(False, f"{Path(error.cmd[0]).name} exited with {error.returncode}")
        except (OSError, PlacementError) as error:
            outcome = Outcome(False, str(error))
        print_cells([checker.name, check, case, "passed" if outcome.passed else "**failed**", outcome.detail])
        passed &= outcome.passed
    return passed


def main() -> int:
    options = parse_options()
    checkers = [Checker(MODELS[name], options) for name in options.models]
    if options.references_only:
        for checker in checkers:
            checker.keep_references()
        return 0
    print_cells(["Model", "Check", "Case", "Result", "Detail"])
    print_cells(["---"] * 5)
    passed = [check_all(checker, options.checks) for checker in checkers]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
