# The example clinic, from PostgreSQL to Kafka, for trying pgsluice out. The passwords are for local use only.
#
#   docker compose --file deploy/compose.yaml up --build --detach
#   docker compose --file deploy/compose.yaml exec pgsluice pgsluice tail --follow
#   docker compose --file deploy/compose.yaml down --volumes
name: pgsluice

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: clinic
      POSTGRES_PASSWORD: clinic
    volumes:
      - ../examples/clinic/setup.sql:/docker-entrypoint-initdb.d/setup.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, which the server does not open until setup.sql has run.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  pgsluice:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      PGSLUICE_POSTGRES: postgres://postgres:clinic@postgres/clinic
      PGSLUICE_BROKERS: kafka:19092
      PGSLUICE_PUBLICATION: pub
      TMPDIR: /tmp
    ports: ["127.0.0.1:8432:8432"]
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}
    read_only: true
    # For the temporary files of a comparison.
    volumes: [/tmp]
    cap_drop: [ALL]
    restart: on-failure
    stop_grace_period: 30s
