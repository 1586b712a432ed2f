"""The one chart of the docs."""

from bench.boots import BOOT_SECONDS, OURS, Times

WIDTH, LEFT, BARS, ROW = 720, 200, 440, 28


def draw(times: Times) -> str:
    longest = max(seconds for sides in times.values() for seconds in sides.values())
    title = f"Seconds to three Ready instances, with {BOOT_SECONDS} s boots"
    parts = [f'<text x="16" y="28" font-weight="bold">{title}</text>']
    y = 40
    for situation, sides in times.items():
        parts.append(f'<text x="16" y="{y + 20}" fill="#555">{situation}</text>')
        y += ROW
        for side, seconds in sides.items():
            length, colour = seconds / longest * BARS, "#1f6feb" if side == OURS else "#9aa4af"
            parts += [
                f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{side}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="20" fill="{colour}"/>',
                f'<text x="{LEFT + length + 8:.0f}" y="{y + 15}">{seconds:.1f}</text>',
            ]
            y += ROW
    size = f'width="{WIDTH}" height="{y + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
