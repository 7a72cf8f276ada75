import pytest

from tests.config.conftest import home
from tests.config.support import cli, write
from tests.world import worlds

__all__ = ["home", "worlds"]
RECIPE = "version: 1\nengine: vllm\nmodel: /old\ncontainer: {image: engine}\n"


@pytest.fixture
def owner(worlds):
    """A made-up node with nothing running, and files that no bare name finds."""
    world = worlds()
    write("here.yaml", "version: 1\nnodes: [{name: a}]\nevict: {page_cache: false}\n")
    write("my recipes/chat.yaml", RECIPE + "args: {gpu-memory-utilization: 0.4}\n")
    write("recipes/small.yaml", RECIPE + "port: 8001\nargs: {gpu-memory-utilization: 0.1}\n")
    assert cli("down", "-i", "./here.yaml").exit_code == 0
    return world
