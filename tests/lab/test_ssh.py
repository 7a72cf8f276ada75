"""The SSH shell against real sshd."""

import pytest

from tests.lab.laptop import command, on_laptop, outcome_of, started_on_laptop
from tests.lab.rig import wait_for


@pytest.fixture(scope="module")
def nodes(lab):
    lab.reset()
    return lab


@pytest.fixture
def lab_ssh(nodes):
    """The laptop's ~/.ssh, as new."""
    nodes.controller.reset()
    return nodes.controller.home / ".ssh"


def run(destination, argv=("hostname",), deadline=30, stdin=""):
    from orchestrator.config.inventory import parse_destination
    from orchestrator.remote.here import shell_to

    done = shell_to("node", parse_destination(destination)).run(argv, deadline=deadline, stdin=stdin.encode())
    return {"status": done.status, "output": done.output, "errors": done.errors}


def reaches(lab, destination, **env):
    outcome = on_laptop(lab, run, destination, **env)
    return outcome.get("code") or outcome["output"].strip()


def key_of(node):
    return node.known_host().split(" ", 1)[1]


def is_running(node, pattern):
    return node.run(["pgrep", "-fx", pattern], check=False).returncode == 0


def test_an_unknown_host_key_is_refused_before_any_login(lab, lab_ssh):
    (lab_ssh / "known_hosts").unlink()
    before = lab.head.ssh_logins()
    outcome = on_laptop(lab, run, "spark-a")
    assert (outcome["error"], outcome["code"]) == ("Refusal", "host_key_unknown")
    assert "ssh ops@spark-a" in outcome["fix"]
    assert lab.head.ssh_logins() == before


def test_accept_new_records_the_key_but_never_replaces_one(lab, lab_ssh):
    (lab_ssh / "config").write_text("User ops\nStrictHostKeyChecking accept-new\n")
    (lab_ssh / "known_hosts").write_text(f"spark-b {key_of(lab.head)}")
    assert reaches(lab, "spark-a") == "spark-a"
    assert f"spark-a {key_of(lab.head)}" in (lab_ssh / "known_hosts").read_text()
    assert reaches(lab, "spark-b") == "host_key_changed"


def test_hashed_known_hosts_with_an_authority_and_a_revoked_key(lab, lab_ssh):
    lab.controller.run("ssh-keygen -H")
    assert "spark-a" not in (lab_ssh / "known_hosts").read_text()
    with (lab_ssh / "known_hosts").open("a") as file:
        file.write(f"@cert-authority * {(lab_ssh / 'id_ed25519.pub').read_text()}@revoked * {key_of(lab.worker)}")
    assert reaches(lab, "spark-a") == "spark-a"
    assert reaches(lab, "spark-b") == "host_key_changed"


def test_a_host_known_only_by_its_certificate(lab, lab_ssh):
    lab.head.run(
        "cd /tmp; ssh-keygen -qt ed25519 -N '' -f ca; cp /etc/ssh/ssh_host_ed25519_key.pub host.pub;"
        " ssh-keygen -qs ca -h -I a -n spark-a host.pub;"
        " /usr/sbin/sshd -p 2200 -o HostCertificate=/tmp/host-cert.pub -o PidFile=/tmp/sshd.pid",
        "root",
    )
    try:
        wait_for(lambda: ":2200" in lab.head.run("ss -ltn").stdout)
        (lab_ssh / "known_hosts").write_text(f"@cert-authority * {lab.head.path('/tmp/ca.pub').read_text()}")
        assert reaches(lab, "spark-a:2200") == "spark-a"
        assert reaches(lab, "spark-b") == "host_key_unknown"
    finally:
        lab.head.run("kill $(cat /tmp/sshd.pid)", "root")


def test_include_proxy_jump_and_none(lab, lab_ssh):
    (lab_ssh / "config").write_text("Include more\n")
    # The laptop has no route to the interconnect, so only the jump can get there.
    (lab_ssh / "more").write_text(
        f"Host spark-a\n ProxyJump none\nHost inner\n HostName {lab.worker.interconnect}\n"
        "Host *\n User ops\n ProxyJump spark-a\n"
    )
    assert reaches(lab, "inner") == "spark-b"
    assert reaches(lab, "spark-a") == "spark-a"


def test_a_key_that_only_an_agent_can_use(lab, lab_ssh, tmp_path):
    socket = tmp_path / "agent"
    with lab.controller.popen(["ssh-agent", "-D", "-a", socket]) as agent:
        try:
            wait_for(socket.exists)
            lab.controller.run("ssh-add && ssh-keygen -p -N secret -f ~/.ssh/id_ed25519", env={"SSH_AUTH_SOCK": socket})
            assert reaches(lab, "spark-a") == "ssh_denied"
            assert reaches(lab, "spark-a", SSH_AUTH_SOCK=socket) == "spark-a"
            (lab_ssh / "config").write_text(f"User ops\nIdentityAgent {socket}\n")
            assert reaches(lab, "spark-a") == "spark-a"
        finally:
            agent.terminate()


def test_keys_in_pkcs8_are_read_and_one_that_is_locked_is_named(lab, lab_ssh):
    (lab_ssh / "config").write_text("User ops\nIdentitiesOnly yes\nIdentityFile ~/.ssh/other\n")
    for kind in ("rsa -b 2048", "ecdsa"):
        make = f"rm -f ~/.ssh/other*; ssh-keygen -q -t {kind} -m PKCS8 -N '' -f ~/.ssh/other; cat ~/.ssh/other.pub"
        lab.head.run("cat >> .ssh/authorized_keys", input=lab.controller.run(make).stdout)
        assert "BEGIN PRIVATE KEY" in (lab_ssh / "other").read_text()
        assert reaches(lab, "spark-a") == "spark-a"
    lab.controller.run("ssh-keygen -p -N secret -f ~/.ssh/other")
    assert "/.ssh/other." in on_laptop(lab, run, "spark-a")["message"]


