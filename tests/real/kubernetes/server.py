"""A real kube-apiserver and etcd, on loopback. No kubelet runs, so the tests play its part."""

import json
import os
import secrets
import ssl
import subprocess
import time
from contextlib import suppress
from http.client import HTTPSConnection
from pathlib import Path

import trustme
import yaml

from tests.support.command import free_ports
from tests.support.paths import ROOT

INSTALLED = Path(os.environ.get("WARMROUTE_TEST_KUBERNETES", "")) / "bin"
MANIFESTS = sorted((ROOT / "deploy" / "kubernetes").glob("*.yaml"))


def manifests():
    return [each for path in MANIFESTS for each in yaml.safe_load_all(path.read_text())]


class ApiServer:
    def __init__(self, folder):
        self.port, etcd_port, peer_port = free_ports(3)
        self.url, self.ca_path = f"https://127.0.0.1:{self.port}", folder / "ca.crt"
        self._folder, self._token = folder, secrets.token_hex()
        self._etcd_url, peer = (f"http://127.0.0.1:{port}" for port in (etcd_port, peer_port))
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_path)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        self._tls = ssl.create_default_context(cafile=self.ca_path)
        self._server = None
        self._etcd = self._run(
            "etcd",
            f"--listen-client-urls={self._etcd_url} --advertise-client-urls={self._etcd_url} "
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} "
            f"--initial-cluster=default={peer} --data-dir=etcd",
        )

    def _run(self, program, flags):
        with open(self._folder / f"{program}.log", "ab") as log:
            command = [INSTALLED / program, *flags.split()]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

    def start(self):
        # Without the watch cache, compacting etcd is what expires a watch.
        self._server = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url} --secure-port={self.port} --bind-address=127.0.0.1 "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --watch-cache=false "
            "--tls-cert-file=server.crt --tls-private-key-file=server.key --cert-dir=. "
            "--token-auth-file=tokens.csv --authorization-mode=RBAC "
            "--service-account-key-file=server.key --service-account-signing-key-file=server.key "
            f"--service-account-issuer={self.url} --service-cluster-ip-range=10.0.0.0/24",
        )
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._server.poll() is None:
            with suppress(OSError):
                if self.request("GET", "/readyz")[0] == 200:
                    return
            time.sleep(0.2)
        raise RuntimeError((self._folder / "kube-apiserver.log").read_text()[-3000:])

    def stop(self):
        self._server.kill()
        self._server.wait()

    def close(self):
        for process in filter(None, (self._server, self._etcd)):
            process.kill()
            process.wait()

    def request(self, method, path, body=None, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {token or self._token}", "content-type": kind}
        connection = HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=30)
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read(), reply.headers.get("warning")
        finally:
            connection.close()

    def call(self, method, path, body=None):
        status, content, warning = self.request(method, path, body)
        assert status < 300 and not warning, (status, content, warning)
        return json.loads(content)

    def compact(self):
        """Forget all history, as the server itself does every five minutes."""
        version = self.call("GET", "/api/v1/namespaces")["metadata"]["resourceVersion"]
        command = [INSTALLED / "etcdctl", f"--endpoints={self._etcd_url}", "compact", version]
        subprocess.run(command, check=True, timeout=30)


class Namespace:
    """It holds all of the manifests."""

    def __init__(self, server):
        self.server, self.name = server, f"llm-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        server.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        server.call("POST", f"{self.path}/serviceaccounts", {"metadata": {"name": "default"}})
        for manifest in manifests():
            server.call("POST", self.path_for(manifest), manifest)

    def path_for(self, manifest):
        api = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
        plural = f"{manifest['kind'].lower()}s".replace("ys", "ies")
        return f"{api}/namespaces/{self.name}/{plural}?fieldValidation=Strict"

    def token(self, account="warmroute"):
        made = self.server.call(
            "POST", f"{self.path}/serviceaccounts/{account}/token", {"spec": {}}
        )
        return made["status"]["token"]

    def add_pod(self, name, address=None, ready=True, **labels):
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        pod = {"metadata": {"name": name, "labels": {"app": "vllm"} | labels}, "spec": spec}
        self.server.call("POST", f"{self.path}/pods", pod)
        if address:
            self.set_status(name, ready, phase="Running", podIP=address, podIPs=[{"ip": address}])

    def set_status(self, name, ready, **status):
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        self.server.call("PATCH", f"{self.path}/pods/{name}/status", {"status": status})

    def delete_pod(self, name, grace_secs=0):
        self.server.call("DELETE", f"{self.path}/pods/{name}?gracePeriodSeconds={grace_secs}")
