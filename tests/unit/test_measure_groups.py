"""CCXs from a matrix of latencies, and the CSV that holds one."""

import json
import random

import pytest

from machines import epyc_tune, machine
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import in_order
from tuned_epyc.measure import groups, matrix_file
from tuned_epyc.measure.result import Matrix

CSV = ",,,\n24.5,,,\n110,112,,\n108,111,26,\n"


def matrix_of(topology):
    ccx = {cpu: number for number, cpus in enumerate(topology.ccxs) for cpu in cpus}
    cpus = sorted(ccx)
    return Matrix(cpus, [[30 if ccx[a] == ccx[b] else 110 for b in cpus[:a]] for a in cpus])


def check_shuffled_and_noisy(matrix, ccxs, seed):
    """Renumbers the CPUs, makes five near pairs far, and makes three far pairs near."""
    chance, count = random.Random(seed), len(matrix.cpus)
    times = {frozenset([a, b]): ns for a, row in enumerate(matrix.ns) for b, ns in enumerate(row)}
    for ccx in chance.sample(ccxs, min(len(ccxs), 5)):
        times[frozenset(chance.sample(sorted(ccx), 2))] = chance.uniform(70, 2000)
    for pair in zip(*[iter(chance.sample(range(count), 6))] * 2):
        times[frozenset(pair)] = chance.uniform(20, 50)
    old = chance.sample(range(count), count)
    shuffled = Matrix(matrix.cpus, [[times[frozenset([old[a], old[b]])] for b in range(a)] for a in range(count)])
    assert groups.find(shuffled) == in_order(frozenset(map(old.index, ccx)) for ccx in ccxs), seed


@pytest.mark.parametrize(
    "shape", [{"ccxs": 16, "cores": 2}, {"ccxs": 4, "cores": 3}, {"ccxs": 6, "cores": 8, "threads": 1}]
)
def test_a_few_noisy_pairs_neither_split_nor_join_ccxs(shape):
    topology = machine(**shape)
    for seed in range(20):
        check_shuffled_and_noisy(matrix_of(topology), topology.ccxs, seed)


@pytest.mark.parametrize("shape", [{"ccxs": 8, "cores": 1}, {"ccxs": 1, "cores": 8}, {"ccxs": 3, "cores": [1, 2, 5]}])
def test_ccxs_of_any_size(shape):
    topology = machine(threads=1, **shape)
    assert groups.find(matrix_of(topology)) == topology.ccxs


def test_cpus_that_are_each_near_only_their_neighbours_form_no_groups(tmp_path):
    (tmp_path / "m.csv").write_text("".join(",".join(str(25 * (a - b)) for b in range(a)) + ",\n" for a in range(16)))
    done = epyc_tune("measure", "--load", tmp_path / "m.csv", "--format", "ccx-map")
    assert (done.returncode, done.stdout, "no clear groups" in done.stderr) == (2, "", True)
    for form in ("text", "html"):
        assert "no clear groups" in epyc_tune("measure", "--load", tmp_path / "m.csv", "--format", form).stdout


def test_the_printed_map_is_a_line_of_the_settings(tmp_path):
    (tmp_path / "m.csv").write_text(CSV)
    done = epyc_tune("measure", "--load", tmp_path / "m.csv", "--format", "ccx-map", "--output", tmp_path / "conf")
    assert ((tmp_path / "conf").read_text(), "cannot show" in done.stderr) == ("ccx_map = 0-1; 2-3\n", True)
    plan = epyc_tune("plan", "--topology", "l3:1 core:4 pu:1", "--config", tmp_path / "conf", "--format", "json")
    data = json.loads(epyc_tune("measure", "--load", tmp_path / "m.csv", "--format", "json").stdout)
    assert json.loads(plan.stdout)["topology"]["ccxs"] == data["ccxs"] == ["0-1", "2-3"]
    assert data["core_to_core"] == {"within_ccx_ns": 25.2, "between_ccxs_ns": 110.5, "between_sockets_ns": None}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n\r\n",
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace("\n", "\n \n") + ",,,\n",
        CSV[4:],
        "\n24.5\n110, 112\n108 ,111,26",
        '"","","",""\n"24.5","","",""\n"110","112","",""\n"108","111","26",""\n',
        "0,24.5,110,108\n24.5,0,112,111\n110,112,0.0,26\n108,111,26,0\n",
    ],
)
def test_a_matrix_as_people_save_it(text):
    assert matrix_file.parse(text.encode(), "") == matrix_file.parse(CSV.encode(), "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no figures"),
        (CSV[: CSV.index("108")], "cut off"),
        (CSV.replace("24.5,,,\n", ""), "line 2: column 2 is for the CPU itself"),
        ("CPU 0,CPU 1\n" + CSV, "line 1, column 1: 'CPU 0' is not a time"),
        (CSV.replace("112", "nan"), "line 3, column 2: 'nan' is not a time"),
        (CSV.replace("112", ""), "line 3, column 2: '' is not a time"),
        (CSV.replace("112", "-3"), "is not a time"),
        ("1,\n" * 2049, "over the limit of 2,048"),
    ],
)
def test_a_file_that_is_no_matrix(text, cause):
    with pytest.raises(UserError, match=cause):
        matrix_file.parse(text.encode(), "m.csv")
