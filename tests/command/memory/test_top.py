"""`ebbtide top`, as JSON and on a real terminal."""

import contextlib
import json
import os
import select
import signal
import sys
import termios
from pathlib import Path

from planting import HOSTILE, about, holding, holding_named, in_a_box, is_inert, only
from support import (
    EBBTIDE,
    MIB,
    PATIENCE,
    eventually,
    need_modules,
    run,
    script,
    serving,
    started,
)

PROGRAMS = Path(__file__).with_name("programs")
HOLD = "import ebbtide; ref = ebbtide.connect().put(bytes(8 << 20), name='private')"


def stores(**options):
    return json.loads(run([EBBTIDE, "top", "--json"], **options).stdout)["stores"]


@in_a_box
def test_private_and_served_stores_by_process_and_object(tmp_path):
    path = tmp_path / "store.sock"
    with serving(path), holding(HOLD) as holder:
        run([EBBTIDE, "put", "--socket", path, HOSTILE, "-"], input="x" * MIB)
        served, private = stores(env={"EBBTIDE_SOCKET": str(path)})
        text = run([EBBTIDE, "top"]).stdout
    assert (served["socket"], served["stats"]["tenant"]) == (str(path), "default")
    assert only(served["objects"], name=HOSTILE, holder_pids=[])["bytes"] == about(MIB)
    member = only(private["members"], pid=holder.pid, objects=1)
    assert member["bytes"] == about(8 * MIB) and "import ebbtide" in member["command"]
    # Its name takes the job's secret, and its origin a switch.
    held = only(private["objects"], creator_pid=holder.pid, name=None, origin=None)
    assert held["holder_pids"] == [holder.pid] and 0 <= held["age_seconds"] < PATIENCE
    assert is_inert(text) and "<img src=x" in text and private["socket"] in text


@in_a_box
def test_origins_name_the_programs_own_line(tmp_path):
    source = (PROGRAMS / "origins.py").read_text()

    def line_of(code):
        return source[: source.index(code)].count("\n") + 1

    program = script(tmp_path, source, os.fsdecode(b"pro\xffgram.py"))
    report = run([sys.executable, program, EBBTIDE], env={"EBBTIDE_ORIGINS": "1"}).stdout
    [store] = json.loads(report)["stores"]
    origins = [entry["origin"].split("gram.py:")[1] for entry in store["objects"]]
    named, draft = (f"{line_of(code)} in <module>" for code in ['name="named"', "draft ="])
    loaded = f"{line_of('return ebbtide.put')} in load"
    assert origins == [named, loaded, draft, loaded]
    assert store["objects"][0]["name"] == "named"


class Screen:
    """`top` on a pseudo-terminal, and what an emulator makes of its output."""

    def __init__(self, stack):
        need_modules("pyte")
        import pyte

        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (12, 100))
        self.settings = termios.tcgetattr(self.slave)
        self.screen = pyte.Screen(100, 12)
        self.stream = pyte.ByteStream(self.screen)
        self.top = stack.enter_context(
            started([EBBTIDE, "top"], stdin=self.slave, stdout=self.slave)
        )

    def text(self):
        while select.select([self.master], [], [], 0)[0]:
            self.stream.feed(os.read(self.master, 1 << 16))
        return "\n".join(self.screen.display)

    def expect(self, wanted, after=b""):
        os.write(self.master, after)
        assert eventually(lambda: wanted in self.text(), PATIENCE), self.text()

    def check_restored(self):
        assert self.top.wait(PATIENCE) == 0
        self.text()
        assert termios.tcgetattr(self.slave) == self.settings and not self.screen.cursor.hidden


@in_a_box
def test_the_screen_follows_a_store_and_the_keys(tmp_path):
    path = tmp_path / "store.sock"
    with contextlib.ExitStack() as stack:
        screen = Screen(stack)
        screen.expect("No store answers")
        stack.enter_context(serving(path))
        holder = stack.enter_context(holding_named(path, HOSTILE, 8 * MIB))
        screen.expect("1 default  8 MiB")
        screen.expect("swap", after=b"\x1b[6~" * 9)
        screen.expect(f"{holder.pid}  8 MiB", after=b"\t")
        screen.expect(r"alert(1)>\u{1b}[2J", after=b"3")
        assert "[3 objects]" in screen.screen.display[0] and not screen.screen.display[3].strip()
        assert screen.screen.display[2].endswith("…")
        os.write(screen.master, b"q")
        screen.check_restored()


@in_a_box
def test_the_terminal_is_put_back_after_a_signal_and_top_ends_with_it():
    with contextlib.ExitStack() as stack:
        signalled, abandoned = Screen(stack), Screen(stack)
        signalled.expect("heap")
        signalled.top.send_signal(signal.SIGTERM)
        signalled.check_restored()
        abandoned.expect("heap")
        os.close(abandoned.master)
        assert abandoned.top.wait(PATIENCE) in (0, 1)
