"""The motif study. The same as `gamrl sweep motif`."""

import sys

from gamrl_ray.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sweep", "motif", *sys.argv[1:]]))
