"""A fake `gcloud compute tpus` with two workers, each of which is a directory under $CLOUD."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# The flags that tpu.sh uses, checked against `gcloud compute tpus KIND ACTION --help` in SDK
# 588.0.0.
SUPPORTED_FLAGS = {
    "tpu-vm create": {"version", "accelerator-type", "spot"},
    "tpu-vm delete": {"quiet"},
    "tpu-vm list": {"filter", "format"},
    "tpu-vm scp": {"worker"},
    "tpu-vm ssh": {"worker", "command"},
    "queued-resources create": {"node-id", "runtime-version", "accelerator-type", "spot"},
    "queued-resources delete": {"force", "quiet"},
    "queued-resources list": {"filter", "format"},
}

cloud_directory = Path(os.environ["CLOUD"])
with (cloud_directory / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
kind, action, *arguments = sys.argv[3:]
flags = dict(
    argument[2:].partition("=")[::2] for argument in arguments if argument.startswith("--")
)
assert flags.pop("zone")
assert flags.keys() <= SUPPORTED_FLAGS[f"{kind} {action}"]
worker_flag = flags.get("worker", "all")
workers = [
    cloud_directory / f"worker{index}"
    for index in (range(2) if worker_flag == "all" else [worker_flag])
]

if action == "create":
    (cloud_directory / kind).write_text("WAITING_FOR_RESOURCES")
    (cloud_directory / "tpu-vm").write_text("READY")
    for worker in workers:
        worker.mkdir()
elif action == "list" and (cloud_directory / kind).exists():
    print(state := (cloud_directory / kind).read_text())
    (cloud_directory / kind).write_text(state.replace("WAITING_FOR_RESOURCES", "ACTIVE"))
elif action == "delete":
    for name in {kind, "tpu-vm"}:
        (cloud_directory / name).unlink()
    for worker in workers:
        shutil.rmtree(worker)
elif action == "scp":
    for worker in workers:
        shutil.copy(arguments[0], worker / arguments[1].partition(":")[2])
elif action == "ssh":
    sys.exit(max(subprocess.call(["sh", "-c", flags["command"]], cwd=worker) for worker in workers))
