# vLLM servers, one on each NVIDIA GPU, that Milepost finds by name:
#
#   export MILEPOST_ADMIN_KEY=$(openssl rand -hex 16)
#   export MODEL_DIR=/absolute/path/to/model    # as `hf download NAME --local-dir DIR` leaves it
#   docker compose -f docker/compose.vllm.yaml up --build --scale vllm=2
#
# Run it again with another --scale, and Milepost follows.
name: milepost-vllm

services:
  milepost:
    build: ..
    image: milepost
    command: [serve, --backend, "dns+http://vllm:8000"]
    environment:
      MILEPOST_ADMIN_KEY: ${MILEPOST_ADMIN_KEY:?choose a key for the dashboard and the admin API}
      MILEPOST_API_KEY: ${MILEPOST_API_KEY:-}
      MILEPOST_USER: ${MILEPOST_USER:-}
      MILEPOST_REQUIRE_KEY: ${MILEPOST_REQUIRE_KEY:-}
      MILEPOST_ALLOW_HOST: ${MILEPOST_ALLOW_HOST:-}
      MILEPOST_ALLOW_ORIGIN: ${MILEPOST_ALLOW_ORIGIN:-}
      MILEPOST_DRAIN_TIMEOUT: "300"
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:${LISTEN_PORT:-8800}:8800
    networks: [default, engines]
    volumes:
      - state:/state
    depends_on: [vllm] # so they stop after it: it needs them to end its replies
    stop_grace_period: 350s # 300 s for replies, and a margin
    restart: unless-stopped

  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    # Compose gives every replica the same devices, so each takes the first GPU whose lock no other holds.
    entrypoint:
      - sh
      - -c
      - |
        for gpu in $$(nvidia-smi --query-gpu=index --format=csv,noheader); do
          exec 9>"/gpu-locks/$$gpu"
          if flock --nonblock 9; then
            export CUDA_VISIBLE_DEVICES="$$gpu"
            exec vllm serve "$$@"
          fi
        done
        echo "No GPU is free. Lower --scale." >&2
        exit 1
      - sh
    command:
      - /model
      - --served-model-name=${MODEL_NAME:-local}
      - --enable-prompt-tokens-details
      - --enable-scale-out # for the exact tokens of Messages and Responses
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_CALL_PARSER:-hermes}
      - --host=0.0.0.0
      - --port=8000
    environment:
      CUDA_DEVICE_ORDER: PCI_BUS_ID # as nvidia-smi counts them
      HF_HUB_OFFLINE: "1"
      VLLM_NO_USAGE_STATS: "1"
    networks: [engines]
    volumes:
      - ${MODEL_DIR:?give the absolute path of a model's folder}:/model:ro
      - gpu-locks:/gpu-locks
    shm_size: 4gb
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, count: all, capabilities: [gpu] }] } } }
    restart: unless-stopped

networks:
  # The servers want no key, so no other machine or container may reach them.
  engines:
    internal: true

volumes:
  state:
  gpu-locks:
