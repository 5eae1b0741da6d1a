"""Storing weighted samples with what the model computed for them, so that no trial runs it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.traces import keys_of
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle

# The group of a preparation that holds them. No stored run has it.
TRACES = "traces"
# Of a bank's traces, which are in float16.
MOST_FLOATS = 250_000_000


def shifted(pool: Pool, by: Tensor) -> Pool:
    return replace(pool, log_energy=pool.log_energy + by, log_proposal=pool.log_proposal + by)


def fits(samples: int, model: LmPrior) -> bool:
    return samples * model.max_length * sum(model.traces.sizes) <= MOST_FLOATS


def store_pool(
    bundle: Bundle, name: str, pool: Pool, prior: LmPrior, traced: LmPrior | None
) -> None:
    """Relative to r, whose last digits depend on the device. `traced` is what a twist stands on."""
    log_prior = prior.log_prob(pool.batch)
    shifted(pool, -log_prior).store(bundle, name)
    arrays = {"log_prior": log_prior}
    if traced is not None and len(pool):
        rows = [
            x.half()
            for part in pool.batch.chunks(256)
            for x in traced.packed_traces(part.trimmed())
        ]
        arrays |= {
            "packed": pad_sequence(rows, batch_first=True),
            "log_probs": traced.log_prob(pool.batch),
        }
    bundle.arrays |= {f"{TRACES}/{name} {key}": each.cpu().numpy() for key, each in arrays.items()}


def recall(bundle: Bundle, name: str, batch: Batch, prior: LmPrior, traced: LmPrior) -> None:
    """Gives the two models what `store_pool` has kept of this batch."""
    log_prior, log_probs, packed = (
        bundle.arrays.get(f"{TRACES}/{name} {key}") for key in ("log_prior", "log_probs", "packed")
    )
    keys = keys_of(batch)
    for model, scores in ((prior, log_prior), (traced, log_probs)):
        for key, score in () if scores is None else zip(keys, scores.tolist(), strict=True):
            model.traces.first_score(key, score)
    if packed is not None:
        rows = zip(
            keys, torch.tensor(packed, device=batch.device), batch.lengths.tolist(), strict=True
        )
        traced.traces.banked |= {key: row[: length + 1] for key, row, length in rows}
