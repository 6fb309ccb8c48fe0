"""Which file of a package imports which. Imports inside functions count, as do those for types."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

BY_NAME = {"__import__", "import_module", "importlib.import_module"}


def imported_names(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                parent = resolve_name("." * level + (module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function) in BY_NAME:
                    yield resolve_name(name, package)


def python_imports(folder: Path) -> set[tuple[Path, Path]]:
    def dotted(path: Path) -> str:
        return ".".join(path.relative_to(folder.parent).with_suffix("").parts)

    # A stub stands for a native module.
    files = [*folder.rglob("*.pyi"), *folder.rglob("*.py")]
    modules = {dotted(file).removesuffix(".__init__"): file for file in files}
    imports = set()
    for file in folder.rglob("*.py"):
        for name in imported_names(file, dotted(file.parent)):
            while name and name not in modules:
                name = name.rpartition(".")[0]
            if name:
                imports.add((file, modules[name]))
    return imports
