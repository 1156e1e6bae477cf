"""A site inside an NVFlare client process."""

import logging
import time
from pathlib import Path

import torch
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedgap.data.samples import SiteRows
from fedgap.errors import has_diverged
from fedgap.federated.flare import garbage, topics
from fedgap.federated.flare.calling import await_task, tell_server
from fedgap.federated.messages import Message, Reply, Request, from_bytes
from fedgap.federated.site import Site
from fedgap.processes import end_with_parent
from fedgap.training.devices import device_for
from fedgap.training.handover import describe_error

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 1.0


class SiteExecutor(Executor):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._site: Site | None = None
        self._context: FLContext | None = None
        self._heard_at = 0.0
        self._held = b""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            end_with_parent()
            fl_ctx.get_engine().register_aux_message_handler(topics.FETCH, self._hand_over)
        elif event_type == EventType.BEFORE_PULL_TASK:
            await_task(fl_ctx)

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        self._context, self._heard_at = fl_ctx, time.monotonic()
        try:
            request = from_bytes(bytes(shareable.pop(topics.MESSAGE)), Request)
            if request.header.action == "begin":
                self._site = None  # Frees the last run's network first.
                self._site = self._new_site(request.header, shareable, fl_ctx.get_identity_name())
                garbage.start_run()
            assert self._site
            reply = self._site.answer(request)
        except (Exception, SystemExit) as error:
            logging.getLogger(__name__).exception("The site failed.")
            reply = Message(Reply(error=describe_error(error), diverged=has_diverged(error)))
        if len(content := reply.to_bytes()) > topics.MOST_BYTES_SENT_UNASKED and not reply.header.error:
            self._held, content = content, topics.HELD
            garbage.free_payloads()
        return Shareable({topics.MESSAGE: content})

    def _hand_over(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        content, self._held = self._held, b""
        return Shareable({topics.MESSAGE: content})

    def _new_site(self, begin: Request, shareable: Shareable, client: str) -> Site:
        assert begin.recipe
        number, rows, checkpoints = shareable[topics.PLACES][client]
        if threads := begin.recipe.runtime.threads:
            torch.set_num_threads(threads)
        device = device_for(begin.recipe.runtime, number)
        return Site(begin, SiteRows.load(Path(rows)), Path(checkpoints), device, self._show_life)

    def _show_life(self) -> None:
        if time.monotonic() - self._heard_at >= _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self._heard_at = time.monotonic()
            tell_server(self._context, topics.PROGRESS)
