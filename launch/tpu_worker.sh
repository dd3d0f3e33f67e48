#!/usr/bin/env bash
# The actions that launch/tpu.sh runs on each worker, in its home directory.
set -euo pipefail

is_running() { ! flock --nonblock point_jax.lock true; }

# The command inherits the lock, and holds it until it exits.
acquire_lock() {
  exec 9> point_jax.lock
  flock --nonblock 9 || { echo "Error: a command is running; run launch/tpu.sh stop." >&2; exit 1; }
}

action=$1
shift
case $action in
  install)
    acquire_lock
    mkdir -p point_jax
    rm -rf point_jax/{point_jax,data_pipelines,configs}
    tar -xzf point_jax.tgz -C point_jax
    # The TPU images' own Python is too old, and uv installs a newer one.
    python3 -m pip install --quiet --upgrade --target point_jax/.uv uv
    cd point_jax
    [[ -d .venv ]] || .uv/bin/uv venv --quiet --python 3.12 .venv
    .uv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[tpu,gcs]"
    ;;
  run)
    acquire_lock
    rm -f point_jax.pid
    setsid bash "$0" job "$@" >> point_jax.log 2>&1 < /dev/null &
    ;;
  job)
    (cd point_jax && exec .venv/bin/python -u -m "point_jax.$1" "${@:2}") &
    echo $! > point_jax.pid
    status=0
    wait $! || status=$?
    echo "$1 ended with status $status."
    ;;
  logs)
    flock point_jax.lock true & # ends when the command does
    tail --lines=200 --follow --pid=$! point_jax.log
    ;;
  stop)
    if is_running; then kill -TERM "$(cat point_jax.pid)" || true; fi
    flock point_jax.lock true
    ;;
esac
