"""Which client keys share a prefix cache, and the settings under which that cannot hold."""

from collections import defaultdict

from messages.config import ClientKey, Config
from router.config.convert import ConfigError

SHARING_REMEDY = "set share_cache = true, and give no key isolate_cache = true or a cache_group"


def isolated_groups(config: Config) -> list[list[ClientKey]]:
    """The keys of each cache that is kept apart. All other keys share the engines' common one."""
    groups = defaultdict[tuple[str, str], list[ClientKey]](list)
    for key in (keys := config.keys):
        if key.cache_group:
            groups["group", key.cache_group].append(key)
        elif key.isolate_cache or (key.isolate_cache is None and not config.share_cache):
            groups["key", key.key].append(key)
    # A group that holds every key has nobody to be kept from.
    return [each for each in groups.values() if len(each) < len(keys) or each[0].isolate_cache]


def check_isolation(config: Config) -> None:
    """`config.workers` must hold all the listed workers."""
    for i, key in enumerate(config.client_keys):
        if key.cache_group and key.isolate_cache is not None:
            raise ConfigError(f"client_keys[{i}].isolate_cache", "cannot be set with cache_group")
    isolated = [key for group in isolated_groups(config) for key in group]
    workers = (*config.workers, *config.discovery)
    over_grpc = [each for each in config.workers if each.transport == "grpc"]
    over_grpc += [each for each in config.discovery if (each.dns or each.url).startswith("grpc")]
    over_http = [each for each in workers if each not in over_grpc]
    if not isolated or not all(each.models for each in over_http):  # it may serve any model
        return
    served = {model for each in over_http for model in each.models}
    for worker in over_grpc:
        for model in worker.models or (() if over_http else (None,)):
            users = (key for key in isolated if _may_name(key, model, config))
            if model not in served and (user := next(users, None)):
                whose = f"the workers of {model!r}" if model else "all the workers"
                raise ConfigError(
                    "",
                    f"{whose} use gRPC, which cannot keep the cache of the key {user.name!r} apart:"
                    f" add an HTTP worker, or {SHARING_REMEDY}",
                )


def _may_name(key: ClientKey, model: str | None, config: Config) -> bool:
    if key.models is None or model is None:
        return key.models != ()
    return any(config.aliases.get(name, name) == model for name in key.models)
