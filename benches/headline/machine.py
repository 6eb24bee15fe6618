"""Describe the machine, the build and the options of one run."""

import argparse
import hashlib
import os
import shlex
import sys
from datetime import UTC, datetime
from typing import Any

from harness.check import is_gsm8k
from harness.emberline import Emberline
from harness.memory import ask_nvidia_smi


def describe_run(emberline: Emberline, options: argparse.Namespace) -> dict[str, Any]:
    """This also makes Emberline measure its lanes, before anything else keeps the machine busy."""
    devices = emberline.ask("devices")["devices"]
    flags = shlex.split(options.flags)
    choice = flags[flags.index("--device") + 1].lower() if "--device" in flags else "auto"
    if choice == "auto":
        device = next(it for it in devices if it["is_default"])
    elif choice.isdigit():
        device = next(it for it in devices if it["index"] == int(choice))
    else:
        device = next(it for it in devices if choice in it["name"].lower())
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(sys.argv),
        "card": device["name"],
        "back_end": device["backend"],
        "driver": ask_nvidia_smi("driver_version"),
        "cores": os.cpu_count(),
        "lane_bytes_per_second": device["lane_bytes_per_second"],
        "build": " ".join(filter(None, [emberline.run("--version").output.split()[-1], options.build])),
        "binary_sha256": hashlib.sha256(options.emberline.read_bytes()).hexdigest(),
        "llama_flags": options.llama_flags,
        "quick": options.quick,
        "trial": bool(options.shape),
        "text_is_gsm8k": is_gsm8k(options.text),
        "spoil": options.spoil,
    }
