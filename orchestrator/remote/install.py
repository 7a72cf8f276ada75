"""Puts this very code, and its libraries, on the head."""

import hashlib
import io
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from zipfile import ZIP_DEFLATED, ZipFile

from orchestrator.errors import Refusal
from orchestrator.nodes.shell import Shell
from orchestrator.remote.package import Package
from orchestrator.remote.wheels import Target, wheels_for

_OLDEST_PYTHON = (3, 11)


def install(shell: Shell, package: Package, note: Callable[[str], None]) -> None:
    found = shell.call("pythons", deadline=60, oldest=_OLDEST_PYTHON)
    if not found["python"]:
        oldest = "{}.{}".format(*_OLDEST_PYTHON)
        message = f"{shell.node} has Python {found['markers']['python_full_version']}; a head needs {oldest} or newer."
        fix = f"Install a newer one beside it, as with `sudo apt install python{oldest}`; it is found by its name."
        raise Refusal(message, fix, code="python_too_old", node=shell.node)
    target = Target(found["markers"], found["glibc"])
    wheels = wheels_for(target, note)
    digest = hashlib.sha256(" ".join([str(target), *(wheel.name for wheel in wheels)]).encode())
    libraries = f"libraries-{digest.hexdigest()[:12]}"
    again = " again, since it is damaged" * (package.name in found["present"])
    note(f"Installing orchestrate {package.name} on {shell.node}{again}, in {found['folder']}.")
    put = partial(
        shell.call,
        "install",
        deadline=1800,
        folder=found["folder"],
        python=found["python"],
        python_version=target.markers["python_version"],
        name=package.name,
        package=_zipped(package),
        libraries=libraries,
    )
    if libraries in found["present"] and not put(wheels=[]):
        return
    if failure := put(wheels=[b64encode(wheel.read_bytes()).decode() for wheel in wheels]):
        message = f"{shell.node}: orchestrate could not be installed in {found['folder']}: {failure}"
        fix = "Check that the folder is writable and has 200 MB free. If it is damaged, remove it."
        raise Refusal(message, fix, code="install_failed", node=shell.node)


def _zipped(package: Package) -> str:
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
        for path, content in package.files.items():
            archive.writestr(path, content)
    return b64encode(buffer.getvalue()).decode()
