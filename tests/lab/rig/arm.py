"""A node whose `python3` is the aarch64 build, run by qemu in user mode. Its other programs stay as they are."""

import platform
import shutil
from contextlib import contextmanager

from . import rootfs
from .cache import cached, call

# The oldest C library that a node may have is Debian 12's.
PLATFORMS = ("manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37)))
PYTHON = "/usr/local/bin/python3"


def wheels():
    return rootfs.wheels(platforms=PLATFORMS)


def _python_root(suite):
    def build(folder):
        options = ["--variant=extract", "--architectures=arm64", "--include=python3"]
        call("unshare", "--mount", "mmdebstrap", *options, suite, folder, rootfs.sources())
        # qemu shows the program whatever is in this folder in place of the node's own.
        for entry in folder.iterdir():
            if entry.name not in ("usr", "lib") and not entry.is_symlink():
                shutil.rmtree(entry)

    return cached(f"aarch64-{suite}", "1", build)


@contextmanager
def aarch64_python(node):
    """A script stands where the interpreter would, so that nothing is registered with the host's kernel."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    root, qemu = _python_root(suite), rootfs.unpacked("qemu", suite, ("qemu-user-static",))
    emulated = f'{qemu}/usr/bin/qemu-aarch64-static -L {root} -0 "$0" {root}/usr/bin/python3'
    node.write(PYTHON, f'#!/bin/sh\nexec {emulated} "$@"\n', mode=0o755)
    try:
        yield
    finally:
        node.path(PYTHON).unlink()
