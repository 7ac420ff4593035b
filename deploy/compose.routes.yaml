# Serves a gateway file's routes in place of the demo. See docs/guides/deployment.md.
# FOE_PROJECTS is the folder with gateway.yaml and the projects that it names.
services:
  gateway:
    command: >-
      foe serve --config gateway.yaml --host 0.0.0.0 --port 8000
      --store postgresql://foe@postgres:5432/foe
    env_file: # for the named keys, and whatever else the configs read
      - {path: .env, required: false}
    volumes:
      - ${FOE_PROJECTS:?name the folder with gateway.yaml in deploy/.env}:/project:ro
    depends_on: !override
      postgres: {condition: service_healthy}

  small: &only_for_the_demo {profiles: [demo]}
  large: *only_for_the_demo
  train: *only_for_the_demo
