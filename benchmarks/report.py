"""Prints a job's medians as a Markdown table with pgsluice's ratios."""

from .measure import CPU_COLUMN, MEMORY_COLUMN, RATE_COLUMN, Measurements
from .results import RunResults


def print_report(title: str, results: RunResults) -> None:
    figures = list(dict.fromkeys(figure for result in results.values() for figure in result))
    print(f"\n{title}\n")
    _print_row("", *figures)
    _print_row("---", *["---:"] * len(figures))
    for name, result in results.items():
        _print_row(name, *(format_figure(result, figure) for figure in figures))
    print(flush=True)
    pgsluice = results.get("pgsluice", {})
    for name, other in results.items():
        if name != "pgsluice" and {RATE_COLUMN, MEMORY_COLUMN} <= pgsluice.keys() & other.keys():
            print(
                f"pgsluice against {name}: {pgsluice[RATE_COLUMN] / other[RATE_COLUMN]:.1f}x the rate, "
                f"1/{other[CPU_COLUMN] / pgsluice[CPU_COLUMN]:.1f} of the CPU per event, "
                f"1/{other[MEMORY_COLUMN] / pgsluice[MEMORY_COLUMN]:.0f} of the memory",
                flush=True,
            )


def format_figure(result: Measurements, figure: str) -> str:
    return _format_number(result[figure]) if figure in result else ""


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 or number == int(number) else f"{number:.3g}"


def _print_row(first: str, *others: str) -> None:
    print(f"| {first:<22} | {' | '.join(f'{cell:>16}' for cell in others)} |")
