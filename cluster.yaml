# Run `ray up cluster.yaml` in this folder. docs/how-to/cluster.md has the costs and other providers.
# Every list of commands is spelled out: for a missing one Ray uses its own, which opens the dashboard to all.
cluster_name: freqdiff
max_workers: 4
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws  # Ray's security group admits SSH from outside, and nothing else
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false  # terminate: a stopped node's disk goes on billing
  key_pair: {key_name: freqdiff}  # ~/.ssh/freqdiff.pem also tells freqdiff that a cluster may be up

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it trains nothing; its 32 GB hold about 0.6 GB of controllers for each running trial
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default image is Ubuntu 18.04, too old for PyTorch. This name holds in every region.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, DeleteOnTermination: true}  # the record, and WikiArt's 34 GB
  gpu:
    min_workers: 0
    resources: {}  # Ray fills them in from the instance type
    node_config:
      InstanceType: g5.2xlarge  # one A10G, which has bf16, and 32 GB for four trials
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}
      # InstanceMarketOptions: {MarketType: spot}

# Named one by one, because Ray reads every byte under a mount, even those that it is told to exclude.
file_mounts:
  ~/freqdiff/freqdiff: freqdiff
  ~/freqdiff/jobs: jobs
  ~/freqdiff/search_spaces: search_spaces
  ~/freqdiff/pyproject.toml: pyproject.toml
  ~/freqdiff/README.md: README.md
rsync_exclude: [__pycache__]
cluster_synced_files: [~/freqdiff/versions.txt]  # the head picks the versions, and each worker installs those

initialization_commands: []
setup_commands:
  # One release of uv means one release of Python, with the headers that torch.compile needs.
  - curl -LsSf https://astral.sh/uv/0.14.0/install.sh | sh
  - ~/.local/bin/uv venv --allow-existing --managed-python --python 3.14 ~/venv
  # For every shell. The image's LD_LIBRARY_PATH would put its CUDA libraries before PyTorch's own.
  - >-
    grep -qs RAY_AUTH_MODE ~/.bashrc ||
    echo 'source ~/venv/bin/activate; export RAY_AUTH_MODE=token; unset LD_LIBRARY_PATH' >> ~/.bashrc
head_setup_commands:
  - ~/.local/bin/uv pip compile --quiet ~/freqdiff/pyproject.toml --output-file ~/freqdiff/versions.txt
  - &install ~/.local/bin/uv pip install --requirement ~/freqdiff/versions.txt --editable ~/freqdiff
  - &pin_image python -m freqdiff.remote.aws pin-image
worker_setup_commands:
  - *install
  - python -m freqdiff.remote.aws borrow-role

head_start_ray_commands:
  - ray stop
  - *pin_image  # again, for `ray up --restart-only`, which skips the setup
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
