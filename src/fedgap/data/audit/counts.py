"""Rows, patients and prevalence, by site and split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedgap.config.study import Study
from fedgap.data.cohort import Cohort
from fedgap.data.splits import ROLE_NAMES, TEST


@dataclass(frozen=True)
class Count:
    site: str | None
    """None for all sites together."""
    split: str | None
    """train, validation or test; with folds, the fold that tests these rows; or external. None for all together."""
    rows: int
    patients: int
    positives: tuple[int, ...]
    """For each label."""
    known: tuple[int, ...]
    """For each label: the rows where it is not masked."""

    @property
    def prevalence(self) -> tuple[float | None, ...]:
        return tuple(some / known if known else None for some, known in zip(self.positives, self.known, strict=True))


def outcomes(study: Study, cohort: Cohort) -> tuple[tuple[str, ...], NDArray[np.float32]]:
    """The labels and their targets. For segmentation, whether the mask has any foreground."""
    if study.task == "segmentation":
        return ("foreground",), cohort.strata[:, None].astype(np.float32)
    return cohort.manifest.labels, cohort.manifest.targets


def never_tested(cohort: Cohort) -> NDArray[np.int64]:
    """The rows that an audit may study without looking at the test. With folds, all but external sites'."""
    tested = np.any([roles == TEST for roles in cohort.roles.values()], axis=0)
    # An external site of a federation has no other rows, and nothing that is found there can steer training.
    return np.flatnonzero(next(rows for rows in (~tested, ~cohort.is_external, tested) if rows.any()))


def count_rows(study: Study, cohort: Cohort) -> tuple[Count, ...]:
    """For each site and split, for each split over all sites, and for all rows."""
    targets = outcomes(study, cohort)[1]
    patient_of = pd.factorize(cohort.manifest.rows["patient"])[0]
    site_of, sites = pd.factorize(cohort.sites, sort=True)
    if None in cohort.roles:
        splits = {name: cohort.roles[None] == role for role, name in enumerate(ROLE_NAMES)}
    else:
        splits = {str(fold): roles == TEST for fold, roles in cohort.roles.items()}
    splits = {name: rows & ~cohort.is_external for name, rows in splits.items()} | {"external": cohort.is_external}

    def count(site: str | None, split: str | None, wanted: NDArray[np.bool_]) -> Count:
        own = targets[wanted]
        positives, known = ((own == 1).sum(axis=0).tolist(), (~np.isnan(own)).sum(axis=0).tolist())
        return Count(site, split, len(own), len(np.unique(patient_of[wanted])), tuple(positives), tuple(known))

    everyone = np.ones(len(cohort), bool)
    if study.data.split.leave_one_site_out:
        counts = [count(site, None, site_of == number) for number, site in enumerate(sites)]
        return (*counts, count(None, None, everyone))
    counts = [
        count(site, split, (site_of == number) & in_split)
        for number, site in enumerate(sites if len(sites) > 1 else ())
        for split, in_split in splits.items()
    ]
    counts += [count(None, split, in_split) for split, in_split in splits.items()]
    return (*(one for one in counts if one.rows), count(None, None, everyone))
