"""Requests that are malformed, or slow to arrive."""

import json
import socket

from tests.security.guarded import ACL, as_token
from tests.support.cluster import Cluster


def test_a_malformed_token_header_is_not_logged_and_a_revoked_token_finishes_no_write():
    with Cluster(settings=ACL) as cluster:
        secret = cluster.put("acl/bootstrap")["SecretID"]
        cluster.server.headers = as_token(secret)
        doomed, body = cluster.put("acl/token", {"Type": "management"}), json.dumps({"Name": "late"})
        head = "PUT /v1/namespace HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\nX-Nomad-Token: {}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", cluster.server.http), timeout=60) as link:
            link.sendall(head.format(0, f"{secret}\r").encode())
            assert b" 400 " in link.recv(100)
        with socket.create_connection(("127.0.0.1", cluster.server.http), timeout=60) as link:
            link.sendall(head.format(len(body), doomed["SecretID"]).encode())
            cluster.delete(f"acl/token/{doomed['AccessorID']}")
            link.sendall(body.encode())
            assert b" 403 " in link.recv(100)
        assert secret not in cluster.server.log
