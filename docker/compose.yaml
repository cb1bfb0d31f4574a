# Milepost and Redis in front of your own servers:
#
#   export MILEPOST_ADMIN_KEY=$(openssl rand -hex 16)
#   export MILEPOST_BACKEND=http://host.docker.internal:8080,http://gpu2:8080
#   docker compose -f docker/compose.yaml up --build
name: milepost

services:
  milepost:
    build: ..
    image: milepost
    command: [serve]
    environment:
      MILEPOST_BACKEND: ${MILEPOST_BACKEND:?list the URLs of your servers, separated by commas}
      MILEPOST_ADMIN_KEY: ${MILEPOST_ADMIN_KEY:?choose a key for the dashboard and the admin API}
      MILEPOST_API_KEY: ${MILEPOST_API_KEY:-}
      MILEPOST_USER: ${MILEPOST_USER:-}
      MILEPOST_REQUIRE_KEY: ${MILEPOST_REQUIRE_KEY:-}
      MILEPOST_ALLOW_HOST: ${MILEPOST_ALLOW_HOST:-}
      MILEPOST_ALLOW_ORIGIN: ${MILEPOST_ALLOW_ORIGIN:-}
      MILEPOST_STEER: ${MILEPOST_STEER:-hints}
      MILEPOST_REDIS: redis://redis:6379
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:${LISTEN_PORT:-8800}:8800
    extra_hosts:
      - host.docker.internal:host-gateway
    volumes:
      - state:/state
    depends_on: [redis]
    stop_grace_period: 350s # with Redis: 10 s unready, 300 s for replies, and the rest to save what is warm
    restart: unless-stopped

  redis:
    image: redis:8-alpine
    # Milepost fills an empty Redis again, so nothing needs to be on disk.
    command: [redis-server, --save, "", --appendonly, "no"]
    restart: unless-stopped

volumes:
  state:
