"""Stand-ins for the boot loaders' programs, over a fake tree. Each follows the source that its docstring names."""

import fnmatch
import os
import re
import struct

from fake_host import GRUB_TOOLS
from tuned_epyc import process
from tuned_epyc.process import Result
from tuned_epyc.reconciler import life_cycle

EFI_VARIABLES = "/sys/firmware/efi/efivars"
SOURCE = "/etc/kernel/cmdline"
OK = Result(0, "", "")


def boot_with_systemd_boot(host):
    host.put(f"{EFI_VARIABLES}/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f", "\0".join("\6systemd-boot 257"))


def turn_on_secure_boot(host):
    host.put(f"{EFI_VARIABLES}/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c", "\6\0\0\0\1")


def write_efi_file(host, path, line, is_signed=False):
    """A PE32+ file with one section, .cmdline."""
    optional = bytes(144) + struct.pack("<II", 0, 8 * is_signed) + bytes(88)
    header = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I4sHH12xHH", 0x40, b"PE", 0x8664, 1, len(optional), 0) + optional
    content = line.encode().ljust(1024, b"\0")
    section = struct.pack("<8sIIII16x", b".cmdline", len(line), 0x1000, len(content), 512)
    os.makedirs(os.path.dirname(host.path(path)), exist_ok=True)
    with open(host.path(path), "wb") as stream:
        stream.write((header + section).ljust(512, b"\xff") + content)


def ukify(host):
    def run(verb, *options):
        values = dict(option[2:].split("=", 1) for option in options)
        write_efi_file(host, values["output"], values["cmdline"], "secureboot-private-key" in values)
        return OK

    return run


def bootctl_list(host, esp, shown_as=None):
    """show_boot_entry() in systemd's bootspec.c, as in version 257."""
    paths = sorted(host.glob(esp + "/loader/entries/*.conf") + host.glob(esp + "/EFI/Linux/*.efi"), reverse=True)
    pattern = re.findall(r"^default (.*)", host.get(esp + "/loader/loader.conf") or "", re.MULTILINE)
    chosen = [path for path in paths if pattern and fnmatch.fnmatch(os.path.basename(path), pattern[0])]
    blocks = []
    for path in paths:
        text, source = host.read(path), f"{shown_as or esp}/{path[len(esp) :]} (on the EFI System Partition)"
        fields = [("title", "Linux" + " (default)" * (path == (chosen or paths)[0])), ("source", source)]
        if path.endswith(".conf"):
            fields += re.findall(r"^(linux) +(.*)", text, re.MULTILINE)
            fields += [("options", " ".join(re.findall(r"^options +(.*)", text, re.MULTILINE)))]
        else:
            fields += [("linux", path), ("options", host.read_bytes(path)[512:].rstrip(b"\0").decode())]
        for other in host.glob(esp + "/loader/addons/*.addon.efi"):
            fields += [("global-addon", other), ("options", "`-of the addon")]
        blocks.append("".join(f"{name:>13}: {value}\n" for name, value in fields))
    return Result(0, "\n".join(blocks), "")


def kernel_install(host, esp, version, as_image=False):
    """systemd's 90-loaderentry.install and 60-ukify.install."""
    lines = host.read(SOURCE if host.exists(SOURCE) else "/proc/cmdline").splitlines()
    line = " ".join(
        word
        for line in lines
        if not line.startswith("#")
        for word in line.split()
        if not word.startswith(("initrd=", "BOOT_IMAGE="))
    )
    if as_image:
        write_efi_file(host, f"{esp}/EFI/Linux/id-{version}.efi", line)
    else:
        host.put(f"{esp}/loader/entries/id-{version}.conf", f"title Linux\noptions    {line}\nlinux /{version}/linux")


class Proxmox:
    """zz-proxmox-boot in proxmox-kernel-helper. Each ESP is the folder /esp/UUID, which nothing else can see."""

    def __init__(self, host, has_grub):
        self.host, self.has_grub, self.refreshes = host, has_grub, 0
        self.skipped, self.unmountable = set(), set()
        reads_drop_ins(host)
        host.put("/etc/kernel/proxmox-boot-uuids", "AAAA-0001\nAAAA-0002\nDEAD-0003")
        for uuid in ("AAAA-0001", "AAAA-0002"):
            host.put(f"/dev/disk/by-uuid/{uuid}", "")
        host.tools.update({"proxmox-boot-tool": self.refresh, "unshare": self.unshare})

    def refresh(self, verb="refresh"):
        assert verb == "refresh"
        self.refreshes += 1
        host = self.host
        for uuid in set(host.names("/dev/disk/by-uuid")) - self.skipped:  # It exits 0 all the same.
            if self.has_grub:
                host.put(f"/esp/{uuid}/grub/grub.cfg", grub_mkconfig(host))
            else:
                line = host.read(SOURCE if host.exists(SOURCE) else "/proc/cmdline").splitlines()[0]
                host.put(f"/esp/{uuid}/loader/loader.conf", "default proxmox-*")
                host.put(f"/esp/{uuid}/loader/entries/proxmox-6.8.conf", f"options  {line}\nlinux    /vmlinuz")
        return OK

    def unshare(self, _mount, _sh, _c, script, device, program, *words):
        esp = "/esp/" + os.path.basename(device)
        assert script.startswith('mount -r "$0" /mnt')
        if os.path.basename(device) in self.unmountable:
            return Result(99, "", "mount: wrong fs type")
        if program == "bootctl":
            return bootctl_list(self.host, esp, "/mnt")
        return process.run([program, *(word.replace("/mnt", self.host.path(esp)) for word in words)])


