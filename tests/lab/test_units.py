"""What systemd makes of our units, and of containers that it holds, as it does on a Spark."""

import pytest

from tests.lab.driving import fresh, up

GPU_FILES = {"nvidia0": "/dev/char/195:0", "nvidiactl": "/dev/char/195:255", "nvidia-uvm": "/dev/char/499:0"}


def shown(node, unit, name):
    return node.run(["systemctl", "show", "--value", f"--property={name}", unit]).stdout.strip()


def allowed_devices(node, container):
    """A reload puts this list in force again, and with it ends whatever else was granted."""
    container_id = node.run(["docker", "inspect", "--format", "{{.Id}}", container]).stdout.strip()
    return shown(node, f"docker-{container_id}.scope", "DeviceAllow")


def reloads(node):
    return node.run("journalctl --boot _PID=1", "root").stdout.count("Reloading.")


@pytest.mark.slow
def test_a_reload_leaves_our_ranks_their_gpu_and_is_announced_to_others(lab):
    head = fresh(lab).head
    lab.recipe("chat", nodes=1)
    # The lab's runc, unlike those since 1.1.7, tells systemd only of devices that have such a link.
    for name, link in GPU_FILES.items():
        head.run(f"mkdir -p /dev/char && ln -sf ../{name} {link}", "root")
    with head.docker_with({"exec-opts": ["native.cgroupdriver=systemd"]}):
        up(lab)
        head.run("docker run --detach --name notebook --gpus all --network host lab/fast sleep infinity")
        for gpu_file in GPU_FILES.values():
            assert gpu_file in allowed_devices(head, "orchestrate-chat-spark-a")
            assert gpu_file not in allowed_devices(head, "notebook")
        at_first = reloads(head)
        assert "can take the GPU from: notebook." in lab.orchestrate("autostart", "on", "--yes", check=True).stderr
        assert shown(head, "orchestrate-repair", "LimitMEMLOCKSoft") == "infinity"
        once_on = reloads(head)
        for _ in range(2):
            lab.orchestrate("autostart", "off", check=True)
        assert reloads(head) == once_on > at_first
        assert shown(head, "orchestrate-repair.timer", "ActiveState") == "inactive"
