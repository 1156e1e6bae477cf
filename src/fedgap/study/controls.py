"""The arms that `--explain` adds. From a central arm to a federated one, each differs from the last in one thing."""

import math
from collections.abc import Sequence

from fedgap.config.arms import Arm, CentralArm, FederatedArm
from fedgap.config.study import Study
from fedgap.config.training import Training
from fedgap.errors import InputError


def with_controls(study: Study) -> Study:
    if not {"central", "federated"} <= {arm.kind for arm in study.arms.values()}:
        raise InputError("--explain splits the gap between a central and a federated arm. Give the study both.")
    arms = dict(study.arms)

    def add(name: str, control: Arm) -> str:
        if arms.setdefault(name, control) != control:
            raise InputError(f"--explain adds an arm named {name}, but the study has one. Rename it.")
        return name

    def tuned(name: str) -> str:
        if study.training_of(name).lr == "auto":
            return name
        own = {"training": arms[name].training | {"lr": "auto"}, "control_for": name}
        return add(f"{name}-tuned", arms[name].model_copy(update=own))

    for name, arm in study.arms.items():
        if not isinstance(arm, FederatedArm) or arm.reshuffle_patients or arm.control_for:
            continue
        add(f"{name}-reshuffled", arm.model_copy(update={"reshuffle_patients": True}))
        # A private arm may not search for a rate, so its gap is split at the reshuffled arm alone.
        centrals = [] if arm.privacy else [other for other in study.arms if _pools_the_same(study.arms[other], arm)]
        for central in centrals:
            tuned(central)
        if centrals:
            twin = arms[twin_name := tuned(name)]
            if twin_name != name:
                add(
                    f"{twin_name}-reshuffled",
                    twin.model_copy(update={"reshuffle_patients": True, "control_for": twin_name}),
                )
            shared = twin.model_dump(include={"training", "train_on", "normalization", "target"})
            add(f"{name}-fewer-steps", CentralArm(**shared, processes=1, fewer_steps=True, control_for=twin_name))
    return study.model_copy(update={"arms": arms})


def _pools_the_same(other: Arm, arm: FederatedArm) -> bool:
    same_sites = {site.casefold() for site in other.train_on} == {site.casefold() for site in arm.train_on}
    return other.kind == "central" and same_sites and not (other.privacy or other.control_for)


def with_fewer_steps(study: Study, name: str, training: Training, rows: Sequence[int]) -> Training:
    """The recipe in which a central control makes its passes in as many steps as its federated arm takes in sequence.

    `rows` are the sites' training rows. Batches are computed in pieces of the usual size, which keeps memory and
    BatchNorm as they were.
    """
    twin = str(study.arms[name].control_for)
    arm, theirs = study.arms[twin], study.training_of(twin)
    assert isinstance(arm, FederatedArm)
    steps = [arm.local_steps or arm.local_epochs * math.ceil(own / theirs.batch_size) for own in rows]
    counts = rows if arm.weighting == "rows" else [1] * len(rows)
    side_by_side = sum(own * count for own, count in zip(steps, counts, strict=True)) / sum(counts)
    in_a_round = sum(steps) * arm.participation if arm.strategy == "cyclic" else side_by_side
    in_an_epoch = in_a_round * (arm.rounds or theirs.epochs // arm.local_epochs) / training.epochs
    batch_size = math.ceil(sum(rows) / max(round(in_an_epoch), 1))
    pieces = math.ceil(training.accumulation * batch_size / training.batch_size)
    return training.model_copy(update={"batch_size": batch_size, "accumulation": pieces})
