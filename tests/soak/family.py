"""A worker process, the thread and the children that it starts, and how they are ended."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import threading
import time
from pathlib import Path

from soak.board import LEADER, THREAD, TWIN
from soak.cargo import Fault
from soak.worker import Hoarder, Worker
from support import descriptor_count, mappings

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# The idle connections that a member may keep.
SPARE_DESCRIPTORS = 4

_libc = ctypes.CDLL(None)


def adopt_orphans():
    _libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def fork(alarm, live, *arguments, dies_with_parent=True):
    """Runs `live` in a child, and returns its pid."""
    if pid := os.fork():
        return pid
    try:
        if dies_with_parent:
            _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        _or_sound(alarm, live, *arguments)
    finally:
        os._exit(0)


def _or_sound(alarm, live, *arguments):
    try:
        live(*arguments)
    except BaseException as error:
        alarm.sound(error)
        os._exit(0)


def _stutter():
    """Pauses this process every 2 ms, at whatever instruction, and interrupts its system calls.

    The handler is `usleep` itself, which takes the signal's number for microseconds.
    """
    _libc.signal(signal.SIGALRM, _libc.usleep)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)


def _was_killed(pid, status):
    code = os.waitstatus_to_exitcode(status)
    if code not in (0, -signal.SIGKILL):
        raise Fault(f"crash: process {pid} ended with {code}")
    return code != 0


class Family:
    """The supervisor's handle on one process group."""

    def __init__(self, scene, number, seed, cgroup=None):
        self._scene, self._first_seat, self.cgroup = scene, 3 * number, cgroup
        self.seats = scene.board.seats[self._first_seat : self._first_seat + 3]
        self.is_stopped = self.is_doomed = False
        self.seats[LEADER].is_busy = True
        self.pid = fork(scene.alarm, self._lead, random.Random(seed))
        os.setpgid(self.pid, self.pid)

    def kill(self, *, spare_twin=False):
        self.is_doomed = True
        (os.kill if spare_twin else os.killpg)(self.pid, signal.SIGKILL)
        self.resume()

    def stop(self):
        os.killpg(self.pid, signal.SIGSTOP)
        self.is_stopped = True

    def resume(self):
        """A child that is born between the two signals may get only the stop, so repeat this."""
        os.killpg(self.pid, signal.SIGCONT)
        self.is_stopped = False

    def reap(self):
        """Returns whether the whole group has gone. Until then its id cannot go to another."""
        try:
            while (ended := os.waitpid(-self.pid, os.WNOHANG))[0]:
                self._scene.alarm.check()
                self._scene.kills += _was_killed(*ended)
                if not self.is_doomed:
                    raise Fault(f"crash: process {ended[0]} was killed, and not by the soak")
        except ChildProcessError:
            for seat in self.seats:
                seat.is_busy = False
            return True
        return False

    def states(self):
        """Where each of its threads is, as the kernel sees it."""
        for task in Path("/proc").glob("[0-9]*/task/*"):
            with contextlib.suppress(OSError):
                state, _, group, *_ = (task / "stat").read_text().rpartition(")")[2].split()
                if int(group) == self.pid:
                    yield f"Group {group}, {task}: {state} in {(task / 'wchan').read_text()}"

    def end(self):
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PGID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            self.kill()
            while True:
                os.waitpid(-self.pid, 0)

    # The rest runs in the family's own processes.

    def _worker(self, role, dice):
        scene, kind = self._scene, Hoarder if self.cgroup else Worker
        seat = self._first_seat + role
        return kind(scene.store, scene.queues, scene.board, seat, dice.getrandbits(64))

    def _lead(self, dice):
        os.setpgid(0, 0)
        board, descriptors, thread, twin = self._scene.board, descriptor_count(), None, None
        if self.cgroup:
            self.cgroup.enter()
        elif dice.random() < 0.2:
            self.seats[THREAD].is_busy = True
            arguments = self._scene.alarm, self._work, self._worker(THREAD, dice)
            thread = threading.Thread(target=_or_sound, args=arguments)
            thread.start()
        if dice.random() < 0.3:
            _stutter()
        worker = self._worker(LEADER, dice)
        while not board.is_resting:
            worker.step()
            if twin:
                twin = self._tend(*twin)
            elif not self.cgroup and dice.random() < 0.015:
                twin = self._fork_twin(worker, dice)
                worker.rewrite_views()
        worker.let_go()
        if thread:
            thread.join()
        if twin:
            _was_killed(*os.waitpid(twin[0], 0))
        self._rest(descriptors)

    def _work(self, worker):
        while not self._scene.board.is_resting:
            worker.step()
        worker.let_go()
        worker.seat.is_busy = False

    def _fork_twin(self, worker, dice):
        """Returns its pid, and the count of steps from which it may be killed."""

        def live():
            worker.sit(self._first_seat + TWIN, seed)
            worker.after_fork()
            for _ in range(worker.dice.randrange(30)):
                worker.step()
            worker.let_go()
            seat.is_busy = False

        seat, seed = self.seats[TWIN], dice.getrandbits(64)
        seat.is_busy, killable_from = True, seat.steps + dice.randrange(1, 30)
        worker.seat.forks += 1
        return fork(self._scene.alarm, live, dies_with_parent=False), killable_from

    def _tend(self, pid, killable_from):
        if self.seats[TWIN].steps >= killable_from:
            os.kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            return pid, killable_from
        self.seats[TWIN].is_busy = False
        self.seats[LEADER].kills += _was_killed(pid, status)
        return None

    def _rest(self, descriptors_at_birth):
        """Stays connected, holding nothing."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        for channel in self._scene.queues:
            channel.close()
        gc.collect()
        if (gained := descriptor_count() - descriptors_at_birth) > SPARE_DESCRIPTORS:
            raise Fault(f"leak: a worker has gained {gained} descriptors")
        arena = [line for line in mappings() if "ebbtide-arena" in line]
        if private := [line for line in arena if line.split()[1].endswith("p")]:
            raise Fault(f"leak: a worker that holds nothing has private mappings: {private}")
        self.seats[TWIN].is_busy = self.seats[LEADER].is_busy = False
        while True:
            time.sleep(60)
