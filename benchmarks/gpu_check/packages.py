"""Which packages the parts need, which of them work here, and wheels to stand in for the rest.

python -m benchmarks.gpu_check.packages FILE    surveys this machine into a JSON file
python -m benchmarks.gpu_check.packages         prints the requirements of `make gpu-wheels`
"""

import importlib
import importlib.metadata
import json
import platform
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.runs import ROOT

TRAINER = (
    "torch",
    "numpy",
    "annotated-types",
    "hydra-core",
    "omegaconf",
    "packaging",
    "psutil",
    "pydantic",
    "pyyaml",
    "rich",
    "safetensors",
    "tabulate",
)
TESTS = "pytest", "pytest-timeout", "pytest-xdist"
_ALL = *TRAINER, *TESTS, "transformers", "triton"
_WITH_THE_MACHINE = "torch", "triton"  # they must match its driver, and each other
_MODULES = {"hydra-core": "hydra", "pyyaml": "yaml", "pytest-xdist": "xdist"}


@dataclass
class Survey:
    """The packages, GPU and expert backends that work on this machine."""

    versions: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # with the reason
    unsupported: list[str] = field(default_factory=list)  # requirements that a version here fails
    gpu: str | None = None
    backends: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.gpu or "NO GPU: torch sees none, so everything runs on the CPU."
        yield ", ".join(f"{package} {version}" for package, version in self.versions.items())
        for requirement in self.unsupported:
            yield f"The version here is not the supported one, {requirement}. It is tried anyway."
        for package, reason in self.missing.items():
            yield f"MISSING: {package} ({reason})"
        if self.missing.keys() - {*_WITH_THE_MACHINE}:
            yield (
                f"To carry packages here, run `make gpu-wheels` with Python "
                f"{sys.version_info.major}.{sys.version_info.minor} on a machine that has an "
                "index, and copy wheels/ along."
            )


def requirements() -> dict[str, str]:
    """Return each package's requirement, as pyproject.toml has it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = *project["dependencies"], *project["optional-dependencies"]["test"]
    by_name = {re.split(r"[^\w-]", line)[0]: line.partition(";")[0] for line in lines}
    return {package: by_name[package] for package in _ALL}


def survey() -> Survey:
    """Import each package, and record its version or why it does not work."""
    found = Survey({"Python": platform.python_version()})
    for package in _ALL:
        try:
            importlib.import_module(_MODULES.get(package, package.replace("-", "_")))
            found.versions[package] = importlib.metadata.version(package)
        except Exception as error:  # a broken installation can raise anything
            found.missing[package] = str(error).strip().partition("\n")[0]
    if "packaging" in found.versions:
        from packaging.requirements import Requirement

        for package, line in requirements().items():
            version = found.versions.get(package)
            if version and not Requirement(line).specifier.contains(version, prereleases=True):
                found.unsupported.append(line)
    if "torch" in found.versions:
        found.gpu = _describe_gpu()
    if not found.missing.keys() & {*TRAINER}:
        from meshmoe.models.moe.backends import BACKENDS

        found.backends = [name for name in BACKENDS if name != "reference"]
    return found


def _describe_gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    memory = f"{card.total_memory / 2**30:.1f} GiB"
    return f"{card.name}, sm{card.major}{card.minor}, {memory}, CUDA {torch.version.cuda}"


def unpack(wheels: Path, target: Path) -> Iterator[str]:
    """Unzip wheels into a folder for PYTHONPATH, which needs no pip. Yield what to report."""
    ours, used = f"cp{sys.version_info.major}{sys.version_info.minor}", 0
    for wheel in sorted(wheels.glob("*.whl")):
        abi = re.search(r"-(cp\d+)-[^-]+$", wheel.stem)
        if abi and abi[1] != ours:
            yield f"Left out {wheel.name}: it is not for this Python, {ours}."
            continue
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
            used += 1
        except (OSError, zipfile.BadZipFile) as error:
            yield f"Left out {wheel.name}: {error}."
    yield f"Wheels from {wheels}, used ahead of the installed packages: {used}."


def main() -> None:
    if len(sys.argv) > 1:
        found = survey()
        Path(sys.argv[1]).write_text(json.dumps(asdict(found)))
        print(f"{len(_ALL) - len(found.missing)} of {len(_ALL)} packages work")
    else:
        print(*(line for name, line in requirements().items() if name not in _WITH_THE_MACHINE))


if __name__ == "__main__":
    main()
