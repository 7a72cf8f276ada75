"""Settings and known keys, asked of the real OpenSSH client. Nothing here connects."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.inventory import Destination
from orchestrator.errors import Refusal
from orchestrator.nodes.openssh import known_keys, parse_settings, resolve

BASE = "hostname h\nport 22\nuser u\n"


@pytest.fixture
def settings(tmp_path):
    def read(config, **destination):
        (tmp_path / "config").write_text(config)
        return resolve(Destination(host="spark", **destination), tmp_path / "config")

    return read


def new_key(path):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
    return tuple(Path(f"{path}.pub").read_text().split()[:2])


def test_include_and_match_are_followed(settings, tmp_path):
    (tmp_path / "more").write_text("Match originalhost other\n Port 1\nMatch all\n HostName %h.lan\n Port 2222\n")
    found = settings(f"Include {tmp_path}/more\nUser ops\nForwardAgent /some/path\nConnectTimeout 4\n")
    assert (found.hostname, found.port, found.user, found.connect_timeout) == ("spark.lan", 2222, "ops", 4)
    assert found.key_name == "[spark.lan]:2222"


def test_a_route_file_outranks_the_destinations_user_and_port(settings):
    found = settings("User there\nPort 22\n", user="here", port=2223)
    assert (found.user, found.port) == ("there", 22)


def test_proxies(settings):
    assert settings("ProxyJump none\n").proxy == ()
    assert settings("ProxyJump a,me@b:2\n").proxy[-5:] == ("-J", "a", "-W", "[spark]:22", "ssh://me@b:2")
    assert settings("ProxyCommand nc %h %p 100%%h\n").proxy == ("sh", "-c", "exec nc spark 22 100%h")


def test_agents_and_paths_with_spaces(settings, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/usual")
    assert settings("").agent == "/usual"
    assert settings("IdentityAgent none\n").agent is None
    found = settings('IdentityAgent "/a b/agent"\nIdentityFile "/a b/%h"\nUserKnownHostsFile "/a b/one" /two\n')
    assert (found.agent, found.identities) == ("/a b/agent", (Path("/a b/spark"),))
    assert found.known_hosts[:2] == (Path("/a b/one"), Path("/two"))


def test_a_broken_config_is_a_refusal_that_names_the_line(settings):
    with pytest.raises(Refusal, match="line 2"):
        settings("User ops\nNonsense yes\n")


def test_known_keys_of_every_kind_of_line(settings, tmp_path):
    own, old, other = (new_key(tmp_path / name) for name in "abc")
    file = tmp_path / "known"
    file.write_text(f"spark,other {' '.join(own)}\nelse {' '.join(other)}\n")
    subprocess.run(["ssh-keygen", "-Hf", file], check=True, capture_output=True)
    with file.open("a") as lines:
        lines.write(f"@revoked * {' '.join(old)}\n@cert-authority sp* {' '.join(other)}\n")
    keys = known_keys(settings(f"UserKnownHostsFile {file} /absent\nGlobalKnownHostsFile /dev/null\n"))
    assert (keys.trusted, keys.revoked, keys.has_authority) == ({own}, {old}, True)


@given(st.lists(st.from_regex(r"(/[a-z.]+( [a-z]+)?)+", fullmatch=True), min_size=1, max_size=4))
def test_known_hosts_files_are_told_apart(paths):
    found = parse_settings("h", f"{BASE}userknownhostsfile {' '.join(paths)}\n", [])
    assert found.known_hosts == tuple(map(Path, paths))
