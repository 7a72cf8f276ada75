"""The lab by hand: python -m tests.lab.rig deps|up|down|shell."""

import argparse
import os
import sys

from . import engines
from .cache import LabError
from .lab import Lab, is_running, prepare

DEPENDENCIES = {
    "vllm": engines.vllm,
    "sglang": engines.sglang,
    "llamacpp": engines.llamacpp,
    "compose": engines.compose,
    "nodes": prepare,
}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.rig", description=__doc__)
    named = argparse.ArgumentParser(add_help=False)
    named.add_argument("--name", default=os.environ.get("ORCHESTRATE_LAB") or "lab")
    commands = parser.add_subparsers(dest="command", required=True)
    deps = commands.add_parser("deps", help="download and build, and print each folder; by default everything")
    deps.add_argument("parts", nargs="*", metavar="|".join(DEPENDENCIES))
    up = commands.add_parser("up", parents=[named], help="start a lab and leave it running")
    up.add_argument("--nodes", type=int, default=2)
    commands.add_parser("down", parents=[named], help="remove a lab")
    shell = commands.add_parser("shell", parents=[named], help="open a shell on the controller or on a node")
    shell.add_argument("node", nargs="?", help="such as spark-a")
    shell.add_argument("--user", help="on a node: ops, or root")
    shell.add_argument("-c", dest="script", help="run this instead of prompting")
    options = parser.parse_args()
    if unknown := set(getattr(options, "parts", ())) - set(DEPENDENCIES):
        deps.error(f"unknown: {', '.join(sorted(unknown))}")
    return options


def up(name, nodes):
    if not is_running(name):
        lab = Lab(name, nodes).start(keep=True)
        lab.inventory()
        for kind in ("vllm-ray", "vllm", "sglang", "llamacpp", "fast"):
            lab.recipe(kind, kind)
    print(f"Lab {name} is up with {', '.join(node.name for node in Lab.attach(name).nodes)}.")
    print(f"Enter it with: python -m tests.lab.rig shell --name {name} [NODE]")


def shell(name, node, user, script):
    lab = Lab.attach(name)
    places = {None: lab.controller} | {one.name: one for one in lab.nodes}
    if node not in places:
        raise LabError(f"lab {name} has no node {node}")
    env = {"TERM": os.environ.get("TERM", "dumb"), "ORCHESTRATE_WHEELS": lab.wheels()}
    command = [*places[node].enter(user, env), "bash", *(["-c", script] if script else [])]
    os.execvp(command[0], command)


def main():
    options = parse()
    os.umask(0o022)
    if options.command == "deps":
        for part in options.parts or DEPENDENCIES:
            print(DEPENDENCIES[part]())
    elif os.geteuid() != 0:
        raise LabError("the lab's nodes need root")
    elif options.command == "up":
        up(options.name, options.nodes)
    elif options.command == "down":
        Lab(options.name).stop()
    else:
        shell(options.name, options.node, options.user, options.script)


try:
    main()
except LabError as error:
    sys.exit(f"lab: {error}")
