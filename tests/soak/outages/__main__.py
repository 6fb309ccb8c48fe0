"""Usage: PYTHONPATH=tests scripts/boxed python -m soak.outages. Prints each store's figures."""

import argparse
import json
import random
import signal
import sys
import tempfile
from pathlib import Path

from soak.cargo import Fault
from soak.family import adopt_orphans
from soak.outages.pipelines import PIPELINES
from soak.outages.supervisor import STORES, Supervisor
from support import PATIENCE


def soak(store, options, directory):
    supervisor = Supervisor(store, options.pipelines, options.seed, directory, options.patience)
    try:
        supervisor.run(options.rounds)
        return supervisor.figures()
    except BaseException:
        print(f"{store} stopped at {supervisor.figures()}", file=sys.stderr)
        print(f"The job said:\n{supervisor.job.said()[-8000:]}", file=sys.stderr)
        raise
    finally:
        supervisor.end()


def main():
    parser = argparse.ArgumentParser(prog="soak.outages")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--rounds", type=int, default=10, help="of every outage, for each store")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--patience", type=int, default=2 * PATIENCE, help="seconds, for each wait")
    parser.add_argument("--directory", default="/var/tmp", help="on a disk, to spill to")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    adopt_orphans()
    for store in options.stores:
        try:
            with tempfile.TemporaryDirectory(prefix="ebbtide-", dir=options.directory) as directory:
                figures = soak(store, options, Path(directory))
        except Fault as fault:
            print(f"FAILED with seed {options.seed} on a {store} store: {fault}")
            return 1
        print(json.dumps({"store": store, "seed": options.seed} | figures), flush=True)
    return 0


sys.exit(main())
