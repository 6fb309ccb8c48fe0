"""The examples of sharing, judged by the kernel's proportional set size."""

import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, MIB, ROOT, boxed, need_modules, run

PROGRAMS = Path(__file__).with_name("programs")


def run_job(*command, **options):
    paths = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'examples'}"}
    return run([*boxed("64m"), EBBTIDE, "run", sys.executable, *command], env=paths, **options)


@pytest.mark.parametrize("framework", ["torch", "grain"])
def test_workers_read_two_million_paths_and_hardly_grow(framework):
    need_modules(framework)
    characters, early, late = json.loads(
        run_job(PROGRAMS / "two_million_paths.py", framework).stdout
    )
    assert characters == 2_000_000 * len("/data/train/class_0000/image_000000000.jpeg")
    assert len(late) == 5
    for before, after in zip(early[1:], late[1:], strict=True):
        assert after["Pss_Anon"] - before["Pss_Anon"] < 5 * MIB
    # Reading moves a share of the one copy from the parent to each worker, so only the sum tells.
    # Their share of libraries depends on who else is running, and is left out.
    before, after = (sum(m["Pss_Anon"] + m["Pss_Shmem"] for m in looks) for looks in (early, late))
    assert after - before < 4 * 5 * MIB
    assert sum(look["Pss_Shmem"] for look in late) < 120 * MIB


@pytest.mark.parametrize("is_killed", [False, True])
def test_four_ranks_share_one_array(is_killed):
    need_modules("torch")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    output = run_job(*torchrun, PROGRAMS / "four_ranks.py", is_killed, check=not is_killed).stdout
    figures = [line.split()[1:] for line in output.splitlines() if line.startswith("pss")]
    assert output.count("makes the embeddings") == 1 + is_killed
    assert output.count("has 134,217,728 numbers") == len(figures) == 4 - is_killed
    assert {most for _, most in figures} == {"1.0"}
    assert 512 * MIB < sum(int(pss) for pss, _ in figures) < (512 + 4 * 32) * MIB


def test_gunicorns_workers_share_the_weights_across_a_restart(tmp_path):
    need_modules("gunicorn", "torch")
    *said, result = run_job(PROGRAMS / "restart_gunicorn.py", tmp_path).stdout.splitlines()
    torch_heap, *rounds = json.loads(result)
    assert len(said) == 1 and "reads the weights" in said[0]
    assert len({pid for answers, _ in rounds for pid in answers}) == 5
    assert len({answer for answers, _ in rounds for answer in answers.values()}) == 1
    for _, memory in rounds:
        assert 250 * MIB < sum(look["Pss_Shmem"] for look in memory) < 264 * MIB
        assert max(look["Pss_Anon"] for look in memory) < torch_heap + 60 * MIB


def test_a_large_tensor_reaches_forkserver_workers_past_a_small_dev_shm():
    need_modules("torch")
    assert run_job(ROOT / "examples" / "large_dataset.py").stdout == "127.5 383.5 639.5 895.5\n"


def test_the_plasma_guides_example_runs(served):
    need_modules("pyarrow")
    guide = (ROOT / "docs" / "plasma.md").read_text()
    source = guide.split("```python\n")[1].split("```")[0].replace("store.sock", str(served))
    check = "\nimport support; print(support.is_in_store(table['x'].chunk(0).buffers()[1].address))"
    assert run_job("-c", source + check).stdout.splitlines() == ["499500", "b'hello'", "True"]
