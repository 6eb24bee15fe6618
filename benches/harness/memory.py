"""Sample the VRAM and the RAM that a command takes."""

import contextlib
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

NVIDIA_SMI = ["nvidia-smi", "--format=csv,noheader,nounits", "--id=0"]
SAMPLE_MILLISECONDS = 200
# The first samples may still show what the previous process held.
SETTLING_SAMPLES = 5


def ask_nvidia_smi(field: str) -> str | None:
    """One property of the first card, or None with no NVIDIA driver."""
    try:
        command = [*NVIDIA_SMI, f"--query-gpu={field}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def used_vram_mib() -> int | None:
    used = ask_nvidia_smi("memory.used")
    return int(used) if used and used.isdigit() else None


@contextlib.contextmanager
def sampling_vram(idle_mib: int | None) -> Iterator[list[tuple[float, int]]]:
    """Give a list that holds, on leaving, each sample's Unix time and the first card's rise over `idle_mib`."""
    samples: list[tuple[float, int]] = []
    if idle_mib is None:
        yield samples
        return
    # One process takes all the samples, since starting one for each would slow the CPU lane.
    command = [*NVIDIA_SMI, "--query-gpu=timestamp,memory.used", f"--loop-ms={SAMPLE_MILLISECONDS}"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log) as sampler:
            try:
                yield samples
            finally:
                sampler.terminate()
        log.seek(0)
        lines = re.findall(r"^(.+), *(\d+)\n", log.read(), re.MULTILINE)
        for stamp, used in lines[min(SETTLING_SAMPLES, len(lines) // 3) :]:
            samples.append((unix_time(stamp), int(used) - idle_mib))


def unix_time(stamp: str) -> float:
    """Read nvidia-smi's local time. Another format gives 0, so that its sample counts only for the whole command."""
    try:
        return datetime.strptime(stamp.strip(), "%Y/%m/%d %H:%M:%S.%f").timestamp()
    except ValueError:
        return 0


@contextlib.contextmanager
def sampling_ram(pid: int) -> Iterator[list[int]]:
    """Give a list of samples of the bytes that Linux cannot reclaim from a process."""
    samples: list[int] = []
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(SAMPLE_MILLISECONDS / 1000):
            with contextlib.suppress(OSError):
                sizes = re.findall(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                samples.extend(int(size) << 10 for size in sizes)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        finished.set()
        thread.join()
