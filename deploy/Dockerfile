# From the repository's root: docker build -f deploy/Dockerfile -t ropeway .
ARG BASE=python:3.13-slim-trixie

FROM ${BASE} AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
# It compiles every instruction set, so the image does not depend on the builder's CPU.
RUN python -m venv /opt/ropeway && /opt/ropeway/bin/pip install --no-cache-dir /source

FROM ${BASE}
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/ropeway ropeway
COPY --from=build /opt/ropeway /opt/ropeway
ENV PATH=/opt/ropeway/bin:$PATH
ENV HOME=/var/lib/ropeway
# Beyond loopback it starts only with a key, or with --no-api-key.
ENV ROPEWAY_HOST=0.0.0.0
ENV ROPEWAY_PORT=8000
USER 10001:10001
WORKDIR /var/lib/ropeway
# Downloads and their packed copies are in .cache there.
VOLUME /var/lib/ropeway
EXPOSE 8000 8001
# The start period leaves time for a download. It ends with the first check that passes.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['ROPEWAY_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["ropeway"]
CMD ["serve"]
