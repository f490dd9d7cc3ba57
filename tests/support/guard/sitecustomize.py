"""Refuse, and record, any connection that leaves this machine. conftest.py loads this into every Python process."""

import ipaddress
import os
import socket
import sys


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    if not host or host in ("localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def guard(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        if event == "socket.connect" and args[0].type == socket.SOCK_DGRAM:
            return  # Sends nothing: it is how libraries ask which local address has the default route.
        host = args[1][0]
    else:
        return
    record = os.environ.get("WELLCAR_TEST_GUARD")
    if record and not is_local(host):
        with open(record, "a") as file:
            file.write(f"{host} from {' '.join(sys.orig_argv[:5])}\n")
        raise OSError(f"tests may not reach {host}")


sys.addaudithook(guard)
