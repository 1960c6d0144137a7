# See docs/deployment.md. Keys, HF_TOKEN and any CAG_* setting go in .env, beside this file.
name: cagserver

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # which rotates its files

services:
  cag:
    <<: *service
    build:
      context: .
      dockerfile: Dockerfile.gpu
    init: true  # reaps vLLM's workers after a crash
    stop_grace_period: ${STOP_GRACE:-60s}  # shutdown_seconds, and 40 s for vLLM to end
    shm_size: ${SHM_SIZE:-16gb}  # a limit, half of which may stage KV on its way to disk
    ulimits:
      memlock: -1
      nofile: 65536
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    env_file:
      - path: .env
        required: false
    environment:
      CAG_API_KEY:
      HF_TOKEN:
      CAG_REDIS_URL: ${CAG_REDIS_URL:-redis://redis:6379/0}
      # The published port, the health check and the volume depend on these, so .env cannot win.
      CAG_HOST: 0.0.0.0
      CAG_PORT: 8000
      CAG_STATE_DIR: /var/lib/cagserver
    group_add:
      - ${SITE_GID:-10001}
    volumes:
      # The folder that holds kb/ and cag.toml. Mounted by itself, a missing cag.toml would become
      # a directory, and one that an editor replaced would keep its old contents and revoked keys.
      - type: bind
        source: ${SITE:-.}
        target: /srv/cagserver
        read_only: true
        bind:
          create_host_path: false
      - models:/home/cag
      - state:/var/lib/cagserver  # holds uploads and ratings, which `down --volumes` deletes
    networks: [default, cache]
    depends_on:
      redis:
        condition: service_healthy
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  redis:
    <<: *service
    image: redis:8.2-alpine
    user: redis
    # Nothing is written to disk, where a purged question would outlive its purge.
    command: >-
      redis-server --save "" --appendonly no
      --maxmemory ${REDIS_MEMORY:-1gb} --maxmemory-policy allkeys-lru
    read_only: true
    tmpfs: [/data]
    networks: [cache]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

networks:
  cache:
    internal: true

volumes:
  models:
  state:
