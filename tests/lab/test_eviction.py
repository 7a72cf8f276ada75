"""What `up` stops, what it leaves and what it refuses, among real processes, containers and units."""

import json
import os
import pty

import pytest

from tests.lab.driving import (
    alive,
    answers,
    background,
    codes,
    containers,
    fresh,
    install_glm,
    llama_server,
    run_json,
    up,
)
from tests.lab.rig import GIB, recipes, wait_for

TOY = f"--volume {recipes.MODEL}:/m:ro"


@pytest.fixture
def lab(lab):
    return fresh(lab)


def stopped(report):
    return {(stop["node"], stop["kind"], stop["restart"]) for stop in report["stopped"]}


def python_program(node, name, text="import time; time.sleep(1000)"):
    node.write(f"/srv/bin/{name}", text)
    return f"python3 /srv/bin/{name}"


def test_self_starting_servers_are_stopped_through_their_owners_and_can_be_brought_back(lab):
    install_glm(lab)
    assert len(run_json(lab, "plan", "chat")["stops"]) == 2
    assert answers(lab, model="glm")
    report = up(lab)
    assert stopped(report) == {
        ("spark-a", "unit", "sudo systemctl start glm.service"),
        ("spark-b", "container", "docker start glm-worker"),
    }
    assert lab.head.run("systemctl is-enabled glm; systemctl is-active glm", check=False).stdout.split()[0] == "enabled"
    assert [list(containers(node)) for node in lab.nodes] == [
        ["orchestrate-chat-spark-a"],
        ["orchestrate-chat-spark-b"],
    ]
    assert [node.cache_drops() for node in lab.nodes] == [1, 1]
    printed = lab.orchestrate("report", check=True).stdout
    run_json(lab, *report["stopped"][0]["first"].split()[1:])
    for stop in report["stopped"]:
        assert stop["first"] in printed and stop["restart_over_ssh"] in printed
        lab.controller.run(stop["restart_over_ssh"])
    assert list(containers(lab.worker)) == ["glm-worker"]
    wait_for(lambda: answers(lab, model="glm"), "the old model")


def test_an_unknown_gpu_job_refuses_with_nothing_stopped_until_the_inventory_allows_it(lab):
    install_glm(lab)
    job = background(lab.worker, python_program(lab.worker, "train.py"))
    lab.worker.hold_gpu(job, 10_000)
    report = up(lab, expect=2)
    assert codes(report) == ["gpu_in_use"]
    assert "keep: {processes: [train.py]}" in report["findings"][0]["fix"]
    assert report["stopped"] == []
    assert alive(lab.worker, job) and answers(lab, model="glm") and "glm-worker" in containers(lab.worker)
    lab.inventory(keep={"processes": ["train.py"]})
    up(lab)
    assert alive(lab.worker, job)


def test_a_missing_sudo_right_is_refused_first_and_the_printed_line_is_enough(lab):
    install_glm(lab)
    lab.each(lambda node: node.allow_sudo(False))
    # With any passwordless rule present, `sudo -l COMMAND` would call the unit's stop allowed too.
    lab.head.write("/etc/sudoers.d/other", "ops ALL=(root) NOPASSWD: /usr/bin/true\n", mode=0o440)
    report = up(lab, expect=2)
    assert codes(report) == ["sudo_required"]
    assert "glm-worker" in containers(lab.worker)
    line = report["findings"][0]["fix"].partition("add: ")[2].splitlines()[0]
    lab.head.write("/etc/sudoers.d/orchestrate", line + "\n", mode=0o440)
    assert codes(up(lab), "warning").count("cache_drop_denied") == 2
    assert lab.head.cache_drops() == 0


def test_servers_that_hold_no_gpu_yet_are_stale_and_bystanders_are_not(lab):
    head, worker = lab.nodes
    starting = background(worker, python_program(worker, "vllm") + " serve some/model --api-key hunter2")
    head.run("docker run -d --name soon --init --gpus all --network host lab/fast bash -c 'sleep 999; vllm serve m'")
    head.run(f"docker run -d --name on-cpu --network host -v /srv:/srv lab/fast {python_program(head, 'vllm')} serve m")
    bystanders = [background(head, "bash -c 'sleep 999; echo vllm serve'"), background(head, "sleep 999")]
    head.hold_gpu(bystanders[1], 300)
    report = up(lab)
    assert {stop["kind"] for stop in report["stopped"]} == {"process", "container"}
    assert "hunter2" not in json.dumps(report)
    assert not alive(worker, starting)
    assert set(containers(head)) == {"on-cpu", "orchestrate-chat-spark-a"}
    assert all(alive(head, pid) for pid in bystanders)


