# Two llama.cpp servers, one on each NVIDIA GPU, that share their saved checkpoints:
#
#   export MILEPOST_ADMIN_KEY=$(openssl rand -hex 16)
#   MODEL_FILE=/absolute/path/to/model.gguf docker compose -f docker/compose.gpu.yaml up --build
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
    - --parallel
    - "2"
    - --n-gpu-layers
    - "999"
    - --slot-save-path
    - /checkpoints
    - --host
    - 0.0.0.0
    - --port
    - "8080"
  volumes:
    - ${MODEL_FILE:?give the absolute path of a GGUF file}:/model.gguf:ro
    - checkpoints:/checkpoints
  depends_on: [milepost] # which makes the volume its own, so that it can delete files there
  restart: unless-stopped

services:
  milepost:
    build: ..
    image: milepost
    command: [serve, --steer, store, --checkpoint-dir, /checkpoints]
    environment:
      MILEPOST_BACKEND: http://llama-0:8080,http://llama-1:8080
      MILEPOST_ADMIN_KEY: ${MILEPOST_ADMIN_KEY:?choose a key for the dashboard and the admin API}
      MILEPOST_API_KEY: ${MILEPOST_API_KEY:-}
      MILEPOST_ALLOW_HOST: ${MILEPOST_ALLOW_HOST:-}
      MILEPOST_ALLOW_ORIGIN: ${MILEPOST_ALLOW_ORIGIN:-}
      MILEPOST_PROMPT_CACHE_BUDGET: ${MILEPOST_PROMPT_CACHE_BUDGET:-20GiB}
      MILEPOST_REDIS: redis://redis:6379
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:${LISTEN_PORT:-8800}:8800
    volumes:
      - state:/state
      - checkpoints:/checkpoints
    depends_on: [redis]
    stop_grace_period: 350s # with Redis: 10 s unready, 300 s for replies, and the rest to save what is warm
    restart: unless-stopped

  llama-0:
    <<: *llama
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }

  llama-1:
    <<: *llama
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }

  redis:
    image: redis:8-alpine
    command: [redis-server, --save, "", --appendonly, "no"]
    restart: unless-stopped

volumes:
  state:
  checkpoints:
