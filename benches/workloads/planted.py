"""A training loop with a bottleneck of your choice. It prints what it measured itself, as JSON.

Each argument is one loader, as in `Slow:workers=1,sample_sleep=0.01`: the name for its data set's
class, and its settings. They run one after another.
"""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
import signal
import sys
import time

import numpy as np


@dataclasses.dataclass
class Plan:
    name: str
    api: str = "torch"
    start: str = "fork"
    workers: int = 1
    prefetch: int = 2
    persistent: int = 0
    passes: int = 1
    batches: int = 20
    batch_size: int = 4
    sample_bytes: int = 1 << 16
    # In seconds: asleep, or on a core.
    start_sleep: float = 0
    sample_sleep: float = 0
    sample_work: float = 0
    collate_sleep: float = 0
    sampler_sleep: float = 0
    step_sleep: float = 0
    step_work: float = 0
    threads: int = 1
    # Whether a sample multiplies matrices, on torch's own threads.
    products: int = 0
    slow_index: int = -1
    slow_sleep: float = 0.5
    # Only this rank's samples take time.
    slow_rank: int = -1
    # Strings in each of two lists, of which the smaller is read.
    paths: int = 0
    leak_bytes: int = 0
    # What the slow sample alone leaves behind.
    spike_bytes: int = 0
    keep: str = ""
    # Whether the samples come from `ebbtide.cached`, in reverse through a `Subset`.
    wrapped: int = 0
    # What ends the loop, after this many batches: break, raise or kill.
    ending: str = ""
    ending_at: int = 10

    @classmethod
    def parse(cls, text):
        name, _, settings = text.partition(":")
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        pairs = (setting.split("=") for setting in settings.split(",") if setting)
        return cls(name, **{key: types[key](value) for key, value in pairs})


BLOCK = bytes(1 << 16)


def work(seconds):
    """Without the GIL."""
    until = time.thread_time() + seconds
    while seconds and time.thread_time() < until:
        hashlib.sha256(BLOCK).digest()


def sleep(seconds):
    if seconds:
        time.sleep(seconds)


class Samples:
    def __init__(self, plan):
        self.plan, self.pool, self.seen = plan, None, {}
        self.unread = [f"/data/unread/{n:0100}.jpg" for n in range(plan.paths)]
        self.paths = [f"/data/train/{n:040}.jpg" for n in range(plan.paths)]

    def __len__(self):
        return self.plan.batches * self.plan.batch_size

    def __getitem__(self, index):
        plan = self.plan
        if plan.slow_rank in (-1, int(os.environ.get("RANK", 0))):
            sleep(plan.sample_sleep + (plan.slow_sleep if index == plan.slow_index else 0))
        if plan.products:
            matrix = sys.modules["torch"].ones(192, 192)
            for _ in range(40):
                matrix @ matrix
        elif plan.threads > 1:
            self.pool = self.pool or concurrent.futures.ThreadPoolExecutor(plan.threads)
            list(self.pool.map(work, [plan.sample_work / plan.threads] * plan.threads))
        else:
            work(plan.sample_work)
        share = plan.paths // len(self)
        sum(map(len, self.paths[index * share : (index + 1) * share]))
        if nbytes := plan.spike_bytes if index == plan.slow_index else plan.leak_bytes:
            self.seen[index] = np.ones(nbytes, np.uint8)
        return np.full(plan.sample_bytes, index % 256, np.uint8)

    def indices(self):
        for index in range(len(self)):
            sleep(self.plan.sampler_sleep)
            yield index

    def start_worker(self, _):
        sleep(self.plan.start_sleep)
        if self.plan.products:
            sys.modules["torch"].set_num_threads(self.plan.threads)

    def collate(self, samples):
        sleep(self.plan.collate_sleep)
        return sys.modules["torch"].utils.data.default_collate(samples)


def __getattr__(name):
    """A class of any name, since the report calls a loader by its data set's."""
    if not name[0].isupper():
        raise AttributeError(name)
    return globals().setdefault(name, type(name, (Samples,), {}))


def torch_loader(plan, samples):
    import torch

    kind = torch.utils.data.DataLoader
    if plan.api == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    of_workers = {
        "worker_init_fn": samples.start_worker,
        "persistent_workers": bool(plan.persistent),
        "prefetch_factor": plan.prefetch,
        "multiprocessing_context": plan.start,
    }
    options = {"collate_fn": samples.collate} | (of_workers if plan.workers else {})
    if plan.sampler_sleep:
        options["sampler"] = samples.indices()
    if plan.wrapped:
        import ebbtide

        samples = torch.utils.data.Subset(ebbtide.cached(samples), range(len(samples))[::-1])
    return kind(samples, plan.batch_size, num_workers=plan.workers, **options)


def nodes_loader(plan, samples):
    from torchdata import nodes

    indices = nodes.IterableWrapper(range(len(samples)))
    loaded = nodes.ParallelMapper(indices, samples.__getitem__, plan.workers)
    return nodes.Loader(nodes.Batcher(loaded, plan.batch_size))


def grain_loader(plan, samples):
    import grain

    reading = grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)
    if plan.api == "grain_loader":
        return grain.DataLoader(
            data_source=samples,
            sampler=grain.samplers.SequentialSampler(len(samples)),
            operations=[grain.transforms.Batch(plan.batch_size)],
            worker_count=plan.workers,
            read_options=reading,
        )
    batches = grain.MapDataset.source(samples).shuffle(1).to_iter_dataset(reading)
    return batches.batch(plan.batch_size).mp_prefetch(grain.MultiprocessingOptions(plan.workers))


def end(how):
    if how == "raise":
        raise RuntimeError("planted")
    if how == "kill":
        os.killpg(0, signal.SIGKILL)


def train(plan, meet):
    samples = __getattr__(plan.name)(plan)
    makers = {"grain": grain_loader, "grain_loader": grain_loader, "nodes": nodes_loader}
    loader = makers.get(plan.api, torch_loader)(plan, samples)
    kept, stepped = [], 0
    meet()
    began = time.monotonic()
    for _ in range(plan.passes):
        for count, batch in enumerate(loader, 1):
            step_began = time.monotonic()
            if plan.keep:
                kept.append(batch.clone() if plan.keep == "copies" else batch)
            work(plan.step_work)
            sleep(plan.step_sleep)
            meet()
            if count == plan.ending_at:
                end(plan.ending)
            stepped += time.monotonic() - step_began
            if count == plan.ending_at and plan.ending == "break":
                break
    seconds = time.monotonic() - began
    return {"name": plan.name, "seconds": seconds, "wait_share": 1 - stepped / seconds}


def main():
    def meet():
        if "WORLD_SIZE" in os.environ:
            torch.distributed.barrier()

    if "WORLD_SIZE" in os.environ:
        import torch

        torch.distributed.init_process_group("gloo")
    for text in sys.argv[1:]:
        figures = train(Plan.parse(text), meet) | {"rank": int(os.environ.get("RANK", 0))}
        os.write(1, json.dumps(figures).encode() + b"\n")


if __name__ == "__main__":
    import planted

    planted.main()
