"""Usage: use_a_loader.py FRAMEWORK WAY [ARGUMENT...]. Each way is a function below."""

import gc
import sys
import time
from pathlib import Path

import numpy as np


class Samples:
    def __len__(self):
        return 160

    def __getitem__(self, i):
        return np.full(1 << 17, i, np.float32)


class LastAfterTheTrouble(Samples):
    """Or the workers could prefetch every batch before the trouble begins."""

    def __init__(self, troubled):
        self.troubled = troubled

    def __getitem__(self, i):
        while i == len(self) - 1 and not self.troubled.exists():
            time.sleep(0.01)
        return super().__getitem__(i)


class Leaves:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return 1600

    def __getitem__(self, i):
        return [np.full(2560, i, np.float32)] * self.count


def batches(samples):
    if sys.argv[1] == "torch":
        import torch

        torch.set_num_threads(1)
        return iter(torch.utils.data.DataLoader(samples, 8, num_workers=2))
    import absl.flags
    import grain

    absl.flags.FLAGS.mark_as_parsed()
    samples = grain.MapDataset.source(samples).to_iter_dataset(grain.ReadOptions(0, 0))
    options = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=4)
    return iter(samples.batch(8).mp_prefetch(options))


def drop_early():
    import ebbtide
    import support

    keeper = ebbtide.connect().stats()["keeper_pid"]
    iterator = batches(Samples())
    next(iterator)
    assert support.eventually(lambda: support.kernel_bytes(keeper) > 16 << 20, 30)
    del iterator
    gc.collect()
    print(support.eventually(lambda: support.kernel_bytes(keeper) < 1 << 20, 15))


def exit_mid_epoch():
    iterator = batches(Samples())
    next(iterator)
    time.sleep(1)
    return iterator


def keep_everything(trouble, folder):
    kept, troubled = [], Path(folder, "troubled")
    for batch in batches(LastAfterTheTrouble(troubled)):
        kept.append(np.asarray(batch))
        if len(kept) == 2:
            if trouble == "dead":
                import ebbtide
                import support

                support.kill_keeper(ebbtide.connect())
            troubled.touch()
    assert (np.sort(np.concatenate(kept), axis=0) == np.arange(160)[:, None]).all()
    print(len(kept))


def many_leaves(count):
    assert sum(len(batch) for batch in batches(Leaves(int(count)))) == 200 * int(count)


if __name__ == "__main__":
    alive_at_exit = globals()[sys.argv[2]](*sys.argv[3:])
