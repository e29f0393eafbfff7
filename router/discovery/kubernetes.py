"""Pods as workers. One joins once it is ready, and is drained while unready or terminating."""

from typing import NamedTuple

import structlog
import trio

from actors.findings import Cause
from actors.runtime.snapshots import Published
from messages.config import Config, DiscoverySettings, WorkerSpec
from router.config.convert import ConfigError
from router.config.discovery import found_worker, pod_labels, url_at
from router.discovery.pods import Expired, Pod, PodsApi, ca_path
from router.discovery.source import Source, SourceError, require_at_most
from router.discovery.termination import moves_at
from router.http.client import HttpClient, HttpError

log = structlog.get_logger()


class _Member(NamedTuple):
    spec: WorkerSpec
    withdrawn: bool
    moves_at: float | None


class KubernetesSource(Source):
    origin = "kubernetes"
    pause_secs = 2.0

    def __init__(self, settings: DiscoverySettings) -> None:
        super().__init__(settings)
        assert settings.kubernetes
        self._pods = settings.kubernetes
        self._members: dict[str, _Member] = {}  # by the pod's name
        self.place = f"pods {self._pods.selector} in {self._pods.namespace or 'this namespace'}"

    async def look(self) -> None:
        """Lists the pods, and follows them until the server asks for a new list."""
        # A client of its own, so that the cluster's CA vouches for nothing else.
        client = HttpClient(Published(Config(ca_cert_path=ca_path(self._pods))))
        async with trio.open_nursery() as helpers:
            helpers.start_soon(client.run)
            failure = await self._follow(PodsApi(self._pods, client))
            helpers.cancel_scope.cancel()
        if failure:
            raise failure

    async def _follow(self, api: PodsApi) -> SourceError | None:
        try:
            version = await self._list(api)
            while True:
                version = await api.watch(version, self._hear)
                await trio.sleep(0.2)  # a server that is stopping ends each watch at once
        except Expired:
            log.info("the watch expired; listing the pods again", source=self.place)
            return None
        except HttpError as error:
            return SourceError(Cause.source_kubernetes, f"the API server: {error}")
        except ConfigError as error:
            return SourceError(Cause.source_kubernetes, str(error))
        except SourceError as error:
            return error

    async def _list(self, api: PodsApi) -> str:
        members: dict[str, _Member] = {}
        joined = {spec.url for spec in self.latest.value.workers}
        token, seen = "", 0
        while True:
            page = await api.page(token)
            require_at_most(seen := seen + len(page.items))
            for pod in page.items:
                member = self._member(pod)
                if member and (not member.withdrawn or member.spec.url in joined):
                    members[pod.metadata.name] = member
                await trio.lowlevel.checkpoint()
            if not (token := page.metadata.next_page):
                self._members = members
                self._publish(live=False)  # the watch may yet be refused
                return page.metadata.resource_version

    def _hear(self, events: list[tuple[str, Pod]]) -> None:
        for kind, pod in events:
            if kind == "BOOKMARK":
                continue
            name, member = pod.metadata.name, None if kind == "DELETED" else self._member(pod)
            if member and (not member.withdrawn or name in self._members):
                self._members[name] = member
            else:
                self._members.pop(name, None)
        require_at_most(len(self._members))
        self._publish(live=True)

    def _member(self, pod: Pod) -> _Member | None:
        status = pod.status
        if not status.address or status.phase in ("Succeeded", "Failed"):
            return None  # a finished pod still shows the address, which another may have now
        url = url_at(self.settings.url, status.address, self._pods.port)
        entry = {"url": url, "labels": pod_labels(self.settings, pod.metadata.labels)}
        unready = any(c.type == "Ready" and c.status != "True" for c in status.conditions)
        withdrawn = unready or pod.metadata.deletion_timestamp is not None
        spec = found_worker(self.settings, entry, pod.metadata.name)
        return _Member(spec, withdrawn, moves_at(pod, self._pods.port))

    def _publish(self, *, live: bool) -> None:
        by_url: dict[str, _Member] = {}
        for _, member in sorted(self._members.items()):
            # On a node's own network, a pod's replacement has the same address.
            if member.spec.url not in by_url or by_url[member.spec.url].withdrawn:
                by_url[member.spec.url] = member
        withdrawn = {url: member.moves_at for url, member in by_url.items() if member.withdrawn}
        self.found((member.spec for member in by_url.values()), withdrawn, live=live)
