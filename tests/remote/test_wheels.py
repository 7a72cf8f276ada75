"""Choosing and fetching wheels for a Spark. The index is a folder; pip is real."""

from importlib import metadata
from zipfile import ZipFile

import pytest
from packaging.markers import default_environment
from packaging.requirements import Requirement

from orchestrator.errors import Refusal
from orchestrator.nodes.local import LocalShell
from orchestrator.remote import wheels
from orchestrator.remote.install import install
from orchestrator.remote.package import Package
from orchestrator.remote.wheels import Target, choose, wheels_for

MARKERS = {"platform_machine": "aarch64", "python_version": "3.12", "python_full_version": "3.12.3"}
SPARK = Target({**default_environment(), **MARKERS, "sys_platform": "linux"}, glibc=39)


def wheel(folder, name, version, *requirements, tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        text = "\n".join([*lines, *(f"Requires-Dist: {one}" for one in requirements)])
        archive.writestr(f"{name}-{version}.dist-info/METADATA", text)
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")


def chosen(folder, *requirements):
    return [path.name for path in choose(list(map(Requirement, requirements)), SPARK, folder, lambda _: None)]


def test_markers_extras_and_tags_are_the_heads(tmp_path):
    needs = ['arm; platform_machine == "aarch64"', 'old; python_version < "3.12"', 'mac; sys_platform == "darwin"']
    wheel(tmp_path, "top", "1", *needs, 'More_Stuff; extra == "x"', 'never; extra == "y"')
    wheel(tmp_path, "more_stuff", "1", "top")
    wheel(tmp_path, "arm", "1", tag="cp39-abi3-manylinux2014_aarch64")
    for unfit in (
        "cp312-cp312-manylinux_2_17_x86_64",
        "cp311-cp311-linux_aarch64",
        "cp312-abi3-manylinux_2_40_aarch64",
    ):
        wheel(tmp_path, "arm", "2", tag=unfit)
    assert chosen(tmp_path, "top[x]") == [
        "arm-1-cp39-abi3-manylinux2014_aarch64.whl",
        "more_stuff-1-py3-none-any.whl",
        "top-1-py3-none-any.whl",
    ]


def test_a_later_limit_overrules_an_earlier_choice_and_our_own_version_is_preferred(tmp_path):
    ours = metadata.version("tenacity")
    wheel(tmp_path, "top", "1", "low<2")
    for name, version in [("low", "1"), ("low", "2"), ("tenacity", ours), ("tenacity", "999")]:
        wheel(tmp_path, name, version)
    assert [name.split("-")[1] for name in chosen(tmp_path, "low", "top", "tenacity")] == ["1", ours, "1"]


def test_a_missing_or_damaged_wheel_is_named(tmp_path):
    with pytest.raises(Refusal, match=r"no wheel of top>=2 for Python 3\.12 on aarch64"):
        chosen(tmp_path, "top>=2")
    (tmp_path / "top-2-py3-none-any.whl").write_text("half")
    with pytest.raises(Refusal, match="damaged"):
        chosen(tmp_path, "top>=2")


def test_fetching_fills_a_cache_that_then_needs_no_index(tmp_path, monkeypatch):
    index, notes = tmp_path / "index", []
    wheel(index, "top", "1", 'arm; platform_machine == "aarch64" and python_version == "3.12"')
    wheel(index, "arm", "1", tag="cp312-cp312-manylinux_2_28_aarch64")
    wheel(index, "arm", "1", tag="cp311-cp311-manylinux_2_28_x86_64")
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": index, "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("ORCHESTRATE_WHEELS", raising=False)
    monkeypatch.setattr(wheels, "_own_requirements", lambda: ["top", "pip"])
    fetched = wheels_for(SPARK, notes.append)
    assert [path.name for path in fetched] == ["arm-1-cp312-cp312-manylinux_2_28_aarch64.whl", "top-1-py3-none-any.whl"]
    index.rename(tmp_path / "gone")
    assert (wheels_for(SPARK, notes.append), len(notes)) == (fetched, 1)


def test_a_python_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_STATE", str(tmp_path / "state"))
    monkeypatch.setattr("orchestrator.remote.install._OLDEST_PYTHON", (3, 90))
    with pytest.raises(Refusal, match=r"head has Python 3\.\d+\.\d+; a head needs 3\.90 or newer"):
        install(LocalShell("head"), Package("x", {}), print)
    assert not (tmp_path / "state").exists()
