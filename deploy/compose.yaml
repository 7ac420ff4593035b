# Two workers, a job that collects and trains, then the gateway. As it stands, it runs the demo.
# For your own experts, change the lines marked "yours". See docs/guides/deployment.md.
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
  stop_grace_period: 35s # a server drains for up to 30 s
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
  FOE_WORKER_KEY:
  HF_TOKEN: # yours: add whatever else foe.yaml reads, such as OPENAI_API_KEY
  SMALL_WORKER_URL: http://small:8000
  LARGE_WORKER_URL: http://large:8000

# --no-auth lets a server start without a key. A key that is set is demanded all the same.
services:
  small:
    <<: *server
    environment: *environment
    command: >- # yours: the experts with `worker: ${SMALL_WORKER_URL:-}`
      foe worker --host 0.0.0.0 --port 8000 --no-auth
      --expert blurred --expert top --expert bottom --expert high_digits

  large:
    <<: *server
    environment: *environment
    command: >- # yours: the experts with `worker: ${LARGE_WORKER_URL:-}`
      foe worker --host 0.0.0.0 --port 8000 --no-auth
      --expert striped

  train:
    <<: *foe
    environment: *environment
    command:
      - sh
      - -ec
      - |
        foe collect examples.jsonl --output /data/records.jsonl
        foe train /data/records.jsonl --output /data/bundle
    depends_on:
      small: {condition: service_healthy}
      large: {condition: service_healthy}

  gateway:
    <<: *server
    environment:
      <<: *environment
      FOE_API_KEY:
    command: foe serve /data/bundle --host 0.0.0.0 --port 8000 --no-auth
    ports:
      - ${FOE_PUBLISH:-127.0.0.1:8000}:8000
    depends_on:
      train: {condition: service_completed_successfully}

volumes:
  data: # the records and the bundle
  models: # downloads from the model hub
