"""Mooncake, which carries the KV cache from SGLang's prefill servers to its decode servers. Here it does so by TCP."""

import shutil

from . import engines
from .cache import LabError, cached, call, digest

WHEEL = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
# The wheel links against these even for TCP, and the lab's images lack them.
LIBRARIES = ("rdma-core", "libcurl")


def _environment(folder):
    return {"PYTHONPATH": f"{folder}/python", "LD_LIBRARY_PATH": f"{folder}/lib", "MC_FORCE_TCP": "1"}


def _build(folder):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        raise LabError("Mooncake's libraries come from conda-forge: install micromamba, mamba or conda first")
    call(conda, "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *LIBRARIES)
    engines.pip(engines.sglang(), "install", "--no-deps", "--only-binary=:all:", "--target", folder / "python", WHEEL)
    call(engines.sglang() / "bin/python", "-c", "import mooncake.engine", env=_environment(folder))


def recipe_keys():
    """What a recipe on `lab/sglang` needs in order to have Mooncake."""
    folder = cached("mooncake", digest(WHEEL, LIBRARIES), _build)
    return {"container": {"volumes": [f"{folder}:{folder}:ro"]}, "env": _environment(folder)}
