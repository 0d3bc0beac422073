# `make up` generates .env, builds, starts, and prints the first token. See docs/operations.md.
name: histopick

x-database: &database
  HISTOPICK_DATABASE_URL: postgresql://histopick:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/histopick

x-stores: &stores
  <<: *database
  HISTOPICK_BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  HISTOPICK_S3_ENDPOINT: http://minio:9000
  HISTOPICK_S3_ACCESS_KEY: histopick
  HISTOPICK_S3_SECRET_KEY: ${MINIO_PASSWORD:?run make .env}

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # rotates

x-histopick: &histopick
  <<: *service
  init: true
  cap_drop: [ALL]
  env_file: [{path: settings.env, required: false}]  # any other HISTOPICK_* variables
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-often: &often
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 60s

x-api: &api
  <<: *histopick
  build: {context: ., target: api}
  healthcheck:
    <<: *often
    test:
      - CMD
      - python
      - -c
      - from urllib import request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/readyz")

x-worker: &worker
  <<: *histopick
  build: {context: ., target: worker}
  environment: &worker-environment
    <<: *stores
    HISTOPICK_PULSE_FILE: /tmp/pulse
  volumes: [cache:/data]
  shm_size: 8gb
  stop_grace_period: 60s
  healthcheck:
    <<: *often
    test: [CMD-SHELL, find /tmp/pulse -mmin -5 | grep -q .]

services:
  proxy:
    <<: *service
    image: caddy:2.11.2
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    volumes: [./deploy/Caddyfile:/etc/caddy/Caddyfile:ro]
    depends_on:
      registry: {condition: service_healthy}
      selection: {condition: service_healthy}
      dashboard: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8000/healthz"]

  registry:
    <<: *api
    command: [serve, --only, registry, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *stores
      HISTOPICK_DEFAULT_POOL: ${DEFAULT_POOL:-cpu}
      HISTOPICK_BLOB_CAPACITY_BYTES: ${BLOB_CAPACITY_BYTES:-}

  selection:
    <<: *api
    command: [serve, --only, selection, --host, 0.0.0.0, --port, "8000"]
    environment: *database

  dashboard:
    <<: *api
    command: [serve, --only, dashboard, --host, 0.0.0.0, --port, "8000"]
    environment:
      HISTOPICK_URL: http://registry:8000
      HISTOPICK_SELECTION_URL: http://selection:8000

  # Also runs the other `admin` commands: docker compose run --rm migrate admin --help
  migrate:
    <<: *histopick
    build: {context: ., target: api}
    command: [admin, migrate]
    environment: *stores
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}
      minio: {condition: service_healthy}

  worker-cpu:
    <<: *worker
    build: {context: ., target: worker-cpu}
    command: [worker, --pool, cpu]
    deploy:
      replicas: ${CPU_WORKERS:-1}

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    command: [worker, --pool, gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${EVALUATION_GPU:-0}"], capabilities: [gpu]}]

  worker-train:
    <<: *worker
    profiles: [gpu]
    command: [worker, --pool, train, --device, "${TRAINING_GPU:-last}"]
    environment:
      <<: *worker-environment
      HISTOPICK_REQUIRE_GPU: "true"
      CUDA_DEVICE_ORDER: PCI_BUS_ID  # as nvidia-smi counts
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  postgres:
    <<: *service
    image: postgres:18.6
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: histopick
      POSTGRES_DB: histopick
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: [postgres:/var/lib/postgresql]
    shm_size: 256mb
    healthcheck:
      <<: *often
      # Over TCP: the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, histopick]

  # It holds only wake-ups, so it keeps nothing on disk.
  redis:
    <<: *service
    image: redis:8.8.0
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    healthcheck:
      <<: *often
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  # MinIO's own image is withdrawn. This is its maintained fork.
  minio:
    <<: *service
    image: ${MINIO_IMAGE:-pgsty/silo:RELEASE.2026-11-12T00-00-00Z@sha256:c20d112390b9a9ce8c11b8af95ad35bcaa62f4759663c09c936cd8d2b511f329}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: histopick
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?run make .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [blobs:/data]
    healthcheck:
      <<: *often
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9000/minio/health/live"]

volumes:
  postgres:
  blobs:
  cache:
