"""redfishtool and Ansible's modules run the manual's own lines, against a mock BMC on loopback."""

import base64
import json
import os
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from bios_files import patched, proliant, proliant_registry, report
from machines import ROOT

PAGE = Path(ROOT, "docs/bios.md").read_text()
SYSTEM, REGISTRY, ETAG = "/redfish/v1/Systems/1", "/redfish/v1/RegistryStore/bios", 'W/"1"'
ACCOUNT = {"user": "tester", "password": "made up"}
MENDED = {"WorkloadProfile": "Custom", "ProcAmdIoVt": "Enabled", "ProcAMDBoost": "Enabled", "MinProcIdlePower": "C6"}


class Bmc(BaseHTTPRequestHandler):
    """Takes a PATCH only if the registry allows it."""

    def do_GET(self):
        resources = {
            "/redfish": {"v1": "/redfish/v1/"},
            "/redfish/v1": {"Systems": {"@odata.id": "/redfish/v1/Systems"}},
            "/redfish/v1/Systems": {"Members": [{"@odata.id": SYSTEM}]},
            SYSTEM: {"Bios": {"@odata.id": f"{SYSTEM}/bios/"}},
            f"{SYSTEM}/bios": proliant(),
            f"{SYSTEM}/bios/settings": {"Attributes": self.server.staged},
            REGISTRY: proliant_registry(),
        }
        found = resources.get(self.path.rstrip("/"))
        self.reply(200 if found else 404, found or {"error": {"code": "Base.1.0.ResourceMissingAtURI"}})

    def do_PATCH(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        login = "Basic " + base64.b64encode(":".join(ACCOUNT.values()).encode()).decode()
        assert (self.path, self.headers["Authorization"]) == (f"{SYSTEM}/bios/settings/", login)
        self.server.staged = patched(proliant()["Attributes"], body, proliant_registry())
        self.reply(200, {"Attributes": self.server.staged})

    def reply(self, status, data):
        text = json.dumps(data).encode()
        self.send_response(status)
        for name, value in (("Content-Type", "application/json"), ("Content-Length", len(text)), ("ETag", ETAG)):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def bmc(tmp_path):
    key = str(tmp_path / "key.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bmc"]
    subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key)
    with HTTPServer(("127.0.0.1", 0), Bmc) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.staged, server.address = {}, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(command, folder, **variables):
    own = {name: value for name, value in os.environ.items() if not re.search("(?i)proxy|CA_BUNDLE", name)}
    own.update(variables, PATH=f"{ROOT}/scripts:{own['PATH']}", HOME=str(folder), LC_ALL="C.UTF-8")
    return subprocess.run(
        command, shell=True, cwd=folder, env=own, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False
    )


def test_redfishtool_fetches_the_dump_and_sends_the_body(bmc, tmp_path):
    (tmp_path / "bmc.json").write_text(json.dumps(ACCOUNT))
    lines = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE)).splitlines()
    results = [run(line, tmp_path, BMC=bmc.address, REGISTRY=REGISTRY) for line in lines]
    assert [done.returncode for done in results] == [0, 0, 1, 1, 0], [done.stderr for done in results]
    assert f"{SYSTEM}/bios/settings/" in results[3].stderr
    assert bmc.staged.items() >= MENDED.items()
    (tmp_path / "bios.json").write_text(json.dumps(bmc.staged))
    assert run(lines[2], tmp_path).returncode == 0


def test_the_play_stages_the_same_change(bmc, tmp_path):
    (tmp_path / "play.yml").write_text(re.search(r"(?ms)^```yaml\n(.*?)^```", PAGE).group(1))
    (tmp_path / "registry.json").write_text(json.dumps(proliant_registry()))
    (tmp_path / "reports").mkdir()
    report(tmp_path / "reports", name="node1.tar.gz")
    host = {"bmc": bmc.address, "bmc_user": ACCOUNT["user"], "bmc_password": ACCOUNT["password"]}
    host["ansible_python_interpreter"] = "/usr/bin/python3"
    (tmp_path / "hosts.json").write_text(json.dumps({"all": {"hosts": {"node1": host}}}))
    collections = f"{ROOT}/build/ansible/usr/lib/python3/dist-packages"
    done = run("ansible-playbook -v -i hosts.json play.yml", tmp_path, ANSIBLE_COLLECTIONS_PATH=collections)
    assert done.returncode == 0, done.stdout + done.stderr
    assert bmc.staged.items() >= MENDED.items() and "SECRET" not in done.stdout
