"""The text that `patch` writes, and the input that it refuses."""

import json
import textwrap

import pytest

from manifests import POD, k8s, load, pod, spec, with_shm


def marked(text):
    """The file before and after, where « and » enclose what is inserted."""
    text = POD + textwrap.indent(textwrap.dedent(text).removeprefix("\n"), "  ")
    parts = text.replace("»", "«").split("«")
    return "".join(parts[::2]), "".join(parts)


LAYOUTS = {
    "comments stay with their lines": """
        containers:
        - name: 'a'  # größe
          # args: [old]«
          volumeMounts:
          - name: dshm
            mountPath: /dev/shm»
        # about volumes
        volumes:
        - name: data«
        - name: dshm
          emptyDir:
            medium: Memory»
        # about what follows
        hostIPC: no
        """,
    "wide indentation": """
        securityContext:
            runAsUser: 1
        containers:
            -   name: a«
                volumeMounts:
                    -   name: dshm
                        mountPath: /dev/shm
        volumes:
            -   name: dshm
                emptyDir:
                    medium: Memory»
        """,
    "empty lists": """
        containers:
        - volumeMounts: # none yet«
          - name: dshm
            mountPath: /dev/shm»
          name: a
        volumes: [«{name: dshm, emptyDir: {medium: Memory}}»]
        """,
    "flow": """
        containers: [{name: a«, volumeMounts: [{name: dshm, mountPath: /dev/shm}]»}]
        volumes: [
          {name: data}«,» # stays«
          {name: dshm, emptyDir: {medium: Memory}}»
        ]
        """,
    "a block scalar ends the file": """
        «volumes:
        - name: dshm
          emptyDir:
            medium: Memory
        »containers:
        - name: a«
          volumeMounts:
          - name: dshm
            mountPath: /dev/shm»
          args:
          - |
            no final newline""",
    "sharing that all want": """
        volumes: [{name: dshm, emptyDir: {medium: Memory}}]
        containers:
        - &a
          name: a«
          volumeMounts:
          - name: dshm
            mountPath: /dev/shm»
        - <<: *a
          name: b
        - name: c
          volumeMounts: &mounts [«{name: dshm, mountPath: /dev/shm}»]
        - name: d
          volumeMounts: *mounts
        """,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_new_lines_look_like_their_neighbours(name):
    before, after = marked(LAYOUTS[name])
    assert k8s("patch", text=before).stdout == after


@pytest.mark.parametrize("spacing", [{}, {"indent": 4}, {"indent": "\t"}, {"separators": ",:"}])
def test_json_stays_json_in_its_own_style(spacing):
    before, after = (json.dumps(pod(body), **spacing) + "\n" for body in [spec(), with_shm(spec())])
    assert k8s("patch", text=before * 2).stdout == after * 2


def test_a_line_separator_in_quotes_is_only_text():
    before, after = marked(LAYOUTS["comments stay with their lines"].replace("'a'", "'a\u2028b'"))
    assert k8s("patch", text=before).stdout == after


def test_a_null_list_is_replaced():
    text = POD + "  containers:\n  - name: main\n    image: busybox\n"
    text += "    volumeMounts:\n      null\n  volumes: ~\n"
    assert load(k8s("patch", text=text).stdout) == [pod(with_shm(spec()), name="p")]


@pytest.mark.parametrize(
    "text", ["", "\n", "\ufeff", "# only this", "---\n---\n", "a: !Ref b\n? [c]\n: d\n"]
)
def test_other_documents_pass_through(text):
    assert k8s("patch", text=text).stdout == text


LAUGHS = "a0: &a0 lol\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
CHAIN = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))
ONE = POD + "  containers:\n  - name: a\n"

REFUSED = {
    "bad indentation": (ONE + "   image: b\n", 7, "invalid YAML"),
    "a tab": (ONE + "\timage: b\n", 7, "invalid YAML"),
    "an unknown alias": (ONE + "    env: *gone\n", 7, "invalid YAML"),
    "a cut JSON file": ('{"kind": "Pod",\n "spec": {', 2, "invalid YAML"),
    "an action as a value": (ONE + "    image: {{ .Values.image }}\n", 7, "unrendered template"),
    "two actions": (ONE + "    image: {{ .Values.a }}:{{ .Values.b }}\n", 7, "unrendered template"),
    "an action as a line": (
        ONE + "    {{- if .Values.x }}\n    tty: true\n",
        7,
        "unrendered template",
    ),
    "an action first": ("{{- if .Values.on }}\n" + ONE + "{{- end }}\n", 1, "unrendered template"),
    "an action in quotes": (ONE + '    image: "{{ .Values.image }}"\n', 7, "unrendered template"),
    "Latin-1": (ONE.encode() + b"# gr\xf6\xdfe\n", 7, "UTF-8"),
    "a line separator": (ONE + "    image: a\u2028b\n", 7, "U+2028"),
    "a next-line in a comment": (ONE + "# a\x85  volumes: []\n", 7, "U+0085"),
    "a NUL": (ONE + "\0 more\n", 7, "UTF-8"),
    "alias expansion": (LAUGHS, 8, "limit of 32 MiB"),
    "depth": ("a:\n  " + "[" * 100_000, 2, "limit of 100 levels"),
    "depth through aliases": (CHAIN, 101, "limit of 100 levels"),
    "a circle": ("a: &a\n  b: *a\n", 2, "its own anchor"),
    "mounts as a mapping": (ONE + "    volumeMounts:\n      name: x\n", 7, "must be a list"),
    "a bare container": (ONE + "  - b\n", 7, "must be a mapping"),
    "a repeated list": (ONE + "  volumes: []\n  volumes: []\n", 8, "`volumes` is given twice"),
    "an unclear switch": (
        ONE.replace("p}", "p, annotations: {ebbtide/shm: 'no'}}"),
        3,
        "`disabled` or `enabled`",
    ),
    "a list shared with an init container": (
        ONE + "    volumeMounts: &m []\n  initContainers:\n  - name: b\n    volumeMounts: *m\n",
        10,
        "shares the data at line 7",
    ),
    "a merge into a proxy": (
        POD
        + "  containers:\n  - &a {name: a}\n  - name: istio-proxy\n  - <<: *a\n    name: envoy\n",
        8,
        "shares the data at line 6",
    ),
    "a late merge key": (
        POD + "  containers:\n  - &a {name: a}\n  - volumeMounts: []\n    <<: *a\n",
        8,
        "Move `<<`",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_with_its_line_and_no_file_changes(tmp_path, name):
    text, line, words = REFUSED[name]
    files = {"a.yaml": ONE.encode(), "b.yaml": text if isinstance(text, bytes) else text.encode()}
    for file, data in files.items():
        (tmp_path / file).write_bytes(data)
    result = k8s("patch", "--in-place", ".", cwd=tmp_path, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f"ebbtide: ./b.yaml:{line}: "), result.stderr
    assert words in result.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_endless_input_is_refused():
    result = k8s("patch", "/dev/zero", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "/dev/zero:1: the input passes the limit of 64 MiB" in result.stderr


def test_a_document_of_too_many_nodes_is_refused():
    result = k8s("check", text="- a\n" * 4_000_001, check=False)
    assert result.returncode == 2
    assert "<stdin>:4000001: the document passes the limit" in result.stderr
