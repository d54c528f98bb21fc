"""Generated configurations of each boot loader: no edit loses a word, and leaving restores each entry's words.

Each line is written from a list of words, so what an entry should hold is known without any parser of ours."""

import random

import pytest

import fake_loaders
from fake_host import FakeHost
from fake_loaders import SOURCE
from test_boot_grub import ENTRIES, editenv
from tuned_epyc.bootloader import loaders, tuned_variable
from tuned_host import GRUB, next_boot

SEEDS = pytest.mark.parametrize("seed", range(12))
ROOT = "root=/dev/mapper/rescue-root"
THEIRS = ["ro", "quiet", "iommu=pt", "acpi_osi=Windows 2015", "a=b#c", "linux", "dyndbg=file x.c +p", "x=a -- b", "fi"]
OURS = ["iommu=pt", "isolcpus=managed_irq,4-7", "nohz_full=4-7", "skew_tick=1", "tsc=nowatchdog"]
REMARKS = ["# it's a remark", "# linux /old iommu=pt \\ }", '# options "open', "#"]


def command_line(rng, may_end=True):
    for_init = ["--", "emergency", rng.choice(OURS)] if may_end and rng.random() < 0.25 else []
    return [ROOT, *rng.sample(THEIRS, rng.randint(0, 5)), *for_init]


def for_kernel(rng, word):
    """The kernel's own quoting: around the word or around its value."""
    name, _, value = word.partition("=")
    return rng.choice([f'"{word}"', f'{name}="{value}"']) if " " in word else word


def for_grub(rng, word):
    spellings = [for_kernel(rng, word), word.replace(" ", "\\ ")]
    return rng.choice(spellings if "--" in word else [*spellings, f"'{word}'"])


def joined(rng, words, gaps=(" ", "  ", "\t")):
    return words[0] + "".join(rng.choice(gaps) + word for word in words[1:])


def remarks(rng):
    return "".join(remark + "\n" for remark in rng.sample(REMARKS, rng.randint(0, 2)))


def with_ours(words, ours, doubles):
    """GRUB's variable holds all our words, and the other loaders get only those that the entry lacks."""
    end = words.index("--") if "--" in words else len(words)
    return [*words[:end], *(word for word in ours if doubles or word not in words[:end]), *words[end:]]


def check(rng, host, entries, spared, choose, doubles, regenerate=lambda: None):
    """Installs two plans in turn and leaves. `entries` has each entry's words, and `choose` makes one the default."""
    for ours in (sorted(rng.sample(OURS, 3)), sorted(rng.sample(OURS, rng.randint(1, 5))), []):
        choose(next(iter(entries)))
        if ours:
            assert loaders.install(host, ours)[-1].startswith("Reboot to finish")
        else:
            loaders.clear(host, False)
        if rng.random() < 0.5:
            regenerate()
        for name, words in entries.items():
            choose(name)
            assert next_boot(host) == with_ours(words, [] if name in spared else ours, doubles), name


def texts(host, *patterns):
    return {path: host.read_exactly(path) for pattern in patterns for path in host.glob(pattern)}


@pytest.fixture
def host(tmp_path):
    found = FakeHost(tmp_path)
    found.put("/proc/cmdline", ROOT)
    tuned_variable.save(found, [])
    return found


def chooser(host, path="/boot/grub/grubenv"):
    return lambda name: editenv(host, path, "set", f"saved_entry={name}")


@SEEDS
def test_entries_in_grub_cfg(host, seed):
    rng, entries = random.Random(seed), {}

    def entry(name, words, kernel="/vmlinuz"):
        entries[name] = words
        line = joined(rng, [kernel, *(for_grub(rng, word) for word in words)], (" ", "\t", " \\\n", " \\\n\t  "))
        end = rng.choice(["\n", " \n", " # not \\\n", "; ", " \\\n\n"])
        linux = rng.choice(["linux", "linuxefi", "linux16"])
        return (
            f"menuentry '{name.split('>')[-1]}' {{\n{remarks(rng)}\techo 'a\nlinux b'\n\t{linux} {line}{end}true\n}}\n"
        )

    generated = entry("Linux", command_line(rng)) + entry("Rescue", command_line(rng), "/vmlinuz-0-rescue")
    generated += "submenu More {\n" + "".join(entry(f"More>k{n}", command_line(rng)) for n in range(rng.randint(1, 3)))
    generated += entry("More>Recovery", ["single", *command_line(rng)]) + "}\n"
    sections = {
        "00_header": 'load_env\nset default="${saved_entry}"\n' + remarks(rng),
        "00_tuned": rng.choice(['set tuned_params=""\n', ""]),
        "10_linux": generated,
        "40_custom": entry("Mine", command_line(rng)),
    }
    marked = "### BEGIN /etc/grub.d/{0} ###\n{1}### END /etc/grub.d/{0} ###\n"
    before = "".join(marked.format(*section) for section in sections.items())
    host.save(GRUB, before)
    check(rng, host, entries, ("Rescue", "More>Recovery", "Mine"), chooser(host), doubles=True)
    assert host.read_exactly(GRUB).replace(" $tuned_params", "") == before


