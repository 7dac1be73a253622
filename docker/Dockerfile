# binfeed with TensorRT, ONNX Runtime for CUDA and PyTorch. docs/start.md is the manual.

# 13 or 12. torch, onnxruntime-gpu and TensorRT are chosen to match, and bring their own libraries.
ARG CUDA=13.0.2
# Podman does not guess a registry.
ARG BASE=docker.io/nvidia/cuda:${CUDA}-base-ubuntu24.04
# The same system with CUDA's compiler and headers. None of it reaches the image.
ARG DEVEL=docker.io/nvidia/cuda:${CUDA}-devel-ubuntu24.04
# 0 leaves out TensorRT, pycuda and onnxruntime-gpu.
ARG GPU=1


FROM ${DEVEL} AS devel
ARG GPU
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
COPY requirements.txt /tmp/
# binfeed needs only pycuda's driver API, and the base has no cuRAND to link to.
RUN mkdir /tmp/built && if [ "$GPU" = 1 ]; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            ca-certificates g++ python3-dev python3-venv \
        && python3 -m venv /opt/venv \
        && printf 'CUDA_ROOT = "/usr/local/cuda"\nCUDA_ENABLE_CURAND = False\n' > /etc/aksetup-defaults.py \
        && /opt/venv/bin/pip wheel --no-deps --constraint /tmp/requirements.txt --wheel-dir /tmp/built pycuda; \
    fi


FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates make python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && groupadd --gid 10001 binfeed \
    && useradd --uid 10001 --gid 10001 --create-home binfeed \
    && chmod 1777 /home/binfeed
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/binfeed

# The dependencies, which a change to the source leaves cached.
ARG GPU
# Where pip looks. The image's history keeps these, so put no password in them.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG TENSORRT_VERSION=11.4.0.106
ARG EXTRAS="timm transformers openmmlab opencv openvino litert ray loadgen parquet lint test"
COPY --from=devel /tmp/built /tmp/built
COPY pyproject.toml requirements.txt ./
COPY tools/cuda_packages.py tools/image_packages.py tools/
RUN python -m tools.image_packages --gpu "$GPU" --tensorrt "$TENSORRT_VERSION" --wheels /tmp/built $EXTRAS \
    && rm -r /tmp/built

# Whoever `--user` names must be able to read the source, and to write results and caches.
COPY . .
RUN pip install --no-cache-dir --no-index --no-deps --no-build-isolation --editable . \
    && python -m compileall -q common scripts \
    && mkdir -p out /home/binfeed/.cache \
    && chmod -R a+rX . \
    && chmod 1777 . out /home/binfeed/.cache

# A base asks for a driver of its own minor version, but the wheels run on any of their major one. Given that
# lower bound, the base's forward-compatible driver must go, since GeForce cards fail with it.
ARG REQUIRE_CUDA
RUN [ -z "$REQUIRE_CUDA" ] || rm -rf /usr/local/cuda/compat
ENV NVIDIA_REQUIRE_CUDA=${REQUIRE_CUDA:-$NVIDIA_REQUIRE_CUDA}

# A user given by number has no name or home of its own, and PyTorch asks for both.
ENV HOME=/home/binfeed USER=binfeed LANG=C.UTF-8 PREINSTALLED=1
# These tests need a C compiler and more downloads, and say nothing about the image.
ENV PYTEST_ADDOPTS=--ignore=tests/contract
USER 10001:10001
ENTRYPOINT []
CMD ["make", "help"]
