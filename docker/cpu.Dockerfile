FROM python:3.14-slim
WORKDIR /opt/faceverify
COPY constraints.txt .
# PyPI's torch for Linux is the CUDA build, several gigabytes larger.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu --requirement constraints.txt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .
# Caches need a home directory that is writable by any --user.
ENV HOME=/tmp
ENTRYPOINT ["/opt/faceverify/docker/reproduce", "engine", "/data", "/out"]
