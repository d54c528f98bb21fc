"""Settings files as people write them, and the files that we ship."""

import os
import re
import time

import pytest

from machines import EPYC_7702, M32, M32_TEXT, ROOT, plan_for
from planner import PROFILES, planned, refusal, refused, warned
from tuned_epyc.errors import UserError
from tuned_epyc.planning import plan, settings, settings_file

CLEAN = "isolated_cores = 8-31,^16-17\nidle = poll\nload_balance = true\nnic = eth0 eth1\n"


@pytest.fixture
def config(tmp_path):
    def save(text):
        path = tmp_path / "site.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode("utf-8"))
        return str(path)

    return save


def read(path, profile="epyc-lowlatency"):
    return settings.build(profile, settings_file.read(path))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "="),
        CLEAN.replace(" = ", "\t=\u00a0").replace("\n", "  \n\n  "),
        CLEAN.replace("= ", '= "').replace("\n", '"\n'),
        CLEAN.replace("= ", "= '").replace("\n", "' # why\n"),
        CLEAN.replace("= ", "= \u201c").replace("\n", "\u201d\n").replace("-", "\u2013"),
        CLEAN.replace("\n", " ; why\n"),
        CLEAN.upper().replace("ETH", "eth"),
        CLEAN.replace("_", "-").replace("true", "Yes"),
        CLEAN.replace("8-31,^16-17", "8 - 15, 18-31,"),
        CLEAN.replace("eth0 eth1", "eth0; eth1"),
        CLEAN.replace("eth0 eth1", '"eth0", "eth1"'),
        "[variables]\n; old\nhousekeeping =\n" + CLEAN,
        b"# caf\xe9\n" + CLEAN.encode(),
    ],
    ids=range(17),
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(config, text):
    isolated = frozenset(range(8, 32)) - {16, 17}
    wanted = plan_for(M32).settings._replace(
        isolated_cores=isolated, idle="poll", load_balance=True, nic=("eth0", "eth1")
    )
    assert read(config(text)) == wanted


@pytest.mark.parametrize("cpus", ["8-31,^16-17", "8-31,!16-17", '"8-31,!16-17"'])
def test_exclusions_carried_over_from_cpu_partitioning(config, cpus):
    result = planned("--config", config(f"isolated_cores = {cpus}\n"))
    assert (result["housekeeping"], result["isolated"]) == ("0-7,16-17", "8-15,18-31")
    assert warned(result["warnings"], "CCX 16-23 is split")
    assert not set('^!"') & set("".join(result["boot_args"]))


def test_a_file_copied_from_cpu_partitioning(config):
    lines = ["isolated_cores=${f:calc_isolated_cores:1}", "isolated_cores=8-31", "no_balance_cores=8-31"]
    assert "line 1 and again on line 2" in refused("--config", config("\n".join(lines)))
    assert "housekeeping = core-per-socket" in refused("--config", config(lines[0]))
    assert planned("--config", config(lines[1]))["housekeeping"] == "0-7"
    assert "load_balance" in refused("--config", config(lines[2]))


@pytest.mark.parametrize(
    "line, cause, fix",
    [
        ("houskeeping = auto", "unknown setting 'houskeeping'", "'housekeeping'"),
        ("housekeeping = ccx-per-soket", "not a valid value", "'ccx-per-socket'"),
        ("load_balance = ture", "not a valid value", "'true'"),
        ("idle poll", "has no '='", "key = value"),
        ("isolated_cores = 31-8", "runs backwards", "8-31"),
        ("isolated_cores = 8-15 ; 24-31", "not a CPU list", "8-31,^16-17"),
        ("isolated_cores = ^8", "leaves no CPU", "exclusions after"),
        ("isolated_cores = 8-16384", "above the limit of 16,383", "epyc-tune topology"),
        ("hugepage_size = 4M", "not a huge page size", "2M or 1G"),
        ("irq_keep = $(x)", "not a name or pattern", "vfio-*"),
        ("guests = dedicated", "only epyc-kvm-host", "Take it out"),
        ("trim_services = safe cron", "not a valid value", "+ or -"),
        ("trim_services = +sshd", "cannot be trimmed", "Take it out"),
        ("trim_services = +systemd-journald.socket", "cannot be trimmed", "Take it out"),
        ("trim_services = +home.mount", "cannot be trimmed", "Take it out"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_fix(config, line, cause, fix):
    path = config(f"# site\n{line}\n")
    with pytest.raises(UserError) as caught:
        read(path)
    assert caught.value.problem.startswith(f"{path}, line 2: ")
    assert cause in caught.value.problem
    assert fix in caught.value.fix


def test_files_that_cannot_be_settings(config, tmp_path):
    assert "Save it as UTF-8" in refused("--config", config(CLEAN.encode("utf-16")))
    assert "No such file" in refused("--config", tmp_path / "absent.conf")
    assert "Is a directory" in refused("--config", tmp_path)
    assert "limit of 1 MB" in refused("--config", config("#" * (2**20 + 1)))
    assert read(config("#" * 2**20)) == plan_for(M32).settings


def test_a_megabyte_of_wide_ranges_is_quick(config):
    ranges = [f"{first}-{last}" for first in range(1, 11) for last in range(7000, 16384)]
    start = time.process_time()
    assert read(config("isolated_cores = " + ",".join(ranges))).isolated_cores == frozenset(range(1, 16384))
    with pytest.raises(UserError, match="repeat CPUs"):
        read(config("ccx_map = " + ";".join(ranges)))
    assert time.process_time() - start < 5


def test_set_overrides_the_file_and_its_other_way_of_naming_cpus(config):
    result = planned("--config", config(CLEAN), "--set", "housekeeping=0-1", "--set", "idle=", topology=M32_TEXT)
    assert (result["housekeeping"], result["settings"]["idle"]) == ("0-1", "c1")
    assert result["settings"]["load_balance"] == "true"


def test_trimming_starts_from_the_profiles_level():
    units = plan_for(M32, trim_services="+chronyd -cups").settings.trim_services.units("epyc-lowlatency")
    assert {"chronyd.service", "bluetooth.service"} <= set(units)
    assert not {"cups.service", "cron.service"} & set(units)


def test_kvm_host_keeps_load_balancing():
    assert "guests = dedicated" in refusal(M32, "kvm-host", load_balance="false")


@pytest.mark.parametrize("profile", PROFILES)
def test_a_shipped_file_sets_nothing_and_each_example_works(config, profile):
    name = f"epyc-{profile}"
    path = os.path.join(ROOT, "profiles", f"{name}-variables.conf")
    assert settings_file.read(path) == []
    with open(path, encoding="ascii") as stream:
        examples = re.findall(r"^#(\S.*)", stream.read(), re.MULTILINE)
    assert len(examples) > 7
    for example in examples:
        needed = "nic = eth0\n" if example.startswith("nic_queues") else ""
        chosen = read(config(needed + example), name)
        assert chosen != read(config(needed), name), example
        made = plan.make(M32 if example.startswith("ccx_map") else EPYC_7702, name, chosen)
        assert not warned(made.warnings, "boot_args_drop")


def test_every_setting_is_documented():
    with open(os.path.join(ROOT, "docs", "settings.md"), encoding="utf-8") as stream:
        keys = re.findall(r"^\| `([a-z_]+)` \|", stream.read().split("## Keys")[1].split("\n## ")[0], re.MULTILINE)
    assert sorted(keys) == sorted(settings.Settings._fields)
