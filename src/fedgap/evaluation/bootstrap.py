"""Resamples of patients. They depend on the seed and the test set alone, so every arm meets the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedgap.evaluation.cases import Floats, Ints
from fedgap.evaluation.weighted import Statistic

SMALLEST_STRATUM = 10


@dataclass(frozen=True)
class Bootstrap:
    strata: tuple[Ints, ...]
    """The patients of each stratum. A resample draws as many from each as it has."""
    seed: int = 0
    rows: int = 0
    """The size of the test set, which with the number of patients decides how many resamples fit in a batch."""

    @property
    def patients(self) -> int:
        return sum(len(stratum) for stratum in self.strata)

    @property
    def inflation(self) -> float:
        """Drawing n of n understates a variance by (n - 1) / n in each stratum. This undoes that."""
        return self.patients / max(self.patients - len(self.strata), 1)

    def counts(self, resamples: int) -> Iterator[Floats]:
        """How often each patient is drawn, as batches of patients by resamples. More resamples extend fewer."""
        patients = self.patients
        batch = 250 if max(patients, self.rows) <= 2500 else 16  # Large studies are bound by the processor's cache.
        for start in range(0, resamples, batch):
            random = np.random.default_rng([self.seed, start])
            counts = np.empty((patients, batch))
            for stratum in self.strata:
                size = len(stratum)
                drawn = random.integers(size, size=(batch, size)) + size * np.arange(batch)[:, None]
                counts[stratum] = np.bincount(drawn.ravel(), minlength=size * batch).reshape(batch, size).T
            yield np.ascontiguousarray(counts[:, : resamples - start])

    def weights(self, counts: Floats) -> Floats:
        """What the statistics are given for these counts."""
        return counts

    def run(self, statistics: Sequence[Statistic], resamples: int) -> tuple[Floats, Floats]:
        """Each statistic on the test set itself, and on each resample (statistics by resamples)."""
        once, drawn = self.weights(np.ones((self.patients, 1))), map(self.weights, self.counts(resamples))
        batches = [[statistic(counts) for statistic in statistics] for counts in drawn]
        return np.array([statistic(once)[0] for statistic in statistics]), np.concatenate(batches, axis=1)


def strata_of(site: Ints) -> tuple[Ints, ...]:
    """Patients grouped by site. Tiny sites are merged, since resampling within them would hide their variance."""
    groups = sorted((np.flatnonzero(site == code) for code in np.unique(site)), key=len)
    tiny = [group for group in groups if len(group) < SMALLEST_STRATUM]
    rest = groups[len(tiny) :]
    if tiny and rest and sum(map(len, tiny)) < SMALLEST_STRATUM:
        tiny.append(rest.pop(0))
    return (*([np.concatenate(tiny)] if tiny else []), *rest)
