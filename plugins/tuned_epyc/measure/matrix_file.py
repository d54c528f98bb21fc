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
    text = data.decode("utf-8-sig", "replace")
    # A spreadsheet that parts the cells with semicolons writes decimal commas.
    text = (text.replace(",", ".").replace(";", ",") if ";" in text else text).replace("\t", ",")
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(', "')]
    if len(lines) > MOST_CPUS:
        raise UserError(f"{name} has {len(lines):,} rows, over the limit of {MOST_CPUS:,}", "Check the file.")
    try:
        rows = [(number, next(csv.reader([line], skipinitialspace=True))) for number, line in lines]
    except csv.Error as error:
        raise UserError(f"{name} is not a matrix in CSV: {error}", _FORM) from None
    # The first CPU's row is empty in a triangle, and has no figure before its diagonal in a whole matrix.
    rows = rows[1:] if rows and _is_blank(rows[0][1][0]) else rows
    if not rows:
        raise UserError(f"{name} has no figures", _FORM)
    ns = [[], *(_row(cells, cpu, f"{name}, line {number}") for cpu, (number, cells) in enumerate(rows, 1))]
    widest = max(len(cells) for _, cells in rows)
    if widest > len(ns):
        cause = "it is cut off, or each row ends with a comma too many"
        raise UserError(f"{name} has rows for {len(ns)} CPUs and columns for {widest}: {cause}", _FORM)
    return Matrix(list(range(len(ns))), ns)


def _is_blank(cell: str) -> bool:
    return not cell.strip("0. ")


def _row(cells: List[str], cpu: int, place: str) -> List[float]:
    *before, own = (cells + [""] * (cpu + 1))[: cpu + 1]
    times = [_time(cell, f"{place}, column {column}") for column, cell in enumerate(before, 1)]
    if not _is_blank(own):
        raise UserError(f"{place}: column {cpu + 1} is for the CPU itself, but holds {quoted(own)}", _FORM)
    return times


def _time(cell: str, place: str) -> float:
    try:
        ns = float(cell)
    except ValueError:
        ns = math.nan
    if not 0 < ns < 1e12:
        raise UserError(f"{place}: {quoted(cell)} is not a time in nanoseconds", _FORM)
    return ns
