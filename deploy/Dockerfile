# The gateway. From the repository's root:
#   docker build -f deploy/Dockerfile -t towline .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
COPY . /source
RUN python3 -m venv /opt/towline \
    && /opt/towline/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[kubernetes]'

FROM ${BASE}
# More Debian packages, such as chromium-headless-shell for the browser tools.
ARG PACKAGES=""
# tini reaps the processes that the browser and the document workers orphan.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 tini ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home towline
COPY --from=build /opt/towline /opt/towline
ENV PATH=/opt/towline/bin:${PATH}
USER 10001
WORKDIR /home/towline
EXPOSE 8765
ENTRYPOINT ["tini", "--", "towline"]
CMD ["serve", "--host=0.0.0.0"]
