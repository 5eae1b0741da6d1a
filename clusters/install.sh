#!/usr/bin/env bash
# Installs the project on a node, at pinned versions. The argument names its extras, as in `.[aws,lm]`.
set -euo pipefail
cd ~/gamrl-ray
test -x .venv/bin/python || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt torch==2.13.0
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable "$1"

# Ray's launcher finds `ray` through ~/.bashrc.
line='source ~/gamrl-ray/.venv/bin/activate; export RAY_AUTH_MODE=token'
grep -qsxF "$line" ~/.bashrc || echo "$line" >> ~/.bashrc
