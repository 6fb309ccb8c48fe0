"""`--http`: the page in a real browser, `/metrics` in a real parser, and what is refused."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from urllib.parse import urlsplit

from planting import HOSTILE, about, dashboard_of, explain, fetch, holding_named, in_a_box, only
from support import (
    EBBTIDE,
    MIB,
    PATIENCE,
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
        for request, status in [
            ("GET /metrics?x=1 HTTP/1.1\r\nhost: localhost:1", 200),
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
            assert int(head.split()[1]) == status, request[:80]
            assert bool(body) != request.startswith("HEAD")
    for address in ("", "localhost", "99999", "a b:1"):
        refused = run([EBBTIDE, "top", "--http", address], check=False)
        assert refused.returncode == 2 and "write a port" in refused.stderr


@contextlib.contextmanager
def chromium():
    need_modules("selenium")
    need(shutil.which("chromium") and shutil.which("chromedriver"), "chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-background-networking", "window-size=1400,1100"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        yield browser


def spare_bytes(socket):
    stats = json.loads(run([EBBTIDE, "stats", "--json", "--socket", socket]).stdout)
    return stats["slack_bytes"] + stats["warm_bytes"]


@in_a_box
def test_the_page_in_a_browser(tmp_path):
    first, second = tmp_path / "a.sock", tmp_path / "b.sock"
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving(first))
        stack.enter_context(serving(second, "--retain", "0"))
        holder = stack.enter_context(holding_named(second, HOSTILE, 64 * MIB))
        # The rest of its last huge page must have gone back, or the highest mark would include it.
        assert eventually(lambda: spare_bytes(second) == 0, PATIENCE)
        top = stack.enter_context(started([EBBTIDE, "top", "--http", "0"]))
        url, browser = dashboard_of(top), stack.enter_context(chromium())
        browser.get(url)

        def each(selector, expression):
            query = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
            return browser.execute_script(query, selector)

        def expect(selector, wanted):
            text = lambda: "".join(each(selector, "e.textContent"))  # noqa: E731
            assert eventually(lambda: wanted in text(), PATIENCE), text()

        expect("#now", "live 64 MiB")
        bar, *parts = each("#machine-bar, #machine-bar > *", "e.getBoundingClientRect().width")
        assert abs(sum(parts) - bar) < 1 and len(parts) == 7
        expect("#objects", "It holds no object")
        browser.find_element("css selector", "#stores tr:last-child button").click()
        expect("#objects", HOSTILE)
        expect("#members", "<img src=x onerror=alert(1)>")
        assert "bookkeeping" not in "".join(each("#memory", "e.textContent"))
        # In one step, since a refresh replaces this button when the rows above it change.
        each("[data-toggle=kernel]", "e.click()")
        expect("#memory", "bookkeeping")

        holder.kill()
        run([EBBTIDE, "rm", "--socket", second, HOSTILE])
        expect("#now", "live 0 Bwarm 0 Breturned 64 MiB")
        assert all(each("polygon.live, polygon.returned", "e.getBBox().height > 100"))
        assert not each("img", "1") and not browser.get_log("browser")
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map((e) => e.name)"
        )
        assert {name.removeprefix(url) for name in fetched} == {"page.css", "page.js", "page.json"}
        top.kill()
        expect("#status", "No answer")
