"""Draws the saved rates as an SVG bar chart, each job scaled to its fastest system."""

from html import escape

from .catalog import get_heading
from .jobs import HEADLINE_JOBS
from .measure import RATE_COLUMN
from .results import RESULTS_PATH, SavedRuns, compute_medians

WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE_HEIGHT = 720, 140, 480, 22
COLORS = {"pgsluice": "#2a78d6", "pgsluice-idempotent": "#7fb0ea"}
DEFAULT_COLOR, TEXT_COLOR = "#a3a8b0", "#767c85"


def draw_chart(saved: SavedRuns) -> None:
    parts, y = [], 0
    for title in map(get_heading, HEADLINE_JOBS):
        medians = compute_medians(saved.get(title, []))
        rates = {name: result[RATE_COLUMN] for name, result in medians.items() if RATE_COLUMN in result}
        if not rates:
            continue
        y += LINE_HEIGHT
        parts.append(f'<text y="{y}" font-weight="bold">{escape(title)}, events/s</text>')
        for name, rate in rates.items():
            y += LINE_HEIGHT
            length = rate / max(rates.values()) * BAR_WIDTH
            color = COLORS.get(name, DEFAULT_COLOR)
            bar = f'x="{LABEL_WIDTH}" y="{y - 13}" width="{length:.0f}" height="16" fill="{color}"'
            label = f'<text x="{LABEL_WIDTH + length + 6:.0f}" y="{y}">{rate:,.0f}</text>'
            parts.append(f'<text y="{y}">{escape(name)}</text><rect {bar}/>{label}')
        y += LINE_HEIGHT // 2
    size = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{TEXT_COLOR}">'
    )
    RESULTS_PATH.with_suffix(".svg").write_text("\n".join([head, *parts, "</svg>\n"]))
