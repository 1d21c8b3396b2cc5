# An image for boxes, with everything that the shell, code and desktop tools use.
#   docker build -t towline-box deploy/box
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git less procps unzip \
        python3 python3-pip python3-venv python-is-python3 \
        tigervnc-standalone-server openbox xterm \
        fonts-dejavu-core fonts-noto-cjk fonts-noto-color-emoji fonts-symbola \
    && rm -rf /var/lib/apt/lists/*

# xterm, for one, fails as a root that has no capabilities. The home directory comes with the box.
RUN useradd --uid 1000 --shell /bin/bash --no-create-home agent
USER agent
