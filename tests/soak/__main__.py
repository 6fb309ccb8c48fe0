"""Usage: PYTHONPATH=tests python -m soak. The last line of a good run is its figures, as JSON."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time

import ebbtide
from cgroups import memory_cgroup
from soak.board import describe
from soak.cargo import Fault
from soak.supervisor import LOOSE_BYTES, Supervisor
from support import PATIENCE


def soak(options, directory, cgroup):
    def report(figures):
        print(f"{figures['kills']:,} kills, {figures['objects']:,} objects", file=sys.stderr)

    supervisor = Supervisor(options.seed, directory, cgroup, options.patience)
    try:
        supervisor.run(options.kills, options.objects, report)
        supervisor.close()
        if files := os.listdir(directory):
            raise Fault(f"leak: these files are left: {files}")
        return supervisor.figures()
    except BaseException as error:
        print(f"Seed {options.seed} stopped at {supervisor.figures()}", file=sys.stderr)
        if isinstance(error, ebbtide.Error):
            raise Fault(describe(error)) from error
        raise
    finally:
        supervisor.end()
        supervisor.kill_keeper()


def main():
    parser = argparse.ArgumentParser(prog="soak")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--objects", type=int, default=10_000_000)
    parser.add_argument("--patience", type=int, default=PATIENCE, help="seconds, for each wait")
    parser.add_argument("--directory", default="/var/tmp", help="on a disk, to spill to")
    options, started = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="ebbtide-soak-", dir=options.directory) as directory,
            memory_cgroup(LOOSE_BYTES) as cgroup,
        ):
            figures = soak(options, os.path.realpath(directory), cgroup)
    except Fault as fault:
        print(f"FAILED with seed {options.seed}: {fault}")
        return 1
    times = {
        "seconds": round(time.monotonic() - started),
        "cpu_seconds": round(sum(os.times()[:4])),
    }
    print(json.dumps({"seed": options.seed} | figures | times))
    return 0


sys.exit(main())
