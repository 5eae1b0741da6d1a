"""Workers and the driver are killed at random, 20 times, and the table is the calm one."""

import random
import time
from contextlib import suppress

import psutil
import pytest

from gamrl_ray import MotifTask
from tests.support.toy import ended, results, start_sweep, sweep_here, wait_until

pytestmark = pytest.mark.soak
KILLS, TRIALS = 20, 60
FLAGS = f"--preset smoke --motif 101101 --length 12 --num-samples {TRIALS} --eval-seeds 2"


def busy_workers(driver):
    with suppress(psutil.Error):
        return [
            x
            for x in psutil.Process(driver.pid).children(True)
            if "Trainable.train" in "".join(x.cmdline())
        ]
    return []


def test_a_rough_sweep_gives_the_calm_table(tmp_path, gamrl):
    rough, calm, chance = tmp_path / "rough", tmp_path / "calm", random.Random(0)

    def start():
        own = "--out", rough, "--checkpoint-seconds=0"
        return start_sweep(*FLAGS.split(), *own, task="tests.support.slow:SlowMotif")

    driver, victims = start(), []
    for _ in range(KILLS):
        wait_until(
            lambda driver=driver: busy_workers(driver) and any(rough.glob("checkpoints/*")), driver
        )
        time.sleep(chance.uniform(0, 3))
        wait_until(lambda driver=driver: victims.extend(busy_workers(driver)) or victims, driver)
        if chance.random() < 0.3:
            driver.kill()
            ended(driver)
            driver = start()
        else:
            chance.choice(victims).kill()
        victims.clear()
    status, output = ended(driver)
    assert status == 0, output
    sweep_here(MotifTask("smoke", "101101", 12), calm, num_samples=TRIALS, eval_seeds=2)
    gamrl("tables", calm)
    assert (rough / "tables/ratios.csv").read_bytes() == (calm / "tables/ratios.csv").read_bytes()
    assert results(rough) == results(calm) and not (rough / "checkpoints").exists()
