"""The Ansible role's lint, variables and templates, and its tasks for workloads. tests/guest runs the whole role."""

import json
import os
import re
import shutil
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
epyc_workloads:
  feed:
    units: [a.service, 'b@x\x2dy.service']
    near: "0000:41:00.0"
    threads: rx[01]:fifo50 pub
    share_l3: yes
    irqs: []
  batch: {node: 0, share_l3: off, cores: , irqs: !unsafe "$HOME `id` {{ 1 }} it's"}
  spare:
"""
WORKLOADS = r"""# Ansible writes this file from epyc_workloads.

[feed]
units = a.service b@x\x2dy.service
near = 0000:41:00.0
threads = rx[01]:fifo50 pub
share_l3 = true

[batch]
node = 0
share_l3 = false
irqs = $HOME `id` {{ 1 }} it's

[spare]
"""
REFUSED = {
    "address": ("epyc_settings: {nic: 0000:41:00.0}", "Put it in quotes"),
    "addresses": ("epyc_settings: {nic: [eth0, 0000:41:00.0]}", "Put it in quotes"),
    "mask": ("epyc_settings: {housekeeping: 0xf}", "Put it in quotes"),
    "comment": ('epyc_settings: {isolated_cores: "8-15 # one\\n24-31"}', "would start a comment"),
    "key": ('epyc_settings: {"idle = poll\\nboost": "on"}', "write a plain name"),
    "workload_bracket": ('epyc_workloads: {"a]b": {}}', "write a plain name"),
    "workload_newline": ('epyc_workloads: {"a\\n": {}}', "write a plain name"),
    "workload_octal": ("epyc_workloads: {010: {}}", "quoted if it is a number"),
    "workload_text": ("epyc_workloads: {a: cores}", "a mapping with plain keys"),
    "workload_key": ('epyc_workloads: {a: {"node = 0\\ncores": 1}}', "a mapping with plain keys"),
    "workload_lines": ('epyc_workloads: {a: {units: [a, "b\\n[c]"]}}', "as one line or a list"),
    "workload_return": ('epyc_workloads: {a: {units: "b\\rcores = 2"}}', "as one line or a list"),
    "workload_mapping": ("epyc_workloads: {a: {threads: [rx: fifo50]}}", "as one line or a list"),
    "workload_comment": ('epyc_workloads: {a: {threads: "GC#0"}}', "would start a comment"),
    "workload_semicolon": ('epyc_workloads: {a: {threads: [rx, ";tx"]}}', "would start a comment"),
    "workload_address": ("epyc_workloads: {a: {near: 0000:41:00.0}}", "Put a PCI address in quotes"),
    "unwaivable": ("epyc_waivers: {profile.active: why}", "not a check that can be waived"),
    "no_id": ("epyc_waivers: {swappiness: why}", "not a check that can be waived"),
}
LINES = 'epyc_settings: {ccx_map: "0-7;\\n\\n8-15\\n", housekeeping: "0-1,\\r\\n8"}'

# Stands in for every command that tune.yml runs. It logs its calls, and keeps the host's state in files.
STUB = r"""#!/bin/sh
cd "$FAKE_HOST" || exit 2
echo "${0##*/} $*" >>calls
check() { printf '{"id": "%s", "status": "failed", "waiver": "", "expected": 0, "actual": 1, "fix": 2}\n' "$1"; }
case "${0##*/} $1" in
"epyc-tune plan")
    cat >/dev/null  # Ansible fails a command that exits before its input is written.
    [ "$8" != --workloads ] || cat "$9" >planned
    if [ -e full ]; then echo "$9, line 3: no room" >&2; exit 2; fi
    echo '{"profile": "epyc-lowlatency"}' ;;
"epyc-tune apply")
    echo 'Nothing to change.'
    if [ -e workloads.restart ]; then printf '%s\n' "note: to finish, run: systemctl restart a 'b\\x2d'" >&2; fi
    if [ -e removed ]; then rm removed; echo "note: to finish, run: systemctl restart gone" >&2; fi ;;
