"""One speed of either engine."""

from dataclasses import dataclass, field


@dataclass
class Timing:
    # Tokens a second. Over several replies, it is their tokens over their time.
    speed: float
    # Of the prompt, or of each reply.
    tokens: int
    peak_vram_mib: int | None
    # For each reply, its tokens a second and its tokens a pass.
    speeds: list[float] = field(default_factory=list)
    yields: list[float] = field(default_factory=list)
