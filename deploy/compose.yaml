x-sendledger: &sendledger
  build: .
  init: true
  restart: unless-stopped
  # Keep this above the largest `grace` plus 4 seconds.
  stop_grace_period: 15s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - state:/var/lib/sendledger
    # The directory, because a mounted file keeps its old contents when an editor replaces it.
    - ./config/compose:/etc/sendledger:ro
  depends_on:
    postgres:
      condition: service_healthy

services:
  bot:
    <<: *sendledger
    secrets: [database_password, telegram_token]

  console:
    <<: *sendledger
    # The image's health check probes port 8081.
    command: [sendledger, console, --listen, "0.0.0.0:8081", --log-format, json]
    ports: ["127.0.0.1:8420:8081"]
    secrets: [database_password, telegram_token, console_token]

  postgres:
    image: postgres:18
    restart: unless-stopped
    stop_grace_period: 60s
    shm_size: 256mb
    environment:
      POSTGRES_USER: sendledger
      POSTGRES_DB: sendledger
      POSTGRES_PASSWORD_FILE: /run/secrets/database_password
    secrets: [database_password]
    volumes:
      # Since version 18 the image keeps its data in /var/lib/postgresql/MAJOR/docker, not in /var/lib/postgresql/data.
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, because the temporary server of the first start listens only on a Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sendledger]
      interval: 5s
      start_period: 60s

volumes:
  state:
  postgres:

secrets:
  console_token:
    file: ./secrets/console_token
  database_password:
    file: ./secrets/database_password
  telegram_token:
    file: ./secrets/telegram_token
