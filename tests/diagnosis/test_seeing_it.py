"""The wait share in `top` and the metrics, and `run --trace`."""

import collections
import itertools
import json
import re

import pytest

from diagnosing import PLANTED, diagnose
from planting import HOSTILE, dashboard_of, fetch, is_inert, stuck_loader
from support import EBBTIDE, PATIENCE, eventually, need_modules, run


def test_a_loader_that_hangs_is_seen_to_be_waited_for():
    need_modules("torch", "prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    def shares():
        families = text_string_to_metric_families(fetch(url + "metrics"))
        return [s for f in families if f.name == "ebbtide_loader_wait_share" for s in f.samples]

    with stuck_loader(HOSTILE, "--http", "0") as job:
        url = dashboard_of(job)
        (sample,) = eventually(shares, PATIENCE)
        name = f"{HOSTILE} at <string>:3"
        assert (sample.value, sample.labels) == (
            1,
            {"loader": name, "rank": "0", "pid": str(job.pid)},
        )

        loaders = json.loads(run([EBBTIDE, "top", "--json"]).stdout)["loaders"]
        (loader,) = (loader for loader in loaders if loader["pid"] == job.pid)
        assert (loader["name"], loader["wait_share"], loader["batches"]) == (name, 1, 0)
        text = run([EBBTIDE, "top"]).stdout
        assert re.search(rf"^{job.pid} +0 +100% +0 +0 +<img", text, re.MULTILINE) and is_inert(text)


def test_the_trace_has_each_batch_from_its_worker_to_its_step(tmp_path):
    need_modules("torch")
    plan = "Traced:workers=2,passes=2,batches=10,sample_sleep=0.005,step_sleep=0.005"
    job = diagnose(*PLANTED, plan, flags=["--trace", tmp_path / "trace.json"])
    events = json.loads((tmp_path / "trace.json").read_text())
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    counts = collections.Counter(span["name"] for span in spans)
    each_batch = dict.fromkeys(["load", "collate", "send", "wait", "step"], 20)
    assert counts == each_batch | {"start": 6, "stop": 2}

    loader = job.loader("Traced")
    own = [span for span in spans if span["pid"] == loader["pid"]]
    waited = sum(span["dur"] for span in own if span["name"] != "step")
    assert waited / 1e6 == pytest.approx(loader["wait_share"] * loader["loop_seconds"], rel=0.01)
    # Perfetto drops spans that overlap on one track.
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert named == {(span["pid"], span["tid"]) for span in spans}
    for track in named:
        row = sorted((s["ts"], s["ts"] + s["dur"]) for s in spans if (s["pid"], s["tid"]) == track)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(row))
