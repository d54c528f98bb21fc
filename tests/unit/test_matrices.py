"""The published matrices in the folder $EPYC_MATRICES, whose INDEX.tsv gives each part's true CCXs."""

import csv
import os
from pathlib import Path

import pytest

from machines import epyc_tune
from test_measure_groups import check_shuffled_and_noisy
from tuned_epyc import cpulist
from tuned_epyc.measure import matrix_file

FOLDER = Path(os.environ["EPYC_MATRICES"])
ROWS = list(csv.DictReader((FOLDER / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))
assert ROWS


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_the_ccxs_come_out_right_also_shuffled_and_noisy(row):
    path, ccxs = FOLDER / row["file"], row["ccxs"].split()
    assert epyc_tune("measure", "--load", path, "--format", "ccx-map").stdout == f"ccx_map = {'; '.join(ccxs)}\n"
    for seed in range(5):
        check_shuffled_and_noisy(matrix_file.parse(path.read_bytes(), ""), list(map(cpulist.parse, ccxs)), seed)
