"""Chooses the address of a job's coordinator, and the one interface on which it listens."""

import ipaddress
import logging
import os
import re
import socket

_LOGGER = logging.getLogger(__name__)

_PORT_COUNT = 2**12  # the highest ports, as in JAX's own detection of Slurm


def read_slurm_job() -> tuple[str, int, int]:
    """Returns the coordinator's host:port, the number of processes, and this one's index."""
    port = 2**16 - _PORT_COUNT + int(os.environ["SLURM_JOB_ID"]) % _PORT_COUNT
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    count, index = (int(os.environ[name]) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"))
    return f"{first_node}:{port}", count, index


def choose_bind_address(coordinator: str) -> str | None:
    """Returns the address:port on which process 0 listens, so that others reach `coordinator`.

    Returns None, meaning every interface, if `coordinator` is not a local address, as behind NAT.
    """
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    try:
        family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM))
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        is_single_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            if is_loopback and host not in ("localhost", address[0]) and not is_single_node:
                # Debian maps a machine's own name to 127.0.1.1. Connecting sends nothing.
                probe.connect((_find_other_node(), int(port)))
            else:
                probe.bind(address)
            ip = probe.getsockname()[0]
    except (OSError, ValueError, LookupError):
        _LOGGER.warning(
            f"{host} does not resolve to a network address of this machine, so the "
            "coordinator listens on every interface. Pass that address as --coordinator."
        )
        return None
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def _find_other_node() -> str:
    """Returns the last node of the Slurm step."""
    return re.sub(r"\[[^\]]*?(\d+)\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[-1]
