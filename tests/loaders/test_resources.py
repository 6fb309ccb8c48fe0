"""What a loader holds while it runs, and what it leaves behind."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, MIB, ROOT, boxed, need_modules, run, strace

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--", sys.executable]
WITH_SUPPORT = {"PYTHONPATH": str(ROOT / "tests")}


def test_kept_labels_hold_neither_descriptors_nor_images():
    need_modules("torch")
    program = PROGRAMS / "kept_labels.py"
    early, late = json.loads(run([*RUN, program], env=WITH_SUPPORT).stdout)
    assert late[0] == early[0]
    assert late[1] < 16 * MIB


LOADERS = ["torch", "grain"]


def loader_program(framework, *arguments):
    need_modules(framework)
    return [PROGRAMS / "use_a_loader.py", framework, *arguments]


@pytest.mark.parametrize("framework", LOADERS)
def test_dropping_an_iterator_early_frees_what_was_in_transit(framework):
    # Or workers that start seconds apart would teach the store to keep memory warm.
    command = [EBBTIDE, "run", "--retain", "0", "--", sys.executable]
    result = run([*command, *loader_program(framework, "drop_early")], env=WITH_SUPPORT)
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize("framework", LOADERS)
def test_exiting_mid_epoch_is_quiet_and_leaves_nothing(framework):
    then_look = """
        "$@" || exit
        for try in $(seq 1000); do
          grep -qs memfd:ebbtide /proc/[0-9]*/maps || break
          sleep 0.05
        done
        grep -ls memfd:ebbtide /proc/[0-9]*/maps; ls /dev/shm
        """
    program = loader_program(framework, "exit_mid_epoch")
    result = run([*boxed("64m"), "bash", "-c", then_look, "-", *RUN, *program])
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize("framework", LOADERS)
@pytest.mark.parametrize(
    ("limit", "trouble", "cause"),
    [("16MiB", "full", "limit (16 MiB)"), ("1GiB", "dead", "keeper")],
    ids=["full", "dead"],
)
def test_a_full_or_dead_store_costs_no_batch(tmp_path, framework, limit, trouble, cause):
    program = loader_program(framework, "keep_everything", trouble, tmp_path)
    result = run(
        [
            *boxed("1m"),
            EBBTIDE,
            "run",
            "--limit",
            limit,
            sys.executable,
            "-W",
            "error::RuntimeWarning",
            *program,
        ],
        env=WITH_SUPPORT,
    )
    assert result.stdout == "20\n"
    assert result.stderr.count("through the pipe") == 1
    assert cause in result.stderr


@pytest.mark.parametrize("framework", LOADERS)
def test_no_system_call_for_each_leaf(tmp_path, framework):
    def calls(leaves):
        program, log = loader_program(framework, "many_leaves", leaves), tmp_path / "log"
        # The heap's own calls, and the interpreter's lock, are not the transport's.
        tracing = strace("-fy", "-s0", "-o", log, "-e", "trace=%desc,%network,madvise")
        # The keeper starts untraced, since its calls follow the clock. A request to it shows here.
        run([EBBTIDE, "run", "--", *tracing, sys.executable, *program])
        begun = re.findall(r"^\d+ +\w+\(.*", log.read_text(), re.M)
        assert len(begun) > 200
        # Readings of the headroom follow the clock too.
        count = sum(not re.search('["<]/(proc|sys)/', call) for call in begun)
        return count

    assert calls(50) - calls(1) < 200 * 49 / 2
