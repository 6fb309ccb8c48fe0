"""The command line, and the supervision of the process that drives Ray.

Ray ends a driver with status 1 when it loses its cluster, which would read as a verdict. So the
driver is a child, and only this process gives the exit status.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

import ray

from ebbtide._errors import InvalidInput
from ebbtide._native import parse_size
from ebbtide.ray._tenants.benchmark.cluster import local_cluster
from ebbtide.ray._tenants.benchmark.report import EXIT_STATUSES, Report
from ebbtide.ray._tenants.benchmark.trials import Benchmark
from ebbtide.ray.trim import trim

# More would make more tasks than Ray lists.
MOST_BATCHES = 500
PACKAGE = Path(__file__).parents[3]
STEP_SECONDS = 600
EXIT_SECONDS = 30
# Set by `ebbtide run --ray`.
RAY_VARIABLE = "EBBTIDE_RAY"


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if not options.address and RAY_VARIABLE not in os.environ:
        # So that the local nodes give their memory back, and no trial keeps it warm for the next.
        os.environ.pop("EBBTIDE_SOCKET", None)
        ours = [sys.executable, "-P", "-m", "ebbtide"]
        launcher = [*ours, "run", "--ray", "--retain", "2s", "--"]
        os.execv(sys.executable, [*launcher, *ours, "ray", "tenants", *arguments])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        report = _supervise(options, directory)
    print(report.json() if options.json else report.text(), flush=True)
    return EXIT_STATUSES[report.verdict()[0]]


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ebbtide ray tenants",
        description="Measure how well a Ray cluster keeps two tenants apart.",
        epilog="Exit status: 0 good, 1 bad, 125 if it cannot judge, 2 bad usage.",
    )
    add = parser.add_argument
    add(
        "--address",
        type=_address,
        default=os.environ.get("RAY_ADDRESS") or None,
        help="HOST:PORT, or auto [default: RAY_ADDRESS, or a new local cluster]",
    )
    add("--memory", type=_size, metavar="SIZE", help="for Ray to reserve for each task and actor")
    add("--batches", type=_batches, default=50, metavar="N", help="for each tenant [default: 50]")
    add(
        "--profile",
        type=Path,
        nargs="?",
        const=Path("profiles"),
        metavar="DIR",
        help="write py-spy's flame graph of each worker there [default: profiles]",
    )
    add("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    if options.profile:
        try:
            options.profile.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=options.profile).close()
        except OSError as error:
            parser.error(f"cannot write profiles to {str(options.profile)!r}: {error.strerror}")
    return options


def _address(text: str) -> str:
    try:
        if text != "auto":
            trim.split_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _size(text: str) -> int:
    with contextlib.suppress(InvalidInput, UnicodeError):
        # A share of this machine's memory says nothing of the nodes'.
        if "%" not in text and (nbytes := parse_size(text)):
            return nbytes
    raise argparse.ArgumentTypeError(f"{text!r} is not a size above 0. Write one such as 512MiB.")


def _batches(text: str) -> int:
    if text.isdecimal() and 2 <= int(text) <= MOST_BATCHES:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 2 to {MOST_BATCHES}")


def _supervise(options: argparse.Namespace, directory: str) -> Report:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    driver = context.Process(target=_drive, args=(options, directory, writer))
    driver.start()
    writer.close()
    assert driver.pid
    step: str | None = "starting"
    report = Report([])
    try:
        while reader.poll(STEP_SECONDS):
            message: tuple[str | None, Report] = reader.recv()
            step, report = message
            if step is None:
                wait([driver.sentinel], EXIT_SECONDS)
                return report
            print(f"ebbtide: {step}", file=sys.stderr)
        return Report(report.trials, f"{step}: not done after {STEP_SECONDS} s")
    except EOFError:
        return Report(report.trials, f"{step}: the Ray driver died, or lost its cluster")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.kill()
        driver.join()


def _drive(options: argparse.Namespace, directory: str, supervisor: Connection) -> None:
    """Sends each step with the report so far. The last step is `None`."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Ray prints advice there, and it is for the report alone.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    report = Report([])
    with contextlib.ExitStack() as stack:
        try:
            for step in _steps(options, directory, stack, report):
                supervisor.send((step, report))
        except Exception as error:
            report.trouble = str(error).strip() or repr(error)
        supervisor.send((None, report))


def _steps(
    options: argparse.Namespace, directory: str, stack: contextlib.ExitStack, report: Report
) -> Iterator[str]:
    if options.address:
        # The workers then run this very version, whether they have another or none.
        trim.connect(options.address, runtime_env={"py_modules": [str(PACKAGE)]})
    else:
        yield "starting a local cluster"
        trim.connect(stack.enter_context(local_cluster(directory)))
    stack.callback(ray.shutdown)
    benchmark = Benchmark(options.batches, options.memory, options.profile)
    report.trials = benchmark.trials
    yield from benchmark.steps()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)
