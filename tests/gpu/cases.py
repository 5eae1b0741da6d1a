"""Every task and algorithm on a GPU, checked against the CPU. Needs neither Ray nor pytest."""

import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial

import torch

import gamrl_ray
from gamrl_ray.inference.enumeration import every_sequence, exact_pool
from gamrl_ray.models.devices import run_conditions
from gamrl_ray.results.records import Setting
from gamrl_ray.runs.executing import prepare, run_setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.runs.trained import Run
from tests.support.tiny_lm import END_TOKEN, tiny_model

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHORT = {"motif": "10110", "length": 8}
TABLE = torch.tensor([0.0, 0.7, 0.0])


def ends_in_b(text):
    return text.endswith("b")


def _data(folder):
    source, path = random.Random(0), folder / "words.txt"
    texts = ("".join(source.choices("abcd", k=source.randint(3, 6))) for _ in range(600))
    path.write_text("\n".join(texts))
    features = ["fraction:ab", "regex:a.c", "count:d", "length", "starts:a"]
    return gamrl_ray.DataTask(
        path, feature=features, moment="ends:a=0.5", hidden=16, max_updates=30
    )


def _data_with_code(folder):
    task = _data(folder)
    return gamrl_ray.DataTask(
        task.file, feature=f"{__name__}:ends_in_b", require="contains:c", hidden=16, max_updates=30
    )


def _table(folder):
    (path := folder / "rewards.csv").write_text("seq,y\naa,1\nab,2\nba,0\nbb,4\n")
    return gamrl_ray.TableTask(path, "seq", "y", max_updates=10, batch_size=32)


class _CpuCoins:
    def sample(self, n, generator):
        return gamrl_ray.Batch((torch.rand(n, 5, generator=generator) < 0.4).long())

    def log_prob(self, batch):
        return torch.tensor([0.6, 0.4]).log()[batch.tokens].sum(1)


def _energy(function, **options):
    bits = gamrl_ray.Vocabulary("01")
    return gamrl_ray.EnergyTask(bits, function, 5, 5, max_updates=8, round_updates=4, **options)


def _cpu_energy(folder):
    return _energy(lambda batch: TABLE[batch.tokens].sum(1), prior=_CpuCoins())


def _gpu_energy(folder):
    table = TABLE.to(CUDA)
    return _energy(lambda batch: batch.tokens.float() @ table[1].expand(5), log_bound=3.5)


def _rare_energy(folder):
    return gamrl_ray.MotifTask("smoke", "1001011100010110", length=17, energy="exact")


def _bleu(folder):
    from gamrl_ray.tasks.bleu.numbers import generated_pairs

    path = folder / "pairs.tsv"
    path.write_text("".join(f"{x}\t{y}\n" for x, y in generated_pairs(120)), encoding="utf-8")
    return gamrl_ray.BleuTask(path, hidden=32, subwords=200, pretrain_updates=60, max_updates=1)


def _lm(folder, **options):
    features = {"require": "word:ab", "moment": "contains:c=0.3"}
    return gamrl_ray.LmTask(tiny_model(folder / "model"), 4, prompt="a", **features, **options)


@dataclass(frozen=True)
class Case:
    task: Callable
    size: int
    # Metrics that must agree between devices, and how closely. Their random numbers differ, so
    # figures that depend on those are checked against enumeration instead.
    tolerances: dict = field(default_factory=dict)
    # By default, all that suit the task.
    algorithms: tuple = ()


def _motif(preset, folder, **options):
    return gamrl_ray.MotifTask(preset, **SHORT, **{"max_updates": 12, "round_updates": 4} | options)


