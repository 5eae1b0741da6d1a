"""The motif study, slow enough to be caught in the middle of a run."""

import time

from gamrl_ray import MotifTask


class SlowMotif(MotifTask):
    def run(self, prepared, replicate, algorithm, report, device):
        def slowly(point):
            report(point)
            time.sleep(0.7)

        return super().run(prepared, replicate, algorithm, slowly, device)
