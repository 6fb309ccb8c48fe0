"""Calls on a job's files give what they give on a real tmpfs, under any C library."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from boxes import AS_NOBODY, NOBODY, PROGRAMS, RUN

from support import MIB, ROOT, need, run

SEEDS = 40
TOOLS = """
cd /dev/shm; mkdir -p d/e; echo one >a; seq 1000 >d/b; ln a d/hard; ln -s ../a d/soft
cp -a d copy; mv a moved; touch -d 2020-01-01 moved; chmod 640 moved; sed -i s/1/2/ d/b
tar cf all.tar d; mkdir out; tar xf all.tar -C out; diff -r --no-dereference d out/d; gzip copy/b
find . -xdev ! -type d -printf '%p %y %s %n %m %u\\n' | sort; du -sk d; stat -c '%F %Y' moved
ln -sf ../moved d/soft; realpath d/soft moved; ls -lF --time-style=+ d
away=$(mktemp -d); mv d $away; rm -r ./*; cat $away/d/hard; rm -r $away; ls -A
"""


# A process that changes its user cannot follow a marker, so it takes another route.
@pytest.mark.parametrize("becomes", [[], [NOBODY]], ids=["root", "changed user"])
def test_generated_calls(box, becomes):
    program = [sys.executable, PROGRAMS / "file_calls.py", SEEDS, *becomes]
    expected = box.run(*program).stdout.splitlines()
    box.run("sh", "-c", "rm -rf /dev/shm/*")
    got = box.run(*RUN, *program).stdout.splitlines()
    assert len(got) == len(expected) > 100 * SEEDS
    differing = [pair for pair in zip(got, expected, strict=True) if pair[0] != pair[1]]
    if becomes:
        # The one difference that the manual names: a path that takes a file for a folder.
        differing = [pair for pair in differing if pair[0] != pair[1].replace("ENOTDIR", "EACCES")]
    assert not differing, "\n".join(map(str, differing[:9]))


@pytest.mark.parametrize("user", [[], AS_NOBODY], ids=["root", "changed user"])
def test_a_shells_tools(box, user):
    tools = [*user, "bash", "-ec", TOOLS]
    expected, got = box.run(*tools), box.run(*RUN, *tools)
    assert (got.stdout, got.stderr) == (expected.stdout, "")


def test_df_shows_the_real_room(box):
    figures = box.job("df -B1 --output=avail /dev/shm").stdout.split()
    assert int(figures[1]) > 512 * MIB


def test_names_that_change_under_their_readers(box):
    assert box.run(*RUN, sys.executable, PROGRAMS / "racing.py").stdout == "right\n"


def test_files_that_were_there_before_stay_ordinary(box):
    box.run("sh", "-c", "echo old >/dev/shm/old")
    grow = "echo new >>/dev/shm/old; cat /dev/shm/old; fallocate -l 65M /dev/shm/old"
    result = box.job(grow, check=False)
    assert result.stdout == "old\nnew\n"
    assert "No space left" in result.stderr


def test_permissions_hold_between_users(box):
    nobody = " ".join(AS_NOBODY)
    result = box.job(f"""
        cd /dev/shm; echo open >open; (umask 077; echo secret >closed; echo given >given)
        chown nobody given
        {nobody} sh -c 'cat open closed given; echo x >>open; rm -f open given; ls'
    """)
    assert result.stdout == "open\ngiven\nclosed\nopen\n"
    assert len(re.findall("Permission denied|not permitted", result.stderr)) == 3


@pytest.mark.parametrize("options", [[], ["-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]])
def test_every_way_in_from_c(box, compiled, options):
    result = box.run(*RUN, compiled("libc_calls", *options))
    assert (result.stdout, result.stderr) == ("right\n", "")


def test_musl(box, compiled):
    result = box.run(*RUN, compiled("libc_calls", compiler="musl-gcc"))
    assert (result.stdout, result.stderr) == ("right\n", "")


@pytest.mark.parametrize("version", ["2.28", "2.39"])
def test_another_glibc(box, compiled, version):
    root = ROOT / ".venv" / f"glibc-{version}" / "x86_64-conda-linux-gnu" / "sysroot"
    need(root.exists(), "the C libraries that `make test-shm` installs")
    libraries, gcc = root / "lib64", root.parent.parent / "lib"
    loader = libraries / "ld-linux-x86-64.so.2"
    linking = f"-Wl,--disable-new-dtags,-rpath={libraries}:{gcc},-I{loader}"
    program = compiled(
        "libc_calls", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{libraries}", linking
    )
    result = box.run(*RUN, program)
    assert (result.stdout, result.stderr) == ("right\n", "")


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_a_users_own_allocator_stays(box, compiled, allocator):
    need(list(Path("/usr/lib").glob(f"*/{allocator}")), allocator)
    both = f"grep -c {allocator} /proc/self/maps >/dev/null; {compiled('libc_calls')}"
    result = box.job(both, env={"LD_PRELOAD": allocator})
    assert (result.stdout, result.stderr) == ("right\n", "")


def test_the_library_is_small_and_needs_only_an_old_c_library(box):
    need(shutil.which("readelf"), "binutils")
    library = Path(box.job("echo $LD_PRELOAD").stdout.strip())
    assert library.stat().st_size < 256 << 10
    listing = run(["readelf", "--wide", "--dynamic", "--dyn-syms", library]).stdout
    assert re.findall(r"Shared library: \[(.*)\]", listing) == ["libc.so.6"]
    assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", listing))) <= 17
