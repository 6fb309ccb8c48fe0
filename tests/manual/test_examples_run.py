"""Each page's blocks run, in a box and in a folder of their own.

A block with `file=NAME` is saved. The `sh` blocks run in order in one shell, and then the other
`python` blocks as one program, after `preludes/PAGE.py`, which has what the page takes for granted.
The folder starts with `programs/`, which stands for the reader's own files.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from pages import PAGES, blocks

from support import ROOT, boxed, need_modules, run

HERE = Path(__file__).parent
# Building and installing have tests of their own, and the rest needs a cluster or its tools.
ELSEWHERE = re.compile(r"\b(pip install|make|cargo|pytest|kubectl|ray start|mpirun)\b")


def lay_out(page, folder):
    """Saves the page's files, and returns its script."""
    shutil.copytree(HERE / "programs", folder, dirs_exist_ok=True)
    (folder / "examples").symlink_to(ROOT / "examples")
    lines, program = [], ""
    for block in blocks(page):
        if block.file:
            (folder / block.file).write_text(block.text)
        elif block.language == "python":
            program += block.text
        elif block.language == "sh":
            found = block.text.replace("\\\n", "").splitlines()
            lines += [line for line in found if not ELSEWHERE.search(line.partition(" #")[0])]
    if program:
        prelude = HERE / "preludes" / f"{page.stem}.py"
        (folder / "page.py").write_text((prelude.read_text() if prelude.exists() else "") + program)
        lines.append("python page.py")
    return "\n".join(lines)


def follow(page, folder):
    need_modules("torch", "ray", "torchvision", "pyarrow")
    script = lay_out(page, folder)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = ["bash", "-exo", "pipefail", "-c", f"mount -t tmpfs none /run\n{script}"]
    environment = {"PATH": path, "HOME": str(folder), "RAY_TMPDIR": "/run"}
    return run([*boxed(), *shell], cwd=folder, env=environment, timeout=300).stdout


WITH_BLOCKS = [page for page in PAGES if any(b.language in ("sh", "python") for b in blocks(page))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


@pytest.mark.parametrize("page", sorted({*WITH_BLOCKS} - {TUTORIAL}), ids=lambda page: page.stem)
def test_a_page(page, tmp_path):
    follow(page, tmp_path)


def test_the_tutorial_shows_what_it_says(tmp_path):
    output = follow(TUTORIAL, tmp_path)
    assert re.findall(r"^total (\d+) in", output, re.MULTILINE) == [str(sum(range(1280)))] * 2
    assert f"{[1 << 24] * 4}\n1 object\n0 objects\n{float(1 << 25)}\n" in output
    assert re.search(r"^  store .* 256 MiB live", output, re.MULTILINE)
