"""Which file of a crate names what another defines, by `use` or by a path.

A name is followed through re-exports to its definition, and a mere re-export is no import.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_rust.language()))
ONLY_FOR_TESTS = re.compile(r"#\[cfg\(((all|any)\()*(test|fuzzing)\b")
NOT_CODE = {"line_comment", "block_comment", "string_literal", "raw_string_literal"}
NOT_CODE |= {"visibility_modifier"}

Segments = list[str]


@dataclass(eq=False)
class Module:
    file: Path
    parent: "Module | None"
    children: "dict[str, Module]" = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    used: dict[str, Segments] = field(default_factory=dict)
    globs: list[Segments] = field(default_factory=list)
    # The paths in its code, and its private `use`s.
    paths: list[Segments] = field(default_factory=list)


def text(node: Node) -> str:
    return node.text.decode()


def code_in(node: Node) -> Iterator[Node]:
    is_for_tests = False
    for child in node.children:
        if child.type == "attribute_item":
            is_for_tests |= bool(ONLY_FOR_TESTS.match(text(child)))
        elif child.type not in NOT_CODE:
            if not is_for_tests:
                yield child
            is_for_tests = False


def use_tree(node: Node, prefix: Segments) -> Iterator[tuple[str, Segments]]:
    """Each name that a `use` brings in, with its path."""
    part = node.child_by_field_name
    if node.type == "use_list":
        for child in code_in(node):
            yield from use_tree(child, prefix) if child.is_named else ()
    elif node.type == "scoped_use_list":
        yield from use_tree(part("list"), prefix + text(part("path")).split("::"))
    elif node.type == "use_as_clause":
        yield from ((text(part("alias")), path) for _, path in use_tree(part("path"), prefix))
    else:
        path = prefix + ([] if text(node) == "self" else text(node).split("::"))
        yield path[-1], path


def tokens(node: Node, module: Module) -> Iterator[str]:
    """Flat, since that is all there is inside a macro. Notes the `use`s on the way."""
    if node.type == "use_declaration":
        for name, path in use_tree(node.child_by_field_name("argument"), []):
            if name == "*":
                module.globs.append(path[:-1])
            else:
                module.used[name] = path
                if not text(node).startswith("pub"):
                    module.paths.append(path)
    elif node.children:
        for child in code_in(node):
            yield from tokens(child, module)
    else:
        yield text(node)


def read(module: Module, body: Node, folder: Path) -> Iterator[Module]:
    for item in code_in(body):
        name = item.child_by_field_name("name")
        if item.type == "mod_item":
            below, inline = folder / text(name), item.child_by_field_name("body")
            files = [module.file] if inline else [below.with_suffix(".rs"), below / "mod.rs"]
            child = module.children[text(name)] = Module(next(filter(Path.exists, files)), module)
            yield from read(child, inline or parse(child.file), below)
            continue
        if name:
            module.defined.add(text(name))
        code = " ".join(tokens(item, module))
        for field_or_method, path in re.findall(r"((?<!\.)\. |)(\w+(?: :: \w+)*)", code):
            if not field_or_method:
                module.paths.append(path.split(" :: "))
    yield module


def parse(file: Path) -> Node:
    return PARSER.parse(file.read_bytes()).root_node


def resolve(module: Module, path: Segments, root: Module, seen: tuple = ()) -> Module | None:
    """The module that the path names, or that defines what it names. None outside the crate."""
    if not path:
        return module
    if (module, path[0]) in seen:
        return None
    name, *rest = path
    inner = {"crate": root, "self": module, "super": module.parent} | module.children
    if name in inner:
        return inner[name] and resolve(inner[name], rest, root, seen)
    if name in module.defined:
        return module
    ways = [module.used[name]] if name in module.used else [[*g, name] for g in module.globs]
    seen = (*seen, (module, name))
    return next(filter(None, (resolve(module, way + rest, root, seen) for way in ways)), None)


def imports_of(module: Module, root: Module) -> Iterator[Module | None]:
    for path in module.paths:
        # Alone, the name of a child module can only be a variable's.
        if len(path) > 1 or path[0] not in {"crate", "super", *module.children}:
            yield resolve(module, path, root)


def rust_imports(folder: Path) -> set[tuple[Path, Path]]:
    imports = set()
    for file in filter(Path.exists, [folder / "lib.rs", folder / "main.rs"]):
        root = Module(file, None)
        for module in list(read(root, parse(file), folder)):
            targets = filter(None, imports_of(module, root))
            imports |= {(module.file, target.file) for target in targets}
    return imports
