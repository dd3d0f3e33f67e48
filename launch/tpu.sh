#!/usr/bin/env bash
set -euo pipefail

print_usage() {
  cat <<'END'
Runs this checkout on a Cloud TPU pod.

  launch/tpu.sh [--dry-run] [--yes] [--spot] [--queued] ACTION

  create               asks, then creates the pod; --queued waits in line for it
  install              copies this checkout to every worker, and installs it
  run train FLAGS...   starts a command on every worker, detached
  logs [WORKER]        follows every worker's log, or one's
  stop                 has the command save and exit
  resume train FLAGS   after a preemption: creates the pod again if need be, installs and runs
  delete               deletes the pod, which ends its cost

  --dry-run prints the gcloud commands and runs none. --yes does not ask before creating.

Set TPU_NAME and TPU_ZONE; to create, also TPU_TYPE and TPU_VERSION, such as v5litepod-16 and
v2-alpha-tpuv5-lite. The project is gcloud's, or CLOUDSDK_CORE_PROJECT.
END
}

exit_with_error() { echo "Error: $*" >&2; exit 1; }

# Prints the arguments as one line, quoted for any POSIX shell.
quote_arguments() {
  local argument apostrophe="'\\''"
  for argument in "$@"; do
    if [[ $argument =~ ^[A-Za-z0-9_./:=,@+-]+$ ]]; then
      printf '%s ' "$argument"
    else
      printf "'%s' " "${argument//\'/$apostrophe}"
    fi
  done
}

run_gcloud_tpus() {
  local command=(gcloud compute tpus "$@" "--zone=$TPU_ZONE")
  if $dry_run; then quote_arguments "${command[@]}" >&2; echo >&2; else "${command[@]}"; fi
}

# Prints the state of the pod (tpu-vm) or its request (queued-resources), or nothing if absent.
# Uses `list`, since a failed `describe` does not distinguish a missing pod from a network error.
get_state() {
  local field=state
  [[ $1 == tpu-vm ]] || field=state.state
  run_gcloud_tpus "$1" list "--filter=name~'(^|/)$TPU_NAME\$'" "--format=value($field)"
}

run_on_workers() {
  local workers=$1
  shift
  run_gcloud_tpus tpu-vm ssh "$TPU_NAME" "--worker=$workers" "--command=$(quote_arguments "$@")"
}

confirm_cost() {
  [[ ${TPU_TYPE:-} && ${TPU_VERSION:-} ]] ||
    exit_with_error "set TPU_TYPE and TPU_VERSION; see --help."
  local rate=on-demand answer
  if $spot; then rate=spot; fi
  echo "This creates $TPU_NAME, a $TPU_TYPE in $TPU_ZONE. It COSTS MONEY at the $rate rate for every"
  echo "chip and hour, busy or idle, until you run: launch/tpu.sh delete"
  echo "Prices: https://cloud.google.com/tpu/pricing"
  if $dry_run || $yes; then return; fi
  read -r -p "Create it? [y/N] " answer || answer=no
  [[ $answer == [yY]* ]] || exit_with_error "nothing was created. Answer y, or pass --yes."
}

create_pod() {
  local flags=("--accelerator-type=$TPU_TYPE")
  if $spot; then flags+=(--spot); fi
  if $queued; then
    run_gcloud_tpus queued-resources create "$TPU_NAME" "--node-id=$TPU_NAME" \
      "--runtime-version=$TPU_VERSION" "${flags[@]}"
    wait_for_queued_resource
  else
    run_gcloud_tpus tpu-vm create "$TPU_NAME" "--version=$TPU_VERSION" "${flags[@]}"
  fi
}

wait_for_queued_resource() {
  local state
  until $dry_run; do
    state=$(get_state queued-resources)
    case $state in
      ACTIVE) return ;;
      FAILED | SUSPENDED | "")
        exit_with_error "the request is ${state:-gone}; run launch/tpu.sh delete." ;;
    esac
    echo "The request is $state. It stays in line after Ctrl-C, until launch/tpu.sh delete."
    sleep "${TPU_POLL_SECONDS:-30}"
  done
}

