"""What the tasks that match a distribution have in common."""

from functools import partial

from gamrl_ray.compat import lookup

__getattr__ = partial(lookup, __name__)
