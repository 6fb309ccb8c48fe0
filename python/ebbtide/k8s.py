"""Gives a Kubernetes workload a usable /dev/shm, as `ebbtide k8s patch` does to a file."""

import copy
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ebbtide import _native
from ebbtide._errors import InvalidInput

__all__ = ["ensure_shm"]

_Manifest = TypeVar("_Manifest")
# The keys and indices that lead to a list, and its new item.
_Addition = tuple[list[str | int], dict[str, Any]]

_log = logging.getLogger(__name__)


def ensure_shm(
    manifest: _Manifest,
    *,
    containers: str | Iterable[str] = (),
    size_limit: int | str | None = None,
) -> _Manifest:
    """Returns a copy in which containers that had nothing at /dev/shm have a memory volume there.

    `manifest` is a dict, a model of the `kubernetes` client, or a list of them. It may be a whole
    object, a pod template or a pod spec. `containers` names the only ones to change, and
    `size_limit` is the size of a new volume. What is skipped, and why, is logged at level INFO.
    """
    if not isinstance(manifest, Mapping | list | tuple) and not _is_model(manifest):
        raise TypeError(
            f"expected a dict or a kubernetes client model, not {type(manifest).__name__}"
        )
    try:
        text = json.dumps(_plain(manifest))
    except RecursionError:
        raise InvalidInput("the manifest contains itself, or is nested too deeply") from None
    names = [containers] if isinstance(containers, str) else list(containers)
    plan = json.loads(
        _native.plan_shm(text, names, None if size_limit is None else str(size_limit))
    )
    for is_mistake, remark in plan["remarks"]:
        _log.log(logging.WARNING if is_mistake else logging.INFO, "%s", remark)
    additions = [([*each["holder"], each["key"]], each["item"]) for each in plan["additions"]]
    patched: _Manifest = _extended(copy.deepcopy(manifest), additions)
    return patched


def _is_model(value: object) -> bool:
    return isinstance(getattr(value, "attribute_map", None), dict)


def _plain(value: Any) -> Any:
    """The data as the API server would get it. The rule needs no scalar but as text."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if _is_model(value):
        return {key: _plain(getattr(value, name)) for name, key in value.attribute_map.items()}
    return str(value)


def _extended(node: Any, additions: list[_Addition]) -> Any:
    """Copies what it changes, since one container or list may stand in several places."""
    by_step: defaultdict[Any, list[_Addition]] = defaultdict(list)
    for (step, *rest), item in additions:
        by_step[step].append((rest, item))
    is_tuple, is_model = isinstance(node, tuple), _is_model(node)
    node = list(node) if is_tuple else copy.copy(node)
    for step, below in by_step.items():
        if is_model:
            name = next(name for name, key in node.attribute_map.items() if key == step)
            child = getattr(node, name)
        else:
            child = node[step] if isinstance(step, int) else node.get(step)
        rest, item = below[0]
        if rest:
            child = _extended(child, below)
        else:
            child = [*(child or ()), _as_model(node, item) if is_model else item]
        if is_model:
            setattr(node, name, child)
        else:
            node[step] = child
    return tuple(node) if is_tuple else node


def _as_model(holder: object, item: dict[str, Any]) -> object:
    """Builds a mount or a volume from the client package that `holder` comes from."""
    packages = [kind.__module__.partition(".models.")[0] for kind in type(holder).__mro__]
    clients: list[Any] = [sys.modules.get(name) for name in [*packages, "kubernetes.client"]]
    client = next((client for client in clients if hasattr(client, "V1Volume")), None)
    if client is None:
        return item
    if source := item.get("emptyDir"):
        empty_dir = client.V1EmptyDirVolumeSource(
            medium=source["medium"], size_limit=source.get("sizeLimit")
        )
        return client.V1Volume(name=item["name"], empty_dir=empty_dir)
    return client.V1VolumeMount(name=item["name"], mount_path=item["mountPath"])
