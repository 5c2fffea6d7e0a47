"""Prints results as the Markdown tables of docs/benchmarks/."""

from collections.abc import Iterable, Sequence


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def rounded(value: float, digits: int = 3) -> str:
    """Such as 0.0435, 583 or 3.2e-8."""
    text = f"{value:.{digits}g}" if value < 1e-3 or value >= 1e4 else f"{float(f'{value:.{digits}g}'):g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row appears as soon as it is known."""
    print(f"\n{title}")
    print_header(*header)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
