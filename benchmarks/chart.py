"""The race as an SVG bar chart."""

from html import escape

LEFT, PLOT_WIDTH, BAR_HEIGHT, GAP, TOP = 230, 420, 14, 12, 62
COLOURS = ("#1f6fb2", "#e08a1e", "#3a9a5b", "#8a5bb5")


def render_bar_chart(ratios):
    """`ratios` maps a row's name to its ratio for each number of workers."""
    counts = list(next(iter(ratios.values())))
    unit = PLOT_WIDTH / max(max(row.values()) for row in ratios.values())
    row_height = BAR_HEIGHT * len(counts) + GAP
    width, height = LEFT + PLOT_WIDTH + 60, TOP + row_height * len(ratios) + 22
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _render_text(
            12,
            22,
            "Samples per second after the first epoch, as a multiple of a hand-tuned pipeline",
            size=15,
        ),
    ]
    for n, workers in enumerate(counts):
        parts.append(_render_bar(LEFT + 110 * n, 35, BAR_HEIGHT, n))
        parts.append(
            _render_text(LEFT + 110 * n + 20, 46, f"{workers} workers" if workers else "one core")
        )
    for i, (name, row) in enumerate(ratios.items()):
        parts.append(
            _render_text(LEFT - 8, TOP + i * row_height + (row_height - GAP) / 2 + 4, name, "end")
        )
        for n, ratio in enumerate(row.values()):
            y = TOP + i * row_height + n * BAR_HEIGHT
            parts.append(_render_bar(LEFT, y, ratio * unit, n))
            parts.append(_render_text(LEFT + ratio * unit + 5, y + 11, f"{ratio:.1f}x"))
    x = LEFT + unit
    parts.append(f'<path d="M{x:.1f} {TOP - 6}V{height - 26}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(_render_text(x - 5, height - 12, "1x: the baseline, which has no cache"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    return "\n".join([f'{head} font-family="sans-serif" fill="#222">', *parts, "</svg>\n"])


def _render_bar(x, y, length, series):
    colour = COLOURS[series % len(COLOURS)]
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR_HEIGHT - 1}" fill="{colour}"/>'


def _render_text(x, y, text, anchor="start", size=12):
    position = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {position} font-size="{size}">{escape(text)}</text>'
