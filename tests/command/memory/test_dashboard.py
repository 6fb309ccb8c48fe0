"""`--http`: `/metrics` in a real parser and a real Prometheus, and what is refused."""

import contextlib
import json
import os
import signal
import socket
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from planting import HOSTILE, about, dashboard_of, explain, fetch, holding_named, in_a_box, only
from support import (
    EBBTIDE,
    MIB,
    PATIENCE,
    ROOT,
    eventually,
    need,
    need_modules,
    processes_with,
    run,
    serving,
    started,
)


def metrics(url):
    need_modules("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    families = list(text_string_to_metric_families(fetch(url + "metrics")))
    assert all(family.type in ("gauge", "counter") and family.documentation for family in families)
    samples = [sample for family in families for sample in family.samples]
    keyed = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert len(keyed) == len(samples)
    return keyed


def status(url):
    try:
        with urllib.request.urlopen(url) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=PATIENCE)


def is_listening(url):
    with contextlib.suppress(ConnectionRefusedError, ConnectionResetError), connect(url):
        return True


@in_a_box
def test_the_metrics_of_serve_are_those_of_its_own_store(tmp_path):
    path = str(tmp_path / HOSTILE)
    command = [EBBTIDE, "serve", "--socket", path, "--limit", "64MiB", "--http", "0"]
    with serving(tmp_path / "other.sock"), started(command) as server:
        url = dashboard_of(server)
        assert url.startswith("http://127.0.0.1:") and "serving at" in server.stderr.readline()
        run([EBBTIDE, "put", "--socket", path, "name", "-"], input="x" * (8 * MIB))
        live = ("ebbtide_store_live_bytes", "default", path)
        assert eventually(lambda: metrics(url).get(live) == about(8 * MIB), PATIENCE)
        figures = metrics(url)
        assert figures["ebbtide_store_limit_bytes", "default", path] == 64 * MIB
        assert figures["ebbtide_store_cold_granted_bytes_total", "default", path] >= 8 * MIB
        assert {key[2] for key in figures if key[0].startswith("ebbtide_store")} == {path}
        machine = [value for key, value in figures.items() if key[1] == "machine"]
        assert sum(machine) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        server.terminate()
        assert server.wait(PATIENCE) == 0 and not is_listening(url)


@in_a_box
def test_metrics_are_by_tenant_and_follow_a_reload(tmp_path):
    def configure(*tenants):
        tables = (f'[tenants.{name}]\nsocket = "{tmp_path}/{name}"' for name in tenants)
        (tmp_path / "node.toml").write_text("\n".join(['limit = "256MiB"', *tables]))

    def live():
        return {
            key[1]: value for key, value in metrics(url).items() if key[0].endswith("live_bytes")
        }

    configure("vision")
    with started([EBBTIDE, "serve", "--config", tmp_path / "node.toml", "--http", "0"]) as server:
        url = dashboard_of(server)
        assert "serving at" in server.stderr.readline()
        with holding_named(tmp_path / "vision", "name", 8 * MIB):
            configure("vision", "speech")
            server.send_signal(signal.SIGHUP)
            assert eventually(lambda: live() == {"vision": about(8 * MIB), "speech": 0}, PATIENCE)
            assert only(explain()["segments"], kind="store")["live_bytes"] == about(8 * MIB)


@in_a_box
def test_the_dashboard_of_run_ends_with_the_job():
    source = "import ebbtide; ebbtide.connect().put(bytes(8 << 20), name='kept'); input(); exit(7)"
    command = [EBBTIDE, "run", "--http", "localhost:0", "--", sys.executable, "-c", source]
    with started(command, env={"MARK": "dashboard-job"}) as job:
        url = dashboard_of(job)

        def names():
            [store] = json.loads(fetch(url + "page.json"))["stores"]
            return [entry["name"] for entry in store["objects"]]

        assert eventually(lambda: names() == ["kept"], PATIENCE)
        taken = run([EBBTIDE, "run", "--http", url, "--", "echo", "ran"], check=False)
        assert (taken.returncode, taken.stdout) == (2, "") and "in use" in taken.stderr
        job.communicate("\n", timeout=PATIENCE)
        assert job.returncode == 7
    # Started again at once, as by a retry loop, while the last dashboard may still have the port.
    again = 'for _ in 1 2 3; do "$0" run --http "$1" -- echo ran; done'
    assert (
        run(["sh", "-c", again, EBBTIDE, url], env={"MARK": "dashboard-job"}).stdout == 3 * "ran\n"
    )
    assert eventually(lambda: not is_listening(url), PATIENCE)
    assert eventually(lambda: not processes_with("dashboard-job"), PATIENCE)


