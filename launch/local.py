"""Runs a command as several processes on this machine's CPU, as a pod would run it.

python launch/local.py --processes=2 --devices=2 train --config=configs/demo.py
"""

import argparse
import os
import signal
import socket
import subprocess
import sys


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_processes(
    process_count: int, device_count: int, command: list[str]
) -> list[subprocess.Popen[bytes]]:
    name, *flags = command
    cluster_flags = [f"--coordinator=127.0.0.1:{find_free_port()}", f"--processes={process_count}"]
    return [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                f"point_jax.{name}",
                *cluster_flags,
                f"--process_id={index}",
                *flags,
            ],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
        )
        for index in range(process_count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1, help="The device count of each process.")
    parser.add_argument("name", choices=["train", "evaluate", "predict", "ablate"])
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="The flags of the command.")
    arguments = parser.parse_args()
    processes = start_processes(
        arguments.processes, arguments.devices, [arguments.name, *arguments.flags]
    )

    def forward_signal(signal_number: int, frame: object) -> None:
        for process in processes:
            process.send_signal(signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, forward_signal)
    statuses = [process.wait() for process in processes]
    sys.exit(next((128 - status if status < 0 else status for status in statuses if status), 0))


if __name__ == "__main__":
    main()
