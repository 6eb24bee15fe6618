"""Keep the grown models that the next steps need, within the room that RAM and the folder have."""

import os
import shutil
from collections.abc import Iterable, Sequence

import page_cache
from harness.growing import Models
from harness.workloads import Workload

from .steps import Step, all_steps

# For the cold weights of whichever engine is running.
RESERVED_BYTES = 32 << 30


def gigabytes(workloads: Iterable[Workload]) -> float:
    return sum(workload.gigabytes for workload in workloads)


def spare_ram_gigabytes() -> float:
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (min(ram, page_cache.memory_limit() or ram) - RESERVED_BYTES) / 1e9


class Room:
    def __init__(self, models: Models, most_gigabytes: float | None) -> None:
        self.models = models
        self.workloads = list(dict.fromkeys(it for step in all_steps() for it in step.workloads()))
        models.root.mkdir(parents=True, exist_ok=True)
        if models.is_trial:
            # A trial's models are small, so that only a limit that was asked for applies.
            self.gigabytes = most_gigabytes or gigabytes(self.workloads)
        else:
            in_folder = shutil.disk_usage(models.root).free / 1e9 + gigabytes(filter(models.has, self.workloads))
            self.gigabytes = min(most_gigabytes or spare_ram_gigabytes(), in_folder)

    def wanted(self, steps: Sequence[Step]) -> set[Workload]:
        """The first step's workloads, and those of as many more steps as fit."""
        wanted = set(steps[0].workloads())
        for step in steps:
            more = wanted | set(step.workloads())
            if gigabytes(more) > self.gigabytes:
                break
            wanted = more
        return wanted

    def prepare(self, steps: Sequence[Step]) -> None:
        """Make ready for the first of the remaining steps. Nothing is timed while this grows a model."""
        wanted = self.wanted(steps)
        spare = [it for it in self.workloads if it not in wanted and self.models.has(it)]
        spare.sort(key=lambda it: it.gigabytes)
        while spare and gigabytes([*wanted, *spare]) > self.gigabytes:
            self.models.delete(spare.pop())
        if not all(map(self.models.has, steps[0].workloads())):
            self.models.grow_together(list(wanted))
