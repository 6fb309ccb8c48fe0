"""ebbtide on a Ray cluster: a store on each node, with Ray as the scheduler and the network.

>>> import ray, ebbtide.ray
>>> ray.init()
>>> ebbtide.ray.init()
>>> ref = ebbtide.ray.put(array)   # pass it to any task or actor
>>> ebbtide.ray.get(ref)
"""

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("ebbtide.ray needs Ray: pip install 'ray[data,default]>=2.61'")
    raise

from ebbtide.ray._objects.access import get, put
from ebbtide.ray._objects.ref import Ref
from ebbtide.ray._objects.registry import init, shutdown, stats
from ebbtide.ray._tenants.placement import Misplaced, Placement, verify_placement
from ebbtide.ray._tenants.running import TenantFailed, run_tenants

__all__ = [
    "Misplaced",
    "Placement",
    "Ref",
    "TenantFailed",
    "get",
    "init",
    "put",
    "run_tenants",
    "shutdown",
    "stats",
    "verify_placement",
]
