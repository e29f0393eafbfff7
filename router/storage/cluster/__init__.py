"""Makes a router one replica of a cluster. Imported only when one is configured."""

import secrets
from contextlib import AbstractAsyncContextManager

from actors.cluster import Cluster, Replicas, Store
from actors.runtime.snapshots import Published
from actors.subscriber.feed import key_fingerprint
from messages.cluster import ClusterStatus, Membership
from messages.config import ClusterSettings
from router.config.store import store_address
from router.storage.cluster.records import WorkerRecords
from router.storage.cluster.store import RedisStore
from router.tree import Core, Run


def join_cluster(core: Core, settings: ClusterSettings, default_name: str) -> Run:
    """Gives the cluster actor, for `core.run`."""
    address, fingerprint = store_address(settings), key_fingerprint(core.key.seed)
    replica, name = secrets.randbits(53), settings.name or default_name
    core.membership = Membership(replica, core.cluster_inbox)
    core.cluster = Published(ClusterStatus(name=name, store=str(address), state="connecting"))

    def connect() -> AbstractAsyncContextManager[Store]:
        config = core.config.value  # a reload may have changed the password
        store = RedisStore(
            store_address(config.cluster or settings), settings.namespace, fingerprint
        )
        return store.connect(config.ca_cert_path, config.connect_timeout_secs)

    actor = Cluster(
        connect,
        Replicas(replica, name, fingerprint),
        WorkerRecords(core.key.sealing),
        core.cluster_inbox,
        core.cluster,
        core.fleet,
        core.selector,
        core.registry,
        core.limiter,
    )
    return actor.run
