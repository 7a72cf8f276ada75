"""Says which machine and user a login reached, and adds or removes a key in that user's authorized_keys."""

from __future__ import annotations

import os
import pwd
from pathlib import Path
from typing import Any


def edit_keys(line: str, wanted: bool) -> bool:
    file = (Path.home() / ".ssh/authorized_keys").resolve()
    key = line.split()[1].encode()
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    if any(key in one and not one.startswith(b"#") for one in lines) == wanted:
        return False
    if wanted:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as stream:
            unended = b"\n" if lines and not lines[-1].endswith(b"\n") else b""
            stream.write(unended + f"no-agent-forwarding,no-X11-forwarding {line}\n".encode())
        return True
    # Half of this file would lock its owner out.
    temporary = file.with_name(".authorized_keys.orchestrate")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_TRUNC | os.O_CREAT, 0o600), "wb") as stream:
        stream.writelines(one for one in lines if key not in one)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(file)
    return True


def main(authorize: str = "", revoke: str = "") -> dict[str, Any]:
    changed = edit_keys(authorize or revoke, bool(authorize)) if authorize or revoke else False
    user = pwd.getpwuid(os.getuid()).pw_name
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    arrived_at = os.environ.get("SSH_CONNECTION", "").split()[2:]
    return {"who": f"{user} {os.uname().nodename} {boot}", "arrived_at": arrived_at, "changed": changed}
