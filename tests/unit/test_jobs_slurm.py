"""A node's line for slurm.conf, and what is read from that file."""

import os
import re

import pytest

from gpu_cases import MI50, MI300, capture
from machines import EPYC_7702_TEXT, M32, epyc_tune, machine, without
from test_jobs_pin import EPYC_9654, pin
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import slurm_conf


def test_slurm_reserves_housekeeping_by_abstract_id():
    assert pin(EPYC_7702_TEXT, "--set", "housekeeping=auto", "--format", "slurm") == (
        "NodeName=DEFAULT CPUs=256 Boards=1 SocketsPerBoard=2 CoresPerSocket=64 ThreadsPerCore=2 "
        "RealMemory=262144 CpuSpecList=0-7,128-135"
    )


def test_slurm_with_l3_sockets_and_nothing_reserved():
    line = pin(EPYC_7702_TEXT, "--format", "slurm", "--slurm-socket", "l3cache")
    assert "SocketsPerBoard=32 CoresPerSocket=4 " in line
    assert "CpuSpecList" not in line


def test_slurm_is_not_told_of_memory_that_a_description_does_not_name():
    assert pin(EPYC_9654, "--format", "slurm").endswith("CoresPerSocket=96 ThreadsPerCore=1")


def test_slurm_refuses_what_a_node_line_cannot_say():
    with pytest.raises(UserError, match="count of threads"):
        slurm_conf.node_line(without(M32, [9]), "n1", "package", frozenset())
    with pytest.raises(UserError, match="differ in size"):
        slurm_conf.node_line(machine(cores=[4, 2]), "n1", "l3cache", frozenset())


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ClusterName=a\nslurmdparameters = config_overrides,L3cache_as_socket\r\n", "l3cache"),
        ("SlurmdParameters=numa_node_as_socket", "numa_node"),
        ("#SlurmdParameters=l3cache_as_socket\nSlurmdParameters=x # numa_node_as_socket", "package"),
        ("NodeName=n07 CPUs=256 Parameters=l3cache_as_socket", "l3cache"),
        ("NodeName=n7,n070,m07,n[1-9],n[08-12] Parameters=l3cache_as_socket", "package"),
        ('NodeName=a[1,2],n[01,05-09] \\\r\n  parameters="numa_node_as_socket"', "numa_node"),
        ("NodeName=alias NodeHostname=n[0-1][6-7] Parameters=l3cache_as_socket", "l3cache"),
        ("NodeName=DEFAULT Parameters=l3cache_as_socket\nNodeName=n07\nNodeName=DEFAULT Parameters=x", "l3cache"),
        ("NodeName=n07\nNodeName=DEFAULT Parameters=l3cache_as_socket", "package"),
        ("SlurmdParameters=numa_node_as_socket\nNodeName=n07 Parameters=l3cache_as_socket", "l3cache"),
        ("Include slurm.conf\nInclude /nodes.conf\nInclude missing.conf", "l3cache"),
    ],
)
def test_slurm_socket_follows_slurm_conf(tmp_path, monkeypatch, text, kind):
    monkeypatch.setenv("SLURM_CONF", "/slurm.conf")
    (tmp_path / "slurm.conf").write_text(text)
    (tmp_path / "nodes.conf").write_text("NodeName=n07 Parameters=l3cache_as_socket")
    assert slurm_conf.parameters(Host(str(tmp_path)), "n07").socket == kind
    (tmp_path / "run/slurm/conf").mkdir(parents=True)
    (tmp_path / "slurm.conf").rename(tmp_path / "run/slurm/conf/slurm.conf")
    assert slurm_conf.parameters(Host(str(tmp_path)), "n07").socket == kind


@pytest.mark.parametrize(
    ("text", "options", "parameters"),
    [
        ("NodeName=NAME Parameters=allow_ecores,l3cache_as_socket", [], "allow_ecores,l3cache_as_socket"),
        ("NodeName=NAME Parameters=l3cache_as_socket", ["--slurm-socket", "numa_node"], "numa_node_as_socket"),
        ("NodeName=NAME Parameters=l3cache_as_socket", ["--slurm-socket", "package"], ""),
        ("SlurmdParameters=l3cache_as_socket", [], ""),
        ("SlurmdParameters=l3cache_as_socket", ["--slurm-socket", "package"], ""),
        ("", ["--slurm-socket", "l3cache", "--slurm-per-node"], "l3cache_as_socket"),
    ],
)
def test_the_line_keeps_the_nodes_own_parameters(tmp_path, text, options, parameters):
    (tmp_path / "slurm.conf").write_text(text.replace("NAME", os.uname().nodename.partition(".")[0]))
    done = epyc_tune(
        "pin", "--format", "slurm", *options, env={**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf")}
    )
    assert (done.returncode, done.stdout.strip().partition(" Parameters=")[2]) == (0, parameters)
    assert ("other sockets" in done.stderr) == ("Slurmd" in text and bool(options))


def for_slurm(tmp_path, cards, *options):
    # The kernel's numbers take turns between the sockets, and Slurm's do not.
    path = capture(tmp_path, "pack:2 numa:2 l3:1 core:2 pu:2(indexes=0,8,2,10,4,12,6,14,1,9,3,11,5,13,7,15)", *cards)
    return epyc_tune("pin", "--topology", path, "--profile", "hpc", "--format", *options)


def test_gres_has_whole_sockets_of_cores_in_slurms_numbering(tmp_path):
    cards = [(1, 1, MI50, "renderD129"), (2, 2, MI50, "renderD128")]
    by_package = for_slurm(tmp_path, cards, "gres")
    assert by_package.stdout.splitlines() == [
        "Name=gpu File=/dev/dri/renderD128 Cores=4-7",
        "Name=gpu File=/dev/dri/renderD129 Cores=0-3",
    ]
    assert "--slurm-socket numa_node" in by_package.stderr
    by_node = for_slurm(tmp_path, cards, "gres", "--slurm-socket", "numa_node")
    assert (re.findall(r"Cores=(\S+)", by_node.stdout), by_node.stderr) == (["4-5", "2-3"], "")


def test_gres_has_a_line_for_each_partition_and_says_that_it_assumed_the_files(tmp_path):
    cards = [(0, 1, MI300, "rsmi0", "rsmi1"), (2, 2, MI300, "rsmi2", "rsmi3")]
    done = for_slurm(tmp_path, cards, "gres")
    assert re.findall(r"renderD(\d+) Cores=(\S+)", done.stdout) == [
        ("128", "0-3"),
        ("129", "0-3"),
        ("136", "4-7"),
        ("137", "4-7"),
    ]
    assert done.stdout.startswith("# No driver names the device files")
    assert for_slurm(tmp_path, cards, "slurm").stdout.endswith(" Gres=gpu:4\n")


def test_without_known_gpus_there_is_a_node_line_but_no_gres(tmp_path):
    for cards, cause in (([], "has no GPU"), ([(0, 1, MI300)], "are not known")):
        line, gres = for_slurm(tmp_path, cards, "slurm"), for_slurm(tmp_path, cards, "gres")
        assert line.returncode == 0 and "Gres" not in line.stdout
        assert ("has no Gres" in line.stderr) == bool(cards)
        assert (gres.returncode, gres.stdout) == (2, "") and cause in gres.stderr
