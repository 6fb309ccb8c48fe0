import os

from planting import INSIDE

# Ray calls home, so these run only in the box that test_on_ray.py makes.
collect_ignore = [] if INSIDE in os.environ else ["inside"]
