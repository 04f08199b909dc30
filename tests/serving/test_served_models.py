"""Several models in one server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
from commands import run_command, wait_until
from model_server import start_trailvec_server
from synthetic_models import with_metadata

SESSION = ["boots-0", "socks-new", "socks-1"]


def test_each_named_model_responds_and_reloads_independently(plain_model, catalog_model, tmp_path):
    with_metadata(plain_model, model_version=1).save(tmp_path / "plain")
    with_metadata(catalog_model, model_version=5).save(tmp_path / "shop")
    expected_responses = {
        name: {"version": version, "results": [result.to_dict() for result in model.recommend([SESSION])[0]]}
        for name, version, model in [("plain", 1, plain_model), ("shop", 5, catalog_model)]
    }
    expected_responses[None] = expected_responses["plain"]
    flags = ["--name", f"plain={tmp_path / 'plain'}", "--name", f"shop={tmp_path / 'shop'}", "--workers", 1]
    with start_trailvec_server(*flags) as server, httpx.Client(base_url=server.url, timeout=60) as client:

        def fetch_list(name):
            return client.post("/recommend", json={"items": SESSION, "model": name}).json()

        names = [None, "plain", "shop"] * 8
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(fetch_list, names)) == [expected_responses[name] for name in names]
        assert fetch_list("other")["error"] == "Unknown model 'other'. This server has: plain, shop."
        assert client.post("/similar", json={"item": "nothing", "model": "shop"}).json()["version"] == 5

        with_metadata(catalog_model, model_version=6).save(tmp_path / "shop")
        wait_until(lambda: fetch_list("shop")["version"] == 6)
        assert client.get("/health").json()["models"] == {
            "plain": {"version": 1, "problem": None},
            "shop": {"version": 6, "problem": None},
        }
        assert 'trailvec_served_version{model="shop"} 6.0' in client.get("/metrics").text


def test_a_repeated_name_is_rejected():
    assert "given twice" in run_command("serve", "--name", "shop", "--name", "shop=3", status=2)
