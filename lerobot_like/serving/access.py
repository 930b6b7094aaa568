"""Who may reach the server: the address that it listens on, and the key."""

import errno
import hmac
import ipaddress
import socket

from lerobot_like.errors import InputError, first_line
from lerobot_like.serving.protocol import KEY_VARIABLE
from lerobot_like.utils.console import log


def checked_host(host: str, key: str | None, allow_no_key: bool) -> str:
    """Return the address to listen on. No name is looked up to decide, since its answer could change."""
    host = host.strip().lower().removeprefix("[").removesuffix("]")
    if host == "localhost":
        return "127.0.0.1"
    if key or _is_loopback(host):
        return host
    if not allow_no_key:
        raise InputError(
            f"--host={host} lets other machines use the policy, so it needs a key. Set {KEY_VARIABLE} here and on "
            "the robots, or on a network that you trust, add --allow_no_key=true."
        )
    log.warning(f"anyone who can reach {host} can use the policy, since {KEY_VARIABLE} is not set.")
    return host


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that does not listen yet, so a port in use shows early and no client gets in too early."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A restart need not wait for old connections.
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> str:
    """Let clients in, and return the server's URL."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # Two servers that start together can both bind.
        raise _cannot_listen(host, port, error) from None
    return f"ws://[{host}]:{port}" if ":" in host else f"ws://{host}:{port}"


def is_authorized(headers: list[str], key: str) -> bool:
    """Return whether the `Authorization` headers are openpi's one, with this key."""
    scheme, _, given = headers[0].partition(" ") if len(headers) == 1 else ("", "", "")
    has_key = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    return has_key and scheme.lower() == "api-key"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    is_the_port = isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES)
    fix = "Choose another --port" if is_the_port else "Set --host to one of this machine's addresses"
    return InputError(f"cannot listen on {host}, port {port}: {first_line(error)}. {fix}.")
