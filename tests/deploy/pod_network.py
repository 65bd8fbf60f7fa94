"""Gives each scheduler an address on loopback."""

import hashlib


def scheduler_address(service, namespace):
    octets = hashlib.sha256(f"{service}.{namespace}".encode()).digest()[:3]
    return "127.{}.{}.{}".format(*(1 + octet % 254 for octet in octets))
