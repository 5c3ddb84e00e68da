# From the checkout's root:  docker build -f infra/container/Dockerfile -t dit-suite .
# PyTorch's wheels bring CUDA and NCCL, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim

# torch.compile needs the compilers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/dit-suite
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY dit dit
COPY infra infra
COPY pipeline pipeline
COPY sweeps sweeps
RUN pip install --no-cache-dir --constraint constraints.txt .

ENV RAY_JOB_STOP_WAIT_TIME_S=600 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["dit", "--help"]
