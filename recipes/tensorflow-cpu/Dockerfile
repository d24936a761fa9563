# TensorFlow for nodes without GPUs.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

ARG TENSORFLOW=2.18.0
RUN python -m pip install --no-cache-dir "tensorflow-cpu==$TENSORFLOW"
LABEL org.opencontainers.image.description="TensorFlow ${TENSORFLOW} for CPUs"
