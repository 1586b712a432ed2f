"""The docs' bar charts."""

from collections.abc import Sequence
from html import escape

OURS, THEIRS = "#1f6feb", "#9aa4af"
WIDTH, MARGIN, ROW = 720, 80, 28

# Its label, its value and its colour.
Bar = tuple[str, float, str]


def bars(title: str, groups: Sequence[tuple[str, Sequence[Bar]]], left: int = 200) -> str:
    """Each group has a heading, which may be empty. `left` is the room for the labels."""
    longest = max(value for _, group in groups for _, value, _ in group)
    parts = [f'<text x="16" y="28" font-weight="bold">{escape(title)}</text>']
    y = 40
    for heading, group in groups:
        if heading:
            parts.append(f'<text x="16" y="{y + 20}" fill="#555">{escape(heading)}</text>')
        y += ROW if heading else ROW // 2
        for label, value, colour in group:
            length = value / longest * (WIDTH - left - MARGIN)
            parts += [
                f'<text x="{left - 10}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{left}" y="{y}" width="{length:.0f}" height="20" fill="{colour}"/>',
                f'<text x="{left + length + 8:.0f}" y="{y + 15}">{value:.1f}</text>',
            ]
            y += ROW
    size = f'width="{WIDTH}" height="{y + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
