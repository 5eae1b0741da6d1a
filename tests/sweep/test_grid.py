"""Any option as an axis."""

import csv
import json
from collections import Counter
from dataclasses import dataclass

import optuna
import pytest

from gamrl_ray import DataTask, MotifTask, OffPolicy, UserError, load_run, option, train
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.planning import make_plan
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.tracking import content
from gamrl_ray.tracking.privacy import shareable, shareable_plan
from tests.support.toy import ToyTask, sweep_here

pytestmark = pytest.mark.xdist_group("grid")
OPTIONS = {"preset": "smoke", "length": 6, "energy": "exact", "max_updates": 5}
TASK = MotifTask(motif="11", **OPTIONS)
GRID = {"policy": ["copy", "twisted"], "motif": ["101", "0110"]}


@dataclass(frozen=True)
class Scaled(OffPolicy):
    scale: float = option(1.0, "of the loss")


def cells(task=TASK, say=print, **settings):
    return list(map(str, make_plan(Experiment(task), SweepSettings(**settings), None, say)[1]))


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    out, sizes = tmp_path_factory.mktemp("ablation"), {"sizes": [20], "algorithms": ["dpg_off"]}
    sweep_here(TASK, out, grid=GRID, num_samples=4, eval_seeds=2, **sizes)
    return out


def test_a_cell_is_the_run_with_those_options_and_shares_what_it_can(ablation, gamrl, tmp_path):
    # Two motifs, each with one tuning seed and two evaluation seeds, whatever the policy.
    assert len(list(ablation.glob("cache/*"))) == 2 * 3
    for policy in GRID["policy"]:
        winner = load_run(ablation, cell={"policy": policy, "motif": "0110"})
        alone = train(
            MotifTask(motif="0110", policy=policy, **OPTIONS), size=20, algorithm="dpg_off"
        )
        assert winner.metrics["kl"] == alone.metrics["kl"]
        assert all("0110" in text for text in winner.sample(20))
    flags = "--cell", "motif=0110", "policy=twisted", "--out", tmp_path
    assert json.loads(gamrl("train", "--from", ablation, *flags)[1])["kl"] == alone.metrics["kl"]
    assert load_run(ablation).record.setting.axes == {"motif": "101", "policy": "copy"}


def test_tables_follow_the_axes_and_pair_by_seed(ablation, gamrl):
    status, output, _ = gamrl("tables", ablation, "--rows", "motif", "--columns", "policy")
    assert status == 0 and "policy = twisted" in output
    runs = [x for x in rows(ablation / "tables/runs.csv") if x["phase"] == "eval"]
    kl = {(x["policy"], x["motif"], int(x["seed"])): float(x["kl"]) for x in runs}
    assert len(kl) == 8 and len(rows(ablation / "tables/league.csv")) == 4
    for row in rows(ablation / "tables/pivot_2.csv"):
        mean = sum(kl["copy", row["motif"], seed] for seed in (0, 1)) / 2
        assert float(row["policy=copy"]) == pytest.approx(mean)
    for row in rows(ablation / "tables/along_policy.csv"):
        first, second = (
            kl["twisted", row["motif"], n] - kl["copy", row["motif"], n] for n in (0, 1)
        )
        upper = (first + second) / 2 + 12.7062047 * abs(first - second) / 2
        assert float(row["kl_less_first_hi"]) == pytest.approx(upper)
    names = optuna.get_all_study_names(f"sqlite:///{ablation}/optuna.db")
    assert "20/dpg_off/motif=0110/policy=twisted" in names and len(names) == 4
    ranking = SweepFolder(ablation).ranking(print)
    described = content.description(ranking.plan, "id", ranking.runs()[0].setting)
    assert described["group"].endswith("motif=101/policy=copy")
    assert described["config"]["policy"] == "copy"
    assert "twisted" in gamrl("status", ablation)[1]


