# Any Debian-like image with `python` 3.11 or later. CUDA needs no other: torch brings its libraries.
ARG BASE_IMAGE=python:3.11-slim


FROM ${BASE_IMAGE} AS builder
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/venv/bin:$PATH
RUN python -m venv /opt/venv
WORKDIR /src


FROM builder AS light-dependencies
# pip reads these two, for builds behind a mirror.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
# The project is installed without its source, so that editing that keeps this layer.
COPY pyproject.toml .
RUN touch README.md && sed -i -E '/^ +"(tokenizers|torch|transformers)>/d' pyproject.toml \
    && pip install . && pip uninstall --yes foe-service


FROM light-dependencies AS dependencies
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
# cpu, or a CUDA build such as cu130
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
COPY constraints.txt .
RUN pip install --index-url "$TORCH_INDEX" --constraint constraints.txt torch
# Such as onnx,ray
ARG EXTRAS=
COPY pyproject.toml .
RUN pip install ".${EXTRAS:+[$EXTRAS]}" && pip uninstall --yes foe-service


FROM builder AS wheel
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .


FROM ${BASE_IMAGE} AS runtime
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/cache PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home foe && install -d -o foe -g foe /project /data /cache
COPY --from=wheel /wheel /wheel
WORKDIR /project
EXPOSE 8000
CMD ["foe", "serve", "bundle", "--host", "0.0.0.0"]


FROM runtime AS full
# Otherwise torch compiles some CUDA operators as it runs, and this image has no compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
COPY --from=dependencies /opt/venv /opt/venv
RUN pip install --no-cache-dir --no-index --no-deps /wheel/*.whl
USER 10001
# The demo is the project until another is mounted over it.
RUN foe demo --output /project --no-serve


# Serves a bundle whose models are elsewhere. It has no torch, and cannot train.
FROM runtime AS gateway
COPY --from=light-dependencies /opt/venv /opt/venv
RUN pip install --no-cache-dir --no-index --no-deps /wheel/*.whl
COPY --from=full --chown=foe:foe /project /project
USER 10001


# The last stage is the default target.
FROM full
