"""A store's own Prefect server starts the services for automations only if the store has one."""

import sqlite3
from contextlib import closing

import pytest

from trailvec.flows.server import _build_environment


@pytest.mark.real_flows
def test_automations_run_in_an_ephemeral_server_once_the_store_has_one(prefect_url, prefect_store, tmp_path):
    def has_trigger_service(is_full=False):
        environment = _build_environment(tmp_path, "http://127.0.0.1:1", is_full)
        return "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED" not in environment

    assert not has_trigger_service()
    with (
        closing(sqlite3.connect(prefect_store / "prefect" / "prefect.db")) as source,
        closing(sqlite3.connect(tmp_path / "prefect.db", autocommit=True)) as connection,
    ):
        source.backup(connection)
        assert not has_trigger_service()
        assert has_trigger_service(is_full=True)
        connection.execute(
            "insert into automation (name, description, trigger, actions) values ('alert', '', '{}', '[]')"
        )
    assert has_trigger_service()