def test_a_value_that_is_added_runs_alone_and_the_config_repeats_the_sweep(
    tmp_path, gamrl, without_ray
):
    sweep_here(ToyTask(), tmp_path, sizes=[1], grid=[r"label=a,b\,c"], num_samples=4, eval_seeds=1)
    assert gamrl("sweep", "--config", tmp_path / "config.yaml", "--out", tmp_path / "again")[0] == 0
    first, second = (SweepFolder(x).ranking(print).runs() for x in (tmp_path, tmp_path / "again"))
    assert [x.run_id for x in first] == [x.run_id for x in second]
    ran = sweep_here(ToyTask(), tmp_path, grid={"label": ["d"]})
    assert Counter(each.axes["label"] for each in ran) == {"d": 3}
    assert SweepFolder(tmp_path).read_plan().grid == {"label": ["a", "b,c", "d"]}
    with pytest.raises(UserError, match="has no axis lr"):
        sweep_here(ToyTask(), tmp_path, grid={"lr": [0.01]})


def test_an_axis_without_effect_gives_one_cell():
    grid = {"scale": [1, 2], "swap_test": ["kl", "never"], "swap_interval": [1, 2]}
    found = cells(algorithms=["distill", Scaled], grid=grid, sizes=[9])
    assert found.count("9/distill") == 1 and len(found) == 1 + 2 * 3


def test_a_combination_that_cannot_run_is_left_out_and_named():
    said, algorithms = [], ["dpg_off", "contrastive_twist"]
    found = cells(
        say=said.append, algorithms=algorithms, grid=["policy=copy,twisted", "train_size=9"]
    )
    assert len(found) == 3 and "no cell 9/contrastive_twist/policy=copy" in said[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid polcy=copy", "did you mean policy?"),
        ("--grid policy=copy,twistd", "did you mean twisted?"),
        ("--grid motif=101,12", "'12' is not binary"),
        ("--grid policy", "is not NAME=A,B,C"),
        ("--grid lr=0.1,0.2 --fix lr=0.1", "contradicts --grid lr"),
        ("--grid preset=compact,scarce", "give each a sweep of its own"),
    ],
)
def test_a_wrong_axis_is_refused_before_anything_starts(gamrl, tmp_path, flags, message):
    status, _, said = gamrl("sweep", "motif", *flags.split(), "--out", tmp_path / "x")
    assert status == 2 and message in said and not (tmp_path / "x").exists()


def test_a_file_on_an_axis_may_not_change(tmp_path):
    for name, count in {"a": 50, "b": 80}.items():
        (tmp_path / name).write_text("\n".join(map(str, range(count))))
    task, grid = DataTask(tmp_path / "a", feature="length"), {"file": [tmp_path / x for x in "ab"]}
    sweep_here(task, tmp_path / "out", grid=grid, stop_after=0)
    assert SweepFolder(tmp_path / "out").read_plan().sizes == [40]
    (tmp_path / "b").write_text("\n".join(map(str, range(90))))
    with pytest.raises(UserError, match="the hash of the data has changed"):
        sweep_here(task, tmp_path / "out")


def test_a_stored_axis_needs_trust(tmp_path):
    sweep_here(TASK, tmp_path, grid={"network": ["lstm"]}, stop_after=0)
    path = SweepFolder(tmp_path).plan_path
    path.write_text(json.dumps(json.loads(path.read_text()) | {"grid": {"network": ["evil:Net"]}}))
    with pytest.raises(UserError, match="give --trust evil"):
        sweep_here(TASK, tmp_path)


def test_paths_on_an_axis_stay_apart_and_private_on_wandb(tmp_path):
    paths = [str(tmp_path / folder / "data.txt") for folder in "ab"]
    settings = {"grid": {"label": paths, "lr": [0.01, 0.02]}, "sizes": [1], "eval_seeds": 1}
    sweep_here(ToyTask(), tmp_path / "sweep", **settings)
    own = SweepFolder(tmp_path / "sweep").ranking(print)
    shared = Ranking(shareable_plan(own.plan), map(shareable, own.runs()))
    assert [x.run_id for x in shared.runs()] == [x.run_id for x in own.runs()]
    assert len(shared.runs()) == 8
    sent = [shared.plan.to_json(), *(run.to_json() for run in shared.runs())]
    assert str(tmp_path) not in json.dumps(sent)