install_checkout() {
  temporary_directory=$(mktemp -d)
  trap 'rm -r "$temporary_directory"' EXIT
  # Copies only the code, and no data, runs or keys from the checkout.
  tar -C "$(dirname "$0")/.." --exclude=__pycache__ -czf "$temporary_directory/point_jax.tgz" \
    pyproject.toml README.md LICENSE point_jax data_pipelines configs launch
  run_gcloud_tpus tpu-vm scp "$temporary_directory/point_jax.tgz" \
    "$TPU_NAME:point_jax.tgz" --worker=all
  run_on_workers all sh -c 'tar -xzOf point_jax.tgz launch/tpu_worker.sh > tpu_worker.sh &&
    bash tpu_worker.sh install'
}

check_command() {
  [[ ${1:-} =~ ^(train|evaluate|predict|ablate)$ ]] ||
    exit_with_error "name train, evaluate, predict or ablate."
  [[ $1 =~ evaluate|predict || " $*" =~ \ --workdir[=\ ]gs:// ]] ||
    exit_with_error "give --workdir=gs://BUCKET/RUN. The workers share no disk, and theirs go with the pod."
}

run_command() {
  run_on_workers all bash tpu_worker.sh run "$@"
  $dry_run || echo "Started. Follow it with: launch/tpu.sh logs"
}

delete_pod() {
  local request_state pod_state
  request_state=$(get_state queued-resources)
  pod_state=$(get_state tpu-vm)
  if [[ $request_state ]] || { $dry_run && $queued; }; then
    run_gcloud_tpus queued-resources delete "$TPU_NAME" --force --quiet
  elif [[ $pod_state ]] || $dry_run; then
    run_gcloud_tpus tpu-vm delete "$TPU_NAME" --quiet
  else
    echo "There is no $TPU_NAME in $TPU_ZONE."
  fi
}

resume_command() {
  local request_state pod_state
  request_state=$(get_state queued-resources)
  pod_state=$(get_state tpu-vm)
  if [[ $request_state =~ ^(CREATING|ACCEPTED|WAITING_FOR_RESOURCES|PROVISIONING)$ ]]; then
    wait_for_queued_resource
  elif [[ $pod_state =~ ^(PREEMPTED|TERMINATED|)$ || $request_state =~ ^(SUSPENDED|FAILED)$ ]]; then
    if [[ $request_state ]]; then queued=true; fi
    confirm_cost
    delete_pod # a preempted pod cannot be started again
    create_pod
  elif [[ $pod_state != READY ]]; then
    exit_with_error "$TPU_NAME is $pod_state; try again later, or delete it."
  fi
  install_checkout
  run_command "$@"
}

dry_run=false yes=false spot=false queued=false
while [[ ${1:-} == -* ]]; do
  case $1 in
    --dry-run) dry_run=true ;;
    --yes) yes=true ;;
    --spot) spot=true ;;
    --queued) queued=true ;;
    -h | --help) print_usage; exit ;;
    *) exit_with_error "there is no option $1; see --help." ;;
  esac
  shift
done
[[ $# -gt 0 ]] || { print_usage >&2; exit 1; }
[[ ${TPU_NAME:-} && ${TPU_ZONE:-} ]] || exit_with_error "set TPU_NAME and TPU_ZONE; see --help."
action=$1
shift
# A --dry-run after the action must not be ignored, or forwarded to the workers.
for argument in "$@"; do
  [[ ! $argument =~ ^--(dry-run|yes|spot|queued)$ ]] ||
    exit_with_error "put $argument before $action."
done
[[ $# -eq 0 || $action =~ ^(run|resume|logs)$ ]] ||
  exit_with_error "$action takes nothing after it; see --help."
case $action in
  create) confirm_cost; create_pod ;;
  install) install_checkout ;;
  delete) delete_pod ;;
  run) check_command "$@"; run_command "$@" ;;
  resume) check_command "$@"; resume_command "$@" ;;
  # Any worker may be process 0, which alone reports progress.
  logs) run_on_workers "${1:-all}" bash tpu_worker.sh logs ;;
  stop) run_on_workers all bash tpu_worker.sh stop ;;
  *) exit_with_error "there is no action $action; see --help." ;;
esac
