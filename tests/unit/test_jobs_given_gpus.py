"""The GPUs that a job was given, by made-up files of the drivers and the batch systems' variables."""

import json
import os

import pytest

from gpu_cases import H200, MI50, MI300, capture
from machines import epyc_tune
from tuned_epyc.errors import UserError
from tuned_epyc.host import gpus as drivers
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import given_gpus
from tuned_epyc.machine import gpus, hwloc

TWO_SOCKETS = "pack:2 [numa] l3:2 core:4 pu:1"
KFD = "sys/class/kfd/kfd/topology/nodes"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Host(str(root))


def four(tmp_path, model):
    return capture(tmp_path, TWO_SOCKETS, *((n // 2, n + 1, model, f"rsmi{n}") for n in range(4)))


def seen(found):
    """Each GPU's number for the job, and its PCI bus."""
    return [(gpu.number, int(gpu.device.address[5:7], 16)) for gpu in found]


@pytest.fixture
def partitioned(tmp_path):
    """Two devices of three GPUs each. The kernel found the second device first, and its first nodes are CPUs."""
    topology = hwloc.load(str(capture(tmp_path, TWO_SOCKETS, (0, 1, MI300), (1, 2, MI300))))
    files = {f"{KFD}/{n}/properties": "cpu_cores_count 8\nsimd_count 0\n" for n in range(6)}
    for n, (bus, part) in enumerate((bus, part) for bus in (2, 1) for part in range(3)):
        minor = 128 + n // 3 * 8 + part
        about = f"simd_count 304\nlocation_id {bus << 8 | part}\ndomain 0\ndrm_render_minor {minor}\n"
        files.update({f"{KFD}/{6 + n}/properties": about, f"dev/dri/renderD{minor}": ""})
    return write(tmp_path, files), topology


def test_amds_driver_counts_partitions_in_the_order_of_its_nodes(partitioned):
    found = drivers.listed(*partitioned)
    assert seen(found) == [(0, 2), (1, 2), (2, 2), (3, 1), (4, 1), (5, 1)]
    assert found[4].file == "/dev/dri/renderD137"
    assert not drivers.hides_some(partitioned[0])


def test_gpus_that_a_job_cannot_open_have_no_number(partitioned, tmp_path):
    host, topology = partitioned
    (tmp_path / "dev/dri/renderD128").unlink()
    (tmp_path / KFD / "7/properties").unlink()
    assert seen(drivers.open_to_us(host, drivers.listed(host, topology))) == [(0, 2), (1, 1), (2, 1), (3, 1)]
    assert drivers.hides_some(host)


def test_nvidias_device_files_need_not_be_in_pci_order(tmp_path):
    topology = hwloc.load(str(four(tmp_path, H200)))
    about = "Model: \t\t NVIDIA H200\nGPU UUID: \t GPU-{0}{0}ab\nDevice Minor: \t {1}\nGPU Excluded:\t {2}\n"
    files = {
        f"proc/driver/nvidia/gpus/0000:0{bus}:00.0/information": about.format(bus, 4 - bus, "No" if bus > 1 else "Yes")
        for bus in range(1, 5)
    }
    host = write(tmp_path, files)
    listed = drivers.listed(host, topology)
    assert [gpu.file for gpu in drivers.open_to_us(host, listed)] == ["/dev/nvidia2", "/dev/nvidia1", "/dev/nvidia0"]
    assert seen(given_gpus.among({"CUDA_VISIBLE_DEVICES": "GPU-44"}, listed, True)) == [(2, 4)]
    write(tmp_path, {"dev/nvidiactl": "", "dev/nvidia0": ""})
    assert seen(drivers.open_to_us(host, listed)) == [(0, 4)]


@pytest.mark.parametrize(
    ("model", "variables", "numbers"),
    [
        (H200, {}, [0, 1, 2, 3]),
        (H200, {"CUDA_VISIBLE_DEVICES": "3, 1"}, [3, 1]),
        (H200, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, []),
        (H200, {"SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        (H200, {"SLURM_JOB_GPUS": "2,3", "SLURM_STEP_GPUS": "3"}, [3]),
        (MI50, {"ROCR_VISIBLE_DEVICES": "2,3"}, [2, 3]),
        (MI50, {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, [3]),
        (MI50, {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3", "GPU_DEVICE_ORDINAL": "2,3"}, [2, 3]),
    ],
)
def test_only_the_gpus_in_the_jobs_variables_are_used(tmp_path, model, variables, numbers):
    given = given_gpus.among(variables, gpus.of(hwloc.load(str(four(tmp_path, model)))), True)
    assert seen(given) == [(number, number + 1) for number in numbers]
    for gpu in given:
        # A rank inherits the job's variables, and none of them may lead it to another GPU or to none.
        rank = {name: text for name, text in {**variables, **gpu.variables}.items() if not name.startswith("SLURM")}
        assert rank.pop(gpu.variable) == str(gpu.number)
        assert set(rank.values()) <= {"0", "PCI_BUS_ID"}


def test_in_a_cgroup_slurms_numbers_for_the_whole_node_are_not_the_jobs(tmp_path):
    usable = gpus.renumbered(gpus.of(hwloc.load(str(four(tmp_path, H200))))[2:])
    assert seen(given_gpus.among({"SLURM_JOB_GPUS": "2,3"}, usable, False)) == [(0, 3), (1, 4)]


@pytest.mark.parametrize(("value", "message"), [("4", "from 0 to 3"), ("MIG-1a", "MIG instance"), ("0", "PCI_BUS_ID")])
def test_a_gpu_that_cannot_be_told_is_refused(tmp_path, value, message):
    models = [H200] * 3 + [H200.replace("2335", "20b0") if value == "0" else H200]
    path = capture(tmp_path, TWO_SOCKETS, *((0, bus, model) for bus, model in enumerate(models)))
    with pytest.raises(UserError, match=message):
        given_gpus.among({"CUDA_VISIBLE_DEVICES": value}, gpus.of(hwloc.load(str(path))), True)


def test_pin_places_ranks_beside_the_jobs_gpus(tmp_path):
    def pin(form, **variables):
        options = ("--topology", four(tmp_path, H200), "--profile", "hpc", "--ranks-per", "gpu", "--format", form)
        return epyc_tune("pin", *options, env={**os.environ, "CUDA_VISIBLE_DEVICES": "2,3", **variables})

    def placed(**variables):
        return [(rank["gpu"], rank["cpus"]) for rank in json.loads(pin("json", **variables).stdout)["ranks"]]

    assert placed(SLURM_JOB_ID="1") == [(2, "8-11"), (3, "12-15")]
    # A login shell's variable is about its own machine.
    assert len(placed()) == 4
    assert "may use none" in pin("json", SLURM_JOB_ID="1", CUDA_VISIBLE_DEVICES="").stderr
    assert "cannot tell which" in pin("json", SLURM_JOB_ID="1", CUDA_VISIBLE_DEVICES="0,1").stderr
    assert "named no GPU" not in pin("json", SLURM_JOB_ID="1").stderr
    assert "on its other nodes" in pin("srun", SLURM_JOB_ID="1", SLURM_JOB_NUM_NODES="2").stderr
    assert "srun --gpu-bind=none " in pin("srun", SLURM_JOB_ID="1", SLURM_GPUS_PER_TASK="1").stdout


def test_a_batch_job_that_was_given_no_gpu_is_told_that_it_uses_all(tmp_path):
    options = ("--topology", four(tmp_path, H200), "--profile", "hpc", "--ranks-per", "gpu")
    assert "named no GPU" in epyc_tune("pin", *options, env={**os.environ, "SLURM_JOB_ID": "1"}).stderr
