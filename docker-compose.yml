# The whole service on one machine, with a simulated fleet. docs/deployment.md has the rest.
#
#   docker compose up --build --wait
#   docker compose exec dashboard cat /secrets/token    # signs you in at http://127.0.0.1:8470
#   docker compose exec worker warpvane doctor
#   docker compose --profile gpu down --volumes         # also deletes the data and the secrets
#
# To watch this machine's GPUs too, as the cluster `local`, run `docker compose --profile gpu up --build --wait`.
# That needs the NVIDIA Container Toolkit. Under MIG, use the systemd units instead.
# To leave out the simulated fleet, end `up` with `worker notifier dashboard collector`.
# To get alerts, simulated ones included, put WARPVANE_NOTIFY_SLACK_WEBHOOK_URL=... in deploy/compose/alerts.env.
# Settings are in deploy/compose/warpvane.toml. After a change, run `docker compose restart`.
# The variables DASHBOARD_PORT, KAFKA_PORT and POSTGRES_PORT choose other ports.
name: warpvane

x-environment: &environment
  WARPVANE_CONFIG: /etc/warpvane/warpvane.toml
  WARPVANE_KAFKA_BOOTSTRAP_SERVERS: kafka:19092
  WARPVANE_DATABASE_URL: postgresql://postgres@postgres:5432/warpvane
  WARPVANE_DATABASE_AUTO_MIGRATE: "false"
  PGPASSFILE: /secrets/pgpass
  # On each container's own loopback, and at the dashboard's port, so that one health check suits all.
  WARPVANE_SERVICE_LISTEN: "8470"

x-settings: &settings ./deploy/compose/warpvane.toml:/etc/warpvane/warpvane.toml:ro,z

x-container: &container
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment
  volumes: [*settings, "secrets:/secrets:ro"]

x-service: &service
  <<: *container
  restart: unless-stopped
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client, sys; to = http.client.HTTPConnection("127.0.0.1:8470"); to.request("GET", "/readyz");
        answer = to.getresponse(); print(answer.read().decode()); sys.exit(answer.status != 200)
    interval: 10s
    start_period: 5m

x-after-kafka-and-migration: &after-kafka-and-migration
  kafka: {condition: service_healthy}
  migrate: {condition: service_completed_successfully}

services:
  # No secret has a default. They are made at the first start, and kept in a volume.
  secrets:
    <<: *container
    network_mode: none
    environment: {}
    volumes: ["secrets:/secrets"]
    entrypoint: [sh, -euc]
    command:
      - |
        umask 077
        for file in /secrets/token /secrets/postgres-password; do
          [ -s $$file ] || python -c 'import secrets; print(secrets.token_hex(24))' > $$file
        done
        echo "*:*:warpvane:postgres:$$(cat /secrets/postgres-password)" > /secrets/pgpass

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      # A name that the data folder is stamped with, and no secret.
      CLUSTER_ID: d2FycHZhbmUtY29tcG9zZQ
      KAFKA_HEAP_OPTS: -Xmx512m
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # A client is sent on to the address that its listener advertises, so the host needs one of its own.
      KAFKA_LISTENERS: CONTAINERS://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      # The tests' workers have short sessions.
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: "1000"
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]
      interval: 5s
      start_period: 2m

  postgres:
    image: postgres:15
    # Most of the WAL is otherwise the copies of pages that follow each checkpoint.
    command: [postgres, --checkpoint_timeout=30min, --wal_compression=lz4]
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    # Not 5432, which a Postgres on the host would have.
    ports: ["127.0.0.1:${POSTGRES_PORT:-15432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data", "secrets:/secrets:ro"]
    environment:
      POSTGRES_DB: warpvane
      POSTGRES_PASSWORD_FILE: /secrets/postgres-password
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      # Over TCP, as the server that first sets the database up has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]
      interval: 5s
      start_period: 2m

  migrate:
    <<: *container
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *service
    command: [process]
    depends_on: *after-kafka-and-migration
    # It saves its snapshots first.
    stop_grace_period: 1m

  notifier:
    <<: *service
    command: [notify]
    depends_on: *after-kafka-and-migration
    environment:
      <<: *environment
      # Its runbook links lead to the dashboard's port on the host.
      WARPVANE_WEB_PORT: ${DASHBOARD_PORT:-8470}
    # Not the shell's variables, or simulated alerts could reach a real channel by accident.
    env_file: [{path: deploy/compose/alerts.env, required: false}]

  dashboard:
    <<: *service
    command: [serve, --host, 0.0.0.0, --port, "8470"]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8470}:8470"]
    depends_on:
      migrate: {condition: service_completed_successfully}

  fleet:
    <<: *service
    command: [simulate, --live]
    volumes: [*settings]
    depends_on:
      kafka: {condition: service_healthy}

  # This machine's own GPUs, through the NVIDIA Container Toolkit. docs/security.md explains each privilege.
  collector:
    <<: *service
    profiles: [gpu]
    command: [collect, --cluster, local, --state-dir, /spool]
    # Docker gives capabilities only to root.
    user: "0:0"
    cap_add: [SYSLOG]
    devices: ["/dev/kmsg:/dev/kmsg:r"]
    pid: host
    uts: host
    volumes: [*settings, "spool:/spool", "/etc/passwd:/etc/passwd:ro"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]
    depends_on:
      kafka: {condition: service_healthy}

volumes:
  secrets:
  kafka:
  postgres:
  spool:
