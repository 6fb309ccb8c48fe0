"""Writes data as YAML in the many ways that people and programs do."""

import json
import re

COMMENTS = ["# note", "# größe: 大 🌊", "#- name: old", "# }], 'x", "#"]


class Layout:
    """`random` makes every choice. Objects that the data shares become aliases."""

    def __init__(self, random):
        self.random = random
        self.flow_share = random.choice([0, 0, 0.15, 0.5])
        self.anchors = {}

    def chance(self, share):
        return self.random.random() > 1 - share

    def document(self, data):
        self.anchors = {}
        if self.chance(0.15):
            spacing = self.random.choice(
                [{}, {"indent": 2}, {"indent": "\t"}, {"separators": ",:"}]
            )
            return json.dumps(data, **spacing) + "\n"
        return self.gap(0) + self.block(data, 0)

    def line_end(self):
        if self.chance(0.15):
            return " " + self.random.choice(COMMENTS) + "\n"
        return "  \n" if self.chance(0.05) else "\n"

    def gap(self, column):
        """Blank lines and comments, none deep enough to join a block scalar."""
        if not self.chance(0.15):
            return ""
        comment = " " * self.random.randint(0, column) + self.random.choice(COMMENTS) + "\n"
        return self.random.choice(["\n", comment, "\n" + comment, comment + "\n"])

    def scalar(self, value):
        if not isinstance(value, str) or not re.fullmatch(r"[a-zA-Z/][\w/.-]+", value):
            return json.dumps(value, ensure_ascii=False)
        return self.random.choice([value, value, f"'{value}'", f'"{value}"'])

    def reference(self, value):
        """An alias and no anchor for what has been written, or else perhaps an anchor."""
        if not isinstance(value, dict | list):
            return "", ""
        if id(value) in self.anchors:
            return f"*{self.anchors[id(value)]}", ""
        if not getattr(value, "is_shared", False) and not self.chance(0.05):
            return "", ""
        name = self.anchors[id(value)] = f"a{len(self.anchors)}"
        return "", f" &{name}"

    def key(self, key):
        return key if key == "<<" else self.scalar(key)

    def flow(self, value, column):
        if not isinstance(value, dict | list):
            return self.scalar(value)
        is_spread = self.chance(0.4)

        def member(item):
            alias, anchor = self.reference(item)
            return f"{alias} " if alias else f"{anchor} {self.flow(item, column + 2)}".lstrip()

        def space(inset):
            if is_spread:
                return self.line_end() + " " * (column + inset)
            return self.random.choice(["", " "])

        if isinstance(value, dict):
            members = [
                f"{self.key(k)}: {'' if v is None and self.chance(0.5) else member(v)}"
                for k, v in value.items()
            ]
        else:
            members = [member(item) for item in value]
        text = ",".join(space(3) + each for each in members)
        text += "," * (bool(members) and self.chance(0.2)) + space(1)
        return f"{{{text}}}" if isinstance(value, dict) else f"[{text}]"

    def block(self, value, column):
        margin = " " * column
        if isinstance(value, dict):
            lines = [f"{margin}{self.key(k)}:{self.child(v, column)}" for k, v in value.items()]
        else:
            gap = self.random.choice([2, 2, 4])
            lines = [f"{margin}-{self.child(item, column, gap)}" for item in value]
        return "".join(line + self.gap(column) for line in lines)

    def child(self, value, column, item_gap=0):
        """What follows a colon, or with `item_gap` a dash, at `column`."""
        alias, anchor = self.reference(value)
        deeper = column + self.random.randint(1, 4)
        if alias:
            return f" {alias}{self.line_end()}"
        if value is None and self.chance(0.6):
            return self.line_end()
        if isinstance(value, str) and "\n" in value:
            header = self.random.choice("|>") + self.random.choice(["", "-", "+"])
            lines = [" " * deeper + line if line else "" for line in value.split("\n")]
            return f" {header}{self.line_end()}" + "\n".join(lines)
        if not isinstance(value, dict | list) or not value or self.chance(self.flow_share):
            lead = self.line_end() + " " * deeper if self.chance(0.1) else " "
            return f"{anchor}{lead}{self.flow(value, deeper)}{self.line_end()}"
        if item_gap and not anchor and not self.chance(0.1):
            return self.block(value, column + item_gap)[column + 1 :]
        if isinstance(value, list) and not item_gap and self.chance(0.5):
            deeper = column
        return f"{anchor}{self.line_end()}{self.gap(column)}{self.block(value, deeper)}"

    def file(self, documents):
        """As bytes, with the marks that editors leave."""
        markers = ["---\n", "--- # next\n", "---\n# empty\n---\n", "...\n---\n"]
        text = self.random.choice(["", "---\n", "%YAML 1.1\n---\n"]) + self.document(documents[0])
        for data in documents[1:]:
            text += self.random.choice(markers) + self.document(data)
        if self.chance(0.4):
            text = text.rstrip("\n")
        text = text.replace("\n", self.random.choice(["\n", "\n", "\r\n", "\r"]))
        return text.encode(self.random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


class SharedDict(dict):
    is_shared = True


class SharedList(list):
    is_shared = True
