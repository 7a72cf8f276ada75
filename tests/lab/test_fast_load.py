"""A real llama-server with `load: fast`, which in one test is made to die."""

import pytest

from tests.lab.driving import answers, codes, containers, fresh, run_json, up
from tests.lab.rig import recipes

DIES_ON_DIRECT_IO = """
mkdir -p /tmp/wrapped
cat >/tmp/wrapped/llama-server <<END
#!/bin/bash
[[ \\$* == *--direct-io* ]] && echo 'load_tensors: loading model tensors, then dying' && kill -BUS \\$\\$
exec $(command -v llama-server) "\\$@"
END
chmod +x /tmp/wrapped/llama-server
export PATH=/tmp/wrapped:$PATH
"""


def test_a_loader_that_dies_falls_back_in_the_same_rollout_and_is_remembered(lab):
    fresh(lab).recipe("chat", "llamacpp", nodes=1, load="fast", before=[DIES_ON_DIRECT_IO])
    planned = run_json(lab, "plan", "chat")
    assert planned["loader"]["name"] == "direct-io" and "--direct-io" in planned["ranks"][0]["command"]
    report = up(lab)
    assert (report["number"], report["loader"]["instead_of"]) == (1, "direct-io")
    assert "fast_load_failed" in codes(report, "warning") and report["wait"]["failed_load"] > 0
    assert "--direct-io" not in report["ranks"][0]["command"] and answers(lab, model=f"{recipes.MODEL}/toy.gguf")
    logs = lab.orchestrate("logs", "--rollout", "1").stdout
    assert "then dying" in logs and "listening on" in logs
    before = containers(lab.head)
    assert up(lab)["restarted"] is False and containers(lab.head) == before
    lab.recipe("next", "llamacpp", nodes=1, load="fast", args={"ctx-size": 4096})
    assert (
        "load  plain (direct-io died with this image and model in rollout 1" in lab.orchestrate("plan", "next").stdout
    )


@pytest.mark.slow
def test_llama_server_loads_by_direct_io(lab):
    fresh(lab).recipe("chat", "llamacpp", load="fast")
    report = up(lab)
    assert (report["verdict"], report["loader"]["name"]) == ("ready", "direct-io")
    shown = lab.orchestrate("report").stdout
    assert "Spent on" in shown and "direct-io" in shown
