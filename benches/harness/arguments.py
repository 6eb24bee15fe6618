"""The command-line arguments that the timing scripts share."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol, TypeVar

from .workloads import DEFAULT_TEXT, ROOT


class Named(Protocol):
    @property
    def name(self) -> str: ...


Row = TypeVar("Row", bound=Named)


def chosen(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    return list(dict.fromkeys(row for pattern in patterns for row in rows if fnmatchcase(row.name, pattern)))


def llama_folder(argument: str) -> Path:
    for folder in (Path(argument), Path(argument, "bin")):
        if (folder / "llama-bench").is_file():
            return folder.absolute()
    raise argparse.ArgumentTypeError(f"there is no llama-bench in {argument} or its bin folder")


def existing_file(argument: str) -> Path:
    if not Path(argument).is_file():
        raise argparse.ArgumentTypeError(f"there is no {argument}")
    return Path(argument)


def parser(description: str | None, row_names: Sequence[str]) -> argparse.ArgumentParser:
    def pattern(argument: str) -> str:
        if not any(fnmatchcase(name, argument) for name in row_names):
            raise argparse.ArgumentTypeError(f"no row is named {argument}: see --help")
        return argument

    parser = argparse.ArgumentParser(
        description=description,
        epilog="rows:\n" + "\n".join(f"  {name}" for name in row_names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", type=pattern, default=["*"], metavar="ROW", help="names or patterns (default: all)")
    add("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    add("--flags", default="", help="more flags for Emberline, as in --flags='--device cpu'")
    add("--llama-flags", default="-fa 1", metavar="FLAGS", help="more flags for llama.cpp (default: %(default)s)")
    text_help = "the GSM8K text; any other is checked against the CPU back end"
    add("--text", type=existing_file, default=DEFAULT_TEXT, metavar="FILE", help=text_help)
    add("--shape", choices=["small"], help="grow every workload to this shape, for a trial with no GPU")
    add("--folder", type=Path, default=Path("/dev/shm/yardstick"), help="for the grown models (default: %(default)s)")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for one command (default: %(default)s)")
    add("--verbose", action="store_true", help="show what each command wrote to standard error")
    return parser


def require_emberline(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.emberline.is_file():
        parser.error(f"there is no {options.emberline}: run `cargo build --release`, or give --emberline")
    options.emberline = options.emberline.absolute()
