"""The few things that need root: whether sudo allows them, and the rule that would."""

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from orchestrator.nodes.facts import Facts

DROP_CACHES = ("/usr/bin/tee", "/proc/sys/vm/drop_caches")
RULE_FILE = "/etc/sudoers.d/orchestrate"


def stop_unit(unit: str) -> tuple[str, ...]:
    return ("/usr/bin/systemctl", "stop", unit)


def as_root(facts: Facts, argv: Sequence[str]) -> list[str]:
    return list(argv) if facts.uid == 0 else ["sudo", "-n", *argv]


def allowed(facts: Facts, argv: Sequence[str]) -> bool:
    """Whether `argv` runs as root with no password.

    This reads the listing of `sudo -l`, because `sudo -l COMMAND` also succeeds for a command that wants a password.
    """
    if facts.uid == 0:
        return True
    verdict = False
    # Defaults for one command or one target user stand in a later section, and do not count.
    defaults = re.match(r"Matching Defaults.*\n((?:[ \t].*\n)*)", facts.sudo_rules)
    for users, commands in re.findall(r"^\s+\(([^)]*)\) (.*)$", facts.sudo_rules, re.MULTILINE):
        targets = set(re.split(r"[\s,]+", users.partition(":")[0]))
        if "!root" in targets or not {"ALL", "root", "#0"} & targets:
            continue
        passwordless = bool(defaults and "!authenticate" in defaults[1])
        for entry in re.split(r"(?<!\\), ", commands):
            while tag := re.match(r"([A-Z_]+)(?::|=\S*) ", entry):
                passwordless = {"NOPASSWD": True, "PASSWD": False}.get(tag[1], passwordless)
                entry = entry[tag.end() :]
            # As in sudo itself, the last entry that matches decides.
            if _matches(entry.lstrip("!"), argv):
                verdict = passwordless and not entry.startswith("!")
    return verdict


def _matches(entry: str, argv: Sequence[str]) -> bool:
    program, _, arguments = re.sub(r"\\([\\,:=# ])", r"\1", entry.strip()).partition(" ")
    if program == "ALL":
        return True
    program = re.sub("/$", "/*", re.sub("^/bin/", "/usr/bin/", program))
    pattern = re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), arguments) or "*"
    return fnmatchcase(argv[0], program) and fnmatchcase(" ".join(argv[1:]), pattern)


def _literal(word: str) -> str:
    # A backslash, as in an escaped unit name, is taken once by the file's syntax and once more by the matching.
    return re.sub(r"([\\,:=#*?\[\] ])", r"\\\1", word.replace("\\", "\\\\"))


def rule(user: str, commands: Iterable[Sequence[str]]) -> str:
    """A sudoers line that allows exactly these commands."""
    listed = ", ".join(" ".join(map(_literal, argv)) for argv in commands)
    name = user if re.fullmatch(r"[a-z_][a-z0-9_.-]*", user) else f'"{user}"'
    return f"{name} ALL=(root) NOPASSWD: {listed}"


def how_to_allow(facts: Facts, commands: Iterable[Sequence[str]]) -> str:
    return f"On {facts.node}, run `sudo visudo -f {RULE_FILE}` and add: {rule(facts.user, commands)}"
