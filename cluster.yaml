# AWS: a CPU head, and spot GPU workers that come and go with demand. See docs/clusters.md.
# Create the stack in clusters/aws-stack.yaml first, then fill in the three lines marked EDIT.
cluster_name: gamrl-ray
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2 # EDIT: the stack's region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # The head's cores are for the driver, so trials go to workers.
    resources: { CPU: 0 }
    node_config:
      <<: &every_node
        # Left to itself, Ray would make a group with SSH open to the world.
        SecurityGroupIds: [sg-EDIT] # EDIT: the stack's SecurityGroupId
        ImageId: ami-EDIT # EDIT: Ubuntu 24.04 with NVIDIA's driver
        MetadataOptions: { HttpTokens: required }
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: { VolumeSize: 150, VolumeType: gp3, Encrypted: true }
      InstanceType: m6i.xlarge
      IamInstanceProfile: { Name: gamrl-ray-head }
  gpu_worker:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 4, GPU: 1 }
    node_config:
      <<: *every_node
      InstanceType: g6.xlarge
      InstanceMarketOptions: { MarketType: spot }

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
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv tmux
  - bash ~/gamrl-ray/clusters/install.sh '.[aws,lm]'
head_setup_commands: []

# `ray up` puts its token on every node.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
