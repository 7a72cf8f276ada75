"""A lab: a controller and its nodes, which other labs on the machine cannot see."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cgroups, images, network, recipes, rootfs
from .cache import LabError, cache_dir, cached, call, locked
from .controller import Controller
from .node import WORK, Node
from .shell import start_time

MAIN = "import sys; from orchestrator.cli import main; sys.argv[0] = 'orchestrate'; sys.exit(main())"


def _labs():
    return cache_dir() / "labs"


def _record(name):
    try:
        return json.loads((_labs() / name / "lab.json").read_text())
    except (OSError, ValueError):
        return None


def is_running(name):
    """A lab lives as long as its owner; one that is kept, as long as its controller."""
    record = _record(name)
    if record is None:
        return False
    return start_time(record["owner"][0]) == record["owner"][1] if record["owner"] else Lab(name).controller.is_up


def _remove(name):
    folder = _labs() / name
    cgroups.remove(name)
    network.remove(name)
    for root in folder.glob("*/root"):
        if root.is_mount():
            call("umount", "--lazy", root)
    call("rm", "-rf", "--one-file-system", folder)


def _sweep():
    for folder in _labs().iterdir():
        if not is_running(folder.name):
            _remove(folder.name)


def image_store():
    """The images as an archive, and as Docker stores them, so that no node has to load them."""

    def build(folder):
        folder.mkdir()
        images.write_archive(folder / "images.tar")
        builder = Lab(f"images-{os.getpid()}", nodes=1)
        try:
            builder.build(None)
            builder.head.run(["docker", "load", "--input", folder / "images.tar"], timeout=600)
            (folder / "ids.json").write_text(json.dumps(builder.head.images()))
            builder.head.run("systemctl stop docker containerd", "root")
            builder.head.power_cut()
            shutil.move(builder.folder / builder.head.name / "containerd", folder)
        finally:
            builder.stop()

    return cached(f"images-{images.version()}", "1", build)


def prepare():
    """Build everything that starting and using a lab needs."""
    rootfs.host_tools()
    rootfs.libraries()
    return image_store()


class Lab:
    password = rootfs.PASSWORD

    def __init__(self, name, nodes=2):
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name) or not 1 <= nodes <= 26:
            raise LabError("a lab's name is up to 40 letters, digits, - and _, and it has 1 to 26 nodes")
        self.name, self.folder = name, _labs() / name
        self.controller = Controller(self)
        self.nodes = [Node(self, index) for index in range(nodes)]

    @classmethod
    def attach(cls, name):
        if not is_running(name):
            raise LabError(f"no lab named {name} is up")
        return cls(name, _record(name)["nodes"])

    @property
    def head(self):
        return self.nodes[0]

    @property
    def worker(self):
        return self.nodes[1]

    def each(self, action):
        """`action(node)` on every node at once; returns the results."""
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            return list(pool.map(action, self.nodes))

    # Life

    def start(self, keep=False):
        """Boot the lab. Unless it is kept, the next start of any lab removes it once this process has ended."""
        os.umask(0o022)  # The nodes' user reads what root builds.
        self.build(prepare())
        if keep:
            with locked(cache_dir() / "labs.lock"):
                (self.folder / "lab.json").write_text(json.dumps({**_record(self.name), "owner": None}))
        return self

    def build(self, store):
        layers = rootfs.node_layers()
        owner = [os.getpid(), start_time(os.getpid())]
        with locked(cache_dir() / "labs.lock"):
            _labs().mkdir(mode=0o700, exist_ok=True)
            _sweep()
            if self.folder.exists():
                raise LabError(f"a lab named {self.name} is already up")
            self.folder.mkdir()
            record = {"nodes": len(self.nodes), "owner": owner, "base": str(layers[-1]), "images": str(store)}
            (self.folder / "lab.json").write_text(json.dumps(record))
        try:
            self.controller.create()
            network.create(self.controller, self.nodes)
            self.controller.start()
            self.each(lambda node: node.create(layers, store))
            self.controller.reset()
            self.each(Node.boot)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        with locked(cache_dir() / "labs.lock"):
            _remove(self.name)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def reset(self, keep_install=False):
        """Return to the state of a fresh lab; docs/lab.md lists what is not undone."""
        record = _record(self.name)
        self.controller.reset()
        self.each(lambda node: node.reset(Path(record["base"]), Path(record["images"]), keep_install))
        self.sync_rdma()

    # Names and links

    def hosts(self):
        lines = ["127.0.0.1 localhost", "::1 localhost", f"{network.CONTROLLER_ADDRESS} {self.controller.name}"]
        return "\n".join([*lines, *(f"{node.address} {node.name} {node.name}.local" for node in self.nodes), ""])

    def known_hosts(self):
        return "".join(node.known_host() for node in self.nodes)

    def trust_head(self):
        """Let the head's user log in to every node, as an owner who followed NVIDIA's guide has done."""
        self.head.write("~/.ssh/known_hosts", self.known_hosts())
        key = self.head.run(
            "cd .ssh; [ -e id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f id_ed25519; cat id_ed25519.pub"
        )
        self.each(lambda node: node.run("cat >>.ssh/authorized_keys", input=key.stdout))

    def sync_rdma(self):
        """Make the RDMA stand-ins follow the interfaces. Call it after changing an address by hand."""
        with locked(self.folder / "rdma.lock"):
            self.each(Node.sync_rdma)

    # The product

    def wheels(self):
        return rootfs.wheels()

    def orchestrate(self, *args, on=None, env=None, check=False, **options):
        """Run the checkout's `orchestrate` in the working folder, on the controller or on a node."""
        place, words, variables = self._command(args, on, env)
        return place.run(words, env=variables, check=check, **{"timeout": 600, **options})

    def orchestrate_popen(self, *args, on=None, env=None, **options):
        place, words, variables = self._command(args, on, env)
        return place.popen(words, env=variables, **options)

    def _command(self, args, on, env):
        variables = {"ORCHESTRATE_WHEELS": str(self.wheels()), **(env or {})}
        if on in (None, self.controller):
            return self.controller, ["orchestrate", *args], variables
        words = [str(arg).replace(str(self.controller.work), WORK) for arg in args]
        variables["PYTHONPATH"] = f"/lab/checkout:{rootfs.libraries()}"
        return on, ["env", f"--chdir={WORK}", "python3", "-P", "-c", MAIN, *words], variables

    def inventory(self, name="lab", **overrides):
        """Write inventories/NAME.yaml in the working folder, and return its path."""
        nodes = [{"name": node.name, "ssh": node.name, "interconnect": node.interconnect} for node in self.nodes]
        plain = {"version": 1, "user": rootfs.USER, "nodes": nodes, "models": "/srv/models", "listen": "0.0.0.0"}
        return self._write_yaml(f"inventories/{name}.yaml", recipes.merged(plain, overrides))

    def recipe(self, name, kind="fast", /, **overrides):
        """Write recipes/NAME.yaml in the working folder, and return its path."""
        nodes = overrides.get("nodes") or {"llamacpp": 1, "fast": len(self.nodes)}.get(kind, min(len(self.nodes), 2))
        return self._write_yaml(f"recipes/{name}.yaml", recipes.merged(recipes.recipe(kind, nodes), overrides))

    def _write_yaml(self, name, document):
        import yaml  # The rest of the rig runs before anything is installed.

        path = self.controller.work / name
        path.parent.mkdir(exist_ok=True)
        shutil.chown(path.parent, rootfs.UID, rootfs.UID)
        path.write_text(yaml.safe_dump(document, sort_keys=False))
        return path
