"""Forked processes that a test moves forward one step at a time.

An actor runs a generator function. `step()` lets it run to its next `yield`, and returns what it
yields or raises what it raises. A plain function is a single step.
"""

import contextlib
import gc
import inspect
import os
import pickle
import signal
import traceback
from multiprocessing import Pipe
from pathlib import Path

from support import PATIENCE


class Actor:
    def __init__(self, function, *arguments):
        self._pipe, theirs = Pipe()
        self.status = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                # A collection would copy pytest's heap, at the cost of the actor's cgroup.
                gc.freeze()
                self._pipe.close()
                _perform(theirs, function, arguments)
            finally:
                os._exit(0)
        theirs.close()

    def begin(self):
        """Starts a step without waiting for it."""
        self._pipe.send_bytes(b"")
        return self

    def has_answered(self):
        return self._pipe.poll()

    def is_asleep(self):
        """After `begin`, this means that the step has come to a wait."""
        return "\nState:\tS" in Path(f"/proc/{self.pid}/status").read_text()

    def result(self):
        assert self._pipe.poll(PATIENCE), f"process {self.pid} is stuck"
        value, error = pickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return value

    def step(self):
        return self.begin().result()

    def finish(self):
        """Takes the last step, and waits for the exit."""
        value = self.step()
        assert self.wait() == 0
        return value

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        return self.wait()

    def wait(self):
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._pipe.close()
        return self.status


def _perform(pipe, function, arguments):
    # Plain pickles, so that a ref in a reply keeps nothing alive.
    def reply(value, error=None):
        pipe.send_bytes(pickle.dumps((value, error)))

    pipe.recv_bytes()
    try:
        steps = function(*arguments)
        if not inspect.isgenerator(steps):
            return reply(steps)
        while True:
            reply(next(steps))
            pipe.recv_bytes()
    except StopIteration as end:
        reply(end.value)
    except BaseException as error:
        error.add_note(f"In process {os.getpid()}:\n{traceback.format_exc()}")
        reply(None, error)


class Cast(contextlib.ExitStack):
    def fork(self, function, *arguments):
        actor = Actor(function, *arguments)
        self.callback(actor.kill)
        return actor
