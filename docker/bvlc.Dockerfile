FROM mambaorg/micromamba:2.9.0 AS micromamba

FROM python:3.14-slim
WORKDIR /opt/faceverify
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY constraints.txt scripts/create-conda-environment scripts/install-bvlc-caffe ./
# PyPI's torch for Linux is the CUDA build, several gigabytes larger.
RUN ./install-bvlc-caffe /opt/bvlc && micromamba clean --all --force-pkgs-dirs --yes \
    && pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu --requirement constraints.txt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .
# Caches need a home directory that is writable by any --user.
ENV HOME=/tmp BVLC_CAFFE=/opt/bvlc
ENTRYPOINT ["/opt/faceverify/docker/reproduce", "bvlc", "/data", "/out"]
