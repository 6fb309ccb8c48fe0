"""Each kind of advice is run, and the kernel says whether it freed what it claimed."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from cgroups import memory_cgroup
from planting import dashboard_of, fetch, holding, in_a_box
from support import EBBTIDE, GIB, MIB, PATIENCE, eventually, run, serving, started

# Just large enough to get advice.
SIZE = 136 * MIB
SLACK = 12 * MIB
JOIN = "import ebbtide, sys; store = ebbtide.connect(sys.argv[1]); "
CREATE = f"store.create({SIZE}, 'u1').seal"


class Scene(contextlib.ExitStack):
    """Programs in a cgroup of their own, whose figures no other program disturbs."""

    def __enter__(self):
        self.cgroup = self.enter_context(memory_cgroup(2 * GIB))
        return self

    def hold(self, source, *arguments, **options):
        program = holding(source, *arguments, preexec_fn=self.cgroup.enter, **options)
        return self.enter_context(program)

    def follow(self, advice, figure="shmem_bytes"):
        claimed, command, _ = advice
        measure = getattr(self.cgroup, figure)
        before = measure()
        run(["bash", "-ec", command], env={"PATH": f"{Path(EBBTIDE).parent}:/bin"})
        assert eventually(lambda: before - measure() > claimed - SLACK, PATIENCE), command
        assert before - measure() < claimed + 2 * SLACK, command


@pytest.fixture
def scene():
    with Scene() as scene:
        yield scene


def advice():
    """Bytes, command and effect."""
    text = run([EBBTIDE, "explain"]).stdout.partition("To get memory back")[2]
    steps = re.findall(r"^ +([\d.]+) MiB  (.*)  # (.*)", text, re.MULTILINE)
    return [(float(mebibytes) * MIB, command, effect) for mebibytes, command, effect in steps]


@in_a_box
def test_an_object_with_a_name_and_two_viewers_takes_all_three(scene, tmp_path):
    scene.enter_context(serving(path := tmp_path / "store.sock", "--retain", "forever"))
    first = scene.hold(f"{JOIN}view = store.get({CREATE}(name='both'))", path)
    second = scene.hold(f"{JOIN}view = store.get('both')", path)
    [step] = advice()
    assert f"-- both && kill {first.pid} {second.pid} " in step[1] and "ends python" in step[2]
    scene.follow(step)


@in_a_box
def test_a_nested_object_goes_only_with_its_container(scene, tmp_path):
    scene.enter_context(serving(path := tmp_path / "store.sock", "--retain", "0"))
    scene.hold(f"{JOIN}store.put([{CREATE}(name='inner'), {CREATE}()], name='outer')", path)
    for name in ["outer", "inner"]:
        [step] = [step for step in advice() if "ends the store" not in step[2]]
        assert step[1].endswith(f"-- {name}")
        scene.follow(step)


@in_a_box
def test_an_object_on_disk_is_not_offered(scene, tmp_path):
    path = tmp_path / "store.sock"
    scene.enter_context(serving(path, "--limit", "200MiB", "--spill-dir", tmp_path))
    spill = f"{CREATE}(name='cold'); store.create({SIZE}, 'u1', timeout=60).seal(name='hot')"
    scene.hold(JOIN + spill, path)
    [step] = advice()
    assert step[1].endswith("-- hot") and "spilled to disk" in run([EBBTIDE, "explain"]).stdout
    scene.follow(step)


@in_a_box
def test_a_server_is_ended_with_its_members_on_its_own_page_too(scene, tmp_path):
    path = tmp_path / "store.sock"
    server = scene.enter_context(started([EBBTIDE, "serve", "--socket", path, "--http", "0"]))
    url = dashboard_of(server)
    assert "serving at" in server.stderr.readline()
    scene.hold(f"{JOIN}[store.put(bytes(1 << 19), name=str(n)) for n in range(400)]", path)
    [step] = advice()
    assert eventually(lambda: f'"{step[1]}"' in fetch(url + "rescan.json"), PATIENCE)
    scene.follow(step)
    assert server.wait(PATIENCE) == 0


@in_a_box
def test_tenants_have_their_own_rows_and_advice_and_their_server_is_spared(scene, tmp_path):
    (file := tmp_path / "node.toml").write_text(
        'limit = "1GiB"\nretain = 0\ntenants.a.socket = "a"\ntenants.b.socket = "b"'
    )
    server = scene.enter_context(started([EBBTIDE, "serve", "--config", file]))
    assert all("serving at" in server.stderr.readline() for _ in "ab")
    holder = scene.hold(f"{JOIN}ref = {CREATE}()", tmp_path / "a")
    scene.hold(
        f"{JOIN}[store.put(bytes(1 << 19), name=str(n)) for n in range(400)]", tmp_path / "b"
    )
    text = run([EBBTIDE, "explain"]).stdout
    assert re.search(r"store +13\d.* MiB .* tenant a at", text) and "tenant b at" in text
    [step] = advice()
    assert step[1] == f"kill {holder.pid}" and step[2].startswith("tenant a: ends python")
    scene.follow(step)


@in_a_box
@pytest.mark.parametrize("name", [None, "kept"])
def test_a_private_store_whose_job_goes_on(scene, name):
    shell = [EBBTIDE, "run", "--", "sh", "-c", '"$@"; read _', "sh"]
    source = f"import ebbtide; store = ebbtide.connect(); ref = {CREATE}(name={name!r})"
    scene.hold(source, prefix=shell)
    [step] = advice()
    scene.follow(step)


@in_a_box
def test_a_heap_counts_only_as_far_as_no_fork_shares_it(scene):
    forking = f"""
        import os, time
        shared = b"x" * {2 * SIZE}
        os.fork() or time.sleep(600)
        own = b"y" * {SIZE + SLACK}
    """
    parent = scene.hold(forking)
    parent.send_signal(signal.SIGSTOP)
    assert eventually(
        lambda: [step[1] for step in advice()] == [f"kill -KILL {parent.pid}"], PATIENCE
    )
    [step] = advice()
    assert step[0] < SIZE + 2 * SLACK
    scene.follow(step, "usage_bytes")


@in_a_box
def test_small_orphans_go_together_and_a_second_link_frees_nothing(scene):
    files = f"""
        import os
        for name, size in [("linked", {SIZE})] + [(f"small {{n}}", {SIZE // 4}) for n in range(4)]:
            with open(f"/dev/shm/{{name}}", "wb") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        os.link("/dev/shm/linked", "/dev/shm/again")
    """
    scene.hold(files)
    [step] = advice()
    scene.follow(step)
    assert sorted(os.listdir("/dev/shm")) == ["again", "linked"]


@in_a_box
def test_the_page_stops_offering_a_process_when_it_dies(scene):
    holder = scene.hold(f"import os; os.posix_fallocate(os.memfd_create('a'), 0, {SIZE})")
    url = dashboard_of(scene.enter_context(started([EBBTIDE, "top", "--http", "0"])))
    assert f"kill {holder.pid}" in fetch(url + "page.json")
    holder.kill()
    os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
    assert "kill " not in fetch(url + "page.json")
