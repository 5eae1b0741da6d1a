"""python -m benchmarks [NAME ...]"""

import platform
import sys
from importlib import import_module

import torch

NAMES = (
    *("sampling", "scaling", "convergence", "overhead", "slots", "samplers", "memory"),
    *("kernel", "trials", "sweep", "operations", "bank", "rewards", "constraints"),
    *("twists", "correcting", "tfbind8", "generating", "steering", "comparison"),
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"unknown benchmark {unknown.pop()!r}: there are {', '.join(NAMES)}")
torch.set_num_threads(1)
print(f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
for name in sys.argv[1:] or NAMES:
    benchmark = import_module(f"benchmarks.{name}")
    print(f"\n{name}: {benchmark.__doc__}", flush=True)
    benchmark.main()
