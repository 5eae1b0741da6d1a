"""A sweep's tables, figures and page. The same as `gamrl tables`."""

import sys

from gamrl_ray.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tables", *sys.argv[1:]]))
