"""Shows the events of a study's runs: bars on a terminal, lines in a log."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fedgap.progress import SHAREABLE, Bar, bar, duration, log
from fedgap.training.events import Event, Listener
from fedgap.training.recipe import RunSpec


@contextmanager
def show_progress(runs: Sequence[RunSpec], trials: bool = False) -> Iterator[Listener]:
    """`trials` of learning rates get bars alone, since the search tells how each ended."""
    # A run's work is taken to grow with its sites, so that one site's own model counts for less than a pooled one.
    work = {run.name: len(run.sites) * run.recipe.training.epochs for run in runs}
    with bar("Trying learning rates" if trials else "Training", sum(work.values())) as whole:
        display = _Display(work, whole, trials)
        try:
            yield display.show
        finally:
            for running in display.running.values():
                running.stack.close()


class _Running:
    def __init__(self, name: str) -> None:
        self.stack = ExitStack()
        self.bar = self.stack.enter_context(bar(name, 1))
        self.started, self.done, self.note = time.monotonic(), 0.0, ""


class _Display:
    def __init__(self, work: dict[str, int], whole: Bar, trials: bool) -> None:
        self.running: dict[str, _Running] = {}
        self._work, self._whole, self._trials, self._ended = work, whole, trials, 0

    def show(self, event: Event) -> None:
        if event.kind == "started":
            self.running[event.run] = _Running(event.run)
        elif event.kind == "progress":
            self._advance(event.run, event.values["done"])
        elif event.kind == "point":
            shown = [key for key in ("train_loss", "validation_loss") if key in event.values][-1]
            self.running[event.run].note = f"{shown.replace('_', ' ')} {event.values[shown]:.3f}"
        elif event.kind == "note":
            log.info("%s: %s", event.run, event.text, extra=SHAREABLE)
            if "done" in event.values:
                self._skip_to(event.run, event.values["done"])
        elif event.kind == "warning" or (event.kind == "alert" and not self._trials):
            log.warning("%s: %s%s", event.run, "ALERT, " if event.kind == "alert" else "", event.text)
        elif event.kind != "alert":
            self._end(event)

    def _advance(self, name: str, done: float) -> None:
        running = self.running[name]
        running.bar.update(done, running.note)
        self._whole.advance((done - running.done) * self._work[name])
        running.done = done

    def _skip_to(self, name: str, done: float) -> None:
        running = self.running[name]
        running.bar.skip(done - running.done)
        self._whole.skip((done - running.done) * self._work[name])
        running.done = done

    def _end(self, event: Event) -> None:
        (self._skip_to if event.kind == "failed" else self._advance)(event.run, 1)
        running = self.running.pop(event.run)
        running.stack.close()
        if self._trials:
            return
        self._ended += 1
        count = f"[{self._ended}/{len(self._work)}]"
        if event.kind == "failed":
            log.warning("%s %s failed: %s", count, event.run, event.text)
        else:
            took = duration(time.monotonic() - running.started)
            log.info("%s %s: %s%s", count, event.run, took, running.note and f", last {running.note}", extra=SHAREABLE)
