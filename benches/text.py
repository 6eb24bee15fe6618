#!/usr/bin/env python3
"""Check a built `emberline`'s tokenizers and chat templates against other people's code, on the files in DATA.

  cases      vocab/NAME.gguf (or .gguf.xz) gives the ids in NAME.out for the texts in NAME.inp: llama.cpp's own tests
  random     the same files give the ids of `llama-tokenize` for seeded Unicode text; needs --llama
  folders    tokenizers/NAME/tokenizer.json gives the ids of `tokenizers` for that text
  templates  templates/NAME.jinja renders each of a set of conversations as `transformers` does, or both refuse it;
             one that `transformers` refuses, or whose system message it drops, may be folded first
  scaling    with each vocabulary, 10 MB of text takes at most 15 times the CPU time of 1 MB; runs only when named

Needs transformers and tokenizers. Prints a Markdown table, and exits with 1 on any mismatch.
"""

import argparse
import json
import lzma
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.markdown import print_cells
from harness.workloads import ROOT
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

CHECKS = ("cases", "random", "folders", "templates")
MAX_RATIO = 15
REPEATS = 5
CASE_SEPARATOR = "\n__ggml_vocab_test__\n"
# The text of an empty reply, which some templates refuse. It is taken out of the prompt.
FILLER = "31415926535897932384"
# Any model will do for a template from a file, but it names the special tokens.
MODEL = ROOT / "models/yardstick/dense.Q4_0.gguf"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

FRAGMENTS = (
    *(" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n", "'s", "'T", "'ll", "'RE", "...", "://", "/"),
    *("the", "Hello", "camelCase", "HTTPServer", "naïve", "Привет", "你好", "7", "42", "2024", "1234567", "3.14"),
)
# Latin with its marks, Greek and Cyrillic, Arabic, Devanagari, Thai, spaces and signs, CJK, Hangul, wide forms, emoji.
BLOCKS = (
    *((0x21, 0x7E), (0x21, 0x7E), (0xA0, 0x17F), (0x300, 0x36F), (0x3A3, 0x4FF), (0x621, 0x669), (0x900, 0x97F)),
    *((0xE01, 0xE3A), (0x2000, 0x205F), (0x2150, 0x2189), (0x3000, 0x303F), (0x3041, 0x3096), (0x4E00, 0x4FFF)),
    *((0xAC00, 0xACFF), (0xFF01, 0xFF5E), (0x1F600, 0x1F64F)),
)

Chat = dict[str, Any]


def say(role: str, content: object, **more: object) -> Chat:
    return {"role": role, "content": content, **more}


def tool(name: str, description: str, **properties: object) -> Chat:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(number: int, name: str, arguments: object) -> Chat:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number: int, content: object) -> Chat:
    return say("tool", content, tool_call_id=f"call{number:05}", name="weather")


