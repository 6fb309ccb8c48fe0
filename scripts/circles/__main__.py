"""Usage: python scripts/circles [ROOT]. Fails if files, or folders, import each other in a circle.

It looks at each crate and at the Python package, and leaves their tests out.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import networkx as nx

from python_imports import python_imports
from rust_imports import rust_imports

Imports = set[tuple[Path, Path]]


def between_folders(imports: Imports) -> Imports:
    """Each import, as one between two entries of the innermost folder that holds both files."""

    def entry(path: Path, other: Path) -> Path:
        return next(p for p in [path, *path.parents] if other.is_relative_to(p.parent))

    return {(entry(source, target), entry(target, source)) for source, target in imports}


def circles(imports: Imports) -> Iterator[nx.DiGraph]:
    graph = nx.DiGraph(sorted(imports))
    for members in sorted(map(sorted, nx.strongly_connected_components(graph))):
        if len(members) > 1:
            yield graph.subgraph(members)


def describe(circle: nx.DiGraph, kind: str, folder: Path) -> str:
    def name(path: Path) -> str:
        return f"{path.relative_to(folder)}{'/' * path.is_dir()}"

    lines = [f"{folder}: a circle of {len(circle)} {kind}"]
    for member in sorted(circle):
        lines.append(f"    {name(member)} -> {', '.join(map(name, sorted(circle[member])))}")
    return "\n".join(lines)


def findings(folder: Path, imports: Imports) -> Iterator[str]:
    imports = {(source, target) for source, target in imports if source != target}
    for circle in circles(imports):
        yield describe(circle, "files", folder)
    for circle in circles(between_folders(imports)):
        if any(member.is_dir() for member in circle):
            yield describe(circle, "folders and files", folder)


def main(root: Path) -> int:
    units = {folder: rust_imports(folder) for folder in sorted(root.glob("crates/*/src"))}
    units[root / "python" / "ebbtide"] = python_imports(root / "python" / "ebbtide")
    found = [finding for unit in units.items() for finding in findings(*unit)]
    print("\n".join(found) or "No imports in a circle.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(*sys.argv[1:2])))
