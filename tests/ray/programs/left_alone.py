"""Uses a store, in the directory given if any, and prints what its raylet has said and done."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import ray
from local_node import MIB, raylet, start

start(80, log_to_driver=False, _plasma_directory=sys.argv[1] if sys.argv[1:] else None)
for _ in range(3):
    assert ray.get(ray.put(np.ones(20 * MIB, "u1"))).all()
threads = [path.read_text() for path in Path(f"/proc/{raylet().pid}/task").glob("*/comm")]
said = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs/raylet.err").read_text()
print(json.dumps({"is_sweeping": "ebbtide-sweep\n" in threads, "said": said}))
