"""The process that `simulation` starts: NVFlare's simulator, with a controller that trains the runs it is handed."""

import json
import logging
import os
import shlex
import sys
import time
from pathlib import Path

from nvflare import SimulatorRunner
from nvflare.apis.fl_context import FLContext
from nvflare.apis.signal import Signal

from fedgap.federated.flare import topics
from fedgap.federated.flare.controller import FederationController
from fedgap.federated.flare.simulation import FOLDER_VARIABLE, STOP_FILE, client_name
from fedgap.federated.server import train_rounds
from fedgap.files import folder_name
from fedgap.processes import Mailbox, end_with_parent
from fedgap.training.events import Event
from fedgap.training.handover import Handover, failure
from fedgap.training.stopping import ask_to_stop


class SimulationController(FederationController):
    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        end_with_parent()
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        self._events, orders = Mailbox(self._folder / "events"), Mailbox(self._folder / "orders")
        while not abort_signal.triggered:
            for line in orders.new_lines():
                self._train(Handover(Path(json.loads(line))))
            time.sleep(0.02)

    def _train(self, handover: Handover) -> None:
        run = handover.spec()
        clients = {site: client_name(number) for number, site in enumerate(_sites(self._folder))}
        places = {
            clients[site]: [number, str(handover.rows_file(number)), str(run.checkpoints / folder_name(site))]
            for number, site in enumerate(run.sites)
        }
        self.connect(clients, run.recipe.runtime.timeout_seconds, {topics.PLACES: places})
        try:
            train_rounds(run, handover.initial(), self, self._report)
        except Exception as error:
            logging.getLogger(__name__).exception("The run failed.")
            self._report(failure(run.name, error, idle=self.idle))
        else:
            self._report(Event(run=run.name, kind="finished", values={"idle": True}))

    def _report(self, event: Event) -> None:
        self._events.post(event.model_dump_json())
        if (self._folder / STOP_FILE).exists():
            ask_to_stop()


def _sites(folder: Path) -> list[str]:
    return list(json.loads((folder / "sites.json").read_bytes()))


def main() -> None:
    end_with_parent()
    folder = Path(os.environ[FOLDER_VARIABLE])
    clients = [client_name(number) for number in range(len(_sites(folder)))]
    # NVFlare joins this into a command line and splits that again, which breaks a path with spaces.
    sys.executable = shlex.quote(sys.executable)
    # With fewer threads than sites, every task would get a new process.
    runner = SimulatorRunner(
        str(folder / "job"),
        str(folder / "workspace"),
        clients=",".join(clients),
        threads=len(clients),
        max_clients=len(clients),
        log_config="WARNING",
    )
    sys.exit(runner.run())


if __name__ == "__main__":
    main()
