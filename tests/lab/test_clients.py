"""A client's side: pasted settings from a laptop with no key, the load that it makes, and a swap under it."""

import json

from tests.lab.driving import STATE, background, codes, fresh, run_json, up
from tests.lab.rig import wait_for

# Keeps requests under way until a rollout begins to drain, then lets them end.
CLIENT = """\
import json, pathlib, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor
state = pathlib.Path(sys.argv[1])
body = json.dumps({"prompt": "Hello", "n_predict": 600, "ignore_eos": True, "grammar": "root ::= [a-z ]+"}).encode()
headers = {"Authorization": "Bearer " + (state / "secrets/api-key").read_text()}
def ask(_):
    counts = []
    while not any('"drain"' in file.read_text() for file in state.glob("records/*/events.jsonl")):
        request = urllib.request.Request("http://127.0.0.1:8000/completion", body, headers)
        counts.append(json.load(urllib.request.urlopen(request))["tokens_predicted"])
    return counts
print(json.dumps(sum(ThreadPoolExecutor(6).map(ask, range(6)), [])))
"""


def test_pasted_settings_work_and_a_swap_cuts_no_request(lab):
    fresh(lab).inventory(api_key="LAB_KEY", listen="127.0.0.1")
    up(lab, env={"LAB_KEY": "lab-key-27182"})
    found = run_json(lab, "connect", "curl")
    (curl,) = found["clients"]
    assert curl["standing"] == "works" and "27182" not in json.dumps(found)
    script = f"{found['tunnel']} </dev/null >/dev/null & trap 'kill $!' EXIT\n"
    script += "until curl -so /dev/null 127.0.0.1:8000/health; do sleep 0.1; done\n" + curl["shell"]
    assert "Paris" in lab.controller.run(script, timeout=120).stdout

    lab.head.write("/tmp/client.py", CLIENT)
    background(lab.head, f"sh -c 'python3 /tmp/client.py {STATE} >/tmp/counts 2>&1'")

    def is_busy():
        load = run_json(lab, "status")["deployments"][0]["load"]
        return load["running"] and load["waiting"] and load["tokens_per_second"] and load["kv_use"] is None

    wait_for(is_busy, "the load in status")
    report = up(lab, "chat", "--restart")
    assert "drain" in [phase["name"] for phase in report["phases"]] and "requests_cut" not in codes(report, "warning")
    assert set(json.loads(lab.head.run("cat /tmp/counts").stdout)) == {600}
