"""What the manual names exists, and a reader can find each page."""

import re
from functools import cache

import pytest
from pages import PAGES, anchors, commands, links

from support import EBBTIDE, ROOT, need_modules, run

EACH_PAGE = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda p: p.stem
)
CALL = re.compile(r"(?:^|[ (])ebbtide ((?:k8s |ray )?[a-z][a-z0-9]+)([^|&]*)")


@EACH_PAGE
def test_links_lead_somewhere(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert not {*PAGES[1:]} - listed


@cache
def help_of(*words):
    return run([EBBTIDE, *words, "--help"]).stdout


@EACH_PAGE
def test_subcommands_and_flags_exist(page):
    need_modules("ray")
    for command in commands(page):
        for subcommand, rest in CALL.findall(command):
            text = help_of(*subcommand.split())
            for flag in re.findall(r"--[a-z][\w-]*", rest.partition(" -- ")[0]):
                assert re.search(rf"{flag}(?![\w-])", text), command


@EACH_PAGE
def test_make_targets_and_benchmarks_exist(page):
    rules = run(["make", "--print-data-base", "--question", "clean"], cwd=ROOT, check=False).stdout
    benchmarks = (ROOT / "benches" / "run.py").read_text()
    for command in commands(page):
        for targets in re.findall(r"(?:^| )make((?: [a-z.][\w./-]*)+)", command):
            for target in targets.split():
                assert f"\n{target}:" in rules, command
        for names in re.findall(r'make bench ONLY=("[^"]+"|\w+)', command):
            for name in names.strip('"').split():
                assert f'"{name}":' in benchmarks, command
