"""`ebbtide explain`, on a machine where Ray keeps what it no longer needs."""

import contextlib
import re
import tempfile
from pathlib import Path

from cgroups import memory_cgroup
from planting import about, cache_file, explain, holding, in_a_box, only
from support import EBBTIDE, GIB, MIB, PATIENCE, eventually, run

RAY = """
    import os, numpy, ray
    ray.init(num_cpus=1, object_store_memory=2 << 30, include_dashboard=False, log_to_driver=False)

    @ray.remote(max_calls=1)
    def put_and_drop():
        refs = [ray.put(numpy.ones(128 << 20, "u1")) for _ in range(8)]

    ray.get(put_and_drop.remote())
"""


@in_a_box
def test_the_gigabyte_that_ray_keeps():
    # In this order, the directory goes only when no process is left to write logs in it.
    with tempfile.TemporaryDirectory() as session, memory_cgroup(6 * GIB) as cgroup:
        inside = {"preexec_fn": cgroup.enter}
        source = RAY + cache_file(256 * MIB).replace("\n    ", "\n")
        with holding(source, env={"RAY_TMPDIR": session}, **inside) as driver:

            def mapped_by_anyone():
                texts = []
                for status in Path("/proc").glob("[0-9]*/status"):
                    with contextlib.suppress(OSError):
                        texts.append(status.read_text())
                return 1024 * sum(map(int, re.findall(r"RssShmem:\s+(\d+)", "".join(texts))))

            assert eventually(lambda: mapped_by_anyone() < 64 * MIB, PATIENCE)
            report, text = explain(**inside), run([EBBTIDE, "explain"], **inside).stdout
            driver.communicate("\n", timeout=PATIENCE)

    for account in (report, report["cgroup"]):
        plasma = only(account["segments"], kind="ray")
        assert plasma["bytes"] == about(GIB) == account["categories"]["shared"]
    raylet = next(entry for entry in report["processes"] if "/raylet " in entry["command"])
    assert raylet["pid"] in plasma["pids"] and plasma["free_with"] == "ebbtide ray trim"
    assert report["cgroup"]["categories"]["cache"] >= 256 * MIB
    used = report["used_according_to"]
    assert used["older_ray_dashboard"] - used["ray_dashboard"] >= 0.98 * 256 * MIB
    assert re.search(r"^  ray +1 GiB +1 GiB  /dev/shm/plasma", text, re.MULTILINE)
    assert "`ebbtide run --ray`" in text
    assert re.search(r"^  active .* older Rays", text, re.MULTILINE)
