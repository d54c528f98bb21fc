"""The text format of Prometheus."""

from typing import Dict, Sequence, Tuple

Sample = Tuple[Dict[str, str], float]

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def family(name: str, kind: str, meaning: str, samples: Sequence[Sample]) -> str:
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
    return "\n".join(lines + [f"{name}{_labels(labels)} {value}" for labels, value in samples])


def _labels(labels: Dict[str, str]) -> str:
    pairs = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in labels.items())
    return pairs and "{" + pairs + "}"
