"""Seeded synthetic datasets and a timing loop shared by the loader workloads."""

import io
import os
import time
import zlib

import numpy as np

WARMUP = 12  # batches left out of the timing, but not out of the checksum


class Images:
    """Random 224x224 crops of in-memory images, as uint8 or scaled float32."""

    def __init__(self, length, dtype):
        self.length, self.dtype = length, dtype
        self.pool = np.random.default_rng(0).integers(0, 256, (32, 3, 256, 256), np.uint8)

    def __len__(self):
        return self.length

    def load(self, i):
        return self.pool[i % 32]

    def __getitem__(self, i):
        y, x = i * 7 % 33, i * 13 % 31
        image = self.load(i)[:, y : y + 224, x : x + 224].astype(self.dtype, order="C")
        if self.dtype == "float32":
            image *= np.float32(1 / 255)
        return {"image": image, "label": i % 1000}


class Jpegs(Images):
    """The same, with each image decoded from a 256x256 JPEG."""

    def __init__(self, length, dtype):
        from PIL import Image

        super().__init__(length, dtype)
        files = [io.BytesIO() for _ in self.pool]
        for pixels, file in zip(self.pool, files, strict=True):
            small = Image.fromarray(pixels[:, :64, :64].transpose(1, 2, 0))
            small.resize((256, 256)).save(file, "JPEG", quality=90)
        self.pool = [file.getvalue() for file in files]

    def load(self, i):
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(self.pool[i % 32]))).transpose(2, 0, 1)


class Tokens:
    """A dict of `fields` arrays of 128 int64 tokens."""

    def __init__(self, length, fields):
        self.length, self.fields = length, fields
        self.corpus = np.random.default_rng(0).integers(0, 50_000, 70_000)

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        starts = ((i * 131 + k * 977) % 65_536 for k in range(self.fields))
        return {f"f{k:02}": self.corpus[s : s + 128].copy() for k, s in enumerate(starts)}


class Spectrograms:
    """Float32 clips of 80 bins; the longest clip varies from batch to batch."""

    def __init__(self, length):
        self.length = length
        self.frames = np.random.default_rng(0).random((4096, 80), np.float32)

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        frames = 200 + i // 32 * 7919 % 1400 + i * 31 % 100
        return self.frames[i % 2000 :][:frames].copy()


# name: (dataset factory, batch size, default number of batches)
WORKLOADS = {
    "img_f32": (lambda n: Images(n, "float32"), 64, 80),
    "img_u8": (lambda n: Images(n, "uint8"), 64, 250),
    "jpeg_f32": (lambda n: Jpegs(n, "float32"), 64, 60),
    "tokens3": (lambda n: Tokens(n, 3), 32, 800),
    "tokens16": (lambda n: Tokens(n, 16), 32, 300),
    "varlen": (Spectrograms, 32, 250),  # padded to the longest clip
    "ragged": (lambda n: Tokens(n, 3), 32, 80),  # left as a list of 32 dicts
}


def build(name, batches=None):
    factory, batch_size, default = WORKLOADS[name]
    return factory(batch_size * (batches or default)), batch_size


def checksum(batch, crc=0):
    """Reads every byte, as a copy to an accelerator would."""
    if isinstance(batch, dict):
        batch = [batch[key] for key in sorted(batch)]
    if isinstance(batch, (list, tuple)):
        for item in batch:
            crc = checksum(item, crc)
        return crc
    array = np.ascontiguousarray(batch)
    if array.nbytes > 16_384:  # per-row sums run at memory speed; CRC does not
        array = array.reshape(len(array), -1).view(np.uint64).sum(axis=1)
    return zlib.crc32(array, crc)


def cpu_seconds():
    """Of the whole machine, so that workers, keepers and the kernel's own threads all count."""
    with open("/proc/stat") as file:
        user, nice, system, _idle, _waiting, *interrupts = map(int, file.readline().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")


def loader(dataset, batch_size, collate=None, workers=2, **options):
    """torch's loader, or the rival on threads that `LOADER` names, set up as its docs advise."""
    from torch.utils import data

    if (rival := os.environ.get("LOADER")) is None:
        return data.DataLoader(
            dataset, batch_size, num_workers=workers, collate_fn=collate, **options
        )
    batches = data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    def fetch(indices):
        return (collate or data.default_collate)([dataset[i] for i in indices])

    return {"nodes": _nodes, "spdl": _spdl}[rival](batches, fetch, workers)


def _nodes(batches, fetch, workers):
    from torchdata import nodes

    source = nodes.SamplerWrapper(batches)
    mapped = nodes.ParallelMapper(source, fetch, workers, in_order=True, method="thread")
    return nodes.Loader(nodes.Prefetcher(mapped, 2 * workers))


def _spdl(batches, fetch, workers):
    from spdl.pipeline import PipelineBuilder

    stages = PipelineBuilder().add_source(batches)
    stages = stages.pipe(fetch, concurrency=workers, output_order="input").add_sink(2 * workers)
    with (pipeline := stages.build(num_threads=workers)).auto_stop():
        yield from pipeline


def measure(label, batches, count):
    """Consumes all `count` batches and times the steady middle of the run."""
    crc, marks = 0, []
    for i, batch in enumerate(batches, 1):
        crc = checksum(batch, crc)
        if i in (WARMUP, count - WARMUP):
            marks.append((time.perf_counter(), cpu_seconds()))
    assert i == count, f"expected {count} batches, got {i}"
    (t0, u0), (t1, u1) = marks
    timed = count - 2 * WARMUP
    print(
        f"{label} checksum={crc:08x} batches/s={timed / (t1 - t0):.1f} "
        f"cpu_ms={(u1 - u0) / timed * 1e3:.3f}",
        flush=True,
    )
