"""FedAvg, after which each site trains its own copy of the global model further (Wang et al., 2019)."""

from pydantic import PositiveFloat, PositiveInt

from fedgap.config.training import Training
from fedgap.federated.strategies.fedavg import FedAvg
from fedgap.federated.strategies.strategy import FineTuning


class FineTune(FedAvg):
    epochs: PositiveInt = 1
    """Passes over a site's own rows, on top of the study's budget. The last weights are kept."""
    lr: PositiveFloat | None = None
    """The constant rate of a fresh optimiser. Default: `training.lr`."""

    def fine_tuning(self, training: Training) -> FineTuning:
        return FineTuning(self.epochs, self.lr or training.rate)

    def describe(self) -> str:
        return "FedAvg"
