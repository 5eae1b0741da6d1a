"""A Ray cluster as a sweep's workers."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType

from ray import cloudpickle

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.plan import Plan
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.on_ray.capacity import Capacity, gpu_share
from gamrl_ray.sweep.on_ray.cluster import find_cluster, ray_session
from gamrl_ray.sweep.on_ray.executor import Executor, Watch
from gamrl_ray.sweep.on_ray.shipping import Shipment
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.user_code.fingerprints import plug_in_modules, top_level


class RayWorkers:
    def __init__(self, asked: SweepSettings) -> None:
        self.asked, self.address = asked, find_cluster(asked.address)

    @contextmanager
    def started(self, experiment: Experiment, plan: Plan, cells: list[Cell]) -> Iterator[int]:
        by_cell = {cell: experiment.at(cell.options, cell.algorithm) for cell in cells}
        needs = [own.task.needs() for own in dict.fromkeys(by_cell.values())]
        kinds = (
            kind
            for cell, own in by_cell.items()
            for kind in own.classes(cell.algorithm, plan.space(cell).choices())
        )
        plug_ins = plug_in_modules(*dict.fromkeys(kinds))
        modules = top_level([*(x for each in needs for x in each.modules), *plug_ins])
        with ray_session(self.address, modules) as is_joined:
            share = gpu_share(max(each.gpu_bytes for each in needs)) * experiment.task.uses_gpu
            self._capacity = Capacity(self.asked.gpus_per_trial, share, is_joined, self.asked.nodes)
            files = {key: paths for each in needs for key, paths in each.files.items()}
            self._shipment = Shipment.of(files) if files and is_joined else None
            self._experiment = _pickled(experiment, plug_ins)
            yield self._capacity.slots()

    def run(self, scheduler: Scheduler, watch: Watch) -> None:
        sent = self._experiment, self._shipment
        Executor(scheduler, self._capacity, self.asked, watch, *sent).run()


def _pickled(experiment: Experiment, plug_ins: Sequence[ModuleType]) -> bytes:
    """With the plug-ins' code inside, so that workers run just what the ids were made from."""
    with ExitStack() as stack, suppress(TypeError, pickle.PicklingError):
        for module in plug_ins:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(experiment))
    # They hold something like a lock or an open file, so workers must import them.
    return bytes(cloudpickle.dumps(experiment))