def test_a_wrong_user_is_denied_and_a_closed_port_is_no_answer(lab, lab_ssh):
    assert reaches(lab, "nobody@spark-a") == "ssh_denied"
    assert on_laptop(lab, run, "spark-a:2201")["error"] == "NoAnswer"


def test_a_frozen_host_is_no_answer_and_no_traceback(lab, lab_ssh):
    (lab_ssh / "config").write_text("User ops\nConnectTimeout 1\n")
    lab.worker.run("systemctl kill --kill-who=main --signal=STOP ssh", "root")
    try:
        done = lab.controller.run(command(run, "spark-b"))
    finally:
        lab.worker.run("systemctl kill --kill-who=main --signal=CONT ssh", "root")
    assert ('"NoAnswer"' in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize("script", ["exec sleep 4321", "trap '' TERM; sleep 4321"])
def test_a_deadline_ends_the_remote_command(lab, lab_ssh, script):
    outcome = on_laptop(lab, run, "spark-a", ["sh", "-c", script], 1)
    assert outcome["error"] == "NoAnswer"
    assert "connection" not in outcome["message"]
    wait_for(lambda: not is_running(lab.head, "sleep 4321"), timeout=10)


def test_a_dropped_link_is_unknown_and_the_next_command_reconnects(lab, lab_ssh):
    def twice():
        from orchestrator.config.inventory import parse_destination
        from orchestrator.nodes.shell import NoAnswer
        from orchestrator.remote.here import shell_to

        shell = shell_to("node", parse_destination("spark-a"))
        try:
            return shell.run(["sleep", "20.5"], deadline=30).status
        except NoAnswer as error:
            return [error.message, shell.run(["hostname"], deadline=30).output]

    process = started_on_laptop(lab, twice)
    wait_for(lambda: is_running(lab.head, "sleep 20.5"))
    lab.head.run("kill -KILL $(ps -o ppid= -p $(pgrep -f '^timeout .* 20.5'))")
    message, output = outcome_of(process)
    assert "connection was lost" in message
    assert output == "spark-a\n"


def test_a_refused_channel_costs_no_other_command_its_connection(lab, lab_ssh):
    def crowd():
        from orchestrator.config.inventory import parse_destination
        from orchestrator.nodes import ssh
        from orchestrator.nodes.shell import NoAnswer
        from orchestrator.remote.here import shell_to

        shell, refusal = shell_to("node", parse_destination("spark-a:2202")), None
        holder = shell.start(["sh", "-c", "read -r word; sleep 0.5; echo $word"])
        patience, ssh._FREE_SESSION_SECONDS = ssh._FREE_SESSION_SECONDS, 0.2
        try:
            shell.run(["hostname"], deadline=30)
        except NoAnswer as error:
            refusal = error.fix
        ssh._FREE_SESSION_SECONDS = patience
        holder.send(b"alive\n", 30)
        return [refusal, shell.run(["hostname"], deadline=30).output, holder.receive(30).decode()]

    (lab_ssh / "known_hosts").write_text(f"[spark-a]:2202 {key_of(lab.head)}")
    lab.head.run("/usr/sbin/sshd -p 2202 -o MaxSessions=1 -o PidFile=/tmp/crowded.pid", "root")
    try:
        wait_for(lambda: ":2202" in lab.head.run("ss -ltn").stdout)
        outcome = on_laptop(lab, crowd)
    finally:
        lab.head.run("kill $(cat /tmp/crowded.pid)", "root")
    assert outcome == ["Raise `MaxSessions` in its sshd_config.", "spark-a\n", "alive\n"]


def test_text_crosses_unchanged(lab, lab_ssh):
    words = ["", " a b ", "$(touch ran)", "`touch ran`", "'; touch ran; '", '"\\', "*", "~", "-n", "a\nb", "｜😀", "!!"]
    assert on_laptop(lab, run, "spark-a", ["printf", "%s\\0", *words])["output"].split("\0")[:-1] == words
    assert not lab.head.path("~/ran").exists()


def test_much_multibyte_output_after_a_flood_of_errors(lab, lab_ssh):
    script = "head -c 6000000 /dev/zero >&2; echo last >&2; read -r x; yes $x | head -n 300000; exit 7"
    outcome = on_laptop(lab, run, "spark-a", ["sh", "-c", script], 60, "｜\n")
    assert (outcome["status"], outcome["output"] == "｜\n" * 300000) == (7, True)
    assert outcome["errors"].endswith("last\n")


def test_a_followed_command_ends_with_its_channel(lab, lab_ssh):
    def follow():
        from orchestrator.config.inventory import parse_destination
        from orchestrator.remote.here import shell_to

        channel = shell_to("node", parse_destination("spark-a")).follow(["sh", "-c", "echo up >&2; exec sleep 4322"])
        first, second = channel.receive(30), channel.receive(0)
        channel.close()
        return [first.decode(), second]

    assert on_laptop(lab, follow) == ["up\n", None]
    wait_for(lambda: not is_running(lab.head, "sleep 4322"), timeout=10)


def test_reach_leads_to_the_nodes_loopback(lab, lab_ssh):
    def fetch():
        import socket

        from orchestrator.config.inventory import parse_destination
        from orchestrator.remote.here import shell_to

        shell, replies = shell_to("node", parse_destination("spark-a")), []
        for port in (22, 2201):
            with shell.reach("127.0.0.1", port) as address, socket.create_connection(address, 30) as link:
                replies.append(link.recv(7).decode())
        return replies

    assert on_laptop(lab, fetch) == ["SSH-2.0", ""]
