"""A real Prometheus on loopback, for tests. `make tools` puts one into .tools; one on PATH does too."""

import json
import os
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from kvd.cli.scratch import free_port_pair
from tests.support import eventually

_TOOLS = Path(__file__).parent.parent / ".tools/usr/bin"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tool(name):
    found = shutil.which(name, path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is not installed: run `make tools`"
    return found


def get(url, method="GET"):
    """The status and the body."""
    try:
        response = _direct.open(urllib.request.Request(url, method=method), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


class Prometheus:
    """`with Prometheus({"kvd": "127.0.0.1:9420"})` returns once it has scraped each job's target."""

    def __init__(self, targets, rules=()):
        self._targets = targets
        self._directory = tempfile.TemporaryDirectory(prefix="prometheus-")
        self._address = f"127.0.0.1:{free_port_pair()}"
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(path) for path in rules],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in targets.items()
            ],
        }

    def api(self, path, **parameters):
        status, body = get(f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, expression):
        """Each series of the result, as its labels and its value."""
        return [
            (row["metric"], float(row["value"][1])) for row in self.api("query", query=expression)["result"]
        ]

    def by(self, label, expression):
        return {labels[label]: value for labels, value in self.query(expression)}

    def wait_for_scrape(self):
        """Afterwards, queries see all that happened before this call."""
        now = float(self.api("query", query="time()")["result"][1])
        eventually(lambda: len(self.query(f"timestamp(up) > {now} and up == 1")) == len(self._targets), 60)

    def __enter__(self):
        directory = Path(self._directory.name)
        (directory / "prometheus.yml").write_text(json.dumps(self._config))  # JSON is YAML
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"
        self._process = subprocess.Popen(
            [tool("prometheus"), *options, f"--web.listen-address={self._address}"], cwd=directory
        )
        try:
            eventually(self._is_ready, 60)
            self.wait_for_scrape()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def _is_ready(self):
        assert self._process.poll() is None, "Prometheus has exited; its standard error says why"
        try:
            return get(f"http://{self._address}/-/ready")[0] == 200
        except OSError:
            return False
