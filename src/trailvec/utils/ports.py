"""Selection of a loopback port for a server."""

import socket

from trailvec.errors import SettingsError


def find_free_port(requested_port: int | None, default_port: int) -> int:
    """Return a port on 127.0.0.1 that is free now.

    Args:
        requested_port: The only acceptable port, 0 for any, or None for no preference.
        default_port: The port to try first when there is no preference.

    Raises:
        SettingsError: If requested_port cannot be bound.
    """
    candidate_ports = (default_port, 0) if requested_port is None else (requested_port,)
    for port in candidate_ports:
        try:
            with socket.create_server(("127.0.0.1", port)) as listener:
                return int(listener.getsockname()[1])
        except OSError, OverflowError:
            continue
    raise SettingsError(f"Port {requested_port} is taken or not allowed. Choose another with --port.")
