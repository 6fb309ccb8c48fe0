"""torch's loaders under `ebbtide run --pin`, with the stand-in driver."""

import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, need_modules, python, run

HERE = Path(__file__).parent
PINNING = [EBBTIDE, "run", "--pin", "--"]


@pytest.fixture(autouse=True)
def torch():
    need_modules("torch")


def stress(*options):
    small = ["--stand-in", "--batches", "60", "--workers", "2"]
    result = run([*PINNING, sys.executable, HERE / "stress.py", *small, *options])
    assert result.stderr == ""
    return json.loads(result.stdout)


def test_batches_survive_slow_streams_forks_early_drops_gaps_and_trims():
    report = stress("--epochs", "3", "--idle", "2.5")
    assert report["in_place"] == report["sent"] > 120
    assert (report["faults"], report["pinned"]) == ([], 0)


def test_they_do_not_without_fences():
    assert "reused during a copy" in stress("--epochs", "1", "--without", "fences")["faults"]


LOADING = """
    import sys, warnings, stand_in, torch, ebbtide

    def collate(samples):
        tokens = torch.stack(samples)
        return {"inputs": tokens, "labels": tokens, "next": tokens[:, 1:], "size": torch.tensor(4)}

    def load(**options):
        samples = [torch.full((1 << 15,), n) for n in range(160)]
        loader = torch.utils.data.DataLoader(samples, 4, collate_fn=collate, **options)
        for number, batch in enumerate(loader):
            assert batch["inputs"][:, -1].tolist() == list(range(4 * number, 4 * number + 4))
            yield batch

    def pinned(batch):
        return [key for key, tensor in batch.items() if gpu.pages_at(tensor.data_ptr())]

    gpu = stand_in.Gpu()
    stand_in.show_to_torch(torch)
"""


def test_what_is_pinned_in_place_and_what_is_left_to_torch():
    program = """
    assert not any(map(pinned, load(num_workers=1)))
    assert not any(map(pinned, load(pin_memory=True)))
    assert not gpu.calls
    for batch in load(num_workers=1, pin_memory=True):
        assert pinned(batch) == ["inputs"]
        batch["inputs"].fill_(-1)
        assert batch["labels"].min() >= 0 and batch["next"].min() >= 0

    # Captures of CUDA graphs are left in peace.
    from ebbtide.cuda import captures
    assert torch.cuda.CUDAGraph.capture_begin.__wrapped__
    Graph = type("Graph", (), {})
    Graph.begin, Graph.end = captures._beginning(id), captures._ending(id)
    (graph := Graph()).begin()
    calls = gpu.calls.copy()
    del batch
    assert not any(map(pinned, load(num_workers=1, pin_memory=True)))
    assert gpu.calls == calls
    graph.end()

    gpu.failing["cuMemHostRegister_v2"] = stand_in.OUT_OF_MEMORY
    ebbtide.connect().trim()
    assert len(list(load(num_workers=1, pin_memory=True))) == 40
    assert not gpu.synchronize()
    """
    result = python(LOADING + program, prefix=PINNING, cwd=HERE)
    assert result.stderr.count("RuntimeWarning") == 1, result.stderr
    assert "cuMemHostRegister" in result.stderr and "forked child" not in result.stderr


def test_nothing_changes_without_the_flag():
    program = """
    assert not any(map(pinned, load(num_workers=1, pin_memory=True)))
    assert not gpu.calls and "ebbtide.cuda.loader" not in sys.modules
    assert not hasattr(torch.utils.data._utils.pin_memory.pin_memory, "__wrapped__")
    """
    python(LOADING + program, prefix=[EBBTIDE, "run", "--"], cwd=HERE, env={"EBBTIDE_PIN": "1"})


def test_a_bad_limit_is_refused_before_the_program_starts():
    result = run([*PINNING, "true"], env={"EBBTIDE_PIN_LIMIT": "lots"}, check=False)
    assert result.returncode == 2 and "EBBTIDE_PIN_LIMIT" in result.stderr
