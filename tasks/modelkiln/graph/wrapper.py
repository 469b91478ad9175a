"""Builds the module to be traced with no weights, at its precision, and calls it as its network declares."""

import fnmatch
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from modelkiln.errors import KilnError, suggest
from modelkiln.models import find_network
from modelkiln.models.limits import MAX_TENSORS
from modelkiln.models.spec import Architecture, Config, ModuleSpec, ObservedNetwork
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.wildcards import matching
from modelkiln.util.wording import one_line, quoted

_WITH_WEIGHTS = {functional.linear} | {
    getattr(functional, f"{kind}{rank}d") for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)
}
_PRODUCTS = {torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__}


class _MixedPrecision(TorchFunctionMode):
    """Lets fp32 values, which modules kept in fp32 give, flow on until a layer with weights reads them."""

    def __init__(self, upcast_attention: bool) -> None:
        super().__init__()
        self.upcast_attention = upcast_attention

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _WITH_WEIGHTS and len(args) > 1:
            return function(args[0].to(args[1].dtype), *args[1:], **kwargs)
        if function in _PRODUCTS and args[0].dtype != args[1].dtype:
            return function(args[0].float(), args[1].float(), **kwargs)
        if function in (functional.layer_norm, functional.group_norm, functional.rms_norm):
            weight = kwargs.get("weight")
            if weight is not None and weight.dtype != args[0].dtype:
                wide = {name: kwargs[name].float() for name in ("weight", "bias") if kwargs.get(name) is not None}
                return function(args[0].float(), *args[1:], **kwargs | wide).to(weight.dtype)
        if function is functional.scaled_dot_product_attention:
            operands = [*args[:3], *(kwargs.pop(name) for name in ("query", "key", "value") if name in kwargs)]
            # diffusers leaves `upcast_attention` to PyTorch's kernel, which a graph does not have.
            if self.upcast_attention or len({operand.dtype for operand in operands}) > 1:
                if kwargs.get("attn_mask") is not None and kwargs["attn_mask"].is_floating_point():
                    kwargs["attn_mask"] = kwargs["attn_mask"].float()
                wide_result = function(*(operand.float() for operand in operands), *args[3:], **kwargs)
                return wide_result.to(operands[2].dtype)
            args = (*operands, *args[3:])
        return function(*args, **kwargs)


def _widen(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def wide(item: Any) -> Any:
        return item.float() if isinstance(item, torch.Tensor) and item.is_floating_point() else item

    return tuple(map(wide, args)), {name: wide(item) for name, item in kwargs.items()}


def without_weights(architecture: Architecture, config: Config) -> Any:
    counter = itertools.count()

    def count(*_: Any) -> None:
        # A config's counts multiply, so it is not enough that each is within its own limit.
        if architecture.libraries and next(counter) >= MAX_TENSORS:
            raise KilnError(f"Its config asks for over the limit of {MAX_TENSORS:,} tensors. Correct config.json.")

    try:
        with register_module_parameter_registration_hook(count):
            return architecture.without_weights(config)
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(
            f"{architecture.libraries[0]} cannot build {architecture.name} from this "
            f"config.json: {one_line(error)}. Restore the config that came with the weights."
        ) from error


class Wrapper(torch.nn.Module):
    """Holds a network's module with no weights, and calls it with the signature's inputs in their order."""

    def __init__(self, module: ModuleSpec, precision: str, keep_fp32: Sequence[str]) -> None:
        super().__init__()
        self.network = find_network(module.network)
        self.spec, self.signature = module, module.signature
        self.dtype: torch.dtype = getattr(torch, PRECISIONS[precision].name)
        self.upcast_attention = bool(module.config.get("upcast_attention"))
        self.model = without_weights(self.network.architecture, module.config)
        for part, architecture in self.network.attached.items():
            self.model.add_module(part, without_weights(architecture, module.attached[part]))
        if hasattr(self.model, "tie_weights"):
            self.model.tie_weights()
        frequencies = self._rotary_frequencies()
        torch.nn.Module.to(self.model.requires_grad_(False), self.dtype)
        for owner, name, values in frequencies:
            setattr(owner, name, values if values.is_complex() else values.float())
        for pattern in keep_fp32:
            self._keep_in_fp32(pattern)

    def _rotary_frequencies(self) -> list[tuple[Any, str, Any]]:
        """Returns the computed buffers that the libraries' loaders leave in fp32. Rounded, they give other angles."""
        return [
            (owner, name, values)
            for owner in (self.model.modules() if self.network.architecture.libraries else ())
            for name, values in owner.named_buffers(recurse=False)
            if name in owner._non_persistent_buffers_set
            and (values.is_complex() or ("freq" in name and values.is_floating_point()))
        ]

    def _keep_in_fp32(self, pattern: str) -> None:
        modules = dict(self.model.named_modules())
        # A weight or a bias goes with its layer.
        tables = [
            parameter
            for name, parameter in self.model.named_parameters()
            if fnmatch.fnmatchcase(name, pattern) and not name.endswith(("weight", "bias"))
        ]
        for table in tables:
            table.data = table.data.float()
        if not (names := matching(modules, pattern)) and not tables:
            hint = suggest(pattern, modules, otherwise=dict(self.model.named_children()))
            raise KilnError(f"keep_fp32: {quoted(pattern)} matches no module of {type(self.model).__name__}. {hint}")
        # A library keeps only such layers' weights in fp32, and its code says what they compute in and give.
        is_the_librarys = isinstance(self.spec.network, ObservedNetwork) and pattern in (
            *self.network.keep_fp32,
            *self.network.keep_fp32_in_fp16,
        )
        for name in names:
            torch.nn.Module.to(modules[name], torch.float32)
            if not is_the_librarys:
                modules[name].register_forward_pre_hook(_widen, with_kwargs=True)

    def input_dtype(self, declared: str | None) -> torch.dtype:
        return getattr(torch, declared) if declared else self.dtype

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        named = {declared.name: tensor for declared, tensor in zip(self.signature.inputs, inputs, strict=True)}
        with _MixedPrecision(self.upcast_attention):
            outputs = self.network.forward(self.model, self.spec, named)
        return tuple(output.to(self.dtype) if output.is_floating_point() else output for output in outputs)
