"""`pin --ranks-per gpu` on made-up machines. No GPU takes part."""

import json
import os
import random
import subprocess

import pytest

from gpu_cases import BMC, BUILT_IN, ETHERNET, H200, INFINIBAND, MI50, MI300, ROCE, capture, check_gpu_layout
from machines import epyc_tune, machine
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import layout
from tuned_epyc.jobs.layout import Request
from tuned_epyc.machine import hwloc, stored
from tuned_epyc.machine.model import Device

NPS2 = "pack:2 numa:2 l3:2 core:4 pu:1"
SERVER = [
    (0, 0x01, BMC, "card0"),
    (0, 0x02, ETHERNET, "eno1"),
    (1, 0x11, ROCE, "eno2", "mlx5_0"),
    (1, 0x13, H200, "card1"),
    (1, 0x1A, INFINIBAND, "ib0", "mlx5_1"),
    (1, 0x21, H200),
    (1, 0x22, INFINIBAND, "ib1", "mlx5_2"),
    (2, 0x81, H200),
    (3, 0xC1, INFINIBAND, "ib2", "mlx5_3"),
]


@pytest.fixture
def pin(tmp_path):
    def run(cards, *options, description=NPS2):
        path = capture(tmp_path, description, *cards)
        return epyc_tune("pin", "--topology", path, "--profile", "hpc", "--ranks-per", "gpu", *options)

    return run


def ranks(done, *fields):
    assert done.returncode == 0, done.stderr
    return [tuple(rank[name] for name in fields) for rank in json.loads(done.stdout)["ranks"]]


def test_each_gpu_gets_a_ccx_of_its_own_and_the_nearest_infiniband_adapter(pin):
    done = pin(SERVER, "--format", "json")
    assert ranks(done, "gpu", "gpu_address", "nic", "cpus") == [
        (0, "0000:13:00.0", "mlx5_1", "8-11"),
        (1, "0000:21:00.0", "mlx5_2", "12-15"),
        (2, "0000:81:00.0", "mlx5_3", "16-19"),
    ]
    assert done.stderr == ""
    assert "2    4    2   mlx5_3  16-19" in pin(SERVER).stdout


def test_fewer_ranks_or_threads_on_request(pin):
    done = pin(SERVER, "--ranks", 2, "--threads-per-rank", 2, "--format", "json")
    assert ranks(done, "gpu", "threads") == [(0, [8, 10]), (2, [16, 18])]
    assert ranks(pin(SERVER, "--ranks", 1, "--cpus", "16-31", "--format", "json"), "gpu", "cpus") == [(2, "16-23")]


def test_with_too_few_ccxs_ranks_divide_one(pin):
    done = pin([(1, bus, H200) for bus in range(4)], "--format", "json")
    assert ranks(done, "cpus") == [("8-9",), ("12-13",), ("10-11",), ("14-15",)]
    assert "too few CCXs near GPUs 0-3, so their ranks divide a CCX" in done.stderr
    assert "UCX_NET_DEVICES is not set" in done.stderr


def test_a_gpu_beside_no_usable_core_gets_the_other_node_of_its_socket(pin):
    done = pin([(2, 1, H200)], "--cpus", "0-15,24-31", "--format", "json")
    assert ranks(done, "cpus") == [("24-31",)]
    assert "no core beside GPU 0" in done.stderr


def test_unknown_locality_and_plain_ethernet_are_warned_of(pin):
    done = pin([(None, 1, H200), (None, 2, H200), (None, 3, ETHERNET, "ens5")], "--format", "appfile", "--", "./a")
    assert "taskset -c 16-31 " in done.stdout
    assert done.stdout.endswith("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 UCX_NET_DEVICES=ens5 ./a\n")
    assert "does not say which NUMA node" in done.stderr
    assert "uses TCP" in done.stderr


def test_adapters_that_are_equally_near_are_all_used(pin):
    cards = [(None, 1, INFINIBAND, "mlx5_0"), (None, 2, INFINIBAND, "mlx5_1"), (None, 3, H200), (None, 4, H200)]
    assert sorted(ranks(pin(cards, "--format", "json"), "nic")) == [("mlx5_0",), ("mlx5_1",)]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([(0, 1, MI50, "rsmi1"), (1, 2, MI50, "rsmi0")], [(0, "0000:02:00.0"), (1, "0000:01:00.0")]),
        ([(0, 1, MI50, "renderD129"), (1, 2, MI50, "renderD128")], [(0, "0000:02:00.0"), (1, "0000:01:00.0")]),
        ([(0, 1, BUILT_IN, "renderD128"), (0, 2, MI50, "renderD129")], [(1, "0000:02:00.0")]),
        ([(0, 1, MI50), (0, 2, MI50)], [(0, "0000:01:00.0"), (1, "0000:02:00.0")]),
    ],
)
def test_amds_gpus_are_numbered_as_rocm_does(pin, cards, expected):
    done = pin(cards, "--format", "json")
    assert ranks(done, "gpu", "gpu_address") == expected
    assert f" ROCR_VISIBLE_DEVICES={expected[0][0]} " in pin(cards, "--format", "appfile").stdout


