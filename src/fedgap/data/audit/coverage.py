"""Labels and features that some site or split lacks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedgap.config.study import Study
from fedgap.data.audit.counts import outcomes
from fedgap.data.cohort import Cohort
from fedgap.data.splits import ROLE_NAMES, TEST, TRAIN
from fedgap.errors import listing
from fedgap.findings import Finding

_MOST_LABELS = 12
_FEWEST_PATIENTS = 20


def absent_labels(study: Study, cohort: Cohort) -> Iterator[Finding]:
    """One finding for each label that has a single value in a split, or in a site's training or test rows."""
    labels, targets = outcomes(study, cohort)
    # A mask need not ever be empty, and a class is absent only where it has no rows.
    values = {1: "positive", 0: "negative"} if study.task == "multilabel" else {1: "positive"}
    places = _places(study, cohort)
    present = {value: np.array([(targets[rows] == value).any(axis=0) for rows in places.values()]) for value in values}
    lacking = [at for at in range(len(labels)) if not all(found[:, at].all() for found in present.values())]
    for at in lacking[:_MOST_LABELS]:
        if np.isnan(targets[:, at]).all():
            cause = f"The label {labels[at]!r} is empty in every row. Fill it in, or remove it from `data.labels`."
            yield Finding("absent_label", "warning" if at else "error", cause)
            continue
        gaps = [
            f"no {word} rows {'at all' if not (targets[:, at] == value).any() else f'in {listing(where, most=6)}'}"
            for value, word in values.items()
            if (where := [place for place, found in zip(places, present[value][:, at], strict=True) if not found])
        ]
        mend = "More patients, fewer sites or folds" if None in cohort.roles else "More patients or fewer sites"
        cause = (
            f"The label {labels[at]!r} has {'; and '.join(gaps)}. It cannot be learnt or ranked on those rows alone."
        )
        yield Finding("absent_label", "warning", f"{cause} {mend} may mend that.")
    if others := [labels[at] for at in lacking[_MOST_LABELS:]]:
        yield Finding("absent_label", "warning", f"Further labels are absent from a site or split: {listing(others)}.")


def _places(study: Study, cohort: Cohort) -> dict[str, NDArray[np.int64]]:
    site_of, sites = pd.factorize(cohort.sites, sort=True)
    at_site = {
        site: site_of == number for number, site in enumerate(sites if len(sites) > 1 or cohort.external else ())
    }
    if None in cohort.roles:
        roles = cohort.roles[None]
        places = {f"the {name} split": roles == role for role, name in enumerate(ROLE_NAMES)}
        for role in (TRAIN, TEST):
            places |= {f"{site} ({ROLE_NAMES[role]})": own & (roles == role) for site, own in at_site.items()}
    else:
        # Folds' predictions are scored together, so one fold's test rows need not hold every label.
        verb = "without" if study.data.split.leave_one_site_out else "of"
        places = {f"the training rows {verb} {fold}": roles == TRAIN for fold, roles in cohort.roles.items()} | at_site
    return {place: np.flatnonzero(rows) for place, rows in places.items() if rows.any()}


def flat_features(study: Study, cohort: Cohort) -> Iterator[Finding]:
    """A quantity that one site never measured is often filled with one number, which then stands for the site."""
    features = cohort.manifest.features
    if features.empty or study.data.site_column is None:
        return
    patients = cohort.manifest.rows["patient"].groupby(cohort.sites).nunique()
    large = patients.index[patients >= _FEWEST_PATIENTS]
    for name, values in features.select_dtypes("number").items():
        if values.nunique() <= 10:
            continue
        by_site = values.groupby(cohort.sites)
        lowest, highest = by_site.min()[large], by_site.max()[large]
        states = [f"{'empty' if np.isnan(lowest[site]) else 'the same'} in every row of {site}" for site in large]
        if flat := [state for state, varies in zip(states, lowest < highest, strict=True) if not varies]:
            yield Finding(
                "flat_feature",
                "warning",
                f"The feature {name!r} is {listing(flat)}, but varies elsewhere, so it tells a model the site. "
                "If a number stands for 'not measured', empty those cells; or remove the feature.",
            )
