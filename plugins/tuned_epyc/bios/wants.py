"""What each profile wants of the firmware. Verify's advice and `epyc-tune firmware` both read this."""

from math import gcd
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.profiles import EDA, HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.planning.settings import Settings, Sev, Switch

ON, OFF, AUTO = "on", "off", "auto"
PRESET, FREE = "preset", "free"

# Without the IOMMU's interrupt remapping, Linux gives up x2APIC mode. An id then has 8 bits, and 255 means every CPU.
HIGHEST_ID_WITHOUT_IOMMU = 254


class Concept(NamedTuple):
    title: str
    states: Tuple[str, ...] = (ON, OFF)
    loss: str = ""  # The key in COSTS of what is given up if it leaves the state `on`.


CONCEPTS = {
    PRESET: Concept("Preset", (FREE,)),
    "smt": Concept("SMT"),
    "nps": Concept("NUMA nodes per socket", ("0", "1", "2", "4")),
    "l3_as_numa": Concept("L3 as NUMA"),
    "boost": Concept("Boost"),
    "boost_limit": Concept("Boost limit (Fmax)"),
    "c_states": Concept("Core C-states"),
    "determinism": Concept("Determinism", ("performance", "power")),
    "ctdp": Concept("cTDP", ("max", "less")),
    "power_limit": Concept("Package power limit", ("max", "less")),
    "cooling": Concept("Cooling", ("increased", "normal")),
    "l1_prefetcher": Concept("L1 stream prefetcher"),
    "l2_prefetcher": Concept("L2 stream prefetcher"),
    "speculative_stores": Concept("Speculative stores", ("more", "less")),
    "fabric_pstate": Concept("Fabric P-state", ("p0", "other")),
    "df_c_states": Concept("DF C-states"),
    "directory_rinse": Concept("Periodic directory rinse"),
    "xgmi_width": Concept("xGMI link width", ("x16", "other")),
    "xgmi_speed": Concept("xGMI link speed", ("max", "less")),
    "memory_speed": Concept("Memory speed", ("2933", "other")),
    "memory_interleaving": Concept("Memory interleaving", loss="memory_interleaving"),
    "double_refresh": Concept("Memory refresh rate", loss="double_refresh"),
    "patrol_scrub": Concept("Memory patrol scrub", loss="patrol_scrub"),
    "memory_pstates": Concept("Memory P-states"),
    "dram_power_down": Concept("DRAM power-down"),
    "preferred_io": Concept("Preferred I/O"),
    "ten_bit_tags": Concept("PCIe 10-bit tags"),
    "x2apic": Concept("x2APIC"),
    "iommu": Concept("IOMMU", loss="iommu"),
    "svm": Concept("SVM", loss="svm"),
    "sriov": Concept("SR-IOV", loss="sriov"),
    "tsme": Concept("TSME", loss="memory_encryption"),
    "sme": Concept("SME", loss="memory_encryption"),
    "sev": Concept("SEV"),
    "sev_es_asids": Concept("SEV-ES ASID Space Limit"),
    "snp": Concept("SEV-SNP"),
    "snp_memory": Concept("SNP memory coverage"),
    "firmware_first": Concept("Firmware-first error handling", loss="error_handling"),
    "periodic_smi": Concept("Periodic RAS SMI", loss="error_handling"),
    "legacy_usb": Concept("Legacy USB support", loss="legacy_usb"),
    "port_60_64": Concept("Port 60/64 emulation", loss="legacy_usb"),
}

COSTS = {
    "iommu": "No device can be passed to a guest or to DPDK through VFIO, and nothing stops a device's stray DMA.",
    "memory_encryption": "The DIMMs hold plain data, and no guest can use SEV.",
    "svm": "KVM cannot run guests.",
    "sriov": "No device can have virtual functions.",
    "patrol_scrub": "Errors in memory that is seldom read go unseen, and can grow until ECC cannot correct them.",
    "error_handling": "The BMC may no longer log corrected errors or warn of a failing DIMM. Run rasdaemon instead.",
    "legacy_usb": "A USB keyboard or disk, the BMC's virtual ones too, may not work in a legacy boot loader.",
    "double_refresh": "Memory is less protected from Rowhammer, and from errors when it is hot.",
    "memory_interleaving": "A buffer lies on one channel, and gets only that channel's bandwidth.",
}


class Known(NamedTuple):
    """What Linux has seen of the machine. Any part may be unknown."""

    topology: Optional[Topology] = None
    states: Dict[str, str] = {}  # noqa: RUF012
    highest_apic_id: Optional[int] = None
    uses_vfio: bool = False


class Want(NamedTuple):
    concept: str
    states: Tuple[str, ...]  # Each is right, and a change goes to the first. If there is none, any state is right.
    reason: str
    words: str = ""  # For the advice, where the first state's name does not say it.
    waits_for: str = ""  # What the user must do before this may be changed.
    is_by_hand: bool = False  # It takes a number that depends on the part or on the site.

    @property
    def advice(self) -> str:
        return self.words or self.states[0]

    @property
    def title(self) -> str:
        return CONCEPTS[self.concept].title


