# Machines that you can already reach by SSH. Fill in the lines marked EDIT, then run:
#     RAY_UP_enable_autoscaler_v2=0 ray up clusters/own-machines.yaml
# Without that variable, `ray up` succeeds but the workers never join.
cluster_name: gamrl-ray

provider:
  type: local
  head_ip: 192.0.2.1 # EDIT
  worker_ips: [192.0.2.2] # EDIT

auth:
  ssh_user: you # EDIT
  ssh_private_key: ~/.ssh/gamrl-ray # EDIT: it is copied to the head, so make one for this alone

file_mounts:
  ~/gamrl-ray/gamrl_ray: gamrl_ray
  ~/gamrl-ray/sweeps: sweeps
  ~/gamrl-ray/analysis: analysis
  ~/gamrl-ray/clusters: clusters
  ~/gamrl-ray/pyproject.toml: pyproject.toml
  ~/gamrl-ray/constraints.txt: constraints.txt
  ~/gamrl-ray/README.md: README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/gamrl-ray/clusters/install.sh '.[lm]'
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
