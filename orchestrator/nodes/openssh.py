"""What the user's ssh config and known_hosts say, asked of OpenSSH itself.

Paramiko's own readers miss `Include`, misjudge `Match` and choke on `@cert-authority`.
"""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.inventory import Destination
from orchestrator.errors import Refusal


@dataclass(frozen=True)
class SshSettings:
    alias: str
    hostname: str
    port: int
    user: str
    key_name: str
    """The name that the host's key is filed under in known_hosts."""
    known_hosts: tuple[Path, ...] = ()
    accepts_new_keys: bool = False
    identities: tuple[Path, ...] = ()
    identities_only: bool = False
    agent: str | None = None
    proxy: tuple[str, ...] = ()
    """A command whose stdin and stdout lead to the host."""
    connect_timeout: float = 10
    config_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownKeys:
    """Keys as `(type, base64)`."""

    trusted: frozenset[tuple[str, str]]
    revoked: frozenset[tuple[str, str]]
    has_authority: bool = False
    """Whether an `@cert-authority` line covers the host."""


def resolve(destination: Destination, config: Path | None = None) -> SshSettings:
    """A `config` says everything, because the user and port that suit a laptop may be wrong here."""
    config_flags = ["-F", str(config)] if config else []
    user_flags = ["-l", destination.user] if destination.user and not config else []
    port_flags = ["-p", str(destination.port)] if destination.port and not config else []
    done = _ask(["ssh", "-G", *config_flags, *user_flags, *port_flags, "--", destination.host])
    if done.returncode:
        raise Refusal(f"ssh cannot resolve {destination.host}: {done.stderr.strip()}", code="ssh_config")
    return parse_settings(destination.host, done.stdout, config_flags)


def parse_settings(alias: str, dump: str, config_flags: list[str]) -> SshSettings:
    """Reads the output of `ssh -G`."""
    lines = [line.partition(" ")[::2] for line in dump.splitlines()]
    option = {key: value for key, value in lines if value != "none" or key == "identityagent"}
    hostname, port, user = option["hostname"], int(option["port"]), option["user"]
    tokens = {"h": hostname, "p": str(port), "r": user, "n": alias, "d": str(Path.home())}

    def expand(text: str) -> str:
        parts = text.split("%%")
        for token, value in tokens.items():
            parts = [part.replace(f"%{token}", value) for part in parts]
        return "%".join(parts)

    def path(text: str) -> Path:
        return Path(os.path.expandvars(expand(text))).expanduser()

    proxy: tuple[str, ...] = ()
    if jumps := option.get("proxyjump"):
        # OpenSSH makes the hops, so their own settings and host keys apply.
        *earlier, last = jumps.split(",")
        hops = ["-J", ",".join(earlier)] if earlier else []
        proxy = ("ssh", *config_flags, "-o", "BatchMode=yes", *hops, "-W", f"[{hostname}]:{port}", f"ssh://{last}")
    elif command := option.get("proxycommand"):
        proxy = ("sh", "-c", f"exec {expand(command)}")
    agent = option.get("identityagent", "SSH_AUTH_SOCK")
    agents = {"SSH_AUTH_SOCK": os.environ.get("SSH_AUTH_SOCK"), "none": None}
    files = f"{option.get('userknownhostsfile', '')} {option.get('globalknownhostsfile', '')}"
    return SshSettings(
        alias=alias,
        hostname=hostname,
        port=port,
        user=user,
        key_name=option.get("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        known_hosts=tuple(map(path, _split_paths(files))),
        accepts_new_keys=option.get("stricthostkeychecking") in ("false", "no", "off", "accept-new"),
        identities=tuple(path(value) for key, value in lines if key == "identityfile"),
        identities_only=option.get("identitiesonly") == "yes",
        agent=agents[agent] if agent in agents else str(path(agent)),
        proxy=proxy,
        connect_timeout=float(option.get("connecttimeout", 0)) or 10,
        config_flags=tuple(config_flags),
    )


def _split_paths(text: str) -> list[str]:
    """`ssh -G` joins paths with spaces and does not quote the spaces inside them."""
    paths: list[str] = []
    for word in text.split():
        if paths and not word.startswith(("/", "~")):
            paths[-1] += f" {word}"
        else:
            paths.append(word)
    return paths


def known_keys(settings: SshSettings) -> KnownKeys:
    trusted, revoked, has_authority = set(), set(), False
    for file in filter(Path.is_file, settings.known_hosts):
        for line in _ask(["ssh-keygen", "-F", settings.key_name, "-f", str(file)]).stdout.splitlines():
            match line.split():
                case ["@revoked", _, kind, key, *_]:
                    revoked.add((kind, key))
                case ["@cert-authority", *_]:
                    has_authority = True
                case [host, kind, key, *_] if not host.startswith(("#", "@")):
                    trusted.add((kind, key))
    return KnownKeys(frozenset(trusted), frozenset(revoked), has_authority)


def certified_keys(settings: SshSettings) -> frozenset[tuple[str, str]]:
    """Paramiko cannot check a host's certificate, so OpenSSH logs in, which does, and fetches the host's keys."""
    options = ["BatchMode=yes", "StrictHostKeyChecking=yes", "RemoteCommand=none", "ClearAllForwardings=yes"]
    options.append(f"ConnectTimeout={settings.connect_timeout:.0f}")
    login = ["ssh", *settings.config_flags, *(f"-o{one}" for one in options), f"-p{settings.port}", "-l", settings.user]
    listed = _ask([*login, "--", settings.alias, "cat /etc/ssh/ssh_host_*_key.pub"]).stdout
    return frozenset(re.findall(r"((?:ssh|ecdsa)-\S+) (AAAA\S+)", listed))


def login_command(settings: SshSettings) -> str:
    port = [] if settings.port == 22 else ["-p", str(settings.port)]
    return shlex.join(["ssh", *port, f"{settings.user}@{settings.alias}"])


def _ask(argv: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=15)
    except FileNotFoundError:
        raise Refusal(f"{argv[0]} is not installed.", "Install the OpenSSH client.", code="ssh_missing") from None
    except subprocess.TimeoutExpired:
        raise Refusal(f"{shlex.join(argv)} did not finish.", "Check your ssh config.", code="ssh_config") from None
