"""A run with its rows and starting weights, and how another process is handed them."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from fedgap.data.samples import SiteRows
from fedgap.errors import FedgapError, RunError, has_diverged
from fedgap.models.weights import Weights
from fedgap.training.events import Event
from fedgap.training.recipe import RunSpec


@dataclass(frozen=True)
class Run:
    """Rows and weights are made when asked for, so that a study of many runs holds few at a time."""

    spec: RunSpec
    rows: Callable[[], Mapping[str, SiteRows]]
    initial: Callable[[], Weights]
    processes: int = 1


@dataclass(frozen=True)
class Handover:
    """A folder with one run's inputs. Each site's rows are a file of their own."""

    folder: Path

    def write(self, run: Run) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "run.json").write_text(run.spec.model_dump_json(), encoding="utf-8")
        save_file(dict(run.initial()), self.folder / "initial.safetensors")
        for number, rows in enumerate(run.rows().values()):
            rows.save(self.rows_file(number))

    def spec(self) -> RunSpec:
        return RunSpec.model_validate_json((self.folder / "run.json").read_bytes())

    def initial(self) -> Weights:
        return load_file(self.folder / "initial.safetensors")

    def rows_file(self, site_number: int) -> Path:
        return self.folder / f"rows-{site_number}.npz"

    def read(self) -> Run:
        spec = self.spec()
        files = {site: self.rows_file(number) for number, site in enumerate(spec.sites)}
        return Run(spec, lambda: {site: SiteRows.load(file) for site, file in files.items()}, self.initial)


def failure(run: str, error: BaseException, **values: float) -> Event:
    site, text = error.site if isinstance(error, RunError) else None, describe_error(error)
    return Event(run=run, kind="failed", text=text, values=values, site=site, diverged=has_diverged(error))


def describe_error(error: BaseException) -> str:
    """One line. For an error that fedgap did not foresee, it names the deepest place outside the libraries."""
    if isinstance(error, FedgapError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" (in {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
