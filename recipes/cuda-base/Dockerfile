# Python and the CUDA runtime. There is no driver inside: --nv brings the node's.
#   sifman build cuda-base --build-arg CUDA=12.4
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

ARG CUDA=12.5
# From CUDA 13 on, the package's name has no suffix.
RUN case "$CUDA" in 11.*|12.*) suffix="-cu${CUDA%%.*}" ;; *) suffix= ;; esac && \
    python -m pip install --no-cache-dir "nvidia-cuda-runtime$suffix==$CUDA.*"

COPY --chmod=755 device-query /usr/local/bin/
ENV CUDA_VERSION=${CUDA}
LABEL org.opencontainers.image.description="Python with the CUDA ${CUDA} runtime"
