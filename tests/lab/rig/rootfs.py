"""The cached root filesystems of the nodes and of their images, and the product's dependencies for them."""

import os
import platform
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

from . import engines
from .cache import LabError, cache_dir, cached, call, digest, locked

CHECKOUT = Path(__file__).resolve().parents[3]
USER, UID, PASSWORD = "ops", 1000, "lab-password"

HOST_TOOLS = {
    "mmdebstrap": "mmdebstrap",
    "systemd-nspawn": "systemd-container",
    "ip": "iproute2",
    "ssh-keygen": "openssh-client",
    "rsync": "rsync",
    "pgrep": "procps",
    "curl": "curl",
    "nsenter": "util-linux",
}
NODE_PACKAGES = (
    "systemd,systemd-sysv,dbus,libpam-systemd,openssh-server,sudo,docker.io,iproute2,iputils-ping,procps,python3,"
    "rsync,curl,network-manager"
)
# Sparks run Docker 28 or 29, which Debian has from this suite on. Its runc wants a newer C library, and is left out.
DOCKER_SUITE, DOCKER_PACKAGES = "forky", ("docker.io", "docker-cli", "containerd")
IMAGE_PACKAGES = "python3,libnuma1,libgomp1,libstdc++6,procps"
NODE_SETUP = f"""
useradd --create-home --uid {UID} --shell /bin/bash --groups docker,sudo {USER}
echo {USER}:{PASSWORD} | chpasswd
rm -f /etc/ssh/ssh_host_* /var/lib/dbus/machine-id
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \\
    fstrim.timer console-getty.service
systemctl disable NetworkManager NetworkManager-wait-online
"""


def host_tools():
    """Install the programs that the lab needs on this machine, where any is missing."""
    if os.geteuid() != 0:
        raise LabError("the lab's nodes need root")
    missing = sorted({package for tool, package in HOST_TOOLS.items() if not shutil.which(tool)})
    if not shutil.which("apt-get") or engines.base_python() != engines.SYSTEM_PYTHON:
        raise LabError("the lab's nodes are built from this machine's apt sources: Debian 12 or Ubuntu 24.04, or newer")
    if missing:
        with locked(cache_dir() / "apt.lock"):
            # An unreachable third-party source fails the update, and is no reason to give up.
            call("sh", "-c", "apt-get update || true")
            install = ["apt-get", "install", "-y", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"]
            call(*install, *missing, env={"DEBIAN_FRONTEND": "noninteractive"})


def sources():
    own = f"/etc/apt/sources.list.d/{platform.freedesktop_os_release()['ID']}.sources"
    return next(path for path in map(Path, (own, "/etc/apt/sources.list")) if path.exists())


def _bootstrap(name, variant, packages, setup):
    """The machine's own release, so that virtual environments built on its Python run inside."""
    release = platform.freedesktop_os_release()

    def build(folder):
        # In a mount namespace of its own, a bootstrap that is killed leaves nothing mounted in the cache.
        command = ["unshare", "--mount", "mmdebstrap", f"--variant={variant}", f"--include={packages}"]
        for unused in ("doc", "man", "locale", "info"):
            command.append(f"--dpkgopt=path-exclude=/usr/share/{unused}/*")
        call(*command, release["VERSION_CODENAME"], folder, sources())
        call("chroot", folder, "sh", "-e", input=setup)

    # The version is in the name because running labs have the old one mounted.
    return cached(f"{name}-{digest(release['VERSION_CODENAME'], packages, setup)}", "1", build)


def unpacked(name, suite, packages):
    """A suite's packages from the machine's own mirror, without their dependencies. Its own lists stay as they are."""

    def build(folder):
        folder.mkdir()
        mirror = re.search(r"^(?:URIs:|deb(?: +\[.*\])?) +(\S+)", sources().read_text(), re.MULTILINE)[1]
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "lists/partial").mkdir(parents=True)
            Path(scratch, "own.list").write_text(f"deb {mirror} {suite} main\n")
            places = {"Etc::SourceList": f"{scratch}/own.list", "Etc::SourceParts": "-", "State::status": os.devnull}
            places |= {"State::Lists": f"{scratch}/lists", "Cache": scratch}
            apt = ["env", f"--chdir={scratch}", "apt-get", *(f"-oDir::{key}={path}" for key, path in places.items())]
            call(*apt, "update", "--error-on=any")
            call(*apt, "download", *packages)
            for package in Path(scratch).glob("*.deb"):
                call("dpkg-deb", "--extract", package, folder)

    return cached(f"{name}-{digest(suite, packages)}", "1", build)


def node_layers():
    """The topmost first. Ubuntu's own Docker is new enough."""
    debian = platform.freedesktop_os_release()["ID"] == "debian"
    newer = [unpacked("docker", DOCKER_SUITE, DOCKER_PACKAGES)] if debian else []
    return [*newer, _bootstrap("node", "apt", NODE_PACKAGES, NODE_SETUP)]


def image_root():
    return _bootstrap("image", "essential", IMAGE_PACKAGES, "rm -rf /dev/* /var/cache/* /var/log/* /etc/resolv.conf")


def _requirements(checkout):
    wanted = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"]
    return wanted, re.findall(r"^[\w.-]+==[^\\\n]+", (checkout / "requirements-dev.txt").read_text(), re.MULTILINE)


def _system_pip(*words):
    call(engines.tools() / "bin/pip", "--python", engines.SYSTEM_PYTHON, *words)


def wheels(checkout=CHECKOUT, platforms=()):
    """Wheels of the product's run-time dependencies, at the locked versions, for the nodes' Python."""
    wanted, pins = _requirements(checkout)

    def build(folder):
        folder.mkdir()
        constraints = folder / "constraints.txt"
        constraints.write_text("\n".join(pins))
        foreign = [f"--platform={name}" for name in platforms]
        _system_pip("download", "--only-binary", ":all:", *foreign, "-c", constraints, "-d", folder, *wanted)
        constraints.unlink()

    return cached(f"wheels-{digest(wanted, pins, *platforms)}", "1", build)


def libraries():
    """The same wheels unpacked, for running the checkout on a node."""
    source = wheels()

    def build(folder):
        _system_pip("install", "--no-index", "--no-deps", "--target", folder, *source.glob("*.whl"))

    return cached(source.name.replace("wheels", "libraries"), "1", build)
