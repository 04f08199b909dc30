"""Direct reads of the store's database agree with MLflow's client."""

from commands import open_test_registry

from trailvec.registry.local_versions import LocalModelRegistry
from trailvec.registry.versions import ModelRegistry


def read_state(registry):
    versions = registry.list_versions()
    return {
        "versions": versions,
        "by_number": [registry.get_version(number) for number in (None, 1, 2, 3, 4)],
        "locations": [registry.get_storage_location(version.number) for version in versions],
        "aliases": registry.get_aliases(),
        "tags": registry.get_tags(),
    }


def test_sql_reads_equal_the_clients_with_deleted_versions_and_other_models(tmp_path):
    with open_test_registry(create=True) as registry:
        assert isinstance(registry, LocalModelRegistry)
        client, reference = registry.client, ModelRegistry(registry.client, registry.settings)
        assert read_state(registry) == read_state(reference)
        for name in (registry.name, "other"):
            client.create_registered_model(name, {"owner": name})
            for tags in ({"gate": f'"{name}" ü\n', "empty": "", "number": "1"}, {"gate": "deleted"}, {}):
                client.create_model_version(name, (tmp_path / name).as_uri(), "0" * 32, tags)
        client.set_registered_model_alias(registry.name, "champion", "3")
        client.set_registered_model_alias(registry.name, "challenger", "2")
        client.set_registered_model_alias("other", "champion", "1")
        client.delete_model_version(registry.name, "2")
        state = read_state(registry)
        assert state == read_state(reference)
        assert [version.number for version in state["versions"]] == [3, 1]
