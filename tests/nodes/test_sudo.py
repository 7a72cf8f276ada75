import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.nodes import sudo
from orchestrator.nodes.facts import Facts

STOP = sudo.stop_unit("glm.service")
VISUDO = shutil.which("visudo") or shutil.which("visudo", path="/usr/sbin")
UNITS = st.text("ab2@:-_.\\x,=#*?[] ", min_size=1, max_size=10).map(lambda name: f"u{name}.service")


def listing(*rules, defaults="env_reset, use_pty", specific=""):
    text = f"Matching Defaults entries for ops on a:\n    {defaults}\n\n"
    text += f"Runas and Command-specific defaults for ops:\n    {specific}\n\n" if specific else ""
    text += "User ops may run the following commands on a:\n" + "".join(f"    {rule}\n" for rule in rules)
    return Facts("a", uid=1000, sudo_rules=text)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts("a", uid=0), True),
        (Facts("a", uid=1000), False),
        (listing("(ALL : ALL) ALL", "(root) NOPASSWD: /usr/bin/true"), False),
        (listing("(ALL : ALL) ALL", "(ALL) NOPASSWD: ALL"), True),
        (listing("(ALL) NOPASSWD: ALL", "(ALL : ALL) ALL"), False),
        (listing("(root) SETENV: NOPASSWD: /usr/bin/true, /bin/systemctl stop *"), True),
        (listing("(root) CWD=* NOPASSWD: /usr/bin/"), True),
        (listing("(root) NOPASSWD: /usr/bin/true, PASSWD: /usr/bin/systemctl"), False),
        (listing("(root) NOPASSWD: ALL, !/usr/bin/systemctl"), False),
        (listing("(root) NOPASSWD: /usr/bin/systemctl stop glm"), False),
        (listing('(root) NOPASSWD: /usr/bin/systemctl ""'), False),
        (listing("(backup) NOPASSWD: ALL", "(ALL, !root) NOPASSWD: ALL"), False),
        (listing("(ALL) ALL", defaults="env_reset, !authenticate"), True),
        (listing("(ALL) ALL", specific="Defaults!/usr/bin/apt !authenticate"), False),
    ],
)
def test_listings(facts, expected):
    assert sudo.allowed(facts, STOP) == expected


@given(UNITS, UNITS)
def test_our_rule_allows_its_commands_and_no_other(unit, other):
    facts = listing(sudo.rule("ops", [sudo.stop_unit(unit), sudo.DROP_CACHES]).removeprefix("ops ALL="))
    assert sudo.allowed(facts, sudo.stop_unit(unit)) and sudo.allowed(facts, sudo.DROP_CACHES)
    assert sudo.allowed(facts, sudo.stop_unit(other)) == (other == unit)


@pytest.mark.skipif(not VISUDO, reason="needs visudo")
@given(st.sampled_from(["ops", "Jo.Doe", "jo@example.com", "ALL"]), UNITS)
def test_visudo_accepts_our_rule(user, unit):
    line = sudo.rule(user, [sudo.stop_unit(unit), sudo.DROP_CACHES])
    done = subprocess.run([VISUDO, "-cf", "-"], input=f"{line}\n", capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
