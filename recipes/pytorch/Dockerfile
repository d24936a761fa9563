# PyTorch for GPUs. Each version brings the libraries of one CUDA release, so change both arguments together.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

ARG PYTORCH=2.5.1
ARG CUDA=12.4
RUN python -m pip install --no-cache-dir "torch==$PYTORCH" numpy && \
    python -c "import torch; assert torch.version.cuda == '$CUDA', 'this PyTorch has CUDA %s' % torch.version.cuda"
ENV CUDA_VERSION=${CUDA}
LABEL org.opencontainers.image.description="PyTorch ${PYTORCH} with CUDA ${CUDA}"