@pytest.mark.parametrize("each", [1, 2])
@pytest.mark.parametrize("partitions", [1, 3, 6])
def test_a_device_that_is_several_gpus_gives_each_rank_one_on_its_own_socket(pin, partitions, each):
    cards = [(n, n + 1, MI300, *(f"rsmi{n * partitions + p}" for p in range(partitions))) for n in range(4)]
    done = pin(cards, "--ranks-per-gpu", each, "--format", "json", description="pack:4 [numa] l3:3 core:8 pu:1")
    found = ranks(done, "gpu", "threads")
    assert [gpu for gpu, _ in found] == [gpu for gpu in range(4 * partitions) for _ in range(each)]
    assert all(cpu // 24 == gpu // partitions for gpu, cpus in found for cpu in cpus)
    used = [cpu for _, cpus in found for cpu in cpus]
    assert used == sorted(set(used))
    assert (len(used) == 96) != ("leaves 32 cores idle" in done.stderr)


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ([(0, 1, BMC), (0, 2, BUILT_IN)], [], "a display chip does not count"),
        ([(0, bus, H200) for bus in range(9)], [], "need a core each"),
        ([(0, 1, MI50), (1, 2, MI50)], [], "no driver names them"),
        ([(0, 1, MI300, "renderD128"), (1, 2, MI300, "renderD136")], [], "can be several GPUs"),
        ([(0, 1, MI300, "rsmi0", "rsmi1"), (1, 2, MI300, "rsmi3")], [], "can be several GPUs"),
        (SERVER, ["--ranks-per-gpu", 5], "need a core each"),
        (SERVER, ["--ranks-per-gpu", 2, "--ranks", 3], "a multiple of 2"),
        (SERVER, ["--ranks", 4], "the limit with these options is 3"),
        (SERVER, ["--threads-per-rank", 5], "the limit here is 4"),
        (SERVER, ["--format", "rankfile"], "cannot give a rank its GPU"),
        (SERVER, ["--format", "intelmpi"], "Name your program after --"),
    ],
)
def test_refusals(pin, cards, options, message):
    done = pin(cards, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_srun_gives_each_rank_its_variables_and_a_strange_name_never_reaches_the_shell(pin):
    line = pin([*SERVER, (2, 0x82, INFINIBAND, "mlx$(exit 1) x")], "--format", "srun", "--", "env").stdout
    srun = 'srun() { shift 2; SLURM_LOCALID=2 "$@"; }; eval "$1"'
    seen = subprocess.check_output(["sh", "-c", srun, "sh", line], env={"PATH": os.defpath}, encoding="utf-8").split()
    assert {"CUDA_VISIBLE_DEVICES=2", "UCX_NET_DEVICES=mlx5_3:1"} <= set(seen)


def test_the_callers_own_variables_are_heeded(tmp_path):
    topology = hwloc.load(str(capture(tmp_path, NPS2, *SERVER)))

    def make(devices):
        return layout.make(topology, topology.online, Request(ranks_per="gpu", adapters=devices))

    def chosen(devices):
        return [rank.gpu.variables["UCX_NET_DEVICES"] for rank in make(devices).ranks]

    assert chosen("mlx5_0:1,mlx5_3:2") == ["mlx5_0:1", "mlx5_0:1", "mlx5_3:2"]
    assert chosen("^mlx5_1:1") == ["mlx5_2:1", "mlx5_2:1", "mlx5_3:1"]
    with pytest.raises(UserError, match="names no adapter"):
        make("mlx5_9:1")


def test_a_stored_topology_keeps_its_gpus_and_one_of_1_3_0_still_opens(tmp_path):
    topology = hwloc.load(str(capture(tmp_path, NPS2, *SERVER)))
    data = json.loads(json.dumps(stored.to_json(topology)))
    assert stored.from_json(data) == topology
    data["devices"] = [{key: device[key] for key in ("address", "kind", "names", "cpus")} for device in data["devices"]]
    assert stored.from_json(data).devices == tuple(Device(*device[:4]) for device in topology.devices)


def test_the_rules_hold_on_random_machines():
    rng, made = random.Random(20), 0
    for _ in range(200):
        sizes = [rng.randint(2, 8) for _ in range(rng.randint(1, 4))]
        topology = machine(rng.randint(1, 2), rng.choice([1, 2, 4]), cores=sizes, threads=rng.randint(1, 2))
        homes = [topology.online, *topology.ccxs, *topology.sockets, *(node.cpus for node in topology.nodes)]
        cards = [Device(f"0000:{n:02}:00.0", "gpu", (), rng.choice(homes), "0302", "10de:2335") for n in range(8)]
        cards = cards[: rng.randint(1, 8)]
        pool = topology.online - rng.choice([frozenset(), topology.cores[0], topology.ccxs[0]]) or topology.online
        try:
            check_gpu_layout(
                topology._replace(devices=tuple(cards)), pool, [c.address for c in cards], rng.random() < 0.5
            )
        except UserError as error:
            assert "need a core each" in str(error)
        else:
            made += 1
    assert made > 150
