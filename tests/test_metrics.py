"""The HTTP port, and what a real Prometheus makes of it, the alert rules and the dashboard."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from kvd import Client
from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.protocol.address import Address
from tests.prometheus import Prometheus, get, tool
from tests.support import LAYOUT, eventually, keys_of, loads, offered, save
from tests.test_cli import refusal

ROOT = Path(__file__).parent.parent
RULES = ROOT / "config/alerts.yml"


@pytest.fixture(scope="module")
def scraped():
    """A daemon that has done some of everything."""
    listen = f"127.0.0.1:{free_port_pair()}"
    with ExitStack() as stack:
        daemon = ScratchDaemon(http={"listen": listen}, store={"memory": 8 * LAYOUT.block_bytes})
        stack.enter_context(daemon)
        cache = stack.enter_context(Client(daemon.runtime_dir)).allocate(LAYOUT, model="a caller's text")
        for _ in range(3):
            cache.pull(used := offered(cache, [1, 2]), [3, 4]).result()
        assert cache.pull(used, [3, 4]).exception()
        save(cache, "a", 5)
        assert cache.lookup(keys_of("a", 7)) == 5
        assert loads(cache, "a", 4)
        save(cache, "b", 5)
        cache.offer(range(20, 30))  # too many to park in RAM
        prometheus = stack.enter_context(Prometheus({"kvd": listen}, [RULES]))
        yield SimpleNamespace(daemon=daemon, listen=listen, prometheus=prometheus)


def exported(scraped):
    return set(scraped.prometheus.by("__name__", '{job="kvd"}'))


def names_in(text):
    return set(re.findall(r"(?<![:\w])(?:kvd|process)_\w+", text))


def test_the_counters_add_up_to_the_transfers_made(scraped):
    def counted(name):
        return scraped.prometheus.by("operation", f"kvd_transfer_{name} > 0")

    assert counted("submitted_total") == {"offer": 4, "pull": 4, "save": 2, "load": 1}
    assert counted("completed_total") == {"offer": 3, "pull": 3, "save": 2, "load": 1}
    assert counted("failed_total") == {"pull": 1}
    blocks = {"offer": 6, "pull": 6, "save": 10, "load": 4}
    assert counted("bytes_total") == {name: count * LAYOUT.block_bytes for name, count in blocks.items()}
    assert counted("duration_seconds_count") == counted("completed_total")
    assert counted('duration_seconds_bucket{le="30.0"}') == counted("completed_total")


def test_the_gauges_and_the_stores_counters_are_true(scraped):
    expected = {
        "kvd_healthy": 1,
        "kvd_clients": 1,
        "kvd_leases": 1,
        "kvd_cache_blocks": LAYOUT.blocks,
        'kvd_cache_busy_blocks{state="offered"}': 10,
        'kvd_queue_depth{queue="requests"}': 1,
        "kvd_store_lookup_tokens_total": 7 * LAYOUT.block_size,
        'kvd_store_hit_tokens_total{tier="ram"}': 5 * LAYOUT.block_size,
        'kvd_store_used_bytes{tier="ram"}': 8 * LAYOUT.block_bytes,
        'kvd_store_evicted_blocks_total{tier="ram"}': 2,
    }
    assert {name: scraped.prometheus.query(name)[0][1] for name in expected} == expected
    assert scraped.prometheus.query("kvd_loop_lag_seconds_count > 0")


def test_promtool_accepts_the_metrics_and_the_manual_lists_them(scraped):
    _, text = get(f"http://{scraped.listen}/metrics")
    subprocess.run([tool("promtool"), "check", "metrics"], input=text, text=True, check=True)
    assert "caller" not in text
    documented = names_in((ROOT / "docs/metrics.md").read_text())
    assert set(re.findall(r"# TYPE (kvd_\w+)", text)) == {name for name in documented if "kvd_" in name}


def test_the_rules_load_use_real_metrics_and_are_quiet(scraped):
    def rules():
        return scraped.prometheus.api("rules")["groups"][0]["rules"]

    eventually(lambda: {rule["health"] for rule in rules()} == {"ok"})
    assert len(rules()) == RULES.read_text().count("- alert:")
    for rule in rules():
        assert names_in(rule["query"]) <= exported(scraped)
        assert rule["state"] == "inactive"
        assert f"`{rule['name']}`" in (ROOT / "docs/metrics.md").read_text()


def test_every_rule_fires_on_the_trouble_that_it_names(tmp_path):
    slow = [("1.0", "0+0x40"), ("5.0", "0+9x40"), ("+Inf", "0+9x40")]
    series = {
        "up{%s}": "0x40",
        "kvd_healthy{%s}": "0x40",
        "kvd_draining{%s}": "0x40",
        "kvd_directory_down{%s}": "1x40",
        "process_start_time_seconds{%s}": "0+1x40",
        'kvd_actor_crashes_total{%s,actor="input"}': "0+1x40",
        'kvd_transfer_submitted_total{%s,operation="pull"}': "0+10x40",
        'kvd_transfer_failed_total{%s,operation="pull"}': "0+1x40",
        **{f'kvd_transfer_duration_seconds_bucket{{%s,operation="load",le="{le}"}}': n for le, n in slow},
        **{f'kvd_loop_lag_seconds_bucket{{%s,le="{le}"}}': n for le, n in slow},
        'kvd_cache_busy_blocks{%s,state="offered"}': "90x40",
        "kvd_cache_blocks{%s}": "100x40",
        'kvd_store_dropped_blocks_total{%s,tier="disk"}': "0+1x40",
        'kvd_store_damaged_blocks_total{%s,tier="disk"}': "0+1x40",
    }
    firing = {
        "expr": 'count(ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": "{}", "value": RULES.read_text().count("- alert:")}],
    }
    inputs = [
        {"series": name % 'job="kvd",instance="a"', "values": values} for name, values in series.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)


def test_every_panel_of_the_dashboard_gets_data(scraped):
    text = (ROOT / "config/dashboard.json").read_text()
    assert names_in(text) <= exported(scraped)
    scraped.prometheus.wait_for_scrape()  # a rate needs two
    for panel in json.loads(text)["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            assert scraped.prometheus.query(expression), expression


def test_http_only_reads(scraped):
    for path in ("healthz", "readyz?verbose"):
        assert get(f"http://{scraped.listen}/{path}") == (200, "healthy\n")
    assert get(f"http://{scraped.listen}/healthz", "HEAD") == (200, "")
    assert get(f"http://{scraped.listen}/metrics", "POST")[0] == 405
    assert get(f"http://{scraped.listen}/reset")[0] == 404


def test_nonsense_and_silent_callers_keep_nobody_out(scraped, stack):
    address, process = Address.parse(scraped.listen), psutil.Process(scraped.daemon.process.pid)
    for data, status in ((b"\x16\x03\x01\r\n\r\n", 400), (b"GET /".ljust(20_000, b"x"), 431)):
        with socket.create_connection(address) as raw:
            raw.sendall(data)
            assert raw.recv(4096).startswith(b"HTTP/1.1 %d" % status)
    before = process.num_fds()
    for _ in range(200):
        stack.enter_context(socket.create_connection(address))
    assert get(f"http://{scraped.listen}/healthz")[0] == 200
    assert process.num_fds() < before + 100
    assert "Traceback" not in scraped.daemon.log.read_text()


def test_an_unusable_address_is_named(scraped, stack):
    for listen, cause in ((scraped.listen, "Address already in use"), ("9420", "write HOST:PORT")):
        daemon = stack.push(ScratchDaemon(http={"listen": listen}))
        message = refusal("serve", "--config", daemon.config, "--runtime-dir", daemon.runtime_dir)
        assert re.search(f"http.listen: .*{listen}.*{cause}", message)