def conversations() -> dict[str, Chat]:
    system, question = say("system", "Be brief."), say("user", "Is it warm in Zürich?")
    tools = [
        tool("weather", "Today's <sky> & more", city={"type": "string", "description": 'As in "Zürich"'}),
        tool(
            "plot",
            "Draws points",
            points={"type": "array", "items": {"type": "number"}, "description": "Values"},
            unit={"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Unit"},
            step={"type": ["number", "null"], "minimum": 1e-7, "default": None, "description": "Gap"},
            rows={"type": "array", "description": "Anything"},
            style={"type": "object", "properties": {"bold": {"type": "boolean"}}, "description": "Looks"},
        ),
    ]
    arguments = {"points": [1, 2.5, 1e-7], "unit": "°C\u00a0'\n", "step": 1e21, "style": {"bold": True, "x": None}}
    first, second = call(1, "weather", {"city": "Zürich"}), call(2, "plot", arguments)
    asks = say("assistant", "", tool_calls=[first])
    answers = [result(1, "21 °C"), say("assistant", "Yes."), say("user", "Thanks")]
    thinks = say("assistant", "<think>\nHmm.\n</think>\n\nYes.")
    reasons = say("assistant", "Yes.", reasoning_content="Hmm.", thinking="Hmm.")
    parts = [{"type": "text", "text": "Look: "}, {"type": "image"}, {"type": "text", "text": "what is it?"}]
    as_text = call(1, "weather", '{"city": "Zürich"}')
    thinking = {"enable_thinking": True, "thinking": True}
    point = {"type": "object", "properties": {"x": {"type": "integer"}, "items": {"type": "string"}}, "required": ["x"]}
    nested = tool(
        "draw",
        "Draws shapes",
        path={"type": "array", "items": point, "description": "Corners"},
        fill={"anyOf": [{"$ref": "#/$defs/colour"}, {"type": "null"}], "description": "Inside"},
        kind={"oneOf": [{"type": "string", "enum": ["a", "b"]}, point], "nullable": True, "description": "Sort"},
    )
    return {
        "one turn": {"messages": [question]},
        "turns": {"messages": [system, question, say("assistant", " Yes. \n"), say("user", "\x1f é🦀 {{ <&'\"\r\n")]},
        "finished": {"messages": [question, reasons], "add_generation_prompt": False},
        "reasoning": {"messages": [system, question, thinks, question, reasons, question]},
        "variables": {
            "messages": [question],
            "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high", "date_string": "1 May"},
        },
        "out of turn": {"messages": [question, question, system, say("assistant", "")]},
        "two questions": {"messages": [system, question, say("user", "Well?")]},
        "two answers": {"messages": [question, say("assistant", "Yes."), say("assistant", "No."), question]},
        "late system": {"messages": [system, question, say("assistant", "Yes."), say("system", "Be kind."), question]},
        "only a system": {"messages": [system]},
        "thinking on": {"messages": [system, question, reasons, question], "chat_template_kwargs": thinking},
        "a reasoned call": {
            "messages": [system, question, reasons | {"content": "", "tool_calls": [second]}, result(2, "Done")],
            "tools": tools,
            "chat_template_kwargs": thinking,
        },
        "rounds of calls": {
            "messages": [
                question,
                reasons | {"content": "", "tool_calls": [first]},
                result(1, "21 °C"),
                say("assistant", "Now a plot.", tool_calls=[second]),
                result(2, '{"done": true}'),
            ],
            "tools": tools,
            "chat_template_kwargs": thinking,
        },
        "a call in an earlier turn": {
            "messages": [system, question, reasons | {"content": "", "tool_calls": [first]}, *answers],
            "tools": tools,
            "chat_template_kwargs": {"reasoning_effort": "low", "reasoning_strength": "low", "clear_thinking": False},
        },
        "a developer": {"messages": [say("developer", "Be brief."), question], "tools": tools[:1]},
        "a schema with references": {"messages": [question], "tools": [nested]},
        "parts": {
            "messages": [
                say("system", [{"type": "text", "text": "Be brief. "}]),
                say("user", parts),
                say("assistant", parts[:1]),
                question,
            ]
        },
        "no tools": {"messages": [question], "tools": []},
        "tools": {"messages": [system, question], "tools": tools},
        "a call": {"messages": [question, asks, *answers], "tools": tools},
        "two calls": {
            "messages": [
                question,
                say("assistant", "Wait.", tool_calls=[first, second]),
                result(1, "a"),
                result(2, "b"),
            ],
            "tools": tools,
        },
        "typed values": {
            "messages": [question, {"role": "assistant", "tool_calls": [second]}, result(2, arguments)],
            "tools": tools,
        },
        "as OpenAI sends it": {
            "messages": [question, say("assistant", None, tool_calls=[as_text]), answers[0]],
            "tools": tools,
        },
    }


class Outcome(NamedTuple):
    passed: bool
    detail: str


def random_text(fragments: int) -> str:
    generator = random.Random(0)

    def fragment() -> str:
        if generator.random() < 0.6:
            return generator.choice(FRAGMENTS)
        block = generator.choice(BLOCKS)
        return "".join(chr(generator.randint(*block)) for _ in range(generator.randint(1, 3)))

    return "".join(fragment() for _ in range(fragments))


def compare(found: Sequence[object], expected: Sequence[object], unit: str) -> Outcome:
    if found == expected:
        return Outcome(True, f"the same {len(expected)} {unit}")
    at = next(i for i in range(len(expected) + 1) if found[i : i + 1] != expected[i : i + 1])
    return Outcome(False, f"from position {at}: {found[at : at + 20]!r}, not {expected[at : at + 20]!r}")


