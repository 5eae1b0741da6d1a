"""The motif study."""

from functools import partial

from gamrl_ray.compat import lookup

__getattr__ = partial(lookup, __name__)
