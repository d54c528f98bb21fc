"""A real kubelet, with containerd and no cluster, on a node with isolation = dynamic. The tests run in order."""

import hashlib
import io
import json
import subprocess
import tarfile

import pytest

import steps
from harness.host import CACHE
from steps import HOUSEKEEPING, ISOLATED, activate, failed, out, verify
from tuned_epyc import cpulist

EXTRA_PACKAGES = ["containerd", "busybox-static", "iptables"]

VERSION = "1.34.3"
IMAGE = "epyc.invalid/sleep:1"
DROP_IN = "/etc/kubernetes/kubelet.conf.d/50-epyc.conf"
CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true}}
"""
CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"webhook": {"enabled": False}, "anonymous": {"enabled": True}},
    "authorization": {"mode": "AlwaysAllow"},
    "address": "127.0.0.1",
    "cgroupDriver": "systemd",
    "staticPodPath": "/etc/kubernetes/manifests",
}
KUBELET = "/usr/local/bin/kubelet --config=/etc/kubernetes/kubelet.json --config-dir /etc/kubernetes/kubelet.conf.d"


def kubelet_program(version):
    prefix = CACHE / f"kubernetes-{version}"
    if not (prefix / "bin/kubelet").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--override-channels"]
        subprocess.run([*create, "-c", "conda-forge", f"kubernetes-node={version}"], check=True)
    return prefix / "bin/kubelet"


def tar_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def image_of(busybox):
    """An image in the format of `docker save`, which serves as the pods' sandbox too."""
    layer = tar_of({"sleep": busybox})
    layers = {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}
    config = {"architecture": "amd64", "os": "linux", "config": {"Cmd": ["/sleep", "999999"]}, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    texts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    return tar_of({**texts, "layer.tar": layer})


def start_pod(guest, seconds, resources):
    """Returns the pid of the pod's program, which is known by how long it sleeps."""
    container = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "resources": resources}
    spec = {"hostNetwork": True, "containers": [{**container, "command": ["/sleep", str(seconds)]}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod{seconds}"}, "spec": spec}
    guest.write(f"/etc/kubernetes/manifests/{seconds}.json", json.dumps(pod))
    steps.wait_for(guest, f"pgrep -xf '/sleep {seconds}' || {{ sleep 3; false; }}", 400)
    return out(guest, f"pgrep -xf '/sleep {seconds}'")


def start_kubelet(guest, version):
    guest.put(kubelet_program(version), "/usr/local/bin/kubelet")
    guest.run(f"epyc-tune plan --format kubelet --kubernetes-version $(kubelet --version | cut -d' ' -f2) >{DROP_IN}")
    guest.run(f"systemd-run -q --collect --unit=kubelet {KUBELET}")


@pytest.fixture(scope="module", autouse=True)
def _node(guest):
    guest.install_ours()
    steps.configure_lowlatency(guest, "isolation = dynamic\n")
    guest.write("/etc/containerd/config.toml", CONTAINERD)
    guest.write("/etc/kubernetes/kubelet.json", json.dumps(CONFIG))
    guest.run("mkdir /etc/kubernetes/manifests /etc/kubernetes/kubelet.conf.d; ip link set lo up")
    activate(guest, "epyc-lowlatency")
    guest.reboot()
    guest.write("/root/image.tar", image_of(bytes.fromhex(out(guest, "od -An -vtx1 /bin/busybox"))))
    guest.run("ip route add default via 10.0.2.2; ctr -n k8s.io images import /root/image.tar")
    start_kubelet(guest, VERSION)


def test_a_guaranteed_pod_gets_the_whole_cores_of_one_ccx_and_other_pods_the_rest(guest):
    own = cpulist.parse(steps.affinity(guest, start_pod(guest, 70001, {"limits": {"cpu": "4", "memory": "64Mi"}})))
    assert cpulist.to_text(own) in ISOLATED.split(",")
    shared = start_pod(guest, 70002, {})
    assert cpulist.parse(steps.affinity(guest, shared)) == cpulist.parse(ISOLATED) - own
    assert verify(guest, 0)["kubelet.reserved"]["status"] == "passed"


def test_the_drop_in_keeps_the_kubelets_other_thresholds_of_eviction(guest):
    fetch = "import ssl, urllib.request as r; c = ssl._create_unverified_context()\n"
    fetch += "print(r.urlopen('https://127.0.0.1:10250/configz', context=c).read().decode())"
    running = json.loads(guest.run("python3 -", input=fetch).stdout)["kubeletconfig"]
    assert (running["reservedSystemCPUs"], running["memoryManagerPolicy"]) == (HOUSEKEEPING, "Static")
    assert {"memory.available", "nodefs.available"} <= set(running["evictionHard"])


def test_verify_fails_when_the_kubelet_reserves_other_cpus(guest):
    guest.run(f"sed -i 's/^reservedSystemCPUs.*/reservedSystemCPUs: \"0-1\"/' {DROP_IN}")
    assert failed(verify(guest, 1)) == {"kubelet.reserved"}


def test_an_older_kubelet_takes_the_drop_in_for_its_version(guest):
    guest.run("systemctl stop kubelet; rm /etc/kubernetes/manifests/* /var/lib/kubelet/*_manager_state")
    guest.run("systemctl kill -s KILL kubepods.slice")
    start_kubelet(guest, "1.33.4")
    own = steps.affinity(guest, start_pod(guest, 70003, {"limits": {"cpu": "4", "memory": "64Mi"}}))
    assert own in ISOLATED.split(",")
