"""An optimizer whose steps the servers take."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy
import torch

from ..params import Adagrad, Adam, Asynchronous, Average, Client, Mode, Sgd
from .replica import Push, Replica, is_trainable, named_tensors, on_wire

# Options of `torch.optim` that would change the result, and that the servers lack.
_UNSUPPORTED = ("amsgrad", "maximize", "dampening", "initial_accumulator_value")


class _InitialRate(float):
    """Marks a learning rate that neither the program nor a scheduler has set since a resume."""


class TorchOptimizer(torch.optim.Optimizer):
    """Stands where a `torch.optim` optimizer would. Every client makes one at the same point.

    Every client's model takes the values of client 0's, or those of the servers' checkpoint.
    `param_groups` is what `torch.optim` takes first: by default, all the model's parameters.
    `prefix` goes before the names of its weights, to keep two models apart.
    """

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        optimizer: Sgd | Adam | Adagrad,
        mode: Mode = None,
        *,
        param_groups: Iterable[Any] | None = None,
        prefix: str = "",
    ) -> None:
        if not isinstance(optimizer, Sgd | Adam | Adagrad):
            raise TypeError(f"the optimizer must be one of rallier.params, not {type(optimizer)}")
        groups = model.parameters() if param_groups is None else param_groups
        super().__init__(groups, dataclasses.asdict(optimizer))
        self._client, self._optimizer = client, optimizer
        tensors = named_tensors(model, prefix)
        # A parameter in no group gets the defaults, in case `add_param_group` brings it in.
        self._rules = {name: optimizer for name, each in tensors.items() if is_trainable(each)}
        self._rules.update(self._grouped(tensors))
        tables = [name for name in _sparse(model, tensors) if _is_lazy(self._rules[name])]
        rules = {name: self._rules.get(name, Average()) for name in tensors}
        self._replica = Replica(client, model, prefix, rules, mode, tables)
        self._is_asynchronous = isinstance(mode, Asynchronous)
        # An asynchronous weight's round counts every client's pushes.
        self._own_steps = self._replica.round // client.gang.size
        # A scheduler must start from the first rate, so the stored one waits for the first step.
        for group in self.param_groups:
            if self._replica.round > 0 and not isinstance(group["lr"], torch.Tensor):
                group["lr"] = _InitialRate(group["lr"])

    @property
    def steps(self) -> int:
        """How many steps the model has had, with those before the checkpoint that it resumed.

        In the asynchronous mode it counts this client's steps, from the mean of all the clients'.
        """
        return self._own_steps if self._is_asynchronous else self._replica.round

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the gradients and the buffers, and puts the new weights into the model."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        tensors = self._replica.tensors()
        self._refuse_local_changes(tensors)
        self._restore_rates(tensors)
        pushes: list[Push] = []
        for name, rule in self._grouped(tensors).items():
            if rule != dataclasses.replace(self._rules[name], lr=rule.lr):
                raise ValueError(
                    f"only the learning rate can change, but {name!r} went from "
                    f"{self._rules[name]} to {rule}. Give a cyclic scheduler cycle_momentum=False"
                )
            if tensors[name].requires_grad or tensors[name].grad is not None:
                pushes.append((name, *self._gradient(name, tensors[name].grad), rule.lr))
        for name, tensor in tensors.items():
            if name not in self._rules:
                pushes.append((name, None, self._replica.changed(name, tensor), None))
        with self._client._model_steps.step_of(self._replica):
            self._replica.exchange(pushes, {name: tensors[name] for name, *_ in pushes})
        self._own_steps += 1
        self._drop_keyed_gradients()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._drop_keyed_gradients()

    def _drop_keyed_gradients(self) -> None:
        for table in self._replica.keyed.values():
            table.drop_gradient()

    def state_dict(self) -> NoReturn:
        raise RuntimeError("the optimizer's state is on the servers: give them --checkpoint-dir")

    def load_state_dict(self, state_dict: object) -> NoReturn:
        self.state_dict()

    def _grouped(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The present settings of each parameter that is in a group."""
        names, rules = {id(tensor): name for name, tensor in tensors.items()}, {}
        for group in self.param_groups:
            if asked := [option for option in _UNSUPPORTED if group.get(option)]:
                raise ValueError(f"the servers' optimizers have no option {asked[0]!r}")
            fields = dataclasses.fields(self._optimizer)
            options: dict[str, Any] = {field.name: group[field.name] for field in fields}
            options["lr"] = float(options["lr"])
            rule = dataclasses.replace(self._optimizer, **options)
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise ValueError("a parameter of a group is not in the model's state_dict")
                if is_trainable(parameter):
                    rules[names[id(parameter)]] = rule
        return rules

    def _restore_rates(self, tensors: dict[str, torch.Tensor]) -> None:
        for group in self.param_groups:
            if isinstance(group["lr"], _InitialRate):
                trained = {id(each) for each in group["params"] if each.requires_grad}
                if names := [name for name, each in tensors.items() if id(each) in trained]:
                    # The shortest decimal of a float32 is most likely what the program had.
                    group["lr"] = float(str(self._client.get(names[0], "learning_rate")[0]))

    def _refuse_local_changes(self, tensors: dict[str, torch.Tensor]) -> None:
        for name in self._rules:
            if self._replica.was_written(name, tensors[name]):
                raise RuntimeError(
                    f"{name!r} was changed on this client, and not on the servers: "
                    "load or change the weights before you make the optimizer"
                )

    def _gradient(
        self, name: str, gradient: torch.Tensor | None
    ) -> tuple[Any, torch.Tensor | None]:
        """The ids of its rows, if the weight is a table, and its values."""
        if name in self._replica.keyed:
            return self._replica.keyed[name].gradient()
        if gradient is None:
            return None, None
        if not self._replica.is_table(name):
            return None, on_wire(gradient).to_dense()
        if not gradient.is_sparse:
            return numpy.arange(len(gradient), dtype=numpy.uint64), on_wire(gradient)
        # Rows with one id are summed in the type of the master copy.
        gradient = (
            on_wire(gradient).to(torch.promote_types(gradient.dtype, torch.float32)).coalesce()
        )
        return gradient.indices()[0].numpy().astype(numpy.uint64), gradient.values()


def _sparse(model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> list[str]:
    """The parameters that only embeddings with sparse gradients use."""
    uses = defaultdict(set)
    for module in model.modules():
        is_sparse = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        for name, parameter in module.named_parameters(recurse=False):
            uses[id(parameter)].add(is_sparse and name == "weight")
    return [name for name, tensor in tensors.items() if uses[id(tensor)] == {True}]


def _is_lazy(rule: Any) -> bool:
    """Whether `torch.optim`, with `SparseAdam` for Adam, leaves the rows outside a batch alone."""
    return not rule.weight_decay and not getattr(rule, "momentum", 0)
