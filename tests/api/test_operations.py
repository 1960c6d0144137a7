"""Metrics, and the files in deploy/ against the running server."""

import re
import shutil
import subprocess
import threading

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers import eventually, free_port, user


def scrape(server):
    text = server.http.get("/metrics", headers={"Authorization": f"Bearer {server.admin_key}"}).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_metrics_count_what_happened_and_hold_no_client_text(serve):
    server = serve()
    for control in ("", "", "no-cache"):
        server.ask("Zebra?", model="zebra", user="zebra", headers={"Cache-Control": control})
    server.ask("Zebra?", n=2)
    eventually(lambda: server.service.activity.refusals)
    samples = scrape(server)
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    assert values["cag_requests_total", "default", "full", "miss"] == 2
    assert values["cag_first_token_seconds_count", "default", "exact"] == 1
    buckets = [s for s in samples if s.name == "cag_request_seconds_bucket"]
    counts = {s.labels["le"]: s.value for s in buckets if s.labels["cache"] == "miss"}
    assert (counts["120.0"], counts["+Inf"], sorted(counts.values())) == (2, 2, [*counts.values()])
    assert values["cag_generated_tokens_total", "default"] == 10
    assert values["cag_saved_tokens_total", "default"] == 5
    assert values["cag_forced_misses_total", "default"] == 1
    assert values["cag_unanswered_total", "400", "default"] == 1
    assert "zebra" not in str(samples).lower()


def test_a_problem_with_no_metric_of_its_own_is_counted(serve):
    def warnings():
        counts = {s.labels["severity"]: s.value for s in scrape(server) if s.name == "cag_problems"}
        return counts["warning"]

    server = serve()
    assert warnings() == 0
    (server.folder / "cag.toml").write_text("not TOML")
    server.admin("reload", {})
    assert warnings() == 1


@pytest.mark.parametrize("name", ["alerts.yml", "grafana-dashboard.json"])
def test_the_dashboard_and_alerts_use_real_metrics_and_labels(serve, pytestconfig, name):
    server = serve()
    server.ask("Hi")
    server.ask("Hi", n=2)
    eventually(lambda: server.service.activity.refusals)
    labels = {sample.name: set(sample.labels) for sample in scrape(server)}
    text = (pytestconfig.rootpath / "deploy" / name).read_text()
    used = re.findall(r"(cag_\w+)(?:\{(.*?)\})?", text)
    assert len(used) > 5
    for metric, selector in used:
        assert set(re.findall(r"(\w+)=", selector)) <= labels[metric]


def test_it_streams_behind_nginx_under_a_sub_path(serve, pytestconfig, tmp_path):
    if not shutil.which("nginx"):
        pytest.skip("nginx is not installed")
    server, port, go_on = serve(api_key="key"), free_port(), threading.Event()
    server.engine.script = lambda call: ["First", go_on, " last."]
    location = (pytestconfig.rootpath / "deploy/nginx.conf").read_text()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid {tmp_path}/nginx.pid; events {{}}
        http {{ access_log off; {"".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)}
        server {{ listen 127.0.0.1:{port}; {location.replace(":8000", f":{server.port}")} }} }}"""
    )
    base = f"http://127.0.0.1:{port}/handbook"
    with (
        subprocess.Popen(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as nginx,
        httpx2.Client(base_url=base, headers={"Authorization": "Bearer key"}, timeout=20) as http,
    ):
        try:
            eventually((tmp_path / "nginx.pid").exists)
            body = {"messages": user("Hi"), "stream": True}
            with http.stream("POST", "/v1/chat/completions", json=body) as reply:
                lines = reply.iter_lines()
                assert next(line for line in lines if "First" in line)
                go_on.set()
                assert "[DONE]" in "".join(lines)
            assets = re.findall(r'(?:src|href)="(static/[^"]+)"', http.get("/").text)
            assert {http.get(asset).status_code for asset in assets} == {200}
            assert http.get("/openapi.json").json()["servers"] == [{"url": "."}]
        finally:
            nginx.terminate()
