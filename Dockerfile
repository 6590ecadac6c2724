# tsvllm on vLLM's own image. docs/production.md says how to run it, and what is untested.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jdk-headless \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/tsvllm/
COPY scripts/build_hook.py /opt/tsvllm/scripts/
COPY handler /opt/tsvllm/handler
# tsvllm does not depend on vLLM, so the image's own build stays. This compiles the plugin too.
RUN python3 -m pip install --no-cache-dir /opt/tsvllm && tsvllm java

EXPOSE 8080
# The address comes first, so that a --host among the container's arguments wins.
ENTRYPOINT ["tsvllm", "serve", "--host", "0.0.0.0"]
