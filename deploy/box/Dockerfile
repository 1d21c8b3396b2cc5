# An image for boxes, with everything that the shell, code and desktop tools use.
#   docker build -t towline-box deploy/box
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git less procps unzip \
        python3 python3-pip python3-venv python-is-python3 \
        tigervnc-standalone-server openbox xterm \
        fonts-dejavu-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
