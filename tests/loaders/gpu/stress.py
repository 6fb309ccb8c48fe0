"""A loader's batches go to the device in every awkward order. Prints what went wrong, as JSON.

Run it under `ebbtide run --pin`.
"""

import argparse
import json
import random
import time

import torch

import ebbtide
import guards

SAMPLES = 4


class Ramps:
    """No two samples have the same sum, and batches vary in size."""

    def __init__(self, first, batches, words):
        self.first, self.batches, self.words = first, batches, words

    def __len__(self):
        return self.batches * SAMPLES

    def __getitem__(self, index):
        words = self.words - index // SAMPLES % 3 * 4096
        start = self.first * SAMPLES + index
        ramp = torch.arange(start, start + words, dtype=torch.int32)
        return ramp, words * start + words * (words - 1) // 2


class RealDevice:
    def __init__(self):
        count = torch.cuda.device_count()
        self._streams = [torch.cuda.Stream(n % count) for n in range(4)]
        self._streams.append(torch.cuda.default_stream())
        self._sums = []

    def is_pinned(self, batch):
        return batch.is_pinned()

    def send(self, batch, expected, delay_seconds, choice):
        stream = self._streams[choice % len(self._streams)]
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            torch.cuda._sleep(int(delay_seconds * 1.5e9))  # In clock cycles.
            self._sums.append((batch.to(stream.device, non_blocking=True).sum(), expected))
        # Or the loader would run so far ahead that it reached the limit of pinned memory.
        if len(self._sums) % 100 == 0:
            self._synchronize()

    def _synchronize(self):
        for stream in self._streams:
            stream.synchronize()

    def faults(self):
        self._synchronize()
        wrong = sum(int(found) != expected for found, expected in self._sums)
        return [f"{wrong} wrong checksums"] if wrong else []


class StandInDevice:
    def __init__(self):
        import stand_in

        stand_in.show_to_torch(torch)
        self._gpu = stand_in.Gpu()

    def is_pinned(self, batch):
        return self._gpu.pages_at(batch.data_ptr()) is not None

    def send(self, batch, expected, delay_seconds, choice):
        assert int(batch.sum()) == expected
        self._gpu.copy(batch.data_ptr(), batch.nbytes, seconds=delay_seconds, device=choice % 2)

    def faults(self):
        return sorted(self._gpu.synchronize())


def is_in_place(batch):
    return hasattr(batch.untyped_storage(), "_ebbtide_buffer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--without", choices=["pins", "fences"])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batches", type=int, default=500, help="in each epoch")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--idle", type=float, default=6, help="seconds, in every third epoch")
    options = parser.parse_args()
    if options.without:
        getattr(guards, f"without_{options.without}")()
    device = StandInDevice() if options.stand_in else RealDevice()
    store, chance = ebbtide.connect(), random.Random(0)
    sent = in_place = 0
    kept = None

    def send(batch, expected):
        nonlocal sent, in_place
        delay_seconds = 0.1 if chance.random() < 0.1 else 0
        device.send(batch, expected, delay_seconds, chance.randrange(1000))
        sent += 1
        in_place += is_in_place(batch) and device.is_pinned(batch)

    for epoch in range(options.epochs):
        dataset = Ramps(epoch * options.batches, options.batches, 256 * 1024 << epoch % 2)
        loader = torch.utils.data.DataLoader(
            dataset, SAMPLES, num_workers=options.workers, pin_memory=True
        )
        for number, (batch, sums) in enumerate(loader):
            expected = int(sums.sum())
            if kept is not None:
                # It was alive when this epoch's workers were forked. The GPU must see this write.
                send(kept[0].add_(1), kept[1] + kept[0].numel())
                kept = None
            if number == options.batches - 5:
                kept = batch, expected
                if epoch % 2:
                    break
            elif chance.random() < 0.9:
                send(batch, expected)
            del batch
            if chance.random() < 0.02:
                store.trim()
            if epoch % 3 == 1 and number == options.batches // 2:
                time.sleep(options.idle)
    kept = None
    faults = device.faults()
    deadline = time.monotonic() + (0 if options.without else 5)
    while (pinned := store.stats()["pinned_bytes"]) and time.monotonic() < deadline:
        time.sleep(0.05)
    print(json.dumps({"sent": sent, "in_place": in_place, "faults": faults, "pinned": pinned}))


if __name__ == "__main__":
    main()