"tuned-adm profile") rm -f removed plan.settings ;;
"systemctl restart") rm -f workloads.restart; shift 2; printf '%s\n' "$@" >restarted ;;
"epyc-verify --format")
    [ "$3" != --strict ] || [ ! -e advised ] || touch hardware.pcie_links
    checks=$(for id in *.*; do [ ! -e "$id" ] || check "$id"; done | paste -sd,)
    status=$((${#checks} > 0))
    echo "{\"active_profiles\": [\"epyc-lowlatency\"], \"result\": \"failed\", \"exit_status\": $status,"
    echo "\"checks\": [$checks]}" ;;
esac
"""
INSTALLED = "etc/tuned/epyc-workloads.conf"
ONE = "epyc_workloads: {a: {cores: 1}}\n"
ONE_FILE = "# Ansible writes this file from epyc_workloads.\n\n[a]\ncores = 1\n"
RESTART = "epyc_restart_workloads: true\n"
# A fake host's variables, its installed workloads, and its state. A name with a dot is a check that fails.
HOSTS = {
    "unmanaged": ("{}", "by hand", []),
    "emptied": ("epyc_workloads: {}\n" + RESTART, ONE_FILE, ["removed"]),
    "reloaded": (ONE + RESTART, "old", ["removed", "plan.settings", "workloads.restart"]),
    "named": (ACCEPTED, "old", ["workloads.restart"]),
    "later": (ONE + RESTART, ONE_FILE, ["workloads.restart"]),
    "drifted": (ONE, ONE_FILE, ["workloads.restart", "irq.affinity"]),
    "full": (ONE, "old", ["full"]),
    "advised": ("{}", "", ["advised"]),
    "rejected": ("epyc_strict: true", "", ["advised"]),
    "accepted": ("epyc_strict: true", "", []),
    "checked": (ONE + RESTART, "old", ["workloads.restart"]),
}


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
        {"template": template, "loop": ["settings", "waivers", "workloads"]},
    ]
    (folder / "play.yml").write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]))
    options = ["-c", "local", "-i", ",".join(cases), "-e", "ansible_python_interpreter=/usr/bin/python3"]
    return folder, run(folder, "ansible-playbook", *options, "play.yml", cwd=folder)[1]


def copy_role_for_fake_hosts(folder):
    """The copy has each host's folder in place of /etc/tuned and /run/tuned-epyc, and manages no service."""
    for path in Path(shutil.copytree(ROLE, folder / "roles/fake"), "tasks").iterdir():
        text = re.sub(r"(/etc/tuned|/run/tuned-epyc)\b", rf"{folder}/{{{{ inventory_hostname }}}}\1", path.read_text())
        path.write_text(re.sub(r"ansible.builtin.systemd:\n(    .*\n)+", "ansible.builtin.debug:\n", text))
    (folder / "bin").mkdir()
    for command in ("epyc-tune", "epyc-verify", "tuned-adm", "systemctl"):
        (folder / "bin" / command).write_text(STUB)
        (folder / "bin" / command).chmod(0o755)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Runs tune.yml on each of HOSTS. Returns a reader of the hosts' files, and the log."""
    folder = tmp_path_factory.mktemp("hosts")
    copy_role_for_fake_hosts(folder)
    (folder / "host_vars").mkdir()
    for name, (variables, installed, state) in HOSTS.items():
        (folder / "host_vars" / f"{name}.yml").write_text(variables)
        for path, text in {INSTALLED: installed, "run/tuned-epyc/plan.json": "", **dict.fromkeys(state, "")}.items():
            (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / path).write_text(text)
            (folder / name / path).chmod(0o644)
    environment = {"PATH": f"{folder}/bin:/usr/bin:/bin", "FAKE_HOST": f"{folder}/{{{{ inventory_hostname }}}}"}
    tasks = [{"import_role": {"name": "fake", "tasks_from": "tune"}}]
    play = {"hosts": "all", "gather_facts": False, "environment": environment, "tasks": tasks}
    (folder / "play.yml").write_text(json.dumps([play]))
    command = ["ansible-playbook", "-c", "local", "-i", ",".join(HOSTS), "play.yml"]
    command += ["-e", "ansible_python_interpreter=/usr/bin/python3", "-e", "ansible_pipelining=true"]
    log = "".join(run(folder, *command, *more, cwd=folder)[1] for more in (["-l!checked"], ["-lchecked", "--check"]))
    return lambda name, path: (folder / name / path).read_text() if (folder / name / path).exists() else None, log


def read_settings(path):
    return settings.build(profiles.KVM_HOST, settings_file.read(str(path)))


def test_ansible_lint_is_silent(tmp_path):
    status, output = run(tmp_path, "ansible-lint", "--offline", "--strict", "--profile=production", "--project-dir=.")
    assert status == 0, output


def test_the_playbook_parses(tmp_path):
    status, output = run(tmp_path, "ansible-playbook", "--syntax-check", "-i", "nowhere,", "site.yml", "gather.yml")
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


def test_workloads_are_written_as_a_user_would_type_them(rendered):
    assert (rendered[0] / "accepted.workloads").read_text() == WORKLOADS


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


def test_only_a_refusal_or_drift_stops_a_host(tuned):
    failures = dict(re.findall(r"^(\w+) +: ok=.* failed=(\d+)", tuned[1], re.MULTILINE))
    assert failures == {name: str(int(name in ("full", "drifted", "rejected"))) for name in HOSTS}, tuned[1]


def test_advice_counts_only_if_that_is_asked_for(tuned):
    read, log = tuned
    assert re.search(r"fatal: \[rejected\].*hardware.pcie_links", log)
    assert [name for name in HOSTS if "--strict" in read(name, "calls")] == ["rejected", "accepted"]


def test_unset_workloads_leave_the_file_alone(tuned):
    read, _ = tuned
    assert read("unmanaged", INSTALLED) == "by hand"
    assert not re.search("--workloads|apply", read("unmanaged", "calls"))


def test_no_workloads_remove_the_file(tuned):
    read, _ = tuned
    assert "[" not in read("emptied", "planned")
    assert (read("emptied", INSTALLED), read("emptied", "restarted")) == (None, "gone\n")


def test_the_workloads_that_were_planned_are_written(tuned):
    read, _ = tuned
    assert read("named", "planned").strip() == read("named", INSTALLED).strip() == WORKLOADS.strip()


def test_workloads_that_do_not_fit_change_nothing(tuned):
    read, log = tuned
    assert re.search(r"fatal: \[full\].*epyc_workloads: no room", log)
    assert (read("full", INSTALLED), read("full", "etc/tuned/epyc-lowlatency-variables.conf")) == ("old", None)


def test_units_are_named_and_not_restarted_by_default(tuned):
    read, log = tuned
    assert re.search(r"\[named\] => {\s+.*To finish, run: systemctl restart a 'b", log)
    assert read("named", "restarted") is None


def test_a_later_run_restarts_the_units(tuned):
    assert tuned[0]("later", "restarted").split() == ["a", r"b\x2d"]


def test_an_activation_does_not_lose_the_units_of_a_removed_workload(tuned):
    assert tuned[0]("reloaded", "restarted").split() == ["a", r"b\x2d", "gone"]


def test_unchanged_workloads_do_not_repair_drift(tuned):
    assert "apply" not in tuned[0]("drifted", "calls")


def test_check_mode_plans_the_workloads_and_enacts_nothing(tuned):
    read, log = tuned
    assert (read("checked", "planned").strip(), read("checked", INSTALLED)) == (ONE_FILE.strip(), "old")
    assert not re.search("apply|restart", read("checked", "calls"))
    assert "Would enact the workloads, and restart" in log
