"""What a loader holds while it runs, and what it leaves behind."""

import json
import re
import sys

import pytest

from support import EBBTIDE, MIB, ROOT, boxed, need_modules, run, script, strace

RUN = [EBBTIDE, "run", "--", sys.executable]
WITH_SUPPORT = {"PYTHONPATH": str(ROOT / "tests")}


def test_kept_labels_hold_neither_descriptors_nor_images(tmp_path):
    need_modules("torch")
    program = script(
        tmp_path,
        """
        import json, os, resource, ebbtide, support, torch

        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        samples = torch.utils.data.TensorDataset(
            torch.zeros(1, 20_000).expand(20_000, -1), torch.arange(20_000)
        )
        keeper, labels, figures = ebbtide.connect().stats()["keeper_pid"], [], []
        for images, label in torch.utils.data.DataLoader(samples, num_workers=2):
            labels.append(label)
            if len(labels) in (100, 19_900):
                figures.append((len(os.listdir("/proc/self/fd")), support.kernel_bytes(keeper)))
        assert torch.equal(torch.cat(labels), torch.arange(20_000))
        print(json.dumps(figures))
        """,
    )
    early, late = json.loads(run([*RUN, program], env=WITH_SUPPORT).stdout)
    assert late[0] == early[0]
    assert late[1] < 16 * MIB


LOADERS = {
    "torch": """
        import torch
        def batches():
            torch.set_num_threads(1)
            return iter(torch.utils.data.DataLoader(Samples(), 8, num_workers=2))
        """,
    "grain": """
        import absl.flags, grain
        def batches():
            absl.flags.FLAGS.mark_as_parsed()
            samples = grain.MapDataset.source(Samples()).to_iter_dataset(grain.ReadOptions(0, 0))
            options = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=4)
            return iter(samples.batch(8).mp_prefetch(options))
        """,
}
SAMPLES = """
        import gc, time, numpy as np
        class Samples:
            def __len__(self):
                return 160
            def __getitem__(self, i):
                return np.full(1 << 17, i, np.float32)
        """


def loader_program(directory, framework, main):
    need_modules(framework)
    return script(directory, SAMPLES + LOADERS[framework] + main)


@pytest.mark.parametrize("framework", LOADERS)
def test_dropping_an_iterator_early_frees_what_was_in_transit(tmp_path, framework):
    main = """
        if __name__ == "__main__":
            import ebbtide, support
            keeper = ebbtide.connect().stats()["keeper_pid"]
            iterator = batches()
            next(iterator)
            assert support.eventually(lambda: support.kernel_bytes(keeper) > 16 << 20, 30)
            del iterator
            gc.collect()
            print(support.eventually(lambda: support.kernel_bytes(keeper) < 1 << 20, 15))
        """
    # Or workers that start seconds apart would teach the store to keep memory warm.
    command = [EBBTIDE, "run", "--retain", "0", "--", sys.executable]
    result = run([*command, loader_program(tmp_path, framework, main)], env=WITH_SUPPORT)
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize("framework", LOADERS)
def test_exiting_mid_epoch_is_quiet_and_leaves_nothing(tmp_path, framework):
    main = """
        if __name__ == "__main__":
            iterator = batches()
            next(iterator)
            time.sleep(1)
        """
    then_look = """
        "$@" || exit
        for try in $(seq 1000); do
          grep -qs memfd:ebbtide /proc/[0-9]*/maps || break
          sleep 0.05
        done
        grep -ls memfd:ebbtide /proc/[0-9]*/maps; ls /dev/shm
        """
    program = loader_program(tmp_path, framework, main)
    result = run([*boxed("64m"), "bash", "-c", then_look, "-", *RUN, program])
    assert (result.stdout, result.stderr) == ("", "")


KEEP_EVERYTHING = """
        import pathlib
        troubled, make_sample = pathlib.Path(__file__).with_name("troubled"), Samples.__getitem__

        # Or the workers could prefetch every batch before the trouble begins.
        def last_after_the_trouble(self, i):
            while i == len(self) - 1 and not troubled.exists():
                time.sleep(0.01)
            return make_sample(self, i)

        Samples.__getitem__ = last_after_the_trouble

        def kill_keeper():
            import ebbtide, support
            support.kill_keeper(ebbtide.connect())

        if __name__ == "__main__":
            kept = []
            for batch in batches():
                kept.append(np.asarray(batch))
                if len(kept) == 2:
                    {trouble}
                    troubled.touch()
            assert (np.sort(np.concatenate(kept), axis=0) == np.arange(160)[:, None]).all()
            print(len(kept))
        """


@pytest.mark.parametrize("framework", LOADERS)
@pytest.mark.parametrize(
    ("limit", "trouble", "cause"),
    [("16MiB", "pass", "limit (16 MiB)"), ("1GiB", "kill_keeper()", "keeper")],
    ids=["full", "dead"],
)
def test_a_full_or_dead_store_costs_no_batch(tmp_path, framework, limit, trouble, cause):
    program = loader_program(tmp_path, framework, KEEP_EVERYTHING.format(trouble=trouble))
    result = run(
        [
            *boxed("1m"),
            EBBTIDE,
            "run",
            "--limit",
            limit,
            sys.executable,
            "-W",
            "error::RuntimeWarning",
            program,
        ],
        env=WITH_SUPPORT,
    )
    assert result.stdout == "20\n"
    assert result.stderr.count("through the pipe") == 1
    assert cause in result.stderr


@pytest.mark.parametrize("framework", LOADERS)
def test_no_system_call_for_each_leaf(tmp_path, framework):
    def calls(leaves):
        main = f"""
        Samples.__len__ = lambda self: 1600
        Samples.__getitem__ = lambda self, i: [np.full(2560, i, np.float32)] * {leaves}
        if __name__ == "__main__":
            assert sum(len(batch) for batch in batches()) == 200 * {leaves}
        """
        program, log = loader_program(tmp_path, framework, main), tmp_path / "log"
        # The heap's own calls, and the interpreter's lock, are not the transport's.
        tracing = strace("-fy", "-s0", "-o", log, "-e", "trace=%desc,%network,madvise")
        # The keeper starts untraced, since its calls follow the clock. A request to it shows here.
        run([EBBTIDE, "run", "--", *tracing, sys.executable, program])
        begun = re.findall(r"^\d+ +\w+\(.*", log.read_text(), re.M)
        assert len(begun) > 200
        # Readings of the headroom follow the clock too.
        count = sum(not re.search('["<]/(proc|sys)/', call) for call in begun)
        return count

    assert calls(50) - calls(1) < 200 * 49 / 2
