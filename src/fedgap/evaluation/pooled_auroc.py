"""The AUROC over all sites' cases, approximated from the cells of scores that they tell."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedgap.evaluation.document import Approximation
from fedgap.evaluation.site_scores import Cells, SiteScores

# A cell stands at its mean, so a class of few cells loses its spread, and the AUROC is pushed towards 1 (or 0).
_COARSEST = 0.15
TOO_COARSE = "sites have too few patients of a class to approximate it"


def pooled_auroc(arm: str, sites: Mapping[str, SiteScores]) -> Approximation:
    """The mean over the arm's models, and over classes. Under leave-one-site-out, sites have different local models."""
    by_site, cases = [scores.cells[arm] for scores in sites.values()], [scores.cases for scores in sites.values()]
    aurocs = [
        cell_auroc([models[model % len(models)][label] for models in by_site], cases)
        for model in range(max(map(len, by_site)))
        for label in range(len(by_site[0][0]))
    ]
    known = [auroc for auroc in aurocs if auroc is not None]
    if len(known) < len(aurocs):
        return Approximation(value=None, approximate=True, reason=TOO_COARSE)
    return Approximation(value=float(np.mean(known)) if known else None, approximate=True)


def cell_auroc(sites: Sequence[Cells], cases: Sequence[int]) -> float | None:
    """Cells at the same level count as tied. None if they are too coarse. `cases` is each site's number."""
    counts = [[[count for _, count in cells] for cells in (site.negative, site.positive)] for site in sites]
    negatives, positives = zip(*counts, strict=True)
    if max(_coarseness(negatives, positives, cases), _coarseness(positives, negatives, cases)) > _COARSEST:
        return None
    negative = np.array([cell for site in sites for cell in site.negative])
    positive = np.array([cell for site in sites for cell in site.positive])
    levels = np.unique(np.concatenate([negative[:, 0], positive[:, 0]]))
    below, above = (np.bincount(np.searchsorted(levels, c[:, 0]), c[:, 1], len(levels)) for c in (negative, positive))
    return float(above @ (below.cumsum() - below / 2) / (above.sum() * below.sum()))


def _coarseness(own: Sequence[Sequence[int]], others: Sequence[Sequence[int]], cases: Sequence[int]) -> float:
    """For the average case of a class, the share of its site's such cases in its cell. Withheld ones share one."""
    sites = [np.array(cells or [total - sum(other)]) for cells, other, total in zip(own, others, cases, strict=True)]
    if not (sites := [cells for cells in sites if cells.sum()]):
        return 1.0
    return float(sum(cells @ cells / cells.sum() for cells in sites) / sum(cells.sum() for cells in sites))
