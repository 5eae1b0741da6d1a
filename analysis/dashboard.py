"""A W&B workspace for a sweep. The same as `gamrl dashboard`."""

import sys

from gamrl_ray.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["dashboard", *sys.argv[1:]]))
