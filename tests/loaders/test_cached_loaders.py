"""`ebbtide.cached` under the real frameworks."""

import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, ROOT, boxed, need_modules, python, run, script

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


@pytest.mark.parametrize(
    "prefix, recipes",
    [([], ["fork", "spawn", "photos"]), (RUN, ["fork", "forkserver", "photos", "grain"])],
    ids=["alone", "under_run"],
)
def test_the_second_epoch_hits_and_batches_are_as_without_a_cache(tmp_path, prefix, recipes):
    need_modules("torchvision", "grain")
    result = python(PROGRAMS / "cached_loaders.py", tmp_path, *recipes, prefix=[*boxed(), *prefix])
    assert json.loads(result.stdout) == dict.fromkeys(recipes, [12, 12])  # noqa: RUF024
    assert "cache" not in result.stderr


def test_every_kind_of_sample_comes_back_as_it_was():
    need_modules("torchvision", "monai", "torch_geometric")
    result = python(PROGRAMS / "cached_kinds.py", prefix=boxed())
    assert result.stdout == "22\n" and "cache" not in result.stderr


def test_ranks_share_a_cache_by_its_name(tmp_path):
    rank = """
        import ebbtide, os, time
        square = ebbtide.cached(lambda n: n * n, name="squares")
        square(int(os.environ["RANK"]))
        while square.cache_info().entries < 2: time.sleep(0.01)
        os.write(1, b"%d %d;" % (square(0) + square(1), square.cache_info().misses))
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    result = run([*boxed(), *RUN, *torchrun, "--nproc-per-node=2", script(tmp_path, rank)])
    assert result.stdout == "1 2;1 2;"


def test_a_spawned_worker_that_makes_its_own_cache_says_so(tmp_path):
    program = """
        import ebbtide, multiprocessing
        cached_abs = ebbtide.cached(abs)
        def work(n): return cached_abs(n)
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(work, [-1, -2]))
    """
    result = python(script(tmp_path, program))
    assert result.stdout == "[1, 2]\n" and result.stderr.count("give it a name") == 1


def test_the_example_caches_a_folder_and_names_a_broken_file_once(tmp_path):
    need_modules("PIL", "tqdm")
    from PIL import Image

    for n, mode in enumerate(["RGB", "L", "CMYK"]):
        Image.new(mode, (400, 300)).save(tmp_path / f"café {n}.JPG", "JPEG")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    command = [*RUN, sys.executable, ROOT / "examples/cached_photos.py", tmp_path]
    result = run(command, check=False)
    assert (result.returncode, result.stdout) == (1, "3 images cached in 1 MiB, 6 hits\n")
    assert "epoch 3: 100%" in result.stderr and result.stderr.count("skipped") == 1
