"""Runs a Python script, and exits if it would resolve, dial or bind any host but 127.0.0.1.

python loopback.py <script> <argument>...
"""

import os
import runpy
import socket
import sys
from typing import Any


def check_socket_event(event: str, arguments: tuple[Any, ...]) -> None:
    match event, arguments:
        case ("socket.bind" | "socket.connect" | "socket.sendto", (_, (host, *_))) | ("socket.getaddrinfo", (host, *_)):
            if host not in ("127.0.0.1", b"127.0.0.1"):
                print(f"{event}: host {host!r} is not 127.0.0.1", file=sys.stderr, flush=True)
                os._exit(1)  # The caller could catch an exception.


socket.has_ipv6 = False  # Otherwise urllib3 binds ::1 on import, to detect IPv6.
sys.addaudithook(check_socket_event)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
