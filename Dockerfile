ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/tailrace
# Before the sources, so that a rebuild does not download it again.
ARG TORCH_INDEX_URL=
RUN /opt/tailrace/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch>=2.11"
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY engine engine
COPY kernels kernels
COPY service service
COPY telemetry telemetry
# Holds symbolic links to the four folders above.
COPY tailrace tailrace
RUN /opt/tailrace/bin/pip install .

FROM ${BASE}
# On a GPU, Triton compiles its launcher at run time. The base image has Python's headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache tailrace \
    && install -d -o 10001 -g 10001 /cache
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    TAILRACE_HOST=0.0.0.0
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
VOLUME /cache
EXPOSE 8000
# No shell in between, so SIGTERM reaches the server.
ENTRYPOINT ["tailrace", "serve"]
