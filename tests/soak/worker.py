"""One thread's random use of a store. It checks all that it reads, and again before letting go."""

import contextlib
import itertools
import pickle
import queue
import random

import numpy as np

import ebbtide
import ebbtide.numpy
from soak import cargo
from soak.board import SEATS
from soak.cargo import KEYS_PER_BAND, Fault
from support import KIB, MIB

NAMES = 128
# Seconds to wait for room. Running out of them is no fault.
WAIT = 0.05
MAX_VIEWS, MAX_VIEWED_BYTES = 16, 2 * MIB
MAX_REFS = 48
MAX_IDS = 16_384

SMALL = cargo.bands_between(0, 6 * KIB)
MEDIUM = cargo.bands_between(6 * KIB, 160 * KIB)
LARGE = cargo.bands_between(160 * KIB, cargo.LARGEST_BYTES)
LENT = cargo.bands_between(1.2 * MIB, cargo.LARGEST_BYTES)


class Worker:
    def __init__(self, store, queues, board, seat, seed):
        self.store, self.queues, self.board = store, queues, board
        # Each with its key.
        self.views, self.refs, self.drafts = [], [], []
        self.last_received, self.ids = {}, set()
        self.sit(seat, seed)

    def sit(self, seat, seed):
        self.number, self.seat = seat, self.board.seats[seat]
        self.dice = dice = random.Random(seed)
        # A few sizes most of the time, so that blocks are recycled.
        self.bands = 4 * dice.choices(SMALL, k=3) + 2 * dice.choices(MEDIUM)
        actions, weights = zip(*self.habits().items(), strict=True)
        self.actions, self.odds = actions, list(itertools.accumulate(weights))

    def habits(self):
        return {
            Worker.put_many: 10,
            Worker.put: 8,
            Worker.read: 8,
            Worker.name: 3,
            Worker.look_up: 4,
            Worker.make_once: 0.3,
            Worker.send: 10,
            Worker.receive: 12,
            Worker.abandon_queue: 0.3,
            Worker.start_draft: 3,
            Worker.seal_draft: 2.5,
            Worker.borrow: 0.05,
            Worker.post: 4,
            Worker.revive: 8,
            Worker.hand_over: 1,
            Worker.check_views: 3,
        }

    def step(self):
        self.attempt(self.dice.choices(self.actions, cum_weights=self.odds)[0])
        self.seat.steps += 1

    def attempt(self, action, *arguments):
        try:
            action(self, *arguments)
        except ebbtide.StoreFull as error:
            if "container's memory limit" in str(error):
                self.seat.refused_by_cgroup += 1
            else:
                self.seat.refused_by_store += 1
        except ebbtide.ObjectGone as error:
            if not (self.board.is_disk_damaged and "damaged" in str(error)):
                raise Fault(f"lost object: {error}") from error
            self.seat.found_damaged += 1

    # Making and opening values.

    def pick(self, choices):
        return choices[int(self.dice.random() * len(choices))]

    def new_key(self, bands=None):
        """One that is this seat's modulo SEATS, which tells who sent a message."""
        if bands is None:
            luck = self.dice.random()
            bands = self.bands if luck > 0.015 else MEDIUM if luck > 0.003 else LARGE
        key = self.pick(bands) * KEYS_PER_BAND + SEATS
        key += int(self.dice.random() * (KEYS_PER_BAND - 2 * SEATS))
        return key - key % SEATS + self.number

    def count(self, array):
        self.seat.objects += 1
        self.seat.bytes += array.nbytes

    def wrap(self, key):
        """The key's bytes as an array, as bytes, in a pickle, or behind refs."""
        luck = self.dice.random()
        if luck < 0.8:
            return cargo.noise(key)
        if luck < 0.88:
            return cargo.noise(key).tobytes()
        if luck < 0.94:
            return key, cargo.noise(key)
        return key, self.store_value(key)

    def store_value(self, key, **naming):
        ref = self.store.put(self.wrap(key), timeout=WAIT, **naming)
        self.count(cargo.noise(key))
        self.check_is_new(ref)
        return ref

    def check_is_new(self, ref):
        """A stale ref is seldom read in the moment that another object has its id."""
        if hash(ref) in self.ids:
            raise Fault(f"wrong bytes: {ref} has the id of an earlier object")
        if len(self.ids) == MAX_IDS:
            self.ids.clear()
        self.ids.add(hash(ref))

    def unwrap(self, value, key, what):
        """Checks a value against `key`, or against itself if that is None."""
        while not isinstance(value, np.ndarray):
            if isinstance(value, ebbtide.Ref):
                value = self.store.get(value, writable=self.dice.random() < 0.3, timeout=WAIT)
            elif isinstance(value, bytes):
                value = np.frombuffer(value, np.uint64)
            elif key in (None, value[0]):
                key, value = value
            else:
                raise Fault(f"wrong bytes: {what} has key {value[0]}, not {key}")
        key = cargo.key_of(value) if key is None else key
        cargo.check_whole(value, key, what)
        self.seat.checks += 1
        self.keep_view(value, key)
        return key

    # Holding on.

    def keep_view(self, array, key):
        self.views.append((array, self.maybe_scribble(array, key)))
        while (
            len(self.views) > MAX_VIEWS
            or sum([view.nbytes for view, _ in self.views[:-1]]) > MAX_VIEWED_BYTES
        ):
            self.check_view(*self.take_one(self.views))

    def maybe_scribble(self, array, key):
        return self.scribble(array) if array.flags.writeable and self.dice.random() < 0.5 else key

    def scribble(self, array):
        """Writes what nobody else may see."""
        key = self.new_key()
        array[:] = cargo.noise(key, len(array))
        return key

    def check_view(self, array, key):
        cargo.check(array, key, "a held view")
        self.seat.checks += 1

    def check_views(self):
        for view in self.views:
            self.check_view(*view)

    def keep_ref(self, ref, key):
        self.refs.append((ref, key))
        if len(self.refs) > MAX_REFS:
            self.take_one(self.refs)

    def take_one(self, held):
        return held.pop(int(self.dice.random() * len(held)))

    def rewrite_views(self):
        """After a fork, on both sides. What one leaves alone would show the other's writes."""
        self.check_views()
        self.views = [(array, self.maybe_scribble(array, key)) for array, key in self.views]

    def after_fork(self):
        """For a child. Its parent goes on writing the drafts, so it makes them all its own."""
        self.rewrite_views()
        self.views += [(draft.array, self.scribble(draft.array)) for draft, _ in self.drafts]
        self.drafts = []

    def let_go(self):
        self.check_views()
        self.views, self.refs, self.drafts = [], [], []

    # Refs and names.

    def put_many(self):
        put, get, first = self.store.put, self.store.get, self.new_key(self.bands[:12])
        keys = range(first, first + self.dice.randrange(1, SEATS))
        for _ in range(self.dice.randrange(1, 12)):
            refs = [put(cargo.noise(key), timeout=WAIT) for key in keys]
            views = [get(ref, timeout=WAIT) for ref in refs]
            del refs
            for key, view in zip(keys, views, strict=True):
                cargo.check_whole(view, key, "a new object")
            self.seat.objects += len(keys)
            self.seat.checks += len(keys)
            self.seat.bytes += sum([view.nbytes for view in views])

    def put(self):
        key = self.new_key()
        self.keep_ref(self.store_value(key), key)

    def read(self):
        if self.refs:
            self.unwrap(*self.pick(self.refs), "a held ref")

    def name(self):
        key, luck = self.new_key(LARGE if self.dice.random() < 0.03 else None), self.dice.random()
        if luck < 0.9:
            self.store_value(key, name=str(key % NAMES), ttl=0.02 if luck < 0.1 else None)
        else:
            with contextlib.suppress(KeyError):
                self.store.delete(str(key % NAMES))

    def look_up(self):
        number = self.dice.randrange(NAMES)
        try:
            value = self.store.get(str(number), writable=self.dice.random() < 0.3, timeout=1e-4)
        except KeyError:
            return
        if (key := self.unwrap(value, None, "a named object")) % NAMES != number:
            raise Fault(f"wrong bytes: name {number} has key {key}")

    def make_once(self):
        key = self.pick(SMALL[-4:]) * KEYS_PER_BAND
        # Whoever has the turn may be stopped.
        with contextlib.suppress(TimeoutError):
            value = self.store.get_or_put(
                f"once {key}", lambda: cargo.noise(key), ttl=0.01, timeout=WAIT
            )
            self.unwrap(value, key, "an object that is made once")

    def post(self):
        """Lets others race for an object that is about to be recycled, or has long been."""
        key = self.new_key()
        notices = self.board.notices
        where = self.dice.randrange(4 if self.dice.random() < 0.7 else len(notices))
        ref = self.store_value(key)
        notices[where].post(pickle.dumps((key, ref)))
        if self.dice.random() < 0.5:
            self.keep_ref(ref, key)

    def revive(self):
        notices = self.board.notices
        where = self.dice.randrange(4 if self.dice.random() < 0.5 else len(notices))
        if not (notice := notices[where].read()):
            return
        try:
            key, ref = pickle.loads(notice)
        except ebbtide.ObjectGone:
            self.seat.stale_refs += 1
        else:
            self.unwrap(ref, key, "a pickled ref")

    def hand_over(self):
        """Again and again, nothing but a ticket holds the object."""
        channel, key = ebbtide.Queue(store=self.store), self.new_key()
        channel.put(self.store_value(key), timeout=WAIT)
        for _ in range(self.dice.randrange(64)):
            channel.put(channel.get_nowait(), timeout=WAIT)
        self.unwrap(channel.get_nowait(), key, "a ref that was handed over")

    # Queues.

    def send(self):
        channel, seat, in_flight = self.pick(self.queues), self.seat, self.board.in_flight
        for _ in range(self.dice.randrange(1, 24)):
            ref, key = self.pick(self.refs) if self.refs else (None, 0)
            if ref is not None and key % SEATS == self.number and self.dice.random() < 0.03:
                message = key, ref, ref
            else:
                message = self.wrap(key := self.new_key())
            if in_flight[key]:
                continue
            seat.in_doubt += 1
            seat.last_serial += 1
            in_flight[key] = seat.last_serial
            try:
                channel.put(message, timeout=0.002 if self.dice.random() < 0.05 else 0)
            except (queue.Full, ebbtide.StoreFull):
                in_flight[key] = 0
                return
            finally:
                seat.in_doubt -= 1
            self.count(cargo.noise(key))

    def receive(self):
        number = self.dice.randrange(len(self.queues))
        for _ in range(self.dice.randrange(1, 24)):
            if not self.receive_one(number, 0.002 if self.dice.random() < 0.05 else 0):
                return

    def receive_one(self, number, timeout):
        """Each message must arrive once, and after its sender's earlier ones."""
        seat, in_flight = self.seat, self.board.in_flight
        seat.in_doubt += 1
        try:
            message = self.queues[number].get(timeout=timeout)
        except queue.Empty:
            seat.in_doubt -= 1
            return False
        if isinstance(message, tuple):
            key, message = message[0], message[-1]
        else:
            key = cargo.key_of(np.frombuffer(message, np.uint64))
        serial, route = in_flight[key], (number, key % SEATS)
        if serial <= self.last_received.get(route, 0):
            why = "is out of order" if serial else "was never sent, or has arrived before"
            raise Fault(f"wrong bytes: the message with key {key} {why}")
        self.last_received[route], in_flight[key] = serial, 0
        seat.in_doubt -= 1
        seat.messages += 1
        self.unwrap(message, key, "a message")
        return True

    def abandon_queue(self):
        channel, keys = ebbtide.Queue(store=self.store), [self.new_key() for _ in range(4)]
        for key in keys:
            channel.put(self.wrap(key), timeout=WAIT)
            self.count(cargo.noise(key))
        self.unwrap(channel.get_nowait(), keys[0], "a message to itself")

    # Memory that is written in place.

    def start_draft(self):
        key = self.new_key()
        draft = self.store.create(cargo.length_of(key), np.uint64, timeout=WAIT)
        draft.array[:] = cargo.noise(key)
        self.drafts.append((draft, key))
        if len(self.drafts) > 3:
            self.take_one(self.drafts)

    def seal_draft(self):
        if self.drafts:
            draft, key = self.take_one(self.drafts)
            self.keep_ref(ref := draft.seal(), key)
            self.count(cargo.noise(key))
            self.unwrap(ref, key, "a sealed draft")

    def borrow(self):
        key = self.new_key(LENT)
        with ebbtide.numpy.allocator(self.store):
            array = cargo.noise(key).copy()
        if self.dice.random() < 0.7:
            self.keep_ref(self.store.put(array, timeout=WAIT), key)
            self.count(array)
        self.keep_view(array, key)


class Hoarder(Worker):
    """Fills a tight cgroup. Its own heap stays far below the margin that the store leaves, so
    the kernel has cause to kill it only if the store admits too much."""

    def habits(self):
        return {Worker.put_many: 10, Hoarder.hoard: 0.6, Worker.read: 0.3, Worker.name: 1}

    def hoard(self):
        key = self.new_key(LARGE)
        self.keep_ref(self.store_value(key), key)

    def wrap(self, key):
        return cargo.noise(key)

    def keep_view(self, array, key):
        if not array.flags.writeable:
            super().keep_view(array, key)
