import re
import sys

import numpy as np
import pytest

from support import ROOT, boxed, need_modules, run


def example(name, *arguments, prefix=(), **options):
    return run([*prefix, sys.executable, ROOT / "examples" / name, *arguments], **options)


def test_quickstart():
    lines = example("quickstart.py").stdout.splitlines()
    assert lines[0] == "squares: [ 0  1  4  9 16]"
    assert lines[-2:] == ["step 2 mean 3.0", "objects left: 0"]


def test_demo_shows_equal_results_and_the_memory_going_back():
    output = example("demo.py").stdout
    stock, ours = re.findall(r"batches/s, checksum (\w+)", output)
    held = [float(mib) for mib in re.findall(r"s +([\d.]+) MiB", output)]
    assert stock == ours
    assert held[0] > 18
    assert held[-1] < 8


@pytest.mark.parametrize("framework", ["torch", "grain"])
def test_unpatched_loaders_work_in_a_small_dev_shm(framework):
    need_modules(framework)
    output = example(f"{framework}_loader.py", prefix=boxed("16m")).stdout
    assert output.splitlines() == [f"(64, 3, 224, 224) {31.5 + 64 * n}" for n in range(4)]


def test_image_folder_reads_files_as_people_have_them(tmp_path):
    need_modules("PIL")
    from PIL import Image

    grey = Image.new("RGB", (40, 30), (100, 100, 100))
    (tmp_path / "nested folder").mkdir()
    grey.save(tmp_path / "nested folder" / "café.PNG")
    grey.convert("L").save(tmp_path / "grey.JPG", "JPEG")
    grey.convert("CMYK").save(tmp_path / "print.jpeg")
    grey.quantize().save(tmp_path / "palette.gif")
    grey.convert("RGBA").save(tmp_path / "misnamed.jpg", "PNG")
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    (tmp_path / "._grey.JPG").write_bytes(b"\0\5\26\7")
    (tmp_path / "labels.txt").write_text("not an image")
    arguments = ("image_folder.py", tmp_path, "--batch-size=4")
    assert example(*arguments).stdout == "6 images, mean RGB 100 100 100\n"

    (tmp_path / "cut.png").write_bytes((tmp_path / "deep.png").read_bytes()[:45])
    result = example(*arguments, check=False)
    assert (result.returncode, result.stdout) == (1, "6 images, mean RGB 100 100 100\n")
    assert "cut.png" in result.stderr


def test_image_folder_names_an_empty_or_missing_folder(tmp_path):
    need_modules("PIL")
    for folder, cause in [(tmp_path, "no image files"), (tmp_path / "typo", "not a folder")]:
        result = example("image_folder.py", folder, check=False)
        assert result.returncode == 2
        assert cause in result.stderr
