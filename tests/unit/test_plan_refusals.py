"""Every refusal of a setting names its file and line, and a value that works. The kernel's forms of CPU lists."""

import random
import re

import pytest

from machines import GUEST, M32, machine, plan_for
from planner import planned, refusal, refused, split, warned
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.planning import plan, settings, settings_file

MACHINE_TEXT = "pack:1 l3:8 core:4 pu:1"
MACHINES = [machine(ccxs=8, threads=1), GUEST]
SCATTERED = machine(sockets=2, ccxs=24, cores=8)


def from_text(text, machine=MACHINES[0], profile="epyc-lowlatency"):
    return plan.from_entries(machine, profile, settings_file.parse(text, "site.conf"))


def error_of(text, *where):
    with pytest.raises(UserError) as caught:
        from_text(text, *where)
    return caught.value


def test_a_list_with_the_boot_cpu_gets_the_nearest_list_that_works(tmp_path):
    (tmp_path / "site.conf").write_text("# ours\nisolated_cores = 0-15\n")
    message = refused("--config", tmp_path / "site.conf", topology=MACHINE_TEXT)
    assert f"{tmp_path}/site.conf, line 2: isolated_cores isolates the boot CPU" in message
    assert message.endswith("This would work: isolated_cores = 4-15\n")


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("key", ["isolated_cores", "housekeeping", "ccx_map"])
def test_whatever_is_wrong_with_a_list_the_offered_line_works(machine, key):
    chance, refusals = random.Random(21), 0
    words = ["0", "1", "0-3", "4-15", "0-N", "all", "N", "40", "20000", "9-2", "^4", "x", "0-15:3/2", "ccx-per-node"]
    for _ in range(150):
        try:
            from_text(f"idle = poll\n{key} = {','.join(chance.sample(words, chance.randint(1, 2)))}", machine)
        except UserError as error:
            refusals += 1
            assert error.problem.startswith("site.conf, line 2: ")
            from_text(error.fix.split("This would work: ")[1], machine)
    assert refusals > 50


@pytest.mark.parametrize(
    ("line", "fix", "works"),
    [
        ("hugepages = 100000", r"(node0:\d+)", "hugepages = {}"),
        ("hugepages = node7:8", r"nodes (0)", "hugepages = node{}:8"),
        ("hugepages = 3M", r"Write (4M)", "hugepages = {}"),
        ("hugepages = 0.001%", r"(hugepages = 1)", "{}"),
        ("boot_args_add = tsc=reliable", r"(boot_args_drop = \S+)", "boot_args_add = tsc=reliable\n{}"),
        ("boot_args_add = a;b", r"as in (\S+)\.", "boot_args_add = {}"),
        ("nic_queues = 4", r"(nic_queues = default)", "{}"),
        ("boost_limit = 3.7", r"such as (\d+)", "boost_limit = {}"),
        ("power_limit = 280000", r"such as (\d+)", "power_limit = {}"),
    ],
)
def test_other_settings_name_their_line_and_a_value(line, fix, works):
    error = error_of(f"idle = poll\n{line}", MACHINES[1])
    assert error.problem.startswith("site.conf, line 2: ")
    from_text(works.format(re.search(fix, error.fix).group(1)), MACHINES[1])


@pytest.mark.parametrize(
    ("text", "machine"),
    [
        ("isolation = dynamic", M32._replace(cgroup_v1=True)),
        ("isolated_cores = 5\nboot_args_add = nosmt", MACHINES[1]),
        ("isolated_cores = 16-N:1/2", SCATTERED),
        ("boost_limit = isolated:3000\nhousekeeping = none", M32),
    ],
)
def test_a_refusal_that_takes_the_machine_to_see_names_the_line_too(text, machine):
    assert error_of(text, machine).problem.startswith("site.conf, line 1: ")


@pytest.mark.parametrize("key", settings.Settings._fields)
def test_every_setting_can_be_refused_by_its_line(key):
    assert error_of(f"\n\n{key} = ${{x}}").problem.startswith(f"site.conf, line 3: {key}: ")


@pytest.mark.parametrize(
    ("written", "isolated"),
    [
        ("4-N", "4-31"),
        ("4-n,^N", "4-30"),
        ("all,^0-7", "8-31"),
        ("8-23:2/8", "8-9,16-17"),
        ("8-25:4/8", "8-11,16-19,24-25"),
        ("ALL:1/16,^0", "16"),
    ],
)
def test_the_kernels_forms(written, isolated):
    assert split(from_text(f"isolated_cores = {written}"))[1] == isolated


def test_groups_agree_with_the_kernels_rule():
    chance = random.Random(21)
    for _ in range(200):
        first, size = chance.randrange(40), chance.randint(1, 12)
        last, used = first + chance.randrange(40), chance.randint(0, size)
        expected = {cpu for cpu in range(first, last + 1) if (cpu - first) % size < used}
        assert cpulist.parse(f"{first}-{last}:{used}/{size}") == expected
    assert "Write 4-9:1/2" in refusal(M32, isolated_cores="4-9:1/0")


def test_n_counts_offline_cpus_and_serves_each_setting():
    machine = MACHINES[0]._replace(offline=frozenset([32]))
    assert max(plan_for(machine, isolated_cores="4-N").settings.isolated_cores) == 32
    assert planned("--set", "ccx_map=0-15;16-N", "--set", "housekeeping=0,N")["housekeeping"] == "0,31"


@pytest.mark.parametrize(("profile", "result"), [("epyc-lowlatency", "CPUs 4-31 are"), ("epyc-hpc", "nothing is")])
def test_an_empty_isolated_cores_is_not_silent(profile, result):
    found = from_text("\nisolated_cores =", MACHINES[0], profile).warnings
    assert warned(found, "site.conf, line 2: isolated_cores is empty", result)
    assert not warned(from_text("isolated_cores =\nhousekeeping = 0-3", MACHINES[0], profile).warnings, "empty")


def test_a_range_that_starts_after_the_last_cpu_is_refused_by_what_was_written():
    assert "names CPU 40, which this machine does not have" in error_of("isolated_cores = 40-N").problem


@pytest.mark.parametrize("text", ["isolated_cores = 2-N:1/2", "housekeeping = all:1/2\nboot_args_add = mce=off"])
def test_a_list_that_is_too_long_for_the_boot_entry_gets_a_short_one(text):
    error = error_of(text, SCATTERED)
    assert error.problem.startswith("site.conf, line 1: the boot arguments take")
    from_text(error.fix.split("This would work: ")[1], SCATTERED)


def test_a_plain_description_gives_no_warning():
    assert planned(topology=MACHINE_TEXT)["warnings"] == []