_SMI = "A system management interrupt stops every core, and Linux cannot mask it."
_NO_PRESET = "A maker's preset locks other settings, at times against this advice."
_PRESET = Want(PRESET, (FREE,), _NO_PRESET, "custom, or one that locks nothing against this advice")
_NO_SMT = Want("smt", (OFF,), "A busy sibling takes part of a core and of its caches.")
_BOOST = Want("boost", (ON,), "Cores run above the base clock while power and heat allow.")
_NO_BOOST = Want("boost", (OFF,), "A clock that follows load and heat makes the time of the same work vary.")
_POWER = Want("determinism", ("power",), "Each processor runs as fast as its own silicon allows.")
_P0 = Want(
    "fabric_pstate",
    ("p0",),
    "A change of the fabric's clock stalls memory and I/O.",
    "P0, with the fabric's own changes off (APBDIS 1)",
)
_AWAKE = Want("df_c_states", (OFF,), "A fabric that sleeps delays the next access to memory.")
_PLAIN = [Want(name, (OFF,), "Encryption adds to the latency of each access to memory.") for name in ("tsme", "sme")]
_X2APIC = Want("x2apic", (AUTO, ON), "A CPU with an APIC id over 254 needs it.", "auto or on")
_NEAR = "Each core's memory is on its nearest channels, which gives the most bandwidth."
_ONE_NODE = "Every channel of a socket serves each core, so large buffers and guests fit in one node."

_WANTS = {
    LOWLATENCY: [
        _NO_SMT,
        Want("nps", ("1",), _ONE_NODE),
        Want("l3_as_numa", (OFF,), "The plan follows the L3 caches already, and more nodes only split the memory."),
        _NO_BOOST,
        Want("c_states", (OFF,), "A core takes tens of microseconds or more to wake from a deep state."),
        Want("determinism", ("performance",), "Every processor of a model then runs at the same speed."),
        Want("cooling", ("increased",), "A cool processor does not lower its clock."),
        *(
            Want(name, (ON,), "Data that is read in order arrives early.")
            for name in ("l1_prefetcher", "l2_prefetcher")
        ),
        _P0,
        _AWAKE,
        Want("directory_rinse", (ON,), "The directory of cached lines is less often full when a core needs an entry."),
        Want("xgmi_width", ("x16",), "The link between sockets stalls while it changes its width.", "forced to x16"),
        Want("memory_interleaving", (OFF,), "AMD's guide to low latency turns it off."),
        Want("double_refresh", (OFF,), "Memory does not answer while it is refreshed.", "1x"),
        Want("patrol_scrub", (OFF,), "The scrubber's reads compete with the application's."),
        Want("memory_pstates", (OFF,), "Memory does not answer while its clock changes."),
        Want("dram_power_down", (OFF,), "The first access to an idle DIMM waits for it to wake."),
        Want("preferred_io", (OFF,), "Priority for one PCIe bus delays the devices on the others."),
        Want("svm", (OFF,), "AMD's guide to low latency turns it off.", "off, unless you run guests"),
        Want("sriov", (OFF,), "AMD's guide to low latency turns it off.", "off, unless you use virtual functions"),
        *_PLAIN,
        Want("firmware_first", (OFF,), f"Each corrected error goes to the firmware. {_SMI}"),
        Want("periodic_smi", (OFF,), f"The firmware polls for errors. {_SMI}"),
        *(
            Want(name, (OFF,), f"The firmware stands in for a keyboard. {_SMI}")
            for name in ("legacy_usb", "port_60_64")
        ),
    ],
    HPC: [
        Want("smt", (), "Some codes gain from it, and others lose.", "as the application prefers"),
        Want("nps", ("4",), _NEAR),
        _BOOST,
        Want("c_states", (ON,), "Idle cores leave their power to the busy ones, which then boost higher."),
        _POWER,
        Want("ctdp", ("max",), "More power lets loaded cores hold a higher clock.", "the part's maximum"),
        Want("power_limit", ("max",), "The lower of this limit and cTDP holds.", "the part's maximum"),
        Want("speculative_stores", ("more",), "AMD's guide to HPC chooses this mode.", "more speculative"),
        _P0,
        _AWAKE,
        Want("xgmi_speed", ("max",), "It limits the bandwidth between sockets.", "the highest (32 Gb/s on EPYC 9004)"),
        Want("ten_bit_tags", (ON,), "A fast adapter can have more requests in flight."),
        _X2APIC,
        *_PLAIN,
    ],
    EDA: [
        _NO_SMT,
        Want("nps", ("2", "1"), "Two nodes keep memory near, and one suits jobs of very mixed sizes."),
        _POWER,
        _P0,
    ],
    KVM_HOST: [
        Want("smt", (ON,), "A guest gets both threads of each of its cores."),
        Want("nps", ("1",), _ONE_NODE),
        _X2APIC,
        Want("svm", (ON,), "KVM needs it."),
        Want("sriov", (ON,), "Virtual functions need it.", "on, if guests get virtual functions"),
    ],
}
_BOOST_LIMITS = {
    LOWLATENCY: "if boost is on, below the peak (AMD used 3,700 MHz on the 3.9 GHz EPYC 7F32)",
    HPC: "set by hand (AMD used 3,700 MHz on the EPYC 9654)",
}
_ROME = Want("memory_speed", ("2933",), "Rome's fabric runs in step with memory only up to this speed.",
             "2933 MT/s, unless bandwidth limits the application", is_by_hand=True)  # fmt: skip


