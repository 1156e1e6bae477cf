"""The server inside NVFlare's simulator: a `Federation` whose requests are NVFlare tasks."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from nvflare.apis.shareable import Shareable

from fedgap.federated.flare import garbage, topics
from fedgap.federated.flare.carrier import Carrier
from fedgap.federated.messages import Message, Reply, Request, SiteFailed, from_bytes

_HELD = Message(Reply())
_LEAST_SECONDS = 120


class FederationController(Carrier):
    """A subclass's `control_flow` calls `connect`, then hands itself to `train_rounds`."""

    engine = "nvflare"

    def __init__(self) -> None:
        super().__init__()
        self._replies: dict[str, Message[Reply]] = {}

    def connect(self, clients: Mapping[str, str], timeout_seconds: float, with_begin: Mapping[str, Any]) -> None:
        """`clients` gives each site's name in NVFlare."""
        self._clients, self._timeout, self._with_begin = clients, timeout_seconds, with_begin
        garbage.start_run()

    @property
    def idle(self) -> bool:
        """Whether every site has answered, and so could start another run."""
        return not self.unanswered

    def exchange(self, request: Message[Request], sites: tuple[str, ...]) -> Iterator[tuple[str, Message[Reply]]]:
        clients, begins = [self._clients[site] for site in sites], request.header.action == "begin"
        self._replies = {}
        self.post(request.to_bytes(), clients, self._with_begin if begins else {})
        # Starting a site means importing PyTorch, which a short time-out is not meant to bound.
        timeout = max(self._timeout, _LEAST_SECONDS) if begins else self._timeout
        for site, client in zip(sites, clients, strict=True):
            with self.changed:
                while client not in self._replies:
                    self.changed.wait(0.25)
                    self._raise_for_any_failure(sites, timeout)
                self._raise_for_any_failure(sites, timeout)
                reply = self._replies.pop(client)
            yield site, self._fetch(client) if reply is _HELD else reply

    def receive(self, client: str, content: bytes | None) -> None:
        self._replies[client] = _HELD if content == topics.HELD else _parsed(content)

    def _fetch(self, client: str) -> Message[Reply]:
        """In its turn, so that the server holds one site's update at a time."""
        garbage.free_payloads()
        engine, seconds = self._context.get_engine(), max(self._timeout, _LEAST_SECONDS)
        answers = engine.send_aux_request([client], topics.FETCH, Shareable(), seconds, engine.new_context())
        return _parsed((answers.get(client) or {}).pop(topics.MESSAGE, None))

    def _raise_for_any_failure(self, sites: tuple[str, ...], timeout: float) -> None:
        """A failure does not wait for the sites before it, whose round may take an hour."""
        if any(reply.header.error for reply in self._replies.values()):
            self.changed.wait_for(lambda: self.idle, 3)
        for site in sites:
            client = self._clients[site]
            if client in self._replies and (error := self._replies[client].header.error):
                raise SiteFailed(site, error, self._replies[client].header.diverged)
            if client in self.unanswered and time.monotonic() - self.progress_at[client] > timeout:
                raise SiteFailed(site, f"it made no progress for {timeout:g} s (`runtime.timeout_seconds`).")


def _parsed(content: bytes | None) -> Message[Reply]:
    try:
        return from_bytes(bytes(content or b""), Reply)
    except Exception:
        return Message(Reply(error="NVFlare returned no readable answer."))
