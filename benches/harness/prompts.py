"""What either engine replies to, and the sampler flags that both understand."""

from pathlib import Path

START_BYTES = 600
STARTS = 3
SAMPLER = ["--temp", "1", "--top-k", "40", "--top-p", "0.95", "--min-p", "0.05"]


def starts_of(text: Path) -> list[str]:
    """Passages that are spread evenly over the text. The first is its beginning."""
    content = text.read_bytes()
    offsets = [index * len(content) // STARTS for index in range(STARTS)]
    return [content[offset : offset + START_BYTES].decode(errors="ignore") for offset in offsets]
