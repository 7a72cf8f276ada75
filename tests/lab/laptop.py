"""Running a test's own code on the lab's controller, where the nodes can be reached."""

import inspect
import json
import textwrap

PRELUDE = """
import json, sys
from orchestrator.errors import OrchestrateError
"""
EPILOGUE = """
try:
    result = {name}(*json.loads(sys.argv[1]))
except OrchestrateError as error:
    result = dict(error=type(error).__name__, code=error.code, message=error.message, fix=error.fix)
print(json.dumps(result))
"""


def command(function, *arguments):
    """The function sees only what it imports. An error of ours comes back as a map."""
    source = PRELUDE + textwrap.dedent(inspect.getsource(function)) + EPILOGUE.format(name=function.__name__)
    return ["python", "-c", source, json.dumps(arguments)]


def on_laptop(lab, function, *arguments, **env):
    done = lab.controller.run(command(function, *arguments), env={"ORCHESTRATE_WHEELS": lab.wheels(), **env})
    return json.loads(done.stdout.splitlines()[-1])


def started_on_laptop(lab, function, *arguments, **env):
    return lab.controller.popen(command(function, *arguments), env={"ORCHESTRATE_WHEELS": lab.wheels(), **env})


def outcome_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])