def write_defaults(rng, host):
    """Assigns the command line twice, over continued lines. Returns the words of each variable."""
    first, last = command_line(rng, may_end=False), rng.sample(THEIRS, 2)
    line = joined(rng, [for_kernel(rng, word) for word in first], (" ", " \\\n  "))
    host.put("/etc/default/grub", f"{remarks(rng)}GRUB_CMDLINE_LINUX='{line}'\nGRUB_CMDLINE_LINUX_DEFAULT=lost")
    paths = ["/etc/default/grub", *["/etc/default/grub.d/50-cloud.cfg"] * host.exists("/usr/sbin/grub-mkconfig")]
    line = " \\\n".join(for_kernel(rng, word).replace('"', '\\"') for word in last)
    path = rng.choice(paths)
    host.put(path, f'{host.get(path) or ""}\nGRUB_CMDLINE_LINUX_DEFAULT="{line}"\n{remarks(rng)}')
    return first, last


@SEEDS
def test_entries_that_grub_mkconfig_makes(host, seed):
    rng = random.Random(seed)
    if seed % 3:
        fake_loaders.reads_drop_ins(host)
    first, last = write_defaults(rng, host)

    def regenerate():
        host.put(GRUB, fake_loaders.grub_mkconfig(host, ["6.12", "6.1"]))

    regenerate()
    entries = {"Linux": first + last, "Advanced>6.1": first + last, "Advanced>6.12-recovery": ["single", *first]}
    check(rng, host, entries, ["Advanced>6.12-recovery"], chooser(host), True, regenerate)


def write_entries(rng, host, folder, spell, splits_options):
    snapshot = f"{'7e' * 16}-a559d3a-6.1.0-1"
    entries = {name: command_line(rng) for name in ["id-6.12", "id-6.1", "id-5.10"][: rng.randint(1, 3)]}
    entries.update({"id-0-rescue": command_line(rng), snapshot: command_line(rng)})
    for name, words in entries.items():
        gaps = (" ", "  ", "\t", "\noptions ") if splits_options else (" ", "  ", "\t")
        options = joined(rng, [spell(rng, word) for word in words], gaps)
        host.save(f"{folder}/{name}.conf", f"{remarks(rng)}linux /vmlinuz\noptions {options} \n{remarks(rng)}")
    return entries, ["id-0-rescue", snapshot]


def write_source(rng, host, words):
    line = joined(rng, [for_kernel(rng, word) for word in words], (" ", "\t", "\n", "\r\n", "\n# it's\n"))
    host.save(SOURCE, remarks(rng) + line + rng.choice(["", "\n", " \n\n#\n"]))


@SEEDS
def test_grubs_bls_entries(host, seed):
    rng = random.Random(seed)
    host.put("/boot/grub2/grub.cfg", f'{remarks(rng)}load_env\nset default="${{saved_entry}}"\nblscfg')
    entries, spared = write_entries(rng, host, ENTRIES, for_grub, splits_options=False)
    write_source(rng, host, command_line(rng))
    before = texts(host, ENTRIES + "/*", SOURCE, "/boot/grub2/grub.cfg")
    check(rng, host, entries, spared, chooser(host, "/boot/grub2/grubenv"), doubles=True)
    assert texts(host, *before) == before


@SEEDS
@pytest.mark.parametrize("as_image", [False, True])
def test_systemd_boot(host, seed, as_image):
    rng, esp = random.Random(seed), "/boot/efi"
    fake_loaders.boot_with_systemd_boot(host)
    host.tools.update(bootctl=lambda *_: fake_loaders.bootctl_list(host, esp), ukify=fake_loaders.ukify(host))
    words = command_line(rng, may_end=not as_image)
    write_source(rng, host, words)
    entries, spared = ({}, []) if as_image else write_entries(rng, host, esp + "/loader/entries", for_kernel, True)
    before = texts(host, esp + "/loader/entries/*", SOURCE)
    entries["id-7.0"] = words

    def install_kernel():
        fake_loaders.kernel_install(host, esp, "7.0", as_image)

    install_kernel()
    if as_image:
        before = texts(host, esp + "/EFI/Linux/*", SOURCE)
    regenerate = (lambda: None) if as_image else install_kernel
    check(
        rng, host, entries, spared, lambda n: host.put(esp + "/loader/loader.conf", f"default {n}.*"), False, regenerate
    )
    assert texts(host, *before) == before


@SEEDS
@pytest.mark.parametrize("has_grub", [False, True])
def test_proxmox(host, seed, has_grub):
    rng = random.Random(seed)
    tool = fake_loaders.Proxmox(host, has_grub)
    if has_grub:
        first, last = write_defaults(rng, host)
        words = first + last
    else:
        fake_loaders.boot_with_systemd_boot(host)
        words = command_line(rng)
        host.save(SOURCE, joined(rng, [for_kernel(rng, word) for word in words]) + "\nunread iommu=pt\n")
    before = texts(host, SOURCE, "/etc/default/grub")
    tool.refresh()
    check(rng, host, {"Linux": words}, [], lambda name: None, False, tool.refresh)
    assert texts(host, *before) == before


@pytest.mark.parametrize("text", [ROOT + ' x="open', ROOT + ' x="a\n-- b"'])
def test_if_the_command_line_for_new_kernels_would_not_read_back_nothing_is_written(host, text):
    fake_loaders.boot_with_systemd_boot(host)
    host.tools["bootctl"] = lambda *_: fake_loaders.bootctl_list(host, "/boot")
    fake_loaders.kernel_install(host, "/boot", "6.1")
    host.put(SOURCE, text)
    before = texts(host, ENTRIES + "/*", SOURCE)
    assert f"not installed: {SOURCE} would not read back" in loaders.install(host, OURS)[0]
    assert texts(host, *before) == before
