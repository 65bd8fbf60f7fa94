"""Gives each scheduler an address on loopback, and stands in for the DNS that tells the operator of it."""

import hashlib
import socket


def scheduler_address(service, namespace):
    octets = hashlib.sha256(f"{service}.{namespace}".encode()).digest()[:3]
    return "127.{}.{}.{}".format(*(1 + octet % 254 for octet in octets))


def resolve_services():
    lookup = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        service, _, namespace = (host or "").partition(".")
        found = scheduler_address(service, namespace) if service.endswith("-scheduler") else host
        return lookup(found, *arguments, **options)

    socket.getaddrinfo = getaddrinfo