def transformers_prompt(template: str, chat: Chat) -> str | None:
    """None if the template fails or writes nothing."""
    variables = {**SPECIAL_TOKENS, **chat.get("chat_template_kwargs", {})}
    variables["add_generation_prompt"] = chat.get("add_generation_prompt", True)
    try:
        prompts, _ = render_jinja_template([chat["messages"]], chat.get("tools"), chat_template=template, **variables)
    except Exception:
        return None
    return str(prompts[0]).replace(FILLER, "") or None


def folded(messages: list[Chat], moves_from: int, alternates: bool) -> list[Chat]:
    """System messages from index `moves_from` on join a user's turn, as docs/templates.md describes."""
    turns: list[Chat] = []
    for index, message in enumerate(messages):
        turn, parts = dict(message), message.get("content")
        if isinstance(parts, list) and all("text" in part for part in parts):
            turn |= {"content": "\n".join(part["text"] for part in parts)}
        is_moved = turn["role"] == "system" and index >= moves_from
        if is_moved:
            turn["role"] = "user"
        follows_moved = index > moves_from and messages[index - 1]["role"] == "system"
        leads_user = index + 1 < len(messages) and messages[index + 1]["role"] == "user"
        joins = alternates or follows_moved or (is_moved and not leads_user)
        if not (joins and turns and turns[-1]["role"] == turn["role"] != "tool"):
            turns.append(turn)
        elif isinstance(turn["content"], str):
            turns[-1]["content"] += "\n\n" + turn["content"]
        else:
            turns[-1]["content"] = [{"type": "text", "text": turns[-1]["content"]}, *(parts or [])]
    return turns


def answered(messages: list[Chat]) -> list[Chat]:
    """Each turn of the user's but the last gets a reply that is no call. FILLER stands for an empty one's text."""

    def is_reply(message: Chat) -> bool:
        return message["role"] == "assistant" and not message.get("tool_calls")

    if is_reply(messages[-1]) and not messages[-1].get("content"):
        messages = messages[:-1]
    turns: list[Chat] = []
    awaits_reply = False
    for message in messages:
        if message["role"] == "user":
            if awaits_reply:
                turns.append(say("assistant", FILLER))
            awaits_reply = True
        if is_reply(message):
            turns.append(message | {"content": message.get("content") or FILLER})
            awaits_reply = False
        else:
            turns.append(message)
    return turns


def expected_prompt(template: str, chat: Chat) -> str | None:
    """What transformers makes of the least folded conversation that keeps its system messages and its tools."""
    given, fallback = chat["messages"], None
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in given]
    first_turn = int(messages[0]["role"] == "system")
    folds = []
    for start in (len(messages), first_turn, 0):
        joined = folded(messages, start, alternates=True)
        folds += [folded(messages, start, alternates=False), joined, answered(joined)]
    orders = [message["content"] for message in folds[0] if message["role"] == "system"]
    for fold in (given, *folds):
        prompt = transformers_prompt(template, chat | {"messages": fold})
        if chat.get("tools") and prompt == transformers_prompt(template, chat | {"messages": fold, "tools": None}):
            continue
        if prompt and all(order.strip() in prompt for order in orders):
            return prompt
        fallback = fallback or prompt
    return fallback


