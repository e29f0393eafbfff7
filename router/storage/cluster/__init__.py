"""Makes a router one replica of a cluster. Imported only when one is configured."""

import secrets
from contextlib import AbstractAsyncContextManager
from functools import partial

from actors.cluster import ClusterLink, ReplicaRoll
from actors.runtime.snapshots import Published
from actors.subscriber.feed import key_fingerprint
from messages.cluster import ClusterStatus
from messages.config import ClusterSettings, Config
from messages.memory import MEMORY_VERSION
from router.config.store import store_address
from router.storage.cluster.memory_channel import MemoryChannel
from router.storage.cluster.records import WorkerRecords
from router.storage.cluster.store import RedisStore
from router.storage.memories import SealedMemories
from router.storage.shared_key import SharedKey


def cluster_link(
    config: Published[Config], settings: ClusterSettings, key: SharedKey, default_name: str
) -> ClusterLink:
    fingerprint, name = key_fingerprint(key.seed), settings.name or default_name
    connect = partial(_connect, config, settings, fingerprint, None)
    roll = ReplicaRoll(secrets.randbits(53), name, fingerprint)
    status = ClusterStatus(name=name, store=str(store_address(settings)), state="connecting")
    return ClusterLink(connect, roll, WorkerRecords(key.sealing), Published(status))


def other_replicas(
    config: Published[Config], settings: ClusterSettings, key: SharedKey, memories: SealedMemories
) -> MemoryChannel:
    """It has a connection of its own, so that its large messages delay no booking."""
    channel = f"memories-v{MEMORY_VERSION}"
    connect = partial(_connect, config, settings, key_fingerprint(key.seed), channel)
    return MemoryChannel(connect, memories)


def _connect(
    config: Published[Config], settings: ClusterSettings, fingerprint: str, aside: str | None
) -> AbstractAsyncContextManager[RedisStore]:
    latest = config.value  # a reload may have changed the password
    address = store_address(latest.cluster or settings)
    store = RedisStore(address, settings.namespace, fingerprint, aside)
    return store.connect(latest.ca_cert_path, latest.connect_timeout_secs)
