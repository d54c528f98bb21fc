"""A node's line for slurm.conf, and what is read from that file."""

import os

import pytest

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