def test_a_server_inside_somebodys_service_or_container_is_stopped_alone(lab):
    head, worker = lab.nodes
    start = "import subprocess, time; subprocess.Popen('{}'.split()); time.sleep(1000)"
    server = python_program(head, "vllm") + " serve m"
    head.run(f"systemd-run --unit notebook {python_program(head, 'jupyter-lab', start.format(server))}", "root")
    python_program(worker, "jupyter-lab", start.format(python_program(worker, "vllm") + " serve m"))
    worker.run("docker run -d --name dev --gpus all --network host -v /srv:/srv lab/fast python3 /srv/bin/jupyter-lab")
    for node in lab.nodes:
        wait_for(lambda node=node: node.run("pgrep -f 'bin/vllm serv[e]'", check=False).stdout, "the inner server")
    assert [stop["kind"] for stop in up(lab)["stopped"]] == ["process", "process"]
    assert head.run("systemctl is-active notebook").stdout.strip() == "active"
    assert "dev" in containers(worker)


def test_with_eviction_off_only_our_own_ranks_are_stopped_and_sudo_is_not_needed(lab):
    lab.inventory(evict={"model_servers": False, "page_cache": False})
    lab.each(lambda node: node.allow_sudo(False))
    other = background(lab.head, python_program(lab.head, "vllm") + " serve m")
    up(lab)
    report = up(lab, "chat", "--restart")
    assert {stop["kind"] for stop in report["stopped"]} == {"deployment"}
    assert "cache_drop_denied" not in codes(report, "warning")
    assert alive(lab.head, other)


def test_a_port_held_by_other_work_is_refused_and_a_held_rendezvous_port_is_avoided(lab):
    holders = [background(lab.head, f"python3 -m http.server {port}") for port in (8000, 29501)]
    wait_for(lambda: lab.head.run("ss -Hltn | grep -cE ':(8000|29501) '", check=False).stdout.strip() == "2")
    assert codes(up(lab, expect=2)) == ["port_in_use"]
    assert "--master-port 29521" in up(lab, "chat", "--set", "port=8001")["ranks"][0]["command"]
    assert all(alive(lab.head, pid) for pid in holders)


def test_the_launch_waits_for_memory_and_says_when_only_a_reboot_will_help(lab):
    lab.inventory(evict={"timeout": 1})
    lab.worker.set_meminfo(available=19 * GIB)
    report = up(lab, expect=1)
    assert codes(report) == ["memory_not_released"]
    assert "spark-b needs a reboot" in report["findings"][0]["fix"]
    lab.inventory()
    with lab.orchestrate_popen("up", "chat") as client:
        assert any("waiting: spark-b has 19.0 GiB" in line for line in client.stderr)
        assert containers(lab.head) == {}
        lab.worker.set_meminfo()
        client.communicate()
    assert client.returncode == 0


def test_a_terminal_is_asked_first_and_told_what_cannot_come_back(lab):
    lab.worker.run(f"docker run -d --rm --name scratch {TOY} {llama_server(8001)}")
    for reply, status in (("n", 2), ("y", 0)):
        ours, theirs = pty.openpty()
        with (
            lab.orchestrate_popen("up", "chat", stdin=theirs, stderr=theirs) as client,
            os.fdopen(ours, "rb", 0) as screen,
        ):
            os.close(theirs)
            shown = b""
            while b"[y/N]" not in shown:
                shown += screen.read(4096)
            assert b"CANNOT be brought back" in shown
            os.write(ours, f"{reply}\n".encode())
            with pytest.raises(OSError, match="Input/output"):
                while screen.read(4096):
                    pass
            client.communicate()
        assert (client.returncode, "scratch" in containers(lab.worker)) == (status, reply == "n")
