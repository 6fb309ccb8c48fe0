"""The dashboard's page, in each of its states, in a real browser."""

import contextlib
import json
import os
import shutil
import signal
import sys

import pytest

from planting import HOSTILE, dashboard_of, holding, holding_named, in_a_box, is_inert, stuck_loader
from support import EBBTIDE, MIB, PATIENCE, eventually, need, need_modules, run, serving, started


class Page:
    def __init__(self, stack, command):
        need_modules("selenium")
        need(shutil.which("chromium") and shutil.which("chromedriver"), "chromium and chromedriver")
        from selenium import webdriver

        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        flags = [
            "headless",
            "disable-gpu",
            "disable-background-networking",
            "window-size=1400,1100",
        ]
        for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(f"--{flag}")
        service = webdriver.ChromeService(shutil.which("chromedriver"))
        self.browser = stack.enter_context(webdriver.Chrome(options, service))
        self.server = stack.enter_context(started([EBBTIDE, *command]))
        self.url = dashboard_of(self.server)
        self.browser.get(self.url)

    def each(self, selector, expression):
        query = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.browser.execute_script(query, selector)

    def text(self, selector):
        return "".join(self.each(selector, "e.textContent"))

    def expect(self, selector, wanted):
        assert eventually(lambda: wanted in self.text(selector), PATIENCE), self.text(selector)

    def click(self, selector):
        """In one step, since a refresh may replace it."""
        assert len(self.each(selector, "e.click()")) == 1


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def sparse(directory, nbytes):
    with open(directory / "sparse", "wb") as file:
        file.truncate(nbytes)
    return file.name


def stats(socket):
    return json.loads(run([EBBTIDE, "stats", "--json", "--socket", socket]).stdout)


@in_a_box
def test_a_loaders_wait_share_is_live(stack):
    need_modules("torch")
    page = Page(stack, ["top", "--http", "0"])
    page.expect("#stores", "No store is running")
    assert page.each("#loading", "e.hidden") == [True]
    stack.enter_context(stuck_loader(HOSTILE))
    page.expect("#loaders", "100%")
    page.expect("#loaders", "<img src=x onerror=alert(1)>")
    assert is_inert(page.text("main"))


@in_a_box
def test_stores_come_fill_stall_and_empty(stack, tmp_path):
    page = Page(stack, ["top", "--http", "0"])
    page.expect("#stores", "No store is running")
    first, second = tmp_path / "a.sock", tmp_path / "b.sock"
    server = stack.enter_context(serving(second, "--retain", "0"))
    # With its header it fills whole huge pages, so no rest of one is ever warm.
    holder = stack.enter_context(holding_named(second, HOSTILE, 64 * MIB - 4096))
    page.expect("#now", "live 64 MiB")
    bar, *parts = page.each("#machine-bar, #machine-bar > *", "e.getBoundingClientRect().width")
    assert abs(sum(parts) - bar) < 1 and len(parts) == 7
    assert "bookkeeping" not in page.text("#memory")
    page.click("[data-toggle=kernel]")
    page.expect("#memory", "bookkeeping")
    page.click("#rescan")
    page.expect("#memory", "64 MiB live")
    page.expect("#objects", r"<img src=x onerror=alert(1)>\u{1b}[2J")
    page.expect("#members", "<img src=x onerror=alert(1)>")
    assert is_inert(page.text("main"))

    # The focused row moves down, and nothing is read out meanwhile.
    page.each("#stores button", "e.focus()")
    observe = "new MutationObserver(() => (window.spoke = true)).observe"
    page.each("#status", observe + "(e, {childList: true, characterData: true, subtree: true})")
    stack.enter_context(serving(first))
    page.expect("#stores", str(first))
    assert page.each(":focus", "e.dataset.socket") == [str(second)]
    assert page.each("#status", "window.spoke") == [None]
    page.click("#stores tr:nth-child(2) button")
    page.expect("#objects", "It holds no object")

    server.send_signal(signal.SIGSTOP)
    page.expect("#stores", "does not answer")
    page.expect("#now", "unknown 64 MiB")
    server.send_signal(signal.SIGCONT)
    holder.kill()
    run([EBBTIDE, "rm", "--socket", second, HOSTILE])
    page.expect("#now", "live 0 Bwarm 0 Bunknown 0 Breturned 64 MiB")
    assert all(page.each("polygon.live, polygon.returned", "e.getBBox().height > 100"))
    assert not page.each("img", "1") and not page.browser.get_log("browser")
    fetched = "return performance.getEntriesByType('resource').map((e) => e.name)"
    assert all(name.startswith(page.url) for name in page.browser.execute_script(fetched))


@in_a_box
def test_spilling_cut_lists_a_phone_and_a_stopped_server(stack, tmp_path):
    path, other = tmp_path / "own.sock", tmp_path / "other.sock"
    stack.enter_context(serving(other))
    stack.enter_context(holding_named(other, "run  1", 160 * MIB))
    run([EBBTIDE, "put", "--socket", other, "run 1", "-"], input="kept")
    spilling = ["--limit", "64MiB", "--spill-dir", tmp_path]
    page = Page(stack, ["serve", "--socket", path, *spilling, "--http", "0"])
    assert "serving at" in page.server.stderr.readline()
    fill = """
        import ebbtide, sys
        store = ebbtide.connect(sys.argv[1])
        for n in range(100):
            store.put(bytes(1 << 20), name=f"{n}" + "long name " * 90, timeout=60)
    """
    stack.enter_context(holding(fill, path))
    page.expect("#omission", "only the largest 80 of its 100 objects")
    page.expect("#objects", "75 more")
    run([EBBTIDE, "put", "--socket", path, "huge", sparse(tmp_path, 128 * MIB)], check=False)
    page.expect("#stores", "refusals")
    assert all("spilled" in page.text(part) for part in ["#now", "#stores"])
    assert "…" in page.text("#objects") and "disk" in page.text("#objects")
    page.expect("#memory", f"{other}: 160 MiB live")
    assert str(other) not in page.text("#stores")

    phone = {"width": 400, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert page.each("html, section", "e.scrollWidth <= e.clientWidth") == [True] * 6
    assert min(page.each("#objects td.text, td.code", "e.clientWidth")) > 300
    assert page.each("html", "e.scrollHeight")[0] < 4000

    copy = "(getSelection().selectAllChildren(e), getSelection().toString())"
    [command] = [text for text in page.each("#advice td.code", copy) if str(other) in text]
    run(["bash", "-c", command], env={"PATH": os.path.dirname(EBBTIDE) + ":/bin"})
    assert run([EBBTIDE, "get", "--socket", other, "run 1"]).stdout == "kept"
    assert stats(other)["names"] == 1

    page.server.send_signal(signal.SIGSTOP)
    page.expect("#status", "No answer")
    page.expect("#advice", "no advice from old figures")
    page.server.send_signal(signal.SIGCONT)
    page.expect("#status", "Live")


@in_a_box
def test_nothing_is_called_now_once_the_job_has_ended(stack):
    source = "import ebbtide; ref = ebbtide.put(bytes(32 << 20)); input()"
    page = Page(stack, ["run", "--http", "0", "--", sys.executable, "-c", source])
    page.expect("#now", "live 32 MiB")
    page.expect("#timeline", "now")
    page.server.communicate("\n", timeout=PATIENCE)
    page.expect("#status", "No answer")
    assert "now" not in page.text("#timeline") and "Last seen at" in page.text("#now")
