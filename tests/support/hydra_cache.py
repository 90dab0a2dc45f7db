"""Memoisation of the two pure steps of Hydra's composition, which outlast a small job.

Overrides are still parsed and applied for every command line. Nothing is cached while the search
path includes a test's own directory.
"""

import pickle

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository


def cache_bundled_configs(monkeypatch):
    load_file = ConfigRepository.load_config
    merge_files = ConfigLoaderImpl._compose_config_from_defaults_list
    serialized_results = {}

    def get_cached_result(repository, key, compute):
        sources = [(source.scheme(), source.path) for source in repository.get_sources()]
        if any(scheme == "file" for scheme, _ in sources):
            return compute()
        if (key := (*sources, key)) in serialized_results:
            return pickle.loads(serialized_results[key])
        if (result := compute()) is not None:
            serialized_results[key] = pickle.dumps(result)
        return result

    def load_cached(self, config_path):
        return get_cached_result(self, config_path, lambda: load_file(self, config_path))

    def merge_cached(self, defaults, repo):
        key = tuple((default.config_path, default.package) for default in defaults)
        return get_cached_result(repo, key, lambda: merge_files(self, defaults, repo))

    monkeypatch.setattr(ConfigRepository, "load_config", load_cached)
    monkeypatch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_cached)