def reads_drop_ins(host):
    """Gives the host Debian's grub-mkconfig."""
    with open(GRUB_TOOLS + "/../sbin/grub-mkconfig") as script:
        host.put("/usr/sbin/grub-mkconfig", script.read())


def _shell(host, script):
    """Runs the script with a real shell, after the files that grub-mkconfig reads."""
    drop_ins = host.glob("/etc/default/grub.d/*.cfg") if host.exists("/usr/sbin/grub-mkconfig") else []
    sourced = "".join(f'. "$0{path}"\n' for path in ["/etc/default/grub", *drop_ins])
    result = process.run(["sh", "-ec", sourced + script.replace("/etc/tuned/", "$0/etc/tuned/"), host.root])
    assert result.status == 0, result.err
    return result.out


def _sections(host, scripts):
    """grub-mkconfig's loop over /etc/grub.d, with 00_tuned as it was before TuneD 2.25."""
    tuned = '. /etc/tuned/bootcmdline; echo "set tuned_params=\\"$TUNED_BOOT_CMDLINE\\""'
    scripts = {"00_header": "echo load_env; echo 'set default=\"${saved_entry}\"'", "00_tuned": tuned, **scripts}
    for path in host.glob("/etc/grub.d/0*"):
        assert os.access(host.path(path), os.X_OK)
        scripts[os.path.basename(path)] = host.read(path)
    marked = "### BEGIN /etc/grub.d/{0} ###\n{1}### END /etc/grub.d/{0} ###\n"
    return "".join(marked.format(name, _shell(host, scripts[name])) for name in sorted(scripts))


def grub_mkconfig(host, kernels=("6.1",)):
    """Debian's 10_linux: an entry, and a submenu with two for each kernel, whose every line is indented."""
    entry = """entry() {
        printf '%s\\n' "menuentry '$1' {" "linux /vmlinuz-$2 $3" "initrd /initrd-$2" "}" | sed "s/^/$indent/"
    }
    all="$GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT"
    """
    advanced = "".join(f'entry {k} {k} "$all"; entry {k}-recovery {k} "single $GRUB_CMDLINE_LINUX"\n' for k in kernels)
    menu = f'entry Linux {kernels[0]} "$all"; echo "submenu Advanced {{"; indent="\t"\n{advanced}echo "}}"'
    return _sections(host, {"10_linux": entry + menu})


def grub2_mkconfig(host, replaces_options=True):
    """Red Hat's 10_linux. Fedora's and RHEL 9's replace each entry's options, and RHEL 8's sets only kernelopts."""
    line = " ".join(_shell(host, 'echo "ro $GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT"').split())
    if replaces_options:
        if host.changed_at(SOURCE) < host.changed_at("/etc/default/grub"):
            host.put(SOURCE, line)
        for path in host.glob("/boot/loader/entries/*.conf"):
            host.put(path, re.sub("(?m)^options.*", f"options {line}", host.read(path)))
    if "epyc-tune apply --bls-entries" in (host.get("/etc/grub.d/11_tuned_epyc") or ""):
        assert life_cycle.mend_bls_entries(host).failures == []
    kernelopts = "set kernelopts='ro $GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT'"
    host.put("/boot/grub2/grub.cfg", _sections(host, {"10_linux": f'echo "{kernelopts}"; echo blscfg'}))


def grubby(host, ids):
    """display_info_values() in Fedora's grubby-bls."""
    text = "".join(f'index={index}\nargs="ro"\ntitle="Linux"\nid="{name}"\n' for index, name in enumerate(ids))
    host.tools["grubby"] = lambda option: Result(0, text, "") if option == "--info=ALL" else Result(1, "", "")


def rpm_ostree(host, kargs):
    """`rpm-ostree kargs`, as TuneD's plugin_bootloader.py uses it. Deleting an absent argument is an error."""

    def run(verb, *options):
        for option, word in (option.split("=", 1) for option in options):
            if option == "--delete" and word not in kargs:
                return Result(1, "", f"error: No karg '{word}' found")
            {"--delete": kargs.remove, "--append": kargs.append}[option](word)
        return Result(0, "" if options else " ".join(kargs) + "\n", "")

    host.tools["rpm-ostree"] = run
