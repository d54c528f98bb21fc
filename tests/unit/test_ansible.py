"""The Ansible role's lint, variables and templates. Nothing here runs the role itself: tests/guest does."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from machines import ROOT
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles, settings, settings_file
from tuned_epyc.verify import waivers

ANSIBLE = Path(ROOT, "packaging/ansible")
ROLE = ANSIBLE / "roles/epyc"

# Variables that the role accepts, as a user types them in YAML.
ACCEPTED = r"""
epyc_settings:
  boost: off
  sev: off
  load_balance: yes
  idle:
  migration_cost_ns: 0
  nic: ["0000:41:00.0", eth1]
  isolated_cores: [8-15, 24, ^9]
  ccx_map: [0-7, [8, 9-15]]
  hugepages: {node1: 8G, node0: 512}
  trim_services: [strict, -cron]
  irq_keep: |
    vfio-*
    mlx5_*
  boot_args_add: "quiet\nguests=dedicated"
epyc_waivers:
  sysctl.vm.swappiness: "the installer\nirq.affinity = sets it"
  tasks.strays:
"""
REFUSED = {
    "address": ("epyc_settings: {nic: 0000:41:00.0}", "Put it in quotes"),
    "addresses": ("epyc_settings: {nic: [eth0, 0000:41:00.0]}", "Put it in quotes"),
    "mask": ("epyc_settings: {housekeeping: 0xf}", "Put it in quotes"),
    "comment": ('epyc_settings: {isolated_cores: "8-15 # one\\n24-31"}', "would start a comment"),
    "key": ('epyc_settings: {"idle = poll\\nboost": "on"}', "write a plain name"),
    "unwaivable": ("epyc_waivers: {profile.active: why}", "not a check that can be waived"),
    "no_id": ("epyc_waivers: {swappiness: why}", "not a check that can be waived"),
}
LINES = 'epyc_settings: {ccx_map: "0-7;\\n\\n8-15\\n", housekeeping: "0-1,\\r\\n8"}'


def run(folder, *command, cwd=ANSIBLE):
    private = {"ANSIBLE_HOME": str(folder / "home"), "ANSIBLE_REMOTE_TMP": str(folder), "XDG_CACHE_HOME": str(folder)}
    environment = {**os.environ, **private, "ANSIBLE_ROLES_PATH": str(ROLE.parent), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, cwd=cwd, env=environment, input="", capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    """Checks each case's variables and fills in the templates, with one host per case. Returns folder and log."""
    folder = tmp_path_factory.mktemp("ansible")
    cases = {"accepted": ACCEPTED, "lines": LINES, **{name: text for name, (text, _) in REFUSED.items()}}
    (folder / "host_vars").mkdir()
    for name, text in cases.items():
        (folder / "host_vars" / f"{name}.yml").write_text(text)
    template = {
        "src": f"{ROLE}/templates/{{{{ item }}}}.j2",
        "dest": f"{folder}/{{{{ inventory_hostname }}}}.{{{{ item }}}}",
    }
    tasks = [
        {"import_role": {"name": "epyc", "tasks_from": "variables"}},
        {"template": template, "loop": ["settings", "waivers"]},
    ]
    (folder / "play.yml").write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]))
    options = ["-c", "local", "-i", ",".join(cases), "-e", "ansible_python_interpreter=/usr/bin/python3"]
    return folder, run(folder, "ansible-playbook", *options, "play.yml", cwd=folder)[1]


def read_settings(path):
    return settings.build(profiles.KVM_HOST, settings_file.read(str(path)))


def test_ansible_lint_is_silent(tmp_path):
    status, output = run(tmp_path, "ansible-lint", "--offline", "--strict", "--profile=production", "--project-dir=.")
    assert status == 0, output


def test_the_playbook_parses(tmp_path):
    status, output = run(tmp_path, "ansible-playbook", "--syntax-check", "-i", "nowhere,", "site.yml")
    assert status == 0, output


def test_the_spec_the_defaults_and_the_manual_agree():
    options = yaml.safe_load((ROLE / "meta/argument_specs.yml").read_text())["argument_specs"]["main"]["options"]
    defaults = yaml.safe_load((ROLE / "defaults/main.yml").read_text())
    assert {name: option["default"] for name, option in options.items()} == defaults
    assert set(map(profiles.full_name, options["epyc_profile"]["choices"])) == set(profiles.DEFAULTS)
    documented = re.findall(r"^\| `(epyc_\w+)`", Path(ROOT, "docs/fleet.md").read_text(), re.MULTILINE)
    assert set(documented) == {*defaults, *re.findall(r"epyc_\w+", (ANSIBLE / "site.yml").read_text())}


def test_yaml_values_mean_what_they_would_in_the_file(rendered, tmp_path):
    (tmp_path / "typed").write_text(
        "boost = off\nmigration_cost_ns = 0\nnic = 0000:41:00.0 eth1\nisolated_cores = 8,10-15,24\n"
        "ccx_map = 0-7; 8-15\nhugepages = node0:512, node1:8G\ntrim_services = strict -cron\n"
        "irq_keep = vfio-* mlx5_*\nboot_args_add = quiet guests=dedicated\n"
    )
    assert read_settings(rendered[0] / "accepted.settings") == read_settings(tmp_path / "typed")


def test_the_lines_of_a_value_are_its_items(rendered):
    texts = settings.to_text(read_settings(rendered[0] / "lines.settings"))
    assert (texts["ccx_map"], texts["housekeeping"]) == ("0-7; 8-15", "0-1,8")


def test_each_waiver_stays_on_its_line(rendered, tmp_path):
    path = tmp_path / waivers.PATH.lstrip("/")
    path.parent.mkdir(parents=True)
    path.write_text((rendered[0] / "accepted.waivers").read_text())
    assert waivers.read(Host(str(tmp_path))) == {
        "sysctl.vm.swappiness": "the installer irq.affinity = sets it",
        "tasks.strays": "no reason given",
    }


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_would_be_misread_is_refused(rendered, name):
    folder, log = rendered
    assert re.search(rf"^failed: \[{name}\].*{REFUSED[name][1]}", log, re.MULTILINE), log
    assert not list(folder.glob(f"{name}.*"))
