# `make images` builds the targets api, worker and worker-cpu.

FROM docker.io/mambaorg/micromamba:2.9.0 AS micromamba

FROM docker.io/library/python:3.11.17-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 \
    PIP_CONSTRAINT=/opt/constraints.txt \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    HOME=/tmp \
    HISTOPICK_HOME=/data
COPY deploy/*.txt /opt/
# A new named volume takes the owner of its mount point.
RUN useradd --uid 10001 --user-group histopick && install -d -o 10001 -g 10001 /data
ENTRYPOINT ["histopick"]

FROM base AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .

# The registry, selection and dashboard services, and `histopick admin`. No torch.
# In each image the libraries come first, so that a change to the source does not fetch them again.
FROM base AS api
RUN pip install --requirement /opt/api-requirements.txt
COPY --from=wheel /wheels /opt/histopick
# hadolint ignore=DL3013
RUN pip install --no-deps /opt/histopick/*.whl
USER 10001:10001
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0"]

# torch's wheels bring CUDA, and the container runtime brings the driver.
FROM base AS worker
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TORCH_DISABLE_NATIVE_JIT=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Triton cannot work without a C compiler.
RUN pip install --requirement /opt/worker-requirements.txt && pip uninstall --yes triton
COPY --from=wheel /wheels /opt/histopick
# hadolint ignore=DL3013
RUN pip install --no-deps /opt/histopick/*.whl
USER 10001:10001
CMD ["worker"]

# pip's torch cannot be imported without CUDA's libraries, so this takes conda-forge's.
FROM base AS worker-cpu
ENV PATH=/opt/cpu/bin:$PATH
RUN --mount=from=micromamba,source=/bin/micromamba,target=/opt/micromamba \
    /opt/micromamba create --quiet --yes --root-prefix /opt/mamba --prefix /opt/cpu \
        --channel conda-forge python=3.11 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*' \
    && rm -rf /opt/mamba /opt/cpu/include /tmp/.cache /tmp/.conda /tmp/.mamba \
    && sed -i '/^torch/d' /opt/constraints.txt \
    && pip install --requirement /opt/worker-requirements.txt
COPY --from=wheel /wheels /opt/histopick
# hadolint ignore=DL3013
RUN pip install --no-deps /opt/histopick/*.whl
USER 10001:10001
CMD ["worker", "--pool", "cpu"]
