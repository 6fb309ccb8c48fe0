"""Deals out the faults, and judges progress and leaks.

A run is a series of rounds on one store. Each ends at rest, where nothing may be left.
"""

import collections
import contextlib
import dataclasses
import gc
import math
import os
import random
import signal
import time

import numpy as np

import ebbtide
from soak.board import FAMILIES, FIGURES, LEADER, Alarm, Board
from soak.cargo import Fault
from soak.family import Family, adopt_orphans, fork
from soak.keeper import Keeper
from soak.worker import Worker
from support import MIB, is_running

LIMIT_BYTES = 32 * MIB
# The store leaves 32 MiB of a cgroup free, so at its tightest it admits nothing.
MARGIN_BYTES, LOOSE_BYTES, NOTCH_BYTES = 32 * MIB, 64 * MIB, 8 * MIB
HOARDERS = 2
# How often each family is chosen to die. Those that last longest would show a slow leak.
MORTALITY = [2, 1, 0.02, 0.2, 2, 4, 4, 4]
MAX_STOPPED = 2
# They take the first member records, so that the workers' holds lie in two banks of the table.
BYSTANDERS = 10
KILLS_PER_ROUND = 500
# Ten are usually enough.
ROLL_CALLS_TO_MEET_LIMITS = 100
ROLL_CALL_SECONDS, NAP_SECONDS = 0.25, 0.02


@dataclasses.dataclass
class Scene:
    """What each worker inherits."""

    store: ebbtide.Store
    board: Board = dataclasses.field(default_factory=Board.shared)
    alarm: Alarm = dataclasses.field(default_factory=Alarm)
    queues: list = dataclasses.field(default_factory=list)
    kills: int = 0


