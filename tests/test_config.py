import re
from ipaddress import ip_network
from pathlib import Path

import pytest

from kvd.daemon.config import PeerConfig, described_keys, load_config
from kvd.daemon.peering import peer_settings
from kvd.protocol.errors import ConfigError

ROOT = Path(__file__).parent.parent
PEER = '[peer]\nlisten = "127.0.0.1:7420"\nkey_file = "k"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "kvd.toml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "kvd.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[handoff]\nleese = 3", r"unknown key 'handoff.leese'; did you mean handoff.lease\?"),
        ("lease = 3", r"unknown key 'lease'; did you mean handoff.lease\?"),
        ("colour = 3", "unknown key 'colour'; the keys are runtime_dir, "),
        ('[handoff]\nlease = "30s"', "handoff.lease: .*; write seconds"),
        ("[handoff]\nlease = 0", "handoff.lease: .*; write seconds"),
        ("[handoff]\nlease = nan", "handoff.lease: .*; write seconds"),
        ("peer = 1", r"peer: .*; write a \[peer\] table"),
        ('[peer]\nlisten = "127.0.0.1:1"', "peer.key_file is missing; write .*kvd keygen"),
        (PEER + 'allow = "10.0.0.0/8"', "peer.allow: .*; write a list"),
        (PEER + "allow = [10]", "peer.allow: .*; write a list"),
        ("[handoff\n", r"not valid TOML.*line 1.*'\[handoff'"),
        ("[handoff]\nlease =\N{NO-BREAK SPACE}3", "line 2.*has a no-break space"),
        ("runtime_dir = \u201c/run/kvd\u201d", "line 1.*has a left double quotation mark"),
        ("ab" * 32 + "\n", r"not valid TOML.*column 65\)$"),
        ('runtime_dir = "~no such user/kvd"', "names no user's home"),
        ("[http]", "http.listen is missing; write"),
        ('[tracing]\nendpoint = "collector:4318"', "tracing.endpoint: .*; write a URL"),
    ],
)
def test_a_mistake_is_named_with_what_to_write(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


def test_a_file_from_windows_reads_the_same_or_says_why_not(tmp_path):
    assert load(tmp_path, PEER.replace("\n", "\r\n"), "utf-8-sig") == load(tmp_path, PEER)
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(tmp_path, PEER, "utf-16")


def test_paths_are_relative_to_the_file(tmp_path):
    assert load(tmp_path, PEER).peer.key_file == str(tmp_path / "k")


def test_the_example_loads_and_it_and_the_manual_have_every_key():
    load_config(ROOT / "config/kvd.toml")
    example, manual = (ROOT / "config/kvd.toml").read_text(), (ROOT / "docs/config.md").read_text()
    for key, description in described_keys().items():
        if not description.endswith("table"):
            assert f"{key.rpartition('.')[2]} = " in example
            assert f"`{key}`" in manual
    assert set(re.findall(r"^\| `([\w.]+)` \|", manual, re.MULTILINE)) <= described_keys().keys()


def test_the_example_loads_with_every_line_switched_on(tmp_path):
    example = re.sub(
        r"^# (?=\[\w+\]$|\w+ = )", "", (ROOT / "config/kvd.toml").read_text(), flags=re.MULTILINE
    )
    config = load(tmp_path, example)
    assert None not in (config.peer, config.http, config.tracing, config.store.disk)


def settings(key_file, **keys):
    return peer_settings(PeerConfig(**{"listen": "127.0.0.1:7420", "key_file": str(key_file)} | keys))


def test_by_default_a_daemon_dials_only_its_own_network(key_file):
    assert settings(key_file).allow == [ip_network("127.0.0.0/8")]
    assert settings(key_file, listen="[::1]:7420").allow == [ip_network("::1/128")]


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [("node-1", "node-1:7420"), ("node-1:80", "node-1:80"), ("::1", "[::1]:7420"), ("[::1]", "[::1]:7420")],
)
def test_advertise_takes_the_listening_port_unless_it_has_one(key_file, advertise, expected):
    assert str(settings(key_file, advertise=advertise).advertise) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transport": "nixl"}, "neither encrypts.*write encrypt = false"),
        ({"listen": "0.0.0.0:7420"}, "wildcard.*advertise.*allow"),
        ({"listen": "[::]:7420", "advertise": "node"}, "wildcard.*advertise.*allow"),
        ({"listen": "127.0.0.1"}, "peer.listen: .*write HOST:PORT"),
        ({"listen": "127.0.0.1:65535"}, "peer.listen: .*65534"),
        ({"allow": ["10.0.0.*"]}, "peer.allow: .*not a network"),
    ],
)
def test_unusable_peer_settings_are_named(key_file, keys, message):
    with pytest.raises(ConfigError, match=message):
        settings(key_file, **keys)


def test_a_missing_weak_or_public_key_is_refused(tmp_path):
    path = tmp_path / "key"
    with pytest.raises(ConfigError, match="No such file"):
        settings(path)
    path.write_text("hunter2")
    with pytest.raises(ConfigError, match="not 64 hex digits"):
        settings(path)
    path.write_text("ab" * 32 + "\r\n")
    path.chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        settings(path)
    path.chmod(0o640)
    settings(path)