class Checker:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.text = random_text(options.fragments)

    def file(self, text: str) -> Path:
        path = self.scratch / "input"
        path.write_bytes(text.encode())
        return path

    def emberline(self, *arguments: object) -> Any:  # noqa: ANN401
        command = [str(word) for word in (self.options.emberline, *arguments, "--json")]
        return json.loads(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout)

    def tokens(self, model: Path, text: str) -> list[int]:
        return list(
            self.emberline("tokenize", model, "-f", self.file(text), "--no-bos", "--no-parse-special")["tokens"]
        )

    def unpacked(self, vocabulary: Path) -> Path:
        if vocabulary.suffix != ".xz":
            return vocabulary
        path = self.scratch / vocabulary.stem
        path.write_bytes(lzma.decompress(vocabulary.read_bytes()))
        return path

    def cases(self, vocabulary: Path) -> Outcome:
        model = self.unpacked(vocabulary)
        stem = vocabulary.with_name(model.stem)
        texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(CASE_SEPARATOR).split(CASE_SEPARATOR)
        lines = Path(f"{stem}.out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            outcome = compare(self.tokens(model, text), [int(word) for word in line.split()], "ids")
            if not outcome.passed:
                return Outcome(False, f"{text[:30]!r} {outcome.detail}")
        return Outcome(bool(texts), f"{len(texts)} cases")

    def random(self, vocabulary: Path) -> Outcome:
        model, flags = self.unpacked(vocabulary), ["--ids", "--no-bos", "--no-parse-special", "--no-escape"]
        command = [self.options.llama / "llama-tokenize", "-m", model, "-f", self.file(self.text), *flags]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return compare(self.tokens(model, self.text), json.loads(output.splitlines()[-1]), "ids")

    def folders(self, file: Path) -> Outcome:
        expected = Tokenizer.from_file(str(file)).encode(self.text, add_special_tokens=False).ids
        return compare(self.tokens(file.parent, self.text), expected, "ids")

    def templates(self, file: Path) -> Outcome:
        template, same, refused = file.read_text(encoding="utf-8"), 0, 0
        for name, chat in conversations().items():
            expected = expected_prompt(template, chat)
            try:
                arguments = ["-f", self.file(json.dumps(chat)), "--chat-template-file", file]
                found = self.emberline("template", MODEL, *arguments)["prompt"]
            except subprocess.CalledProcessError as error:
                if expected is not None or error.returncode != 1:
                    return Outcome(False, f"{name}: {error.stderr.decode().strip()}")
                refused += 1
                continue
            if expected is None:
                return Outcome(False, f"{name}: only transformers refuses it")
            if not (outcome := compare(found, expected, "characters")).passed:
                return Outcome(False, f"{name}: {outcome.detail}")
            same += 1
        return Outcome(True, f"{same} prompts are the same, and {refused} conversations are refused")

    def cpu_seconds(self, model: Path, text: str) -> float:
        """The least of several runs, since the time of 1 MB is a small difference between two of these."""

        def spent() -> float:
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            return usage.ru_utime + usage.ru_stime

        def once() -> float:
            before = spent()
            self.tokens(model, text)
            return spent() - before

        return min(once() for _ in range(REPEATS))

    def scaling(self, vocabulary: Path) -> Outcome:
        model, ratios = self.unpacked(vocabulary), {}
        loading = self.cpu_seconds(model, "")
        for name, text in {"random text": self.text, "one word": "ab", "spaces": " "}.items():
            copies = 1_000_000 // len(text.encode())
            small, large = (self.cpu_seconds(model, text * copies * size) - loading for size in (1, 10))
            ratios[name] = large / small
        detail = ", ".join(f"{name} {ratio:.1f}" for name, ratio in ratios.items())
        return Outcome(max(ratios.values()) <= MAX_RATIO, f"10 MB over 1 MB: {detail}")

    def files(self, check: str) -> Iterator[Path]:
        data: Path = self.options.data
        if check == "templates":
            yield from data.glob("templates/*.jinja")
        elif check == "folders":
            yield from data.glob("tokenizers/*/tokenizer.json")
        elif check != "random" or self.options.llama:
            yield from (*data.glob("vocab/*.gguf"), *data.glob("vocab/*.gguf.xz"))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--llama", type=Path, metavar="FOLDER", help="holds llama-tokenize")
    add("--fragments", type=int, default=30_000, metavar="N", help="pieces of random text; default: 30000")
    add("--checks", nargs="+", choices=(*CHECKS, "scaling"), default=CHECKS)
    return parser.parse_args()


def main() -> int:
    options, outcomes = parse_options(), []
    print_cells(["Check", "File", "Result", "Detail"])
    print_cells(["---"] * 4)
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(options, Path(scratch))
        for check in options.checks:
            for file in sorted(checker.files(check)):
                try:
                    outcome = getattr(checker, check)(file)
                except subprocess.CalledProcessError as error:
                    outcome = Outcome(False, error.stderr.decode(errors="replace").strip().rpartition("\n")[2])
                name = str(file.relative_to(options.data))
                print_cells([check, name, "passed" if outcome.passed else "**failed**", outcome.detail])
                outcomes.append(outcome.passed)
    if not outcomes:
        print(f"{options.data} holds no files for these checks", file=sys.stderr)
    return int(not outcomes or not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
