"""The lm task's tables."""

from dataclasses import replace

from gamrl_ray.evaluation.rewards import BEST_OF
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.tasks.matching.layout import KL, TARGET_CE, layout

PENALISED_REWARD = Quantity("penalised reward", "penalised_reward")


def lm_layout(specs: list[str], has_reward: bool, has_unseen: bool) -> Layout:
    shown = [KL, *(Quantity(spec, f"moment_policy:{spec}") for spec in specs)]
    shown += [Quantity("KL(π‖r)", "kl_from_prior"), Quantity("KL on unseen prompts", "kl_unseen")]
    shown += [Quantity("distinct bigrams", "distinct_2"), Quantity("self-BLEU", "self_bleu")]
    panels = [Panel("kl", "KL from p", "kl", {"r": "kl_prior"})]
    panels += [Panel.of_moments(number, spec) for number, spec in enumerate(specs)]
    plain = layout(
        TARGET_CE, "samples", [], panels, shown, ["KL is in nats a sequence, given its prompt."]
    )
    return _with_reward(plain, "_unseen" * has_unseen) if has_reward else plain


def _with_reward(plain: Layout, suffix: str) -> Layout:
    reward, moved = (
        Quantity("reward", f"reward{suffix}"),
        Quantity("KL(π‖r)", f"kl_from_prior{suffix}"),
    )
    others = {f"best of {n}": f"reward_best_of_{n}{suffix}" for n in BEST_OF}
    others = {"r": f"reward_prior{suffix}", **others, "rejection": f"reward_target{suffix}"}
    bounds = {f"best of {n}, at most": f"kl_best_of_{n}" for n in BEST_OF}
    bounds["rejection"] = f"kl_target_from_prior{suffix}"
    columns = [
        Quantity("KL(π‖p)", f"kl_reverse{suffix}"),
        reward,
        moved,
        Quantity("KL(p‖π)", f"kl{suffix}"),
        Quantity("log Z", f"log_z{suffix}"),
        Quantity("tokens a corrected sample", "corrected_tokens"),
        Quantity("reward calls a corrected sample", "corrected_calls"),
        Quantity("seconds a corrected sample", "corrected_seconds"),
        Quantity("draws for rejection", "rejection_draws"),
    ]
    rest = [each for each in plain.league if not each.metric.startswith(("kl", "automaton"))]
    where = "prompts that training never saw" if suffix else "the training prompt"
    return replace(
        plain,
        objective=PENALISED_REWARD,
        minimise=False,
        panels=[
            Panel("reward", "Mean reward", reward.metric, others),
            Panel("kl_from_prior", "KL from the prior", moved.metric, bounds),
            *plain.panels[1:],
        ],
        league=[*columns, *rest],
        baseline="dpg",
        curves=plain.curves[-1:],
        efficiency=None,
        events=None,
        trade_off=(moved, reward),
        notes=[
            *plain.notes,
            f"Rewards and KL are means over {where}. Rejection is from the prior, and gives p.",
        ],
        searchable=[PENALISED_REWARD.metric, "reward", "kl_reverse", *(plain.searchable or ())],
    )
