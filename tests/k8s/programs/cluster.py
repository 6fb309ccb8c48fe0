"""Usage: cluster.py BIN DIR. Starts etcd and an API server, and relays requests to it.

It runs where there is no network but a loopback of its own, so the tests reach the server through
it: one line of JSON on standard input for each request, and one on standard output in reply.
"""

import http.client
import json
import secrets
import ssl
import subprocess
import sys
import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

PORT = 16443
ETCD = "http://127.0.0.1:12379"
TOKEN = secrets.token_hex()
programs, directory = map(Path, sys.argv[1:])


def start(name, **flags):
    words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
    with (directory / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [programs / name, *words],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def request(method, path, body="", content_type="application/yaml"):
    context = ssl.create_default_context(cafile=directory / "apiserver.crt")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    connection = http.client.HTTPSConnection("127.0.0.1", PORT, context=context, timeout=60)
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": content_type}
    connection.request(method, path, body.encode(), headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def answer(*arguments):
    """A server that is ready still says 503 to a policy's pods until it has read their schema."""
    deadline = time.monotonic() + 60
    while (reply := request(*arguments))[0] == 503 and time.monotonic() < deadline:
        time.sleep(0.2)
    return reply


def is_ready():
    try:
        return request("GET", "/readyz")[0] == 200
    except OSError:
        return False


(directory / "tokens.csv").write_text(f"{TOKEN},tester,1,system:masters\n")
(directory / "accounts.key").write_bytes(
    rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
)
servers = [
    start(
        "etcd",
        data_dir="etcd",
        # Behind other writers to the disk, a flush can outlast its deadline for a request.
        unsafe_no_fsync="true",
        listen_client_urls=ETCD,
        advertise_client_urls=ETCD,
        listen_peer_urls="http://127.0.0.1:12380",
    ),
    start(
        "kube-apiserver",
        etcd_servers=ETCD,
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        secure_port=PORT,
        cert_dir=directory,
        token_auth_file="tokens.csv",
        endpoint_reconciler_type="none",
        service_cluster_ip_range="10.0.0.0/24",
        service_account_key_file="accounts.key",
        service_account_signing_key_file="accounts.key",
        service_account_issuer=f"https://127.0.0.1:{PORT}",
        disable_admission_plugins="ServiceAccount",
        feature_gates="MutatingAdmissionPolicy=true",
        runtime_config="admissionregistration.k8s.io/v1beta1=true",
    ),
]
while not is_ready():
    if any(server.poll() is not None for server in servers):
        sys.exit(f"a server has stopped: see the logs in {directory}")
    time.sleep(0.2)
for line in sys.stdin:
    print(json.dumps(answer(*json.loads(line))), flush=True)