MATCHING = {"log_z": 1e-4, "kl_prior": 1e-4, "ce_prior": 1e-4, "ce_ebm": 1e-4}
# One algorithm of each source of samples. The first case has every algorithm.
SOURCES = ("dpg_off", "dpg_on", "distill", "contrastive_twist")
CASES = {
    "motif": Case(partial(_motif, "smoke"), 100, {"ce_prior": 1e-3, "ce_ebm": 0.01}),
    "motif, exact": Case(partial(_motif, "smoke", energy="exact"), 100, MATCHING, SOURCES),
    "motif, transformer": Case(
        partial(_motif, "smoke", energy="exact", network="transformer"), 100, MATCHING, ("dpg_off",)
    ),
    "motif, rare": Case(_rare_energy, 100, {"entropy": 1e-9, "ce_prior": 1e-5}, ("dpg_off",)),
    "motif, scarce": Case(partial(_motif, "scarce"), 50, {"ce_ebm": 0.05}, ("dpg_off",)),
    "data": Case(_data, 100, {"moment_ebm:ends:a": 0.03, "ce_prior": 0.02}, SOURCES[::2]),
    "data, own feature": Case(_data_with_code, 100, {"ce_prior": 0.02}, ("dpg_off",)),
    "energy on the CPU": Case(_cpu_energy, 16, {"log_z": 1e-6, "kl_prior": 1e-6}, SOURCES[:1]),
    "energy on the GPU": Case(_gpu_energy, 16, {"log_z": 1e-6, "kl_prior": 1e-4}, SOURCES),
    "table": Case(_table, 16, {"log_z": 1e-9, "kl_prior": 1e-9}, ("dpg_baseline",)),
    "lm, twisted": Case(_lm, 512, {}, ("dpg_baseline", "contrastive_twist")),
    "lm, LoRA": Case(partial(_lm, policy="lora"), 256, {}, ("dpg_off",)),
    "lm, copy": Case(partial(_lm, policy="copy"), 256, {}, ("dpg_off",)),
    "bleu": Case(_bleu, 90, {"ce_mle": 0.4}),
    "mdp": Case(lambda folder: gamrl_ray.MdpTask("river-swim"), 50, {"gain": 1e-9}),
}


def _suitable(task, size):
    for name in task.algorithms():
        try:
            Experiment(task).configured(name, size, {})
        except gamrl_ray.UserError:
            continue
        yield name


def _runs(task, size, algorithms, device):
    settings = [
        Setting(size, name, 0, asdict(task.algorithms()[name]), task.variants()[0])
        for name in algorithms
    ]
    prepared = prepare(Experiment(task), settings[0], device)
    return [
        run_setting(Experiment(task), each, prepared, device, lambda point: None)
        for each in settings
    ]


def _check_figures(task, record, run):
    """The GPU's own KL and log Z, against the CPU's enumeration of the model that it stored."""
    stored, metrics = run.stored, record.metrics
    if task.name == "lm":
        space = every_sequence(len(stored.codec), stored.max_length)
        space = space[(space.packed != END_TOKEN).all(1)]
    else:
        space = stored.support
    if space is None or metrics.get("kl") is None:
        return
    whole = exact_pool(run.target(getattr(task, "log_energy", None)).energy, space)
    exact = {"log_z": whole.log_z, "kl": whole.kl(stored.model("policy").log_prob(space))}
    for name, value in exact.items():
        tolerance = 4 * metrics[f"{name}_error"] + (0.02 if task.name == "lm" else 1e-4)
        assert abs(metrics[name] - value) <= tolerance, (name, metrics[name], value)


def _check_model(task, record, bundle, lists=False):
    """What was trained on the GPU gives the same numbers on both devices."""
    on_gpu, on_cpu = Run(record, bundle, "cuda"), Run(record, bundle, "cpu")
    if task.name == "bleu":
        sources = [source for source, _ in task.splits.test]
        pairs = zip(on_gpu.translate(sources), on_cpu.translate(sources), strict=True)
        assert sum(first != second for first, second in pairs) <= 1
        assert len(on_gpu.translate(sources, seed=0)) == len(sources)
    elif task.name != "mdp":
        if lists:
            _check_figures(task, record, on_cpu)
        texts = on_gpu.sample(200, "policy")
        torch.testing.assert_close(on_gpu.score(texts), on_cpu.score(texts), rtol=0, atol=1e-3)
        if lists and "kl" in record.metrics and record.metrics["kl"] < 3:
            energy = getattr(task, "log_energy", None)
            assert len(on_gpu.quasi_rejection(5, 1.0, log_energy=energy).sequences) == 5


def check(case, folder, most_on_cpu=None):
    """Returns the seconds that each device took."""
    task, seconds, results = case.task(folder), {}, {}
    algorithms = case.algorithms or list(_suitable(task, case.size))
    with run_conditions():
        for device, names in {CPU: algorithms[:most_on_cpu], CUDA: algorithms}.items():
            started = time.perf_counter()
            results[device] = _runs(task, case.size, names, device)
            seconds[device.type] = time.perf_counter() - started
        for (expected, _), (found, _) in zip(results[CPU], results[CUDA], strict=False):
            for metric, tolerance in case.tolerances.items():
                values = expected.metrics[metric], found.metrics[metric]
                assert abs(values[0] - values[1]) <= tolerance, (metric, values)
        for found, bundle in results[CUDA]:
            assert found.status == "ok" and found.provenance["device"] != "cpu", found.setting
            _check_model(task, found, bundle, lists=found is results[CUDA][0][0])
    return seconds
