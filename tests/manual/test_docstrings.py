"""Every public name explains itself, both to `help()` and to an editor, which reads the stubs."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import ebbtide
from support import need_modules


def documentable(module):
    """Each public name, with the methods and properties that its classes have from us."""
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        bases = value.__mro__ if inspect.isclass(value) else []
        for base in (base for base in bases if base.__module__.startswith("ebbtide")):
            for key, member in vars(base).items():
                has_code = inspect.isroutine(member) or inspect.isdatadescriptor(member)
                if has_code and not key.startswith("_"):
                    yield f"{name}.{key}", getattr(value, key)


@pytest.mark.parametrize("suffix", ["", ".k8s", ".numpy", ".ray", ".torch"])
def test_public_names_have_docstrings(suffix):
    need_modules("ray", "torch")
    module = importlib.import_module("ebbtide" + suffix)
    assert module.__doc__
    assert [name for name, value in documentable(module) if not value.__doc__] == []


def test_the_stubs_have_the_native_modules_docstrings():
    stubs = ast.parse(Path(ebbtide.__file__).with_name("_native.pyi").read_text())
    written = {}
    for cls in (node for node in stubs.body if isinstance(node, ast.ClassDef)):
        written[cls.name] = ast.get_docstring(cls)
        # Backwards, so that a getter wins over its setter.
        for method in (node for node in cls.body[::-1] if isinstance(node, ast.FunctionDef)):
            written[f"{cls.name}.{method.name}"] = ast.get_docstring(method)
    native = {name: value for name, value in documentable(ebbtide) if name in written}
    assert {"Store", "Store.put", "Draft.array", "Ref"} <= native.keys()
    for name, value in native.items():
        assert (written[name] or "").split() == value.__doc__.split(), name
