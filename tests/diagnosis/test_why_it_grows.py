"""Each kind of growth is planted, and has to be told from the others."""

import pytest

from cgroups import memory_cgroup
from diagnosing import PLANTED, diagnose
from support import MIB, need_modules

PATHS = 1_500_000
# A string of 56 characters, rounded up by the allocator.
PATH_BYTES = 112


def test_copies_leaks_and_kept_batches():
    need_modules("torch")
    job = diagnose(
        *PLANTED,
        f"Clean:workers=2,batches=40,sample_bytes={MIB}",
        f"Hoard:batches=50,keep=batches,sample_bytes={MIB},step_sleep=0.02",
        f"Spike:batches=40,slow_index=130,slow_sleep=0,spike_bytes={128 * MIB}",
        f"Leaky:workers=2,batches=40,leak_bytes={MIB}",
        f"Clones:batches=48,keep=copies,sample_bytes={2 * MIB}",
        # Last, since later workers would copy the heap that its lists leave free.
        f"Paths:workers=2,batches=40,paths={PATHS}",
    )
    clean, hoard, spike, leaky, clones, paths = job.report["loaders"]
    assert (paths["growth_cause"], paths["growth_attribute"]) == ("copied_dataset", "Paths.paths")
    # Each worker reads its half of the strings.
    assert paths["worker_growth_bytes"] == pytest.approx(PATHS * PATH_BYTES, rel=0.25)
    assert "Paths.paths" in job.said and "SharedList" in paths["advice"]

    assert (leaky["growth_cause"], leaky["growth_attribute"]) == ("worker_leak", "Leaky.seen")
    assert leaky["worker_growth_bytes"] == pytest.approx(160 * MIB, rel=0.25)
    assert "SharedList" not in leaky["advice"]

    assert clean["growth_cause"] is None and clean["worker_growth_bytes"] < 48 * MIB
    assert spike["growth_cause"] is None and spike["worker_growth_bytes"] > 100 * MIB
    assert hoard["growth_cause"] == "kept_batches" and hoard["worker_growth_bytes"] < 48 * MIB
    assert clones["growth_cause"] == "trainer_leak"


@pytest.mark.parametrize(
    ("plan", "victim", "cause"),
    [
        (f"leak_bytes={MIB}", "a worker for Doomed", "Doomed.seen"),
        (f"keep=copies,sample_bytes={MIB}", "the trainer", "trainer's own heap"),
    ],
)
def test_the_oom_killer_is_named_with_the_last_figures(plan, victim, cause):
    need_modules("torch")
    with memory_cgroup(900 * MIB) as cgroup:
        doomed = f"Doomed:batches=1000,step_sleep=0.01,{plan}"
        job = diagnose(*PLANTED, doomed, flags=(), preexec_fn=cgroup.enter, check=False)
        # The store was full by then, so this also shows that no worker is stuck on the pipe.
        assert job.status != 0 and cgroup.oom_kills() >= 1
    kill = job.report["oom_kills"][0]
    assert kill["role"].startswith(victim)
    assert (kill["limit_of"], kill["limit_bytes"]) == ("cgroup", 900 * MIB)
    assert kill["holders"][0]["pid"] == kill["pid"] and kill["holders"][0]["bytes"] > 300 * MIB
    assert f"the OOM killer took {victim}" in job.said and "900 MiB" in job.said
    assert cause in job.said


def test_copied_lists_are_found_inside_a_cache():
    need_modules("torch")
    job = diagnose(*PLANTED, f"Paths:wrapped=1,workers=2,batches=40,paths={PATHS}")
    assert job.loader("Paths")["growth_attribute"] == "Paths.paths"
