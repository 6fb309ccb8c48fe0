"""`ebbtide ray`. It stays outside `ebbtide.ray`, which needs a newer Ray than `trim` does."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

CANNOT_JUDGE = 125


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("ebbtide ray", description="Work with a Ray cluster")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("tenants", add_help=False, help="measure how well tenants are kept apart")
    commands.add_parser("trim", add_help=False, help="give unused object-store memory back")
    command = {"tenants": _tenants, "trim": _trim}[parser.parse_args(arguments[:1]).command]
    try:
        return command(arguments[1:])
    except KeyboardInterrupt:
        return 130


def _tenants(arguments: list[str]) -> int:
    # Python's own status for an exception is 1, which `git bisect run` would take for a verdict.
    try:
        from ebbtide.ray._tenants.benchmark import command

        return command.main(arguments)
    except ImportError as error:
        print(f"ebbtide: {error}. It needs: pip install 'ray[data,default]>=2.61'", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return CANNOT_JUDGE


def _trim(arguments: list[str]) -> int:
    sys.argv[1:] = arguments
    # As the main module it travels to the workers whole, so they need no ebbtide.
    runpy.run_path(str(Path(__file__).parent / "ray" / "trim" / "trim.py"), run_name="__main__")
    return 0
