"""Grow the workloads into a folder, and delete them again."""

import contextlib
import mmap
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .commands import Commands, StepError
from .workloads import MODELS, Workload


class Models:
    def __init__(self, commands: Commands, root: Path, is_trial: bool) -> None:
        self.commands, self.root, self.is_trial = commands, root, is_trial

    def shape(self, workload: Workload) -> str:
        return workload.trial_shape if self.is_trial else workload.shape

    def path(self, workload: Workload) -> Path:
        return self.root / f"{workload.name}.{self.shape(workload)}" / Path(workload.small_model).name

    def unfinished_path(self, workload: Workload) -> Path:
        """Where a model lies while it is written or altered, so that an interrupted one is never timed."""
        path = self.path(workload)
        return path.parent.with_name(f"{path.parent.name}.partial") / path.name

    def has(self, workload: Workload) -> bool:
        return self.path(workload).exists()

    def grow(self, workload: Workload) -> Path:
        path, unfinished = self.path(workload), self.unfinished_path(workload)
        if not self.has(workload):
            try:
                unfinished.parent.mkdir(parents=True, exist_ok=True)
                small = MODELS / workload.small_model
                self.commands.run([sys.executable, MODELS / "inflate.py", small, self.shape(workload), unfinished])
                shutil.rmtree(path.parent, ignore_errors=True)
                unfinished.parent.rename(path.parent)
            except (OSError, StepError) as error:
                raise StepError(f"growing {path.parent}: {error}") from error
            finally:
                shutil.rmtree(unfinished.parent, ignore_errors=True)
        return path

    def grow_together(self, workloads: Sequence[Workload]) -> None:
        """Grow several at once, as writes to one file queue up. One that fails is left for `grow` to report."""
        with ThreadPoolExecutor() as threads:
            for workload in workloads:
                threads.submit(self.grow, workload)

    def delete(self, workload: Workload) -> None:
        for path in (self.path(workload), self.unfinished_path(workload)):
            shutil.rmtree(path.parent, ignore_errors=True)

    @contextlib.contextmanager
    def always_wrong(self, workload: Workload, drafter: Workload | None) -> Iterator[tuple[Path, str | Path]]:
        """Give a model and its `--draft`: the drafter, or with None the MTP head.

        The guesser's last norm is negated, so that it is sure of the least likely tokens.
        """
        if drafter:
            with self.negated(drafter, "output_norm.weight") as altered:
                yield self.grow(workload), altered
        else:
            with self.negated(workload, "shared_head_norm.weight") as altered:
                yield altered, "mtp"

    @contextlib.contextmanager
    def negated(self, workload: Workload, suffix: str) -> Iterator[Path]:
        """Give the grown model with the F32 tensor whose name ends in `suffix` negated, and then restore it."""
        path, altered = self.grow(workload), self.unfinished_path(workload)
        shutil.rmtree(altered.parent, ignore_errors=True)
        path.parent.rename(altered.parent)
        negate(altered, suffix)
        try:
            yield altered
        finally:
            negate(altered, suffix)
            altered.parent.rename(path.parent)


def negate(model: Path, suffix: str) -> None:
    # The import is late so that the scripts start without NumPy.
    sys.path.append(str(MODELS))
    from gguf_file import parse

    with model.open("r+b") as file:
        tensors = parse(mmap.mmap(file.fileno(), 0))[2]
    (blocks,) = (tensor.blocks for name, tensor in tensors.items() if name.endswith(suffix))
    blocks.view("<f4")[...] *= -1
