"""A script: reads an expression, and prints its automaton over characters as JSON.

It runs in a process of its own, since a short expression can take interegular for ever.
"""

import json
import sys

import interegular
from interegular.fsm import anything_else

if __name__ == "__main__":
    machine = interegular.parse_pattern(json.load(sys.stdin)).to_fsm().reduce()
    numbers = {
        state: n for n, state in enumerate(dict.fromkeys([machine.initial, *machine.states]))
    }
    keys = {key: n for n, key in enumerate(machine.alphabet.by_transition)}
    rows = [machine.map.get(state, {}) for state in numbers] + [{}]
    description = {
        # "" stands for any other character. The alphabet may have no place for one.
        "keys": {"": len(keys)}
        | {"" if x is anything_else else x: keys[k] for x, k in machine.alphabet.items()},
        # The last state is the one from which nothing matches.
        "moves": [
            [numbers.get(row.get(key), len(numbers)) for key in [*keys, None]] for row in rows
        ],
        "accepts": [state in machine.finals for state in numbers] + [False],
    }
    json.dump(description, sys.stdout)
