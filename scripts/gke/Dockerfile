# The trainer on torch_xla. Build it from the top of the checkout: docker build -f scripts/gke/Dockerfile .
# This image's Python has the shared libpython that torch_xla needs.
FROM python:3.11-slim-bookworm

# A container's first process ignores SIGTERM unless it has a handler, and the trainer has none while it starts.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megattn
COPY setup.cfg pyproject.toml README.md ./
COPY megattn megattn
COPY configs configs
RUN pip install --no-cache-dir ".[tpu,hf,wandb]" gcsfs

WORKDIR /srv/megattn
ENV PJRT_DEVICE=TPU PYTHONUNBUFFERED=1
ENTRYPOINT ["tini", "--", "megattn"]
