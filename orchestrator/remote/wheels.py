"""The libraries that the head needs, as wheels for its Python and architecture.

Pip judges environment markers by the machine that it runs on, so it only downloads; the dependencies are followed here.
uv would judge them rightly, but it ignores pip's index settings, and leaves no wheels to carry to an offline laptop.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from functools import cached_property
from importlib import metadata
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from orchestrator.errors import Refusal
from orchestrator.remote.package import FOLDER

Fetch = Callable[[Mapping[str, SpecifierSet]], None]
_OLD_PLATFORMS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Target:
    markers: Mapping[str, str]
    glibc: int
    """Its minor version."""

    def __str__(self) -> str:
        return f"Python {self.markers['python_version']} on {self.markers['platform_machine']}"

    @cached_property
    def platforms(self) -> list[str]:
        names = (
            name for minor in range(self.glibc, 4, -1) for name in (f"manylinux_2_{minor}", _OLD_PLATFORMS.get(minor))
        )
        return [f"{name}_{self.markers['platform_machine']}" for name in (*names, "linux") if name]

    @cached_property
    def tags(self) -> frozenset[tags.Tag]:
        version = Version(self.markers["python_version"]).release
        abi = "cp{}{}".format(*version)
        built = tags.cpython_tags(version, [abi], self.platforms)
        return frozenset([*built, *tags.compatible_tags(version, abi, self.platforms)])

    def needs(self, requirements: Iterable[str], extras: Iterable[str] = ()) -> list[Requirement]:
        environments = [{**self.markers, "extra": extra} for extra in ("", *extras)]
        parsed = map(Requirement, requirements)
        return [one for one in parsed if not one.marker or any(map(one.marker.evaluate, environments))]


def wheels_for(target: Target, note: Callable[[str], None]) -> list[Path]:
    # Pip is needed only here.
    wanted = [one for one in target.needs(_own_requirements()) if one.name != "pip"]
    if given := os.environ.get("ORCHESTRATE_WHEELS"):
        return choose(wanted, target, Path(given).expanduser(), lambda _: None)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrate/wheels"
    return choose(wanted, target, cache, _Downloader(target, cache, note))


def _own_requirements() -> list[str]:
    """A checkout's own file comes first, because an editable install's metadata goes stale."""
    with suppress(OSError, KeyError, ValueError):
        project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        if project["name"] == "orchestrate":
            return list(project["dependencies"])
    return metadata.requires("orchestrate") or []


def choose(wanted: Sequence[Requirement], target: Target, folder: Path, fetch: Fetch) -> list[Path]:
    """Follows the requirements a level at a time, starting again whenever one rules out an earlier choice."""
    limits: dict[str, SpecifierSet] = {}
    chosen: dict[str, Path] = {}
    followed: set[tuple[str, frozenset[str]]] = set()
    level = list(wanted)
    while level:
        named = [(canonicalize_name(one.name), one) for one in level]
        for name, one in named:
            limits[name] = limits.get(name, SpecifierSet()) & one.specifier
        if any(not limits[name].contains(_version(path), prereleases=True) for name, path in chosen.items()):
            chosen, followed, level = {}, set(), list(wanted)
            continue
        new: dict[str, SpecifierSet] = {name: limits[name] for name, _ in named if name not in chosen}
        fetch(new)
        for project, limit in new.items():
            if not (wheel := _best(project, limit, target, folder)):
                fix = "Add it there with `pip download`, or unset ORCHESTRATE_WHEELS to have it fetched."
                raise Refusal(f"{folder} has no wheel of {project}{limit} for {target}.", fix, code="missing_wheel")
            chosen[project] = wheel
        level = []
        for name, one in named:
            if (key := (name, frozenset(one.extras))) not in followed:
                followed.add(key)
                level += target.needs(_requirements_of(chosen[name]), one.extras)
    return sorted(chosen.values())


def _version(wheel: Path) -> Version:
    return parse_wheel_filename(wheel.name)[1]


def _installed(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except (metadata.PackageNotFoundError, ValueError):
        return None


def _best(name: str, limit: SpecifierSet, target: Target, folder: Path) -> Path | None:
    """The version that runs on this machine, else the newest."""
    fitting = []
    for path in sorted(folder.glob("*.whl")):
        with suppress(ValueError):
            project, version, _, supported = parse_wheel_filename(path.name)
            if project == name and supported & target.tags and limit.contains(version, prereleases=True):
                fitting.append(path)
    ours = _installed(name)
    return max(fitting, key=lambda path: (_version(path) == ours, _version(path)), default=None)


def _requirements_of(wheel: Path) -> list[str]:
    try:
        with ZipFile(wheel) as archive:
            (name,) = (one for one in archive.namelist() if one.endswith(".dist-info/METADATA") and one.count("/") == 1)
            return BytesHeaderParser().parsebytes(archive.read(name)).get_all("Requires-Dist", [])
    except (BadZipFile, ValueError):
        raise Refusal(f"{wheel} is damaged.", "Remove it and try again.", code="missing_wheel") from None


class _Downloader:
    def __init__(self, target: Target, cache: Path, note: Callable[[str], None]) -> None:
        self._target, self._cache, self._note = target, cache, note
        self._announced = False

    def __call__(self, limits: Mapping[str, SpecifierSet]) -> None:
        """The versions that run on this machine where the head can have them, else any that fit."""
        ours = {name: version for name, limit in limits.items() if (version := _installed(name)) and version in limit}
        exact = dict(limits) | {name: SpecifierSet(f"=={version}") for name, version in ours.items()}
        if self._download(exact) and (complaint := self._download(limits)):
            message = f"The libraries for the head ({self._target}) could not be fetched: {complaint}"
            fix = "Check that `pip download` works here, or set ORCHESTRATE_WHEELS to a folder of wheels."
            raise Refusal(message, fix, code="missing_wheel")

    def _download(self, limits: Mapping[str, SpecifierSet]) -> str:
        """Returns what went wrong."""
        missing = [
            f"{name}{limit}" for name, limit in limits.items() if not _best(name, limit, self._target, self._cache)
        ]
        if not missing:
            return ""
        if not self._announced:
            self._announced = True
            self._note(f"Fetching libraries for the head ({self._target}) into {self._cache}.")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-input", "--only-binary=:all:"]
        command += ["--disable-pip-version-check", "--implementation=cp"]
        command.append(f"--python-version={self._target.markers['python_version']}")
        command += [f"--platform={platform}" for platform in self._target.platforms]
        self._cache.mkdir(parents=True, exist_ok=True)
        # Only a whole wheel gets into the cache.
        with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
            try:
                done = subprocess.run([*command, "--dest", scratch, *missing], capture_output=True, timeout=900)
            except subprocess.TimeoutExpired:
                return "pip did not finish in 15 minutes"
            for wheel in Path(scratch).glob("*.whl"):
                wheel.replace(self._cache / wheel.name)
        last_line = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        return (last_line or "pip failed") if done.returncode else ""
