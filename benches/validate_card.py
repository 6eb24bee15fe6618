#!/usr/bin/env python3
"""Validate a card with 24 GB, such as an RTX 4090: check every kernel, then time three workloads.

usage: validate_card.py [OPTIONS OF yardstick.py]

It needs the release binary, NumPy, 32 GB of RAM and 45 GB of disk. Exits with 1 if a check or a row fails.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from harness.workloads import ROOT

ROWS = ["dense-7b", "relu-70b-22", "dense-70b-22"]
PUBLISHED = """
For dense-7b's shape on an RTX 4090, llama.cpp's scoreboards give 189 tokens/s and 14,771 for a prompt with CUDA, and
188 and 9,452 with Vulkan. Those were read second-hand. Brackets above hold what `emberline plan` predicts."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--emberline", type=Path, default=ROOT / "target/release/emberline", metavar="BINARY")
    parser.add_argument("--device", default="auto", help="as for Emberline")
    options, others = parser.parse_known_args()
    if not options.emberline.is_file():
        parser.error(f"there is no {options.emberline}: run `cargo build --release`, or give --emberline")
    device = ["--device", options.device]
    if subprocess.call([options.emberline.absolute(), "check", *device]) != 0:
        return 1
    own = ["--emberline", str(options.emberline), f"--flags={shlex.join(device)}", "--timeout", "1800"]
    storage = ["--folder", str(ROOT / "target/yardstick"), "--delete"]
    status = subprocess.call([sys.executable, ROOT / "benches/yardstick.py", *own, *storage, *others, *ROWS])
    print(PUBLISHED)
    return status


if __name__ == "__main__":
    sys.exit(main())
