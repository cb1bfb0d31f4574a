# Two llama.cpp servers, one on each NVIDIA GPU, that share their saved conversations in RAM and on disk:
#
#   export MILEPOST_ADMIN_KEY=$(openssl rand -hex 16)
#   export MODEL_FILE=/absolute/path/to/model.gguf
#   docker compose -f docker/compose.gpu.yaml up --build
name: milepost-gpu

x-llama: &llama
  image: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda}
  command:
    - --model
    - /model.gguf
    - --alias
    - ${MODEL_NAME:-local}
    - --ctx-size
    - ${CONTEXT:-131072}
    - --n-gpu-layers
    - "999"
    - --slot-save-path
    - /slots
    - --host
    - 0.0.0.0
    - --port
    - "8080"
    - --parallel
    - "2"
    # The servers do not report the next four, so `backends`, below, repeats them.
    - --cache-ram # Milepost's RAM tier takes this cache's place
    - "0"
    - --ctx-checkpoints
    - "8"
    - --kv-unified # a sliding-window model can be restored only with this and the next
    - --batch-size
    - "512"
  volumes:
    - ${MODEL_FILE:?give the absolute path of a GGUF file}:/model.gguf:ro
    # With `nocopy`, the volumes get their owner from Milepost's image, though these start first.
    - slots:/slots:nocopy
    - checkpoints:/checkpoints:nocopy
  restart: unless-stopped

services:
  milepost:
    build: ..
    image: milepost
    command: [serve, --config, /backends.toml, --steer, store, --ram-dir, /slots, --checkpoint-dir, /checkpoints]
    configs:
      - { source: backends, target: /backends.toml }
    environment:
      MILEPOST_ADMIN_KEY: ${MILEPOST_ADMIN_KEY:?choose a key for the dashboard and the admin API}
      MILEPOST_API_KEY: ${MILEPOST_API_KEY:-}
      MILEPOST_USER: ${MILEPOST_USER:-}
      MILEPOST_REQUIRE_KEY: ${MILEPOST_REQUIRE_KEY:-}
      MILEPOST_ALLOW_HOST: ${MILEPOST_ALLOW_HOST:-}
      MILEPOST_ALLOW_ORIGIN: ${MILEPOST_ALLOW_ORIGIN:-}
      MILEPOST_PROMPT_CACHE_BUDGET: ${MILEPOST_PROMPT_CACHE_BUDGET:-20GiB}
      MILEPOST_DRAIN_TIMEOUT: "300"
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:${LISTEN_PORT:-8800}:8800
    volumes:
      - state:/state
      - slots:/slots
      - checkpoints:/checkpoints
    depends_on: [llama-0, llama-1] # so they stop after it: it needs them to end its replies and to save
    stop_grace_period: 350s # 300 s for replies, and the rest to save what is warm
    restart: unless-stopped

  llama-0:
    <<: *llama
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }

  llama-1:
    <<: *llama
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }

configs:
  backends:
    content: |
      backend = [
        { url = "http://llama-0:8080", kv-unified = true, cache-ram = 0, ctx-checkpoints = 8, batch-size = 512 },
        { url = "http://llama-1:8080", kv-unified = true, cache-ram = 0, ctx-checkpoints = 8, batch-size = 512 },
      ]

volumes:
  state:
  checkpoints:
  # The RAM tier. It takes only the memory that its files need.
  slots:
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=8g,uid=10001,gid=10001,mode=0700" }
