# docker build --target api -t histopick-api .
# docker build --target worker -t histopick-worker .

FROM python:3.11.17-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 \
    PIP_CONSTRAINT=/opt/constraints.txt \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    HOME=/tmp \
    HISTOPICK_HOME=/data
COPY deploy/constraints.txt deploy/api-requirements.txt /opt/
# A new named volume takes the owner of its mount point.
RUN useradd --uid 10001 --user-group histopick && install -d -o 10001 -g 10001 /data

FROM base AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM base AS api-libraries
RUN pip install --requirement /opt/api-requirements.txt

# The registry, selection and dashboard services, and `histopick admin`. No torch.
FROM api-libraries AS api
# hadolint ignore=DL3013
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["histopick"]
CMD ["serve", "--host", "0.0.0.0"]

# The API's libraries include the `server` extra. torch's wheels bring CUDA,
# and the container runtime brings the driver.
FROM api-libraries AS worker
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TORCH_DISABLE_NATIVE_JIT=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# The gigabytes come first, so that a change to the source does not fetch them again.
# hadolint ignore=DL3013
RUN pip install timm torch
# hadolint ignore=DL3013
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install /wheels/*.whl
USER 10001:10001
ENTRYPOINT ["histopick"]
CMD ["worker"]
