# Two workers, a job that collects and trains, then the gateway with PostgreSQL as its store.
# As it stands, it runs the demo. For your own experts, change the lines marked "yours".
# It needs three secrets in deploy/.env. See docs/guides/deployment.md.
name: foe

x-foe: &foe
  build:
    context: ..
    args:
      EXTRAS: ${FOE_EXTRAS:-}
  init: true
  volumes:
    # - /path/to/project:/project:ro # yours: the folder with foe.yaml and examples.jsonl
    - data:/data
    - models:/cache

x-server: &server
  <<: *foe
  restart: unless-stopped
  stop_grace_period: 60s # 30 s to drain, then 25 s for the gateway's audits and its store
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/readyz")
    interval: 5s
    timeout: 5s
    start_period: 15m # a first start downloads the models

# A name without a value is passed on from your shell or from deploy/.env, if it is set there.
x-environment: &environment
  FOE_WORKER_KEY: ${FOE_WORKER_KEY:?choose a key for the workers, and set it in deploy/.env}
  HF_TOKEN: # yours: add whatever else foe.yaml reads, such as OPENAI_API_KEY
  # Docker passes on your proxy, which cannot reach these services.
  NO_PROXY: &direct localhost,127.0.0.1,small,large,gateway,${NO_PROXY:-}
  no_proxy: *direct
  SMALL_WORKER_URL: http://small:8000
  LARGE_WORKER_URL: http://large:8000

services:
  small:
    <<: *server
    environment: *environment
    command: >- # yours: the experts with `worker: ${SMALL_WORKER_URL:-}`
      foe worker --host 0.0.0.0 --port 8000
      --expert blurred --expert top --expert bottom --expert high_digits

  large:
    <<: *server
    environment: *environment
    command: >- # yours: the experts with `worker: ${LARGE_WORKER_URL:-}`
      foe worker --host 0.0.0.0 --port 8000
      --expert striped

  train:
    <<: *foe
    environment:
      <<: *environment
      PGPASSWORD: &password ${FOE_STORE_PASSWORD:?choose one, and set it in deploy/.env}
    command:
      - sh
      - -ec
      - |
        foe collect examples.jsonl --output /data/records.jsonl
        foe train /data/records.jsonl --output /data/bundle
    depends_on:
      small: {condition: service_healthy}
      large: {condition: service_healthy}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: foe
      POSTGRES_DB: foe
      POSTGRES_PASSWORD: *password
    volumes:
      - store:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets up a new volume answers on its socket, and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=foe]
      interval: 5s
      timeout: 5s
      start_period: 5m

  gateway:
    <<: *server
    build:
      context: ..
      target: ${FOE_GATEWAY_IMAGE:-gateway} # or full, for an `encoder` or a model with no worker
      args:
        EXTRAS: ${FOE_EXTRAS:-}
    environment:
      <<: *environment
      FOE_API_KEY: ${FOE_API_KEY:?choose a key for the gateway's callers, and set it in deploy/.env}
      PGPASSWORD: *password # so that it is in no command line
    command: >- # yours: add --audit 0.05 for alarms, and --keep-days 30 to delete old traffic
      foe serve /data/bundle --host 0.0.0.0 --port 8000
      --store postgresql://foe@postgres:5432/foe
    ports:
      - ${FOE_PUBLISH:-127.0.0.1:8000}:8000
    depends_on:
      train: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

volumes:
  data: # the records and the bundle
  models: # downloads from the model hub
  store: # the traffic, the accounts and the alarms
