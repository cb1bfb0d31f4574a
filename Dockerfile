# Any image with Python 3.11 or later, with venv, will do.
ARG BASE_IMAGE=python:3.13-slim

# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS build
# With "false", counts are estimated for backends that offer no tokenizer.
# hadolint ignore=DL3064
ARG FETCH_TIKTOKEN=true
# hadolint ignore=DL3064
ENV TIKTOKEN_CACHE_DIR=/opt/milepost/tiktoken
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY tokenizers tokenizers
COPY proxy proxy
# hadolint ignore=DL3013
RUN python3 -m venv /opt/milepost \
    && /opt/milepost/bin/pip install --no-cache-dir '.[events,otel]' \
    && mkdir -p "$TIKTOKEN_CACHE_DIR" /empty \
    && if [ "$FETCH_TIKTOKEN" = true ]; then \
        /opt/milepost/bin/python -c 'import tiktoken; tiktoken.get_encoding("o200k_base")'; \
    fi

# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
COPY --from=build /opt/milepost /opt/milepost
# A new volume takes its owner from the folder that it is mounted on.
COPY --from=build --chown=10001:10001 /empty /state
COPY --from=build --chown=10001:10001 /empty /checkpoints
# hadolint ignore=DL3064
ENV PATH=/opt/milepost/bin:$PATH \
    TIKTOKEN_CACHE_DIR=/opt/milepost/tiktoken \
    HF_HOME=/state/huggingface \
    MILEPOST_HOST=0.0.0.0 \
    MILEPOST_PORT=8800 \
    MILEPOST_STATE_DIR=/state
USER 10001:10001
EXPOSE 8800
# Liveness, not readiness: restarting Milepost would not bring a backend up.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['MILEPOST_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["milepost"]
CMD ["serve"]
