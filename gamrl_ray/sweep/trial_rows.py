"""Adding a finished trial to Optuna's SQL storage, in one statement a table.

`Study.add_trial` makes three queries for each point of a curve, and so doubles the driver's work.
The tests read these rows back through Optuna and its dashboard.
"""

import json
from datetime import UTC

import sqlalchemy
from optuna.distributions import distribution_to_json
from optuna.trial import FrozenTrial


def add_trial(engine: sqlalchemy.Engine, study: str, number: int, trial: FrozenTrial) -> None:
    """Its values must be finite."""
    # Optuna's trials have local times, and its tables UTC.
    times = (
        x and f"{x.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"
        for x in (trial.datetime_start, trial.datetime_complete)
    )
    rows: dict[str, list[tuple[object, ...]]] = {
        "trial_values (trial_id, objective, value, value_type)": [
            (place, value, "FINITE") for place, value in enumerate(trial.values or ())
        ],
        "trial_params (trial_id, param_name, param_value, distribution_json)": [
            (name, each.to_internal_repr(trial.params[name]), distribution_to_json(each))
            for name, each in trial.distributions.items()
        ],
        "trial_user_attributes (trial_id, key, value_json)": [
            (key, json.dumps(value)) for key, value in trial.user_attrs.items()
        ],
        "trial_intermediate_values (trial_id, step, intermediate_value, intermediate_value_type)": [
            (step, value, "FINITE") for step, value in trial.intermediate_values.items()
        ],
    }
    with engine.begin() as connection:
        trial_id = connection.exec_driver_sql(
            "INSERT INTO trials (number, study_id, state, datetime_start, datetime_complete) "
            "VALUES (?, (SELECT study_id FROM studies WHERE study_name = ?), ?, ?, ?)",
            (number, study, trial.state.name, *times),
        ).lastrowid
        for table, values in rows.items():
            if values:
                statement = f"INSERT INTO {table} VALUES (?{', ?' * len(values[0])})"
                connection.exec_driver_sql(statement, [(trial_id, *each) for each in values])
