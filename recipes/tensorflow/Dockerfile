# TensorFlow for GPUs, on cuda-base, whose device-query it keeps. Each version brings the libraries of one
# CUDA release (2.18: 12.5), so change both arguments together.
FROM cuda-base

ARG TENSORFLOW=2.18.0
RUN python -m pip install --no-cache-dir "tensorflow[and-cuda]==$TENSORFLOW"

COPY --chmod=755 tensorflow-test activate-tensorflow /usr/local/bin/
LABEL org.opencontainers.image.description="TensorFlow ${TENSORFLOW} with CUDA ${CUDA_VERSION}"
