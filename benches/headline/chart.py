"""An SVG chart of the headline figures. It has no background, and its colours suit light and dark pages."""

from html import escape

from .comparisons import Comparison, speed_text

OWN_COLOUR, PEER_COLOUR, TEXT_COLOUR = "#e8590c", "#8c959f", "#737d87"
WIDTH, LABEL_WIDTH, LONGEST_BAR = 840, 325, 370
TOP, PAIR_HEIGHT, BAR_HEIGHT = 66, 48, 16


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str, label: str) -> list[str]:
    shape = f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>'
    return [shape, text(x + length + 6, y + BAR_HEIGHT - 3, label)]


def pair(comparison: Comparison, y: int) -> list[str]:
    own, peer = comparison.own_speed(), comparison.peer_speed()
    scale = LONGEST_BAR / max(own, peer or 0)
    times = f" ({own / peer:.1f} times)" if peer else ""
    return [
        text(0, y + 13, comparison.row.label(), ' font-weight="600"'),
        text(0, y + 31, comparison.text()),
        *bar(LABEL_WIDTH, y, own * scale, OWN_COLOUR, speed_text(own) + times),
        *bar(LABEL_WIDTH, y + BAR_HEIGHT + 2, (peer or 0) * scale, PEER_COLOUR, speed_text(peer) or "not measured"),
    ]


def chart(comparisons: list[Comparison], card: str) -> str:
    title = f"Tokens a second on {card}"
    height = TOP + PAIR_HEIGHT * len(comparisons)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        f' role="img" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{TEXT_COLOUR}">',
        f"<title>{escape(title)}</title>",
        text(0, 18, title, ' font-size="17" font-weight="600"'),
        text(0, 43, "Each pair has its own scale."),
        *bar(LABEL_WIDTH, 30, BAR_HEIGHT, OWN_COLOUR, "Emberline"),
        *bar(LABEL_WIDTH + 110, 30, BAR_HEIGHT, PEER_COLOUR, "llama.cpp, in the best setting that was tried"),
    ]
    for index, comparison in enumerate(comparisons):
        elements += pair(comparison, TOP + index * PAIR_HEIGHT)
    return "\n".join([*elements, "</svg>\n"])
