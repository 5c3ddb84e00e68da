# A Ray cluster on machines that you can reach by ssh: fill in the addresses, user and checkout, then
#   ray up infra/launch/ray/cluster.yaml
#   ray dashboard infra/launch/ray/cluster.yaml    # forwards the job server to this machine
#   ray job submit --address http://127.0.0.1:8265 --working-dir . sweeps/scaling.yaml
# Every machine needs the checkout with `make install` done, and the head's ~/.ray/auth_token.
cluster_name: dit-suite

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: USER

# A request is checked against the nodes that have joined, so keep them all up.
min_workers: 1
max_workers: 1

head_start_ray_commands:
  - >-
    source ~/dit-suite/.venv/bin/activate && ulimit -n 65536 &&
    RAY_JOB_STOP_WAIT_TIME_S=600 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - source ~/dit-suite/.venv/bin/activate && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
