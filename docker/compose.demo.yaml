# The demo, on simulated engines. It needs no GPU and no model:
#
#   MILEPOST_ADMIN_KEY=demo docker compose -f docker/compose.demo.yaml up --build
#
# The dashboard is then at http://127.0.0.1:8800/admin/
name: milepost-demo

services:
  milepost:
    build: ..
    image: milepost
    command: [demo, --keep, --host, 0.0.0.0, --port, "8800"]
    environment:
      MILEPOST_ADMIN_KEY: ${MILEPOST_ADMIN_KEY:?choose a key for the dashboard and the admin API}
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:${LISTEN_PORT:-8800}:8800