def of(profile: str, settings: Settings, known: Known) -> Dict[str, Want]:
    """By concept, in the order of CONCEPTS. A setting is the site's decision, and replaces the profile's advice."""
    found = {want.concept: want for want in [_PRESET, *_WANTS[profile], *_by_settings(profile, settings)]}
    found["iommu"] = _iommu(profile, known)
    if settings.power_limit not in ("default", "max"):
        found.pop("power_limit", None)
    topology, nps = known.topology, found["nps"]
    counts = _possible(topology, nps.states) if topology else nps.states
    found["nps"] = nps._replace(states=counts, words=" or ".join(f"NPS{count}" for count in counts))
    generation = generations.generation(topology.processor) if topology else None
    if profile == LOWLATENCY and generation and generation.name == "Rome":
        found[_ROME.concept] = _ROME
    has_links = topology is None or len(topology.sockets) > 1
    return {name: found[name] for name in CONCEPTS if name in found and (has_links or not name.startswith("xgmi"))}


def _by_settings(profile: str, settings: Settings) -> Iterator[Want]:
    if settings.boost != Switch.DEFAULT:
        yield _BOOST if settings.boost == Switch.ON else _NO_BOOST
    if profile in _BOOST_LIMITS and settings.boost != Switch.OFF:
        reason = "A clock that every core can hold does not vary."
        yield Want("boost_limit", (ON,), reason, _BOOST_LIMITS[profile], is_by_hand=True)
    needed: List[str] = [] if settings.sev == Sev.OFF else ["sme", "sev"]
    reason = f"Guests under sev = {settings.sev} need it."
    yield from (Want(name, (ON,), reason) for name in needed + (["snp", "snp_memory"] * (settings.sev == Sev.SNP)))
    if needed:
        words = "above the number of SEV-ES and SNP guests; the rest serve plain SEV"
        yield Want("sev_es_asids", () if settings.sev == Sev.SEV else (ON,), reason, words, is_by_hand=True)


def _possible(topology: Topology, counts: Sequence[str]) -> Tuple[str, ...]:
    """The nearest NPS settings that this processor has. Dies must divide evenly over nodes: six allow no NPS4."""
    known = generations.generation(topology.processor)
    dies = len(topology.ccxs_in(topology.sockets[0])) // (known.ccxs_per_die if known else 1)
    return tuple(dict.fromkeys(str(gcd(int(count), dies)) for count in counts))


def _iommu(profile: str, known: Known) -> Want:
    highest, limit = known.highest_apic_id, HIGHEST_ID_WITHOUT_IOMMU
    if profile == KVM_HOST:
        return Want("iommu", (ON,), "A device that is passed to a guest needs it.")
    if known.uses_vfio:
        return Want("iommu", (ON,), "A device is bound to vfio, which needs it.")
    if highest is None:
        reason = f"Without it no CPU with an APIC id above {limit} can start, and this machine's ids are not known."
        if profile != LOWLATENCY:
            return Want("iommu", (ON,), reason)
        ids = "Run this as root on the server, or give --topology a report that root has made there."
        return Want("iommu", (), reason, "off, unless a CPU needs it", ids)
    cost = "It translates each DMA and remaps each interrupt, which takes time."
    if highest <= limit:
        no_need = Want("iommu", (), "No CPU needs it to start.", "on or off")
        return Want("iommu", (OFF,), cost) if profile == LOWLATENCY else no_need
    # Disabling SMT in the firmware drops the thread's bit from each id. Under nosmt the ids keep that bit, and a core
    # has one thread. If the IOMMU is off already, CPUs are missing whatever SMT will be.
    threads = known.topology.threads_per_core if known.topology else 1
    if profile == LOWLATENCY and highest // threads <= limit and known.states.get("iommu") == ON:
        first = (
            "Disable SMT in the firmware first, and check again: with SMT on, some CPUs cannot start without the IOMMU."
        )
        return Want("iommu", (OFF,), cost, "off, once SMT is off", first)
    return Want("iommu", (ON,), f"APIC ids reach {highest}, and without it no CPU above {limit} can start.")
