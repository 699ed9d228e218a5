#   docker build -t salnet .                       for NVIDIA GPUs
#   docker build -t salnet-cpu --target cpu .      without CUDA

FROM mambaorg/micromamba:2 AS cpu
USER root
COPY pyproject.toml /src/
COPY conf /src/conf
COPY cpu /src/cpu
COPY salnet /src/salnet
RUN PIP_NO_CACHE_DIR=1 micromamba env create --yes --prefix /opt/salnet --file /src/cpu/environment.yml \
    && /opt/salnet/bin/pip install --no-cache-dir "/src/cpu[onnx,parquet,serve]" \
    && micromamba clean --yes --force-pkgs-dirs \
    && useradd --create-home --uid 1000 salnet \
    && install -d -o salnet -m 1777 /data /cache /runs

ENV PATH=/opt/salnet/bin:$PATH \
    SALNET_DATA=/data \
    SALNET_CACHE=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib
USER 1000
WORKDIR /runs
VOLUME ["/data", "/cache", "/runs"]
EXPOSE 8000
ENTRYPOINT ["salnet"]
CMD ["train"]

# The last target is the default.
# torch and faiss bring their own CUDA libraries, so the host needs only NVIDIA's driver and
# container toolkit. Several GPUs need more shared memory than Docker's 64 MB:
#   docker run --gpus all --shm-size=2g salnet train trainer.devices=2
FROM python:3.14-slim AS gpu

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SALNET_DATA=/data \
    SALNET_CACHE=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib

COPY pyproject.toml README.md /src/
COPY conf /src/conf
COPY salnet /src/salnet
RUN pip install --no-cache-dir "/src[onnx,parquet,serve]" \
    && useradd --create-home --uid 1000 salnet \
    && install -d -o salnet -m 1777 /data /cache /runs

USER 1000
WORKDIR /runs
VOLUME ["/data", "/cache", "/runs"]
EXPOSE 8000
ENTRYPOINT ["salnet"]
CMD ["train"]
