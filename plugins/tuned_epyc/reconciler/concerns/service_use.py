"""Whether a service that `strict` would trim is in use, or is about to be."""

import re

from tuned_epyc.host.system import Host


def in_use(host: Host, unit: str) -> str:
    """Returns the reason to keep the service running, or an empty string."""
    name = unit.rpartition(".")[0]
    if name in ("rpcbind", "nfs-client") and _uses_nfs(host):
        return "NFS is mounted, or is in fstab or autofs"
    if name == "mdmonitor" and re.search(r"^md", host.get("/proc/mdstat") or "", re.MULTILINE):
        return "there is an md array"
    if name == "lvm2-monitor" and _uses_watched_volumes(host):
        return "there is an LVM snapshot, thin pool or mirror"
    if name in ("libvirtd", "virtlogd") and _has_guests(host):
        return "a guest is running or starts at boot"
    if name == "wpa_supplicant" and (host.glob("/sys/class/net/*/wireless") or _has_8021x(host)):
        return "an interface is wireless or uses 802.1X"
    if name == "dnsmasq" and re.search(
        r"^nameserver\s+(127\.0\.0\.1|::1)\s*$", host.get("/etc/resolv.conf") or "", re.MULTILINE
    ):
        return "names are resolved on this host"
    return ""


def _uses_nfs(host: Host) -> bool:
    mounts = "\n".join(host.get(path) or "" for path in ("/etc/fstab", "/proc/self/mounts"))
    # systemd's own automounts also show as autofs mounts, so look for the autofs daemon's master map instead.
    return bool(re.search(r"^\s*[^#\s]\S*\s+\S+\s+nfs4?\s", mounts, re.MULTILINE)) or host.exists("/etc/auto.master")


def _uses_watched_volumes(host: Host) -> bool:
    names = (host.get(path) or "" for path in host.glob("/sys/block/dm-*/dm/name"))
    return any(re.search(r"-(cow|tpool)$|_(tdata|[mr]image_[0-9]+)$", name) for name in names)


def _has_guests(host: Host) -> bool:
    return bool(host.glob("/run/libvirt/qemu/*.pid") or host.glob("/etc/libvirt/qemu/autostart/*"))


def _has_8021x(host: Host) -> bool:
    folders = ("/etc/NetworkManager/system-connections", "/run/NetworkManager/system-connections")
    paths = [path for folder in (*folders, "/etc/sysconfig/network*") for path in host.glob(folder + "/*")]
    return any(re.search(r"\[802-1x\]|IEEE8021X", host.get(path) or "") for path in paths)
