"""Find tokens on which no choice of an expert, or of a group of experts, could turn on rounding."""

from collections.abc import Callable
from typing import Any

import torch
from make import TOKENS
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

# The least gap between the score of the last that is chosen and that of the first that is passed over.
FIRM_GAP = 0.02


class Gaps(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """While entered, lists each token's gap in every top-k, which is how all of transformers' routers choose."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.topk, torch.Tensor.topk):
            scores, kept = args[0], kwargs["k"] if "k" in kwargs else args[1]
            # Scores in three dimensions are ranked only to sum each group's best, which rounding barely moves.
            if scores.dim() == 2 and kept < scores.shape[1]:
                ranked = scores.sort(descending=True).values
                self.found.append(ranked[:, kept - 1] - ranked[:, kept])
        return func(*args, **kwargs)


def firm_tokens(model: PreTrainedModel) -> torch.Tensor:
    """Random tokens, each drawn again until all of its choices are firm."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(256, (TOKENS,), generator=generator, dtype=torch.int32)
    while True:
        with Gaps() as gaps:
            model(tokens[None], use_cache=False)
        infirm = [int(position) for each in gaps.found for position in (each < FIRM_GAP).nonzero()]
        if not infirm:
            return tokens
        tokens[min(infirm)] = torch.randint(256, (), generator=generator)
