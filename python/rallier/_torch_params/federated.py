"""Federated averaging of a whole model."""

import torch

from .._errors import GangError
from ..params import Client, Federated
from .embedding import keyed_tables
from .replica import Push, Replica, is_trainable, named_tensors, on_wire


class FederatedModel:
    """Averages a model's `state_dict` over the clients. Every client makes one at the same point.

    Every client's model takes the values of client 0's, or those of the servers' checkpoint.
    """

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        mode: Federated | None = None,
        *,
        prefix: str = "",
    ) -> None:
        self._client = client
        tensors = named_tensors(model, prefix)
        if keyed := keyed_tables(model, tensors):
            raise ValueError(
                f"{min(keyed)!r} is a keyed table, which no client has whole to average"
            )
        no_optimizers = dict.fromkeys(tensors)
        self._replica = Replica(client, model, prefix, no_optimizers, mode or Federated())

    @property
    def round(self) -> int:
        """How many rounds had ended when the model was last pulled."""
        return self._replica.round

    def average(self, samples: int = 1) -> bool:
        """Pushes the model, which stands for `samples` samples, and loads the round's average.

        Returns False if the round had ended without this client. The model is loaded even so.
        """
        tensors = self._replica.tensors()
        pushes: list[Push] = []
        for name, tensor in tensors.items():
            if not is_trainable(tensor):
                values = self._replica.changed(name, tensor)
            elif tensor.requires_grad or self._replica.was_written(name, tensor):
                values = on_wire(tensor)
            else:
                values = None
            pushes.append((name, None, values, None))
        with self._client._model_steps.step_of(self._replica):
            try:
                self._replica.exchange(pushes, tensors, samples)
            except GangError as error:
                if error.kind != "Late":
                    raise
                self._replica.exchange([], tensors)
                return False
        return True
