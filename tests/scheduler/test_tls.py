"""An error that OpenSSL still holds from another connection closes no healthy one."""

import _ssl
import ctypes

import pytest

import distrag
from tests.helpers.files import write_several
from tests.helpers.workers import pids, started


@pytest.mark.skipif(
    not hasattr(_ssl, "__file__"), reason="OpenSSL is built into this Python, where ctypes cannot call it"
)
def test_a_cluster_outlives_errors_that_were_left_behind(tmp_path, device):
    library, absent = _ssl.__file__, bytes(tmp_path / "absent")

    def leave_an_error():
        openssl = ctypes.CDLL(library)
        openssl.BIO_new_file(absent, b"r")
        return bool(openssl.ERR_peek_error())

    paths, events = write_several(tmp_path, [20, 30, 40])
    with started(device, security=True, protocol="tls://") as client:
        assert distrag.run(len, paths) == len(events)
        before = pids(client)
        assert client.run_on_scheduler(leave_an_error) and all(client.run(leave_an_error).values())
        assert distrag.run(len, paths) == len(events)
        assert pids(client) == before and len(before) == 2
