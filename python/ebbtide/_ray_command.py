"""`ebbtide ray`. It stays outside `ebbtide.ray`, which needs a newer Ray than `trim` does."""

import argparse
import runpy
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("ebbtide ray", description="Work with a Ray cluster")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("trim", add_help=False, help="give unused object-store memory back")
    parser.parse_args(arguments[:1])
    sys.argv[1:] = arguments[1:]
    try:
        # As the main module it travels to the workers whole, so they need no ebbtide.
        runpy.run_path(str(Path(__file__).parent / "ray" / "trim.py"), run_name="__main__")
    except KeyboardInterrupt:
        return 130
    return 0
