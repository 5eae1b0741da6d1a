#!/usr/bin/env bash
# One sweep on the nodes of one Slurm job. Activate the environment, and then for example:
#     sbatch --nodes=2 --gpus-per-node=1 clusters/slurm.sbatch motif --out results/motif
#SBATCH --job-name=gamrl
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A token and a folder of the job's own keep other jobs and other users out of its Ray.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_TMPDIR="/tmp/gamrl-$SLURM_JOB_ID-$RANDOM"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ RAY_enable_metrics_collection=0
export GAMRL_USER_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
free_port() { python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])'; }
address="$(python -c 'import ray; print(ray.util.get_node_ip_address())'):$(free_port)"

# Never `ray stop`, which would end every Ray on the node. Slurm ends this one with its step.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -ec '
  mkdir -m 700 "$RAY_TMPDIR"
  trap "rm -rf $RAY_TMPDIR" EXIT
  # Ray probes cloud metadata addresses unless its home folder has this file.
  export HOME=$RAY_TMPDIR
  echo {} > ~/ray_bootstrap_config.yaml
  role=(--address="$0")
  if [ "$SLURM_NODEID" = 0 ]; then
    role=(--head --port="${0##*:}" --include-dashboard=false --no-monitor --ray-client-server-port="$1")
  fi
  ray start --block "${role[@]}" --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --object-store-memory=1000000000 --min-worker-port=0 --max-worker-port=0 \
    --dashboard-agent-listen-port=0 > ~/ray.log 2>&1 || tail ~/ray.log >&2
' "$address" "$(free_port)" &
ray=$!

until [ -e "$RAY_TMPDIR/ray/ray_current_cluster" ]; do kill -0 "$ray"; sleep 1; done
gamrl sweep "$@" --address "$address" --nodes "$SLURM_JOB_NUM_NODES" &
driver=$!

# Shortly before the time limit: stop the sweep, whose work is kept, and queue the job again.
trap 'kill -TERM "$driver"; wait "$driver" || true; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"