@in_a_box
def test_it_is_read_only_checks_the_host_and_outlasts_bad_clients():
    with started([EBBTIDE, "top", "--http", ":0"]) as top, contextlib.ExitStack() as stack:
        url = dashboard_of(top)
        for _ in range(40):
            stack.enter_context(connect(url)).sendall(b"GET / HT")
        for request, code in [
            ("GET /metrics?x=1 HTTP/1.1\r\nhost: localhost:1", 200),
            ("GET /healthz HTTP/1.1\r\nHost: any.example", 200),
            ("HEAD / HTTP/1.1\r\nHost: [::1]", 200),
            ("GET /page.json HTTP/1.1\r\nHost: rebound.example", 403),
            ("GET / HTTP/1.1\r\nHost: localhost\r\nHost: rebound.example", 403),
            ("GET / HTTP/1.0", 403),
            ("POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nbody", 405),
            ("GET /../page.js HTTP/1.1\r\nHost: localhost", 404),
            ("GET / HTTP/1.1\r\nHost: localhost\r\nCookie: " + "x" * 100_000, 400),
            ("\x16\x03\x01", 400),
        ]:
            with connect(url) as client:
                client.sendall(request.encode() + b"\r\n\r\n")
                head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
            assert int(head.split()[1]) == code, request[:80]
            assert bool(body) != request.startswith("HEAD")
    for address in ("", "localhost", "99999", "a b:1"):
        refused = run([EBBTIDE, "top", "--http", address], check=False)
        assert refused.returncode == 2 and "write a port" in refused.stderr


@in_a_box
def test_a_real_prometheus_scrapes_by_name(tmp_path):
    prometheus = ROOT / ".venv" / "kubernetes" / "bin" / "prometheus"
    need(prometheus.exists(), "the Prometheus that `make kubernetes` installs")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost store.example\n")
    run(["mount", "--bind", tmp_path / "hosts", "/etc/hosts"])

    def query(expression):
        with contextlib.suppress(OSError):
            answer = json.loads(fetch(f"http://127.0.0.1:9090/api/v1/query?query={expression}"))
            return [
                (each["metric"].get("socket"), each["value"][1])
                for each in answer["data"]["result"]
            ]

    path = str(tmp_path / HOSTILE)
    with started([EBBTIDE, "serve", "--socket", path, "--limit", "64MiB", "--http", "0"]) as server:
        target = f"store.example:{urlsplit(dashboard_of(server)).port}"
        job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        with started([prometheus, "--web.listen-address=127.0.0.1:9090"], cwd=tmp_path):
            limit = [(path, str(64 * MIB))]
            assert eventually(lambda: query("ebbtide_store_limit_bytes") == limit, PATIENCE)
            assert query("up") == [(None, "1")]
        assert status(f"http://{target}/healthz") == 200 and status(f"http://{target}/") == 403


@in_a_box
def test_health_and_metrics_tell_of_a_store_that_does_not_answer(tmp_path):
    path = str(tmp_path / "store.sock")
    command = [EBBTIDE, "run", "--http", "0", "--", "cat"]
    with serving(path) as server, started(command, env={"EBBTIDE_SOCKET": path}) as job:
        url, up = dashboard_of(job), ("ebbtide_store_up", "default", path)
        assert eventually(lambda: status(url + "healthz") == 200, PATIENCE) and metrics(url)[up]
        server.send_signal(signal.SIGSTOP)
        assert eventually(lambda: status(url + "healthz") == 503, PATIENCE)
        assert {key: value for key, value in metrics(url).items() if path in key} == {up: 0}
