"""What `uninstall` takes for its own."""

from datetime import UTC, datetime

from orchestrator.config.spec import Pins, Weights
from orchestrator.records.store import Request, create_record
from orchestrator.setup.uninstall import recorded_models
from tests.hosts import spec_for


def test_only_models_that_ran_from_the_cache_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_STATE", str(tmp_path))
    in_folder = Pins(weights={"a": Weights(path="/m", mounts=())})
    in_cache = in_folder.model_copy(update={"revision": "c" * 40})
    for model, pins, verdict in [
        ("o/ran:Q8_0", in_cache, "ready"),
        ("o/refused", in_cache, "refused"),
        ("o/elsewhere", in_folder, "ready"),
        ("o/never-staged", Pins(), "interrupted"),
    ]:
        spec = spec_for(model=model).model_copy(update={"pins": pins})
        record = create_record(Request(trigger="up", user="ops", started=datetime.now(UTC)), spec, {})
        record.save("report", record.bare_report(verdict, ""))
    assert recorded_models() == ["o/ran"]
