# docker build -t lorabay .
# docker build -t lorabay:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS python

FROM rust:1.95-bookworm AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
RUN python3 -m venv /opt/build && /opt/build/bin/pip install 'maturin>=1.9,<2'
WORKDIR /source
COPY . .
RUN /opt/build/bin/maturin build --release --locked --interpreter python3 --out /wheels

FROM python AS packages
ARG DEVICE
RUN pip install uv && uv venv /opt/lorabay
ENV VIRTUAL_ENV=/opt/lorabay UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
COPY pyproject.toml .
# PyPI's PyTorch brings Triton and the CUDA libraries, which a CPU has no use for.
RUN if [ "$DEVICE" = cpu ]; then export UV_TORCH_BACKEND=cpu; fi \
    && uv pip install --requirements pyproject.toml
COPY --from=wheel /wheels /wheels
RUN uv pip install --no-deps /wheels/*.whl

FROM python AS runtime-cpu

FROM python AS runtime-cuda
# Triton compiles its launchers at run time. The base image has Python's headers.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The container runtime mounts the driver. GKE puts it under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime-${DEVICE}
RUN useradd --uid 10001 --user-group --home-dir /data lorabay \
    && install --directory --owner lorabay --group lorabay /data /registry
COPY --from=packages /opt/lorabay /opt/lorabay
# Models from the Hub and compiled kernels are cached under HOME, and uploads are stored under
# XDG_DATA_HOME.
ENV PATH=/opt/lorabay/bin:$PATH HOME=/data XDG_DATA_HOME=/data ADAPTER_DIR=/adapters
VOLUME /data
WORKDIR /adapters
USER 10001:10001
EXPOSE 3000
ENTRYPOINT ["lorabay", "serve", "--hostname", "0.0.0.0"]
