"""Trains one run: here, or as a process that `crews` starts."""

import os
import sys
import traceback
from pathlib import Path

import torch

from fedgap.central.distributed import Seat, join_team
from fedgap.central.epochs import train_epochs
from fedgap.central.watchdog import Watchdog
from fedgap.data.samples import SiteRows
from fedgap.federated.inline import InlineFederation
from fedgap.federated.server import train_rounds
from fedgap.processes import Mailbox, end_with_parent
from fedgap.training.devices import threads
from fedgap.training.events import Event, Listener
from fedgap.training.handover import Handover, Run, failure
from fedgap.training.stopping import Stopped, stop_on_sigterm
from fedgap.training.team import Team


def train_run(run: Run, device: torch.device, listen: Listener, team: Team | None = None) -> None:
    spec, team = run.spec, team or Team()
    with threads(spec.recipe.runtime.threads if team.size == 1 else None):
        if spec.federation:
            train_rounds(spec, run.initial(), InlineFederation(spec, run.rows(), team.tick), listen)
        else:
            train_epochs(spec, SiteRows.pooled(list(run.rows().values())), run.initial(), device, listen, team)


def main(folder: Path) -> int:
    end_with_parent()
    run, seat, events = Handover(folder).read(), Seat.from_environment(), Mailbox(folder / "events")

    def listen(event: Event) -> None:
        events.post(event.model_dump_json())

    def last_words(ticks: int, cause: str) -> None:
        values: dict[str, float] = {"rank": seat.rank, "ticks": ticks, "hung": True}
        listen(Event(run=run.spec.name, kind="failed", text=cause, values=values))

    runtime = run.spec.recipe.runtime
    watchdog = Watchdog(runtime.timeout_seconds, last_words)
    try:
        device = seat.device(runtime)
        with stop_on_sigterm(), join_team(seat, device, watchdog, folder / "meeting") as team, watchdog.armed():
            train_run(run, device, listen, team)
    except Stopped as stopped:
        return stopped.exit_status
    except Exception as error:
        traceback.print_exc()
        listen(failure(run.spec.name, error, rank=seat.rank, ticks=watchdog.ticks, hung=False))
        return 1
    return 0


if __name__ == "__main__":
    # Without the interpreter's clean-up, which can wait for ever on a peer that has died.
    os._exit(main(Path(sys.argv[1])))
