"""The manifests, against Kubernetes' schema and against kvd itself."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvd.daemon.config import load_config

ROOT = Path(__file__).parent.parent
TEXT = "\n---\n".join(path.read_text() for path in sorted(ROOT.glob("config/kubernetes/*.yaml")))
CONFIG_MAP, DAEMON_SET, ENGINE = MANIFESTS = list(yaml.safe_load_all(TEXT))
POD = DAEMON_SET["spec"]["template"]["spec"]
(DAEMON,) = POD["containers"]


@pytest.mark.parametrize("version", ["1.30", "1.34"])
def test_the_manifests_fit_the_schema(version):
    for manifest in MANIFESTS:
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(ENGINE | {"spec": ENGINE["spec"] | {"volume": []}}, version, strict=True)


def test_they_need_no_privilege_and_meet_in_one_directory():
    assert not re.search(r"hostIPC|hostPID|hostNetwork|privileged:|\badd:", TEXT)
    assert "nvidia.com/gpu" not in str(DAEMON["resources"])
    assert POD["volumes"][0] == ENGINE["spec"]["volumes"][0]
    assert POD["securityContext"]["runAsGroup"] in ENGINE["spec"]["securityContext"]["supplementalGroups"]
    assert json.loads(ENGINE["spec"]["containers"][0]["args"][0])["kv_connector"] == "KvdConnector"


def test_the_config_loads_and_names_the_containers_ports(tmp_path):
    (tmp_path / "kvd.toml").write_text(CONFIG_MAP["data"]["kvd.toml"])
    config, ports = (
        load_config(tmp_path / "kvd.toml"),
        {p["name"]: p["containerPort"] for p in DAEMON["ports"]},
    )
    assert (config.peer.listen, config.http.listen) == (
        f"POD_IP:{ports['control']}",
        f"POD_IP:{ports['metrics']}",
    )


def test_the_liveness_probe_passes_only_with_a_daemon(daemon, tmp_path):
    command = [sys.executable, "-m", *DAEMON["livenessProbe"]["exec"]["command"]]
    for directory, code in ((daemon.runtime_dir, 0), (tmp_path, 1)):
        assert (
            subprocess.run(command, env=os.environ | {"KVD_RUNTIME_DIR": str(directory)}).returncode == code
        )


def test_the_image_is_built_from_what_exists():
    text = (ROOT / "config/Containerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/src\[(.*)\]", text)[1].split(",")) <= extras.keys()
    assert all((ROOT / name).exists() for line in re.findall(r"COPY (.*) ", text) for name in line.split())
