"""The public surface is the one in surface.txt, so that a break is always deliberate."""

from pathlib import Path

from cgroups import memory_cgroup
from support import boxed, need_modules, python

HERE = Path(__file__).parent


def test_names_flags_fields_keys_and_metrics_are_as_listed():
    need_modules("ray", "torch", "prometheus_client")
    # Skips where the program could not have its own.
    with memory_cgroup(None):
        pass
    found = set(python(HERE / "surface.py", prefix=boxed()).stdout.splitlines())
    listed = set((HERE / "surface.txt").read_text().splitlines())
    changes = [f"gone: {line}" for line in sorted(listed - found)]
    changes += [f"new:  {line}" for line in sorted(found - listed)]
    advice = "If that is meant, run `make surface`. What is gone needs a step in CHANGELOG.md."
    assert not changes, "\n".join([*changes, advice])
