FROM python:3.14-slim
# The compiled training step needs a compiler at run time, for Triton's launchers.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/faceverify
COPY constraints.txt .
# PyPI's torch for Linux includes CUDA and cuDNN; `docker run --gpus` mounts the driver.
RUN pip install --no-cache-dir --requirement constraints.txt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .
# Caches need a home directory that is writable by any --user.
ENV HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["/opt/faceverify/docker/reproduce", "engine", "/data", "/out"]
