"""Usage: restart_gunicorn.py FOLDER. Prints the workers' answers and memory around a kill."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
import support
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
        import torch  # noqa: F401

        torch_heap, first = support.memory_bytes()["Pss_Anon"], hear_from_all()
        os.kill(victim := min(first[0]), signal.SIGKILL)
        print(json.dumps([torch_heap, first, hear_from_all(victim)]))
    finally:
        server.send_signal(signal.SIGINT)