class Supervisor:
    def __init__(self, seed, spill_dir, cgroup, patience):
        adopt_orphans()
        self._dice, self._cgroup, self._patience = random.Random(seed), cgroup, patience
        store = ebbtide.connect(limit=LIMIT_BYTES, retain="500ms", spill_dir=spill_dir)
        self._scene, self._keeper = Scene(store), Keeper(store, spill_dir)
        self._board, self._counts = self._scene.board, collections.Counter()
        self._families, self._bystanders, self._cgroup_bytes = {}, [], LOOSE_BYTES

    def figures(self):
        figures = {name: self._board.total(name) for name in FIGURES} | dict(self._counts)
        figures["kills"] += self._scene.kills
        return figures

    def run(self, kills, objects, report):
        self._warm_up()
        self._bystanders += [fork(self._scene.alarm, signal.pause) for _ in range(BYSTANDERS)]
        rounds = max(2, kills // KILLS_PER_ROUND)
        for number in range(1, rounds + 1):
            self._board.is_resting, self._board.is_disk_damaged = False, number % 2 == 0
            self._scene.queues = [ebbtide.Queue(n, store=self._scene.store) for n in (8, 200)]
            self._storm(kills * number // rounds, objects * number // rounds)
            self._rest()
            report(self.figures())

    def end(self):
        """Ends every process, whatever state it is in."""
        for family in self._families.values():
            family.end()
        for pid in self._bystanders:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self._families, self._bystanders, self._scene.queues = {}, [], []

    def kill_keeper(self):
        """A faulty one might never end. It is our adopted child, so its id is still its own."""
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(self._keeper.pid, os.WNOHANG)[0]:
                os.kill(self._keeper.pid, signal.SIGKILL)

    def close(self):
        self.end()
        self._scene.store.close()
        gc.collect()
        self._await("leak", lambda: is_running(self._keeper.pid) and "the keeper outlives its job")
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            raise Fault("leak: a process is left")

    def _warm_up(self):
        """Imports what workers need, and keeps their collector off the pages that they share."""
        store = self._scene.store
        store.get(store.put([store.create(1).seal(), np.ones(1)]))
        channel = ebbtide.Queue(store=store)
        channel.put([np.ones(1)])
        channel.get()
        gc.freeze()

    def _await(self, kind, complaint):
        """Counts its own naps and not the clock, so that a stalled machine is no fault."""
        for _ in range(int(self._patience / NAP_SECONDS)):
            self._scene.alarm.check()
            self._reap()
            if not (seen := complaint()):
                return
            time.sleep(NAP_SECONDS)
        states = [state for family in self._families.values() for state in family.states()]
        raise Fault("\n".join([f"{kind}: for {self._patience} s, {seen}", *states]))

    def _reap(self):
        try:
            self._families = {n: f for n, f in self._families.items() if not f.reap()}
        finally:
            if self._cgroup.oom_kills():
                raise Fault(f"out of memory: the kernel killed at {self._cgroup_bytes} bytes")

    # Faults.

    def _storm(self, kills, objects):
        """Spreads the kills over the objects. Goes on until both limits have been met, too."""
        first, next_roll_call = self.figures(), 0
        while True:
            self._scene.alarm.check()
            self._reap()
            self._fill_seats()
            killed = self._scene.kills + self._board.total("kills")
            made = self._board.total("objects")
            done = (made - first["objects"]) / max(objects - first["objects"], 1)
            self._kill(first["kills"] + done * (kills - first["kills"]) - killed)
            self._disturb()
            if (began := time.monotonic()) > next_roll_call:
                self._roll_call()
                self._squeeze()
                # Nobody is killed during one, so they get a quarter of the time at most.
                next_roll_call = began + max(4 * (time.monotonic() - began), ROLL_CALL_SECONDS)
                if self._has_met_limits() and killed >= kills and made >= objects:
                    return
            time.sleep(self._dice.random() * NAP_SECONDS)

    def _has_met_limits(self):
        figures = self.figures()
        unmet = [name for name in ("seen_spilled", "refused_by_cgroup") if not figures[name]]
        if unmet and figures["roll_calls"] > ROLL_CALLS_TO_MEET_LIMITS:
            raise Fault(
                f"limit ignored: after {self._counts['squeezes']} squeezes, {unmet[0]} is 0"
            )
        return not unmet

    def _fill_seats(self):
        for number in range(FAMILIES):
            if number not in self._families:
                cgroup = self._cgroup if number < HOARDERS else None
                seed = self._dice.getrandbits(64)
                self._families[number] = Family(self._scene, number, seed, cgroup)
                self._counts["workers"] += 1

    def _kill(self, due):
        for number in self._dice.choices(range(FAMILIES), MORTALITY, k=min(math.ceil(due), 4)):
            if not self._families[number].is_doomed:
                self._families[number].kill(spare_twin=self._dice.random() < 0.5)

    def _disturb(self):
        dice, families = self._dice, self._families
        for family in families.values():
            if family.is_stopped and dice.random() < 0.4:
                family.resume()
        family, stopped = (
            families[dice.randrange(FAMILIES)],
            [f.is_stopped for f in families.values()],
        )
        if sum(stopped) < MAX_STOPPED and not (family.is_doomed or family.is_stopped):
            family.stop()
            self._counts["stops"] += 1
        if dice.random() < 0.04:
            self._scene.store.trim()
            self._counts["trims"] += 1
        if dice.random() < 0.3 and self._board.is_disk_damaged:
            self._keeper.damage_disk(dice)

    def _roll_call(self):
        """While the stopped stay stopped, all others must get on, and messages must flow."""

        def laggards():
            families = self._families.values()
            for family in [family for family in families if not family.is_stopped]:
                for role, seat in enumerate(family.seats):
                    if family.is_doomed or (seat.is_busy and seat.steps < due[family][role]):
                        family.resume()
                        return f"seat {role} of process group {family.pid} has not got on"
            has_receivers = any(not (f.is_stopped or f.cgroup) for f in families)
            if has_receivers and self._board.total("messages") == messages:
                return "no message has arrived"
            return None

        due = {f: [seat.steps + 2 for seat in f.seats] for f in self._families.values()}
        messages = self._board.total("messages")
        self._await("hang", laggards)
        self._counts["roll_calls"] += 1
        self._counts["seen_spilled"] += self._scene.store.stats()["spilled_bytes"] > 0

    def _squeeze(self):
        """A notch at a time, since a writer acts on a reading of the limit that is 20 ms old."""
        least = self._cgroup.usage_bytes() + MARGIN_BYTES
        if self._dice.random() < 0.15:
            self._cgroup_bytes = max(self._cgroup_bytes, LOOSE_BYTES)
        elif least < self._cgroup_bytes:
            self._cgroup_bytes = max(least, self._cgroup_bytes - NOTCH_BYTES)
            self._counts["squeezes"] += 1
        self._cgroup.set_limit(self._cgroup_bytes)

    # Leaks.

    def _rest(self):
        """The survivors stay connected and let go of everything. So must the store."""
        store, keeper = self._scene.store, self._keeper
        self._board.is_resting = True
        self._await("hang", self._restless)
        self._drain()
        for name in store.names():
            with contextlib.suppress(KeyError):
                store.delete(name)
        self._await("leak", keeper.unreturned)
        # A late trim may have left it too little to give back.
        store.create(LIMIT_BYTES // 2, "uint8", timeout=self._patience)
        self._await("leak", keeper.unreturned)
        self._await("leak", lambda: keeper.left_over(1 + BYSTANDERS + len(self._families)))
        self._await("leak", self._charged)
        for family in self._families.values():
            family.end()
        self._families = {}
        self._await("leak", lambda: keeper.left_over(1 + BYSTANDERS) or keeper.extra_descriptors())
        self._counts["rounds"] += 1
        self._counts["spilled_bytes"], self._counts["restored_bytes"] = keeper.disk_bytes()
        self._counts["keeper_heap_bytes"] = keeper.heap_bytes()

    def _restless(self):
        for family in self._families.values():
            family.resume()
        busy = [f.pid for f in self._families.values() if f.is_doomed or f.seats[LEADER].is_busy]
        return busy and f"process groups {busy} have not come to rest"

    def _charged(self):
        """The board's own pages may be charged to it."""
        charged = self._cgroup.shmem_bytes()
        return charged > 6 * MIB and f"the cgroup still pays for {charged} bytes"

    def _drain(self):
        """Receives what is left. No message may be missing, unless a death took it."""
        scene, board = self._scene, self._board
        worker = Worker(scene.store, scene.queues, board, LEADER, 0)
        for number, channel in enumerate(scene.queues):
            for _ in range(channel.qsize()):
                worker.attempt(Worker.receive_one, number, 0)
            channel.close()
        worker.let_go()
        in_flight = np.frombuffer(board.in_flight, np.uint32)
        missing, in_doubt = np.count_nonzero(in_flight), board.total("in_doubt")
        if missing > in_doubt:
            raise Fault(f"lost object: {missing} messages are missing, and deaths took {in_doubt}")
        in_flight[:] = 0
        for seat in board.seats:
            seat.in_doubt = 0
        gc.collect()
