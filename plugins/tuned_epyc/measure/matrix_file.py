"""Reads the CSV that `core-to-core-latency --csv` writes: a lower triangle of nanoseconds, with no header."""

import csv
import math
from typing import List

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.measure.result import Matrix

MOST_CPUS = 2048

_FORM = "Give a row for each CPU with no header, and in each row the nanoseconds to the CPUs before it, between commas."


def parse(data: bytes, name: str) -> Matrix:
    """What lies above the diagonal is ignored, so a whole matrix serves too."""
    lines = data.decode("utf-8-sig", "replace").rstrip().splitlines()
    if len(lines) > MOST_CPUS:
        raise UserError(f"{name} has {len(lines):,} rows, over the limit of {MOST_CPUS:,}", "Check the file.")
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, skipinitialspace=True)]
    except csv.Error as error:
        raise UserError(f"{name} is not a matrix in CSV: {error}", _FORM) from None
    ns = [_row(row, number, name) for number, row in enumerate(rows)]
    widest = max(map(len, rows), default=0)
    if len(rows) < max(widest, 2):
        raise UserError(f"{name} has {len(rows)} rows and {widest} columns, so it is cut off or no matrix", _FORM)
    return Matrix(list(range(len(rows))), ns)


def _row(cells: List[str], number: int, name: str) -> List[float]:
    *before, own = (cells + [""] * (number + 1))[: number + 1]
    if own.strip("0."):
        problem = f"{name}, line {number + 1}: column {number + 1} is for the CPU itself, but holds {quoted(own)}"
        raise UserError(problem, _FORM + " The first row has no figure.")
    return [_time(cell, f"{name}, line {number + 1}, column {column}") for column, cell in enumerate(before, 1)]


def _time(cell: str, place: str) -> float:
    try:
        ns = float(cell)
    except ValueError:
        ns = math.nan
    if not 0 < ns < 1e12:
        raise UserError(f"{place}: {quoted(cell)} is not a time in nanoseconds", _FORM)
    return ns
