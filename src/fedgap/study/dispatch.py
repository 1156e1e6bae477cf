"""Sends each run to where it trains: this process, processes of its own, or NVFlare."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedgap.config.training import Runtime
from fedgap.errors import InputError, counted
from fedgap.federated.flare.simulation import train_simulated
from fedgap.study.crews import train_in_crews
from fedgap.study.worker import train_run
from fedgap.training.devices import device_for, gpu_count
from fedgap.training.events import Event, Listener
from fedgap.training.handover import Run, failure
from fedgap.training.stopping import Stopped, stop_on_sigterm, stop_requested


def check_devices(runs: Sequence[Run], runtime: Runtime) -> None:
    gpus = gpu_count(runtime)
    for run in runs:
        if 0 < gpus < run.processes:
            raise InputError(
                f"arms.{run.spec.origin.arm}.processes is {run.processes}, but this machine has {counted(gpus, 'GPU')} "
                "and each process needs its own. Lower it: the batches, and so the result, stay the same."
            )


def train_runs(runs: Sequence[Run], runtime: Runtime, work: Path, logs: Path, listen: Listener) -> None:
    """Each run ends in a `finished` or `failed` event, and a failure does not stop the others."""
    gpus = gpu_count(runtime)
    simulated = [run for run in runs if run.spec.federation and run.spec.federation.engine == "nvflare"]
    others = [run for run in runs if not (run.spec.federation and run.spec.federation.engine == "nvflare")]
    slots = min(runtime.parallel or gpus or 1, len(others))
    with stop_on_sigterm():
        for run in others:
            if slots == 1 and run.processes == 1:
                _train_here(run, listen)
        if apart := [run for run in others if slots > 1 or run.processes > 1]:
            train_in_crews(apart, runtime.parallel or gpus or 1, gpus, work, logs, listen)
        train_simulated(simulated, work, logs / "nvflare.log", listen)
        if stop_requested():
            raise Stopped


def _train_here(run: Run, listen: Listener) -> None:
    if stop_requested():
        raise Stopped
    listen(Event(run=run.spec.name, kind="started"))
    try:
        train_run(run, device_for(run.spec.recipe.runtime), listen)
    except Stopped:
        raise
    except Exception as error:
        logging.getLogger("fedgap").debug("%s failed", run.spec.name, exc_info=True)
        listen(failure(run.spec.name, error))
    else:
        listen(Event(run=run.spec.name, kind="finished"))
