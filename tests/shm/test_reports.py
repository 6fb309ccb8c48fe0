"""The command names `--shm` where it would help, and shows a job's files."""

import json
import sys

from boxes import PROGRAMS, RUN

from support import EBBTIDE, MIB

MAPS_ONE = (
    "from multiprocessing.shared_memory import SharedMemory as S; m = S('model', True, 99 << 20); "
    "m.buf[:] = bytes(m.size); print(flush=True); input(); m.unlink()"
)


def test_run_names_the_flag_once_when_a_job_fills_dev_shm(box):
    fill = "head -c 99M /dev/zero >/dev/shm/a; sleep 0.1; head -c 9M /dev/zero >/dev/shm/b"
    result = box.run(
        EBBTIDE, "run", "--", "sh", "-c", f"{sys.executable} -c ''; {fill}", check=False
    )
    assert result.stderr.count("ebbtide run --shm") == 1


def test_without_the_flag_nothing_is_preloaded_or_said(box):
    program = "import os; open('/dev/shm/a', 'w').write('a' * 999); print(os.getenv('LD_PRELOAD'))"
    result = box.run(EBBTIDE, "run", "--", sys.executable, "-c", program)
    assert (result.stdout, result.stderr) == ("None\n", "")
    assert not (box.dev_shm / "a").is_symlink()


def test_doctor_names_the_flag(box):
    assert "ebbtide run --shm" in box.run(EBBTIDE, "doctor", check=False).stdout


def test_explain_and_top_show_files_by_name_and_holder(box):
    script = f'fallocate -l 70M /dev/shm/a; mv /dev/shm/a /dev/shm/staged; {sys.executable} -c "$0"'
    box.start(*RUN, "sh", "-ec", script, MAPS_ONE)
    report = json.loads(box.run(EBBTIDE, "explain", "--json").stdout)
    segments = {segment["name"]: segment for segment in report["segments"]}
    model, staged = segments["/dev/shm/model"], segments["/dev/shm/staged"]
    assert (model["bytes"], staged["bytes"], staged["pids"]) == (99 * MIB, 70 * MIB, [])
    (pid,) = model["pids"]
    assert "SharedMemory" in box.run("cat", f"/proc/{pid}/cmdline").stdout
    assert "/dev/shm/model" in box.run(EBBTIDE, "top", "--json").stdout


def test_the_summary_shows_files_by_name_and_maker(box):
    workload = [sys.executable, PROGRAMS / "shm_users.py", "segment"]
    said = box.run(EBBTIDE, "run", "--shm", "--summary", "--", *workload).stderr
    (line,) = (line for line in said.splitlines() if "/dev/shm/psm_" in line)
    assert "512 MiB" in line and "python" in line
