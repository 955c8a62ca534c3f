"""What makes a set of tables an nn.Module: modes, autograd, devices and state_dict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from emberkv._device import resolve_device
from emberkv.torch import _compiled, _eager, _state
from emberkv.torch._call import Feature
from emberkv.torch._checkpoint import CheckpointedModule
from emberkv.torch._config import ModuleConfig, TableConfig
from emberkv.torch._engine import Engine
from emberkv.torch._optimizer import EmbeddingOptimizer


def _calls() -> Any:
    if torch.compiler.is_compiling():
        return _compiled
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record EmberKV's tables; use torch.compile")
    return _eager


def trains_weights(output: Tensor, feature: Feature) -> bool:
    if feature.weights is None or output.shape[0] == 0:
        return False
    return feature.weights.requires_grad and torch.is_grad_enabled()


def attach_weights(output: Tensor, feature: Feature, rows: Tensor) -> Tensor:
    """Adds zeros to the output, through which autograd finds the weights' gradient."""
    weights, offsets = feature.weights, feature.offsets
    assert weights is not None
    assert offsets is not None
    # Not searchsorted, which Inductor gets wrong for a slice on a GPU.
    starts = offsets[1 : output.shape[0]].clamp(0, rows.shape[0])
    begun = starts.new_zeros(rows.shape[0] + 1).index_add(0, starts, torch.ones_like(starts))
    bag_of_id = begun.cumsum(0)[:-1]
    return output.index_add(0, bag_of_id, rows * (weights - weights.detach())[:, None])


class TablesModule(CheckpointedModule, nn.Module):
    def __init__(self, configs: dict[str, TableConfig], shared: ModuleConfig) -> None:
        super().__init__()
        self._engine = Engine(configs, shared)
        self.anchor = self._engine.anchor
        self.optimizer = EmbeddingOptimizer(self._engine)

    def _trains(self) -> bool:
        return self.training and torch.is_grad_enabled() and self.anchor.requires_grad

    def _embed(self, features: list[Feature], training: bool) -> list[Tensor]:
        outputs: list[Tensor]
        if training:
            outputs = _calls().train(self._engine, self.anchor, features)
        else:
            outputs = _calls().look_up(self._engine, features)
        for i, feature in enumerate(features):
            if trains_weights(outputs[i], feature):
                [rows] = _calls().look_up(self._engine, [feature.unpooled()])
                outputs[i] = attach_weights(outputs[i], feature, rows)
        return outputs

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Serves to(), cuda() and cpu(). The rows keep their dtype."""
        device = resolve_device(fn(torch.empty(0, device=self._engine.device)).device)
        if device != self._engine.device:
            self._engine.move(device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in _state.save(self._engine).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = _state.entry_names(self._engine)
        state = {
            name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict
        }
        missing = [prefix + name for name in names if name not in state]
        missing_keys += missing
        try:
            _state.check_format(state)
            if not missing:
                _state.check(self._engine, state)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        if not missing:
            _state.restore(self._engine, state)
            self._set_rates(self._engine.rates)
        elif state:  # Even under strict=False: a part cannot be loaded, and must not seem to be.
            error_msgs.append(f"the tables cannot be loaded without {', '.join(missing)}")

        # The anchor has no value to load, and must stay the engine's even under assign=True.
        metadata = local_metadata | {"assign_to_params_buffers": False}
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
