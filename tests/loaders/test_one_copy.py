"""The examples of sharing, judged by the kernel's proportional set size."""

import json
import sys

import pytest

from support import EBBTIDE, MIB, ROOT, boxed, need_modules, run, script


def run_job(*command, **options):
    paths = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'examples'}"}
    return run([*boxed("64m"), EBBTIDE, "run", sys.executable, *command], env=paths, **options)


@pytest.mark.parametrize("framework", ["torch", "grain"])
def test_workers_read_two_million_paths_and_hardly_grow(tmp_path, framework):
    need_modules(framework)
    source = """
        import json, os, sys, ebbtide, shared_paths, support

        def load(paths):
            return os.getpid(), shared_paths.load(paths)

        if __name__ == "__main__":
            paths = shared_paths.list_paths(2_000_000)
            batches = shared_paths.LOADERS[sys.argv[1]](paths, load)
            workers, characters, looks = set(), 0, []
            for number, (worker, count) in enumerate(batches):
                workers.add(int(worker))
                characters += int(count)
                if number in (11, 980):
                    looks.append([support.memory_bytes(pid) for pid in [os.getpid(), *workers]])
            print(json.dumps([characters, *looks]))
        """
    characters, early, late = json.loads(run_job(script(tmp_path, source), framework).stdout)
    assert characters == 2_000_000 * len("/data/train/class_0000/image_000000000.jpeg")
    assert len(late) == 5
    for before, after in zip(early[1:], late[1:], strict=True):
        assert after["Pss_Anon"] - before["Pss_Anon"] < 5 * MIB
    # Reading moves a share of the one copy from the parent to each worker, so only the sum tells.
    # Their share of libraries depends on who else is running, and is left out.
    before, after = (sum(m["Pss_Anon"] + m["Pss_Shmem"] for m in looks) for looks in (early, late))
    assert after - before < 4 * 5 * MIB
    assert sum(look["Pss_Shmem"] for look in late) < 120 * MIB


@pytest.mark.parametrize("is_killed", [False, True])
def test_four_ranks_share_one_array(tmp_path, is_killed):
    need_modules("torch")
    source = f"""
        import os, signal, ebbtide, load_once, support

        # torchrun ends all ranks when one dies, and this is about what they can do until then.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        store, make = ebbtide.connect(), load_once.make_embeddings

        def meet(place):
            store.put(None, name=f"{{place}} {{load_once.RANK}}")
            wanted = 4 - ({is_killed} and place != "start")
            count = lambda: sum(name.startswith(place) for name in store.names())
            assert support.eventually(lambda: count() == wanted, 60)

        def make_or_die():
            made = make()
            if {is_killed} and "died" not in store:
                store.put(None, name="died")
                half_stored = store.create(made.shape, made.dtype)
                half_stored.array[: len(made) // 2] = 7
                os.kill(os.getpid(), signal.SIGKILL)
            return made

        load_once.make_embeddings = make_or_die
        meet("start")
        embeddings = load_once.main()
        meet("read")
        memory = support.memory_bytes()
        print(f"pss {{memory['Pss_Shmem'] + memory['Pss_Anon']}} {{embeddings.max()}}\\n", end="")
        meet("measured")
        """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    output = run_job(*torchrun, script(tmp_path, source), check=not is_killed).stdout
    figures = [line.split()[1:] for line in output.splitlines() if line.startswith("pss")]
    assert output.count("makes the embeddings") == 1 + is_killed
    assert output.count("has 134,217,728 numbers") == len(figures) == 4 - is_killed
    assert {most for _, most in figures} == {"1.0"}
    assert 512 * MIB < sum(int(pss) for pss, _ in figures) < (512 + 4 * 32) * MIB


def test_gunicorns_workers_share_the_weights_across_a_restart(tmp_path):
    need_modules("gunicorn", "torch")
    source = """
        import json, os, signal, subprocess, sys, urllib.request, support
        from concurrent.futures import ThreadPoolExecutor

        def ask(_):
            try:
                words = urllib.request.urlopen("http://127.0.0.1:8000", timeout=120).read().split()
            except OSError:
                return {}
            return {int(words[-1]): float(words[0])}

        def hear_from_all(dead=None):
            answers = {}
            with ThreadPoolExecutor(8) as threads:
                def has_all():
                    for answer in threads.map(ask, range(8)):
                        answers.update(answer)
                    answers.pop(dead, None)
                    return len(answers) == 4
                assert support.eventually(has_all, 150)
            return answers, [support.memory_bytes(pid) for pid in answers]

        command = [sys.executable, "-m", "gunicorn", "--workers=4", "--timeout=200"]
        with subprocess.Popen([*command, "serve_model:app"], cwd=sys.argv[1]) as server:
            try:
                import torch
                torch_heap, first = support.memory_bytes()["Pss_Anon"], hear_from_all()
                os.kill(victim := min(first[0]), signal.SIGKILL)
                print(json.dumps([torch_heap, first, hear_from_all(victim)]))
            finally:
                server.send_signal(signal.SIGINT)
        """
    *said, result = run_job(script(tmp_path, source), tmp_path).stdout.splitlines()
    torch_heap, *rounds = json.loads(result)
    assert len(said) == 1 and "reads the weights" in said[0]
    assert len({pid for answers, _ in rounds for pid in answers}) == 5
    assert len({answer for answers, _ in rounds for answer in answers.values()}) == 1
    for _, memory in rounds:
        assert 250 * MIB < sum(look["Pss_Shmem"] for look in memory) < 264 * MIB
        assert max(look["Pss_Anon"] for look in memory) < torch_heap + 60 * MIB


def test_a_large_tensor_reaches_forkserver_workers_past_a_small_dev_shm():
    need_modules("torch")
    assert run_job(ROOT / "examples" / "large_dataset.py").stdout == "127.5 383.5 639.5 895.5\n"


def test_the_plasma_guides_example_runs(served):
    need_modules("pyarrow")
    guide = (ROOT / "docs" / "plasma.md").read_text()
    source = guide.split("```python\n")[1].split("```")[0].replace("/tmp/store.sock", str(served))
    check = "\nimport support; print(support.is_in_store(table['x'].chunk(0).buffers()[1].address))"
    assert run_job("-c", source + check).stdout.splitlines() == ["499500", "b'hello'", "True"]
