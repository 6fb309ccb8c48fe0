"""Each bottleneck is planted, and has to be named. Sleep does most of it, since load cannot."""

import os
import sys

import pytest

from diagnosing import PLANTED, PROGRAMS, diagnose
from support import boxed, need, need_modules

ON_ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]


def test_torchs_loaders():
    need_modules("torch", "torchdata")
    need(len(os.sched_getaffinity(0)) > 1, "two cores")
    plans = {
        "Fine": ("step_sleep=0.06", "none", "not your limit"),
        "Alone": ("workers=0,sample_sleep=0.01,step_sleep=0.02", "too_few_workers", "more workers"),
        "Few": ("sample_work=0.01,step_sleep=0.005", "too_few_workers", "more workers"),
        "Disk": ("workers=2,sample_sleep=0.03,step_sleep=0.02", "storage", "storage"),
        "Stateful": ("api=torchdata,sample_sleep=0.015,step_sleep=0.03", "storage", "storage"),
        "Cold": ("passes=4,batches=4,start_sleep=0.3,step_sleep=0.02", "starting", "persistent"),
        "Uneven": ("workers=4,slow_index=45,slow_sleep=1", "uneven_samples", "slowest samples"),
        "Sampled": ("sampler_sleep=0.01,step_sleep=0.02", "receiving", "sampler"),
        "Hiccup": ("sampler_sleep=0.02,slow_index=45,slow_sleep=0.1", "receiving", "sampler"),
        "Left": ("sample_sleep=0.02,step_sleep=0.04,ending=break", "storage", "storage"),
        "Padded": ("collate_sleep=0.04,sample_sleep=0.005,persistent=1,passes=2", None, ""),
    }
    job = diagnose(*PLANTED, *(f"{name}:{plan[0]}" for name, plan in plans.items()))
    for name, (_, limit, words) in plans.items():
        loader = job.loader(name)
        assert loader["wait_share"] == pytest.approx(job.own_figures(name)["wait_share"], abs=0.05)
        assert limit in (loader["limit"], None) and words in loader["advice"], loader
        assert loader["growth_cause"] is None

    assert "ebbtide.cached" in job.loader("Disk")["advice"]
    assert "ebbtide.cached" not in job.loader("Fine")["advice"]

    cold, padded, uneven = map(job.loader, ["Cold", "Padded", "Uneven"])
    assert (cold["passes"], cold["batches"], padded["batches"]) == (4, 16, 40)
    assert cold["worker_seconds"]["starting"] >= 4 * 0.3
    assert padded["worker_seconds"]["collating"] >= 40 * 0.04
    assert padded["worker_seconds"]["loading"] >= 160 * 0.005
    assert padded["worker_seconds"]["sending"] > 0
    assert sum(padded["worker_seconds"].values()) == pytest.approx(padded["loop_seconds"], rel=0.1)
    assert job.loader("Few")["worker_cpu_seconds"] >= 80 * 0.01
    assert uneven["slowest_samples"][0]["index"] == 45 and "slowest samples: 45 (1" in job.said
    assert job.report["bypassed"] == job.report["notices"] == []


def test_a_slow_sample_is_found_inside_a_subset_of_a_cache():
    need_modules("torch")
    loader = diagnose(*PLANTED, "Inner:wrapped=1,sample_sleep=0.005,slow_index=45").loader("Inner")
    assert (loader["slowest_samples"][0]["index"], loader["slowest_samples"][0]["samples"]) == (
        45,
        1,
    )
    assert loader["limit"] == "storage" and "ebbtide.cached" not in loader["advice"]


def test_the_wait_for_torchdatas_nodes():
    need_modules("torch", "torchdata")
    job = diagnose(*PLANTED, "Graph:api=nodes,sample_sleep=0.01,step_sleep=0.02,passes=2")
    loader, own = job.loader("Batcher"), job.own_figures("Graph")
    assert loader["wait_share"] == pytest.approx(own["wait_share"], abs=0.05)
    assert (loader["batches"], loader["limit"]) == (40, "unknown")


def test_an_iterator_that_is_kept_is_not_charged_with_another_loaders_loop():
    need_modules("torch")
    job = diagnose(sys.executable, PROGRAMS / "kept_iterator.py")
    assert job.loader("Validation")["wait_share"] == pytest.approx(float(job.stdout), abs=0.05)


def test_crowded_cores():
    need_modules("torch")
    plans = {
        "Full": ("sample_work=0.005", "cores", "used up"),
        "Many": ("workers=6,batches=36,sample_work=0.005", "too_many_workers", "num_workers=1"),
        "Threads": ("threads=4,sample_work=0.012", "too_many_threads", "fewer threads"),
    }
    job = diagnose(*ON_ONE_CORE, *PLANTED, *(f"{name}:{plan[0]}" for name, plan in plans.items()))
    for name, (_, limit, words) in plans.items():
        loader = job.loader(name)
        assert loader["cores"] == 1
        assert loader["limit"] == limit and words in loader["advice"], loader


def test_grains_loaders():
    need_modules("grain")
    slow = "sample_sleep=0.02,step_sleep=0.01,slow_index=45,slow_sleep=0.4"
    plans = {"Spread": "grain,workers=2", "Classic": "grain_loader", "Inside": "grain,workers=0"}
    job = diagnose(*PLANTED, *(f"{name}:api={api},{slow}" for name, api in plans.items()))
    assert len(job.report["loaders"]) == 3
    for name, workers in zip(plans, [2, 1, 0], strict=True):
        loader = job.loader(name)
        assert loader["wait_share"] == pytest.approx(job.own_figures(name)["wait_share"], abs=0.05)
        assert (loader["batches"], loader["workers"]) == (20, workers)
        assert loader["slowest_samples"][0]["index"] == 45
        assert loader["limit"] == ("storage" if workers else "too_few_workers"), loader
    assert min(job.loader("Classic")["worker_seconds"][key] for key in ("collating", "sending")) > 0


def test_one_slow_rank_under_torchrun():
    need_modules("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    plan = "Shards:slow_rank=1,sample_sleep=0.03,step_sleep=0.02"
    job = diagnose(*torchrun, "--master-addr=127.0.0.1", PLANTED[1], plan, prefix=boxed())
    quick, slow = (job.loader("Shards", rank) for rank in (0, 1))
    for loader in (quick, slow):
        own_share = job.own_figures("Shards", loader["rank"])["wait_share"]
        assert loader["wait_share"] == pytest.approx(own_share, abs=0.05)
    assert slow["limit"] == "slow_rank" and "storage" in slow["advice"]
    assert "rank 1" in quick["advice"] and "Rank 1 is the slow rank" in job.said


def test_loaders_are_told_apart_and_one_that_is_rebuilt_stays_one():
    need_modules("torch")
    source = """if True:
        from torch.utils.data import DataLoader, Subset
        first, second = DataLoader(range(2)), DataLoader(range(3))
        for loader in (first, second, first): list(loader)
        for epoch in range(5): list(DataLoader(Subset("abcd", [0, 1]), num_workers=1))
    """
    loaders = diagnose(sys.executable, "-c", source).report["loaders"]
    assert [(it["name"], it["passes"], it["batches"]) for it in loaders] == [
        ("range at <string>:4", 2, 4),
        ("range at <string>:4 #2", 1, 3),
        ("str at <string>:5", 5, 10),
    ]
