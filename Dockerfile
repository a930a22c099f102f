# torch's wheels carry the CUDA libraries and the container runtime mounts the driver, so no CUDA base is needed.
FROM python:3.11.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1


# Gigabytes, which a change to the source does not build again.
FROM base AS libraries
WORKDIR /src
RUN python -m venv /opt/venv
COPY constraints.txt pyproject.toml ./
# The index of another build of torch, such as the CPU's. Left empty, pip's own index gives the CUDA build.
ARG TORCH_INDEX=""
RUN /opt/venv/bin/pip install --constraint constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['ray'], 'accelerate', sep='\n')" > requirements.txt \
    && /opt/venv/bin/pip install --constraint constraints.txt --requirement requirements.txt
# FlashAttention 4 compiles its kernels at run time, so it installs without a GPU. A CPU build of torch has no use for it.
RUN cuda=$(/opt/venv/bin/python -c "import torch; print(torch.version.cuda)") \
    && case "$cuda" in \
        12.*) /opt/venv/bin/pip install --constraint constraints.txt flash-attn-4 ;; \
        13.*) /opt/venv/bin/pip install --constraint constraints.txt 'flash-attn-4[cu13]' ;; \
    esac


FROM base AS wheel
WORKDIR /src
COPY constraints.txt ./
RUN pip install --constraint constraints.txt hatchling
COPY . ./
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /dist .


FROM base
# Triton compiles its launchers at run time, against the Python headers that the base has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 10001 splitreel \
    && useradd --uid 10001 --gid 10001 --create-home splitreel \
    && install --directory --owner splitreel --group splitreel /data /cache/models /cache/kernels
COPY --from=libraries /opt/venv /opt/venv
RUN --mount=from=wheel,source=/dist,target=/dist /opt/venv/bin/pip install --no-deps --no-index /dist/*.whl

# Some Kubernetes nodes mount the driver under /usr/local/nvidia, and leave it to the image to look there.
ENV PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XDG_CACHE_HOME=/cache/models \
    TRITON_CACHE_DIR=/cache/kernels \
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1 \
    FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=/cache/kernels/flash-attention \
    SPLITREEL_DATA_DIR=/data \
    SPLITREEL_HOST=0.0.0.0 \
    SPLITREEL_PORT=8000
USER 10001:10001
WORKDIR /home/splitreel
VOLUME ["/data", "/cache/models", "/cache/kernels"]
EXPOSE 8000

# Not /ready: a server that is loading its model is healthy, and takes jobs.
HEALTHCHECK --interval=15s --timeout=5s --start-period=2m CMD ["python", "-c", "import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['SPLITREEL_PORT'])); \
server.request('GET', '/health'); raise SystemExit(server.getresponse().status != 200)"]

# tini hands signals to the server alone, and reaps the ranks and ffmpeg that a killed worker leaves.
ENTRYPOINT ["tini", "--", "splitreel"]
CMD ["serve"]
