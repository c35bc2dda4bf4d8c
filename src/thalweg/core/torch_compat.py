"""Every private torch name that Thalweg uses, each with a fallback for a torch that lacks it.

A fallback is slower or sees less than the private name, and says so where that is not obvious.
"""

import importlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from inspect import signature
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

COMPILED_CHILD = "_orig_mod"  # the name under which `torch.compile` holds the module that it wraps
WRAPPED_CHILDREN = (COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {COMPILED_CALL}  # torch's own attributes
EXTRA_STATE = "_extra_state"  # ends the key of a module's extra state in its `state_dict`
STATE_METADATA = "_metadata"  # the attribute of a `state_dict` that holds its modules' versions
# The attributes in which an optimizer keeps the hooks of `step`.
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
COMPILER_CALLS = (  # by module and name, the functions that are running while kernels are compiled
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._inductor.compile_fx", "compile_fx_inner"),
    ("torch.utils.cpp_extension", "_jit_compile"),
    ("triton.compiler.compiler", "compile"),
)
LOADER_ITERATION = ("__iter__", "_get_iterator")  # what a DataLoader with its own order overrides

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NEVER_THE_SAME = itertools.count()

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
    from torch.nn.modules.conv import _ConvNd as Conv
    from torch.nn.modules.conv import _ConvTransposeNd as ConvTranspose

    __all__ = ["BatchNorm", "Conv", "ConvTranspose", "NormWithStatistics"]
else:

    def _common_base(*kinds: type) -> type:
        return next(base for base in kinds[0].__mro__ if all(issubclass(k, base) for k in kinds))

    # Torch's private base classes, found through their public subclasses.
    BatchNorm = _common_base(nn.BatchNorm1d, nn.BatchNorm2d)
    NormWithStatistics = _common_base(nn.BatchNorm1d, nn.InstanceNorm1d)
    Conv = _common_base(nn.Conv1d, nn.ConvTranspose1d)
    ConvTranspose = _common_base(nn.ConvTranspose1d, nn.ConvTranspose2d)


class _Foreach:
    """`foreach.mul_(tensors, 2)` is `torch._foreach_mul_`, or else a loop over `Tensor.mul_`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(torch, f"_foreach_{name}", None) or partial(_one_by_one, name)
        vars(self)[name] = function
        return function


def _one_by_one(name: str, tensors: Sequence[Tensor], *others: Any, **options: Any) -> list[Tensor]:
    columns = [o if isinstance(o, list | tuple) else [o] * len(tensors) for o in others]
    return [getattr(t, name)(*row, **options) for t, *row in zip(tensors, *columns, strict=True)]


foreach = _Foreach()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters by name. The fallback misses those that are None."""
    return _table(module, "_parameters", module.named_parameters)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers by name. The fallback misses those that are None."""
    return _table(module, "_buffers", module.named_buffers)


def children(module: nn.Module) -> Mapping[str, Any]:
    """Return the module's children by name. The fallback lists a repeated child once."""
    table = getattr(module, "_modules", None)
    return dict(module.named_children()) if table is None else table


def set_parameters(module: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Have the module compute with these tensors, which need not be `Parameter`s."""
    if (table := getattr(module, "_parameters", None)) is not None:
        for name, tensor in tensors.items():
            table[name] = tensor
        return
    for name, tensor in tensors.items():
        vars(module).pop(name, None)
        if isinstance(tensor, nn.Parameter | None):
            setattr(module, name, tensor)
        else:
            vars(module)[name] = tensor  # found before the parameter of that name


def set_buffers(module: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Replace existing buffers, without the module's `__setattr__` and registration hooks."""
    table = getattr(module, "_buffers", None)
    for name, tensor in tensors.items():
        if table is None:
            setattr(module, name, tensor)
        else:
            table[name] = tensor


def share_buffers(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the buffers of `source`. The fallback misses those that are assigned later."""
    if (table := getattr(source, "_buffers", None)) is not None:
        vars(target)["_buffers"] = table
    set_buffers(target, own_buffers(source))


def module_hooks(module: nn.Module) -> list[tuple[str, Any]]:
    """Return the module's forward and backward hooks, each after its kind."""
    return [(kind, hook) for kind in _MODULE_HOOKS for hook in getattr(module, kind, {}).values()]


def structure(module: nn.Module) -> list[Mapping[Any, Any]]:
    """Return the live tables of its hooks, children and parameters. The fallback has none."""
    tables = (vars(module).get(name) for name in (*_MODULE_HOOKS, "_modules", "_parameters"))
    return [table for table in tables if isinstance(table, dict)]


def global_forward_hooks() -> list[Any]:
    """Return the hooks that run around every module's forward pass."""
    kinds = ("_global_forward_pre_hooks", "_global_forward_hooks")
    return [hook for kind in kinds for hook in getattr(nn.modules.module, kind, {}).values()]


def tensor_hooks(tensor: Tensor) -> dict[str, dict[int, Any]]:
    """Return the live tables of a tensor's gradient hooks, by the method that registers them."""
    tables = {
        "register_hook": "_backward_hooks",
        "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks",
    }
    return {method: getattr(tensor, table, None) or {} for method, table in tables.items()}


def step_hooks(optimizer: Optimizer) -> list[Any] | None:
    """Return the hooks that `optimizer.step` runs, or None if there is no way to tell."""
    everyones = sys.modules[Optimizer.__module__]
    tables = (
        *(getattr(optimizer, name, None) for name in OPTIMIZER_HOOKS),
        getattr(everyones, "_global_optimizer_pre_hooks", None),
        getattr(everyones, "_global_optimizer_post_hooks", None),
    )
    return None if None in tables else [hook for t in tables for hook in (t or {}).values()]


def fused_adam_kernel(*, decoupled: bool) -> Callable[..., None] | None:
    """Return the kernel behind fused Adam or AdamW, or None if only `step` reaches it."""
    return getattr(torch, "_fused_adamw_" if decoupled else "_fused_adam_", None)


def faster_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    """Return oneDNN's float32 `linear` on AMD's CPUs, where MKL's is slower. It has no gradient."""
    cpu = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    kernel = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    backends = torch.backends.mkl, torch.backends.mkldnn
    if kernel is None or "AMD" not in cpu or not all(one.is_available() for one in backends):
        return None
    return lambda x, weight, bias: kernel(x, weight, bias, "none", [], "")


def is_validation(function: object) -> bool:
    """Tell the call by which `torch.distributions` tests its arguments. The fallback knows none."""
    return function is getattr(torch, "_is_all_true", False)


def is_in_custom_function() -> bool:
    """Tell whether an `autograd.Function` is running, as in a reentrant checkpoint. Else False.

    Unlike `no_grad`, its `forward` also switches forward-mode differentiation off.
    """
    is_forward_mode_on = getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)()
    return not (is_forward_mode_on or torch.is_inference_mode_enabled())


def write_count(tensor: Tensor) -> int:
    """Count the in-place writes to a tensor. The fallback reports a write at every call."""
    count = getattr(tensor, "_version", None)
    return next(_NEVER_THE_SAME) if count is None else int(count)


def can_watch_writes() -> bool:
    """Tell whether `intercepting` and `watching_writes` work. If not, expect any write."""
    has_modes = getattr(torch.utils, "_python_dispatch", None) is not None
    return has_modes and getattr(torch.ops.aten.copy_.default, "_schema", None) is not None


@contextmanager
def intercepting(handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> Iterator[None]:
    """Have `handle(operator, args, kwargs)` make each of this thread's calls of an operator."""

    class Interceptor(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which would import the compiler, though nothing is compiled here

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(func, args, kwargs or {})

    with eagerly(), Interceptor():
        yield


def not_intercepting() -> AbstractContextManager[object]:
    """Suspend `intercepting` for a block. The fallback does not."""
    return getattr(torch.utils._python_dispatch, "_disable_current_modes", nullcontext)()


def watching_writes(before: Callable[[list[Tensor]], None]) -> AbstractContextManager[None]:
    """Call `before` with the tensors that an operator is about to change, also through `.data`."""

    def handle(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if written := written_by(operator, args, kwargs):
            before(written)
        return operator(*args, **kwargs)

    return intercepting(handle)


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that a call changes, as the operator declares them."""
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    if operator is torch.ops.aten.copy_.default:
        with suppress(RuntimeError):  # for two devices, or a sparse tensor
            if args[0].is_set_to(args[1]) and args[0].dtype == args[1].dtype:
                return []
    given = dict(zip((one.name for one in schema.arguments), args, strict=False), **kwargs)
    names = [one.name for one in schema.arguments if one.alias_info and one.alias_info.is_write]
    values = [given[name] for name in names if name in given]
    return [t for value in values for t in (value if isinstance(value, list | tuple) else [value])]


def may_be_view(tensor: Tensor) -> bool:
    """Tell whether the tensor is a view of another. The fallback always says yes."""
    return bool(getattr(tensor, "_is_view", lambda: True)())


def storage_key(storage: Any) -> object:
    """Return a value that two objects share only if they stand for the same storage."""
    return getattr(storage, "_cdata", None) or (storage.data_ptr(), storage.nbytes())


def gradient_shapes(node: Any) -> list[Sequence[int]]:
    """Return the shapes of the gradients that an autograd node receives. The fallback has none."""
    return [entry.shape for entry in getattr(node, "_input_metadata", ())]


def check_input_dim(layer: nn.Module, values: Tensor) -> None:
    """Raise as a BatchNorm layer would for an input of the wrong rank."""
    getattr(layer, "_check_input_dim", lambda values: None)(values)


def forget_workers(loader: object) -> Callable[[], object]:
    """Detach a loader from its persistent workers, and return the function that ends them.

    In the fallback, they end when they are collected as garbage.
    """
    if (iterator := getattr(loader, "_iterator", None)) is not None:
        vars(loader)["_iterator"] = None
    return getattr(iterator, "_shutdown_workers", lambda: None)


def reset_reducer(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Have DDP forget a forward pass that gets no backward pass. False if it cannot."""
    reset = getattr(wrapper.reducer, "_reset_state", None)
    if reset is not None:
        reset()
    return reset is not None


def fixed_buckets() -> dict[str, Any] | None:
    """Return the arguments that give DDP the buckets of `find_unused_parameters=True` without it.

    They last as long as `reset_reducer` follows each backward pass. None if there are none.
    """
    first = getattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", None)
    later = getattr(nn.parallel.distributed, "_DEFAULT_BUCKET_CAP_MB", None)
    can_reset = hasattr(getattr(torch.distributed, "Reducer", None), "_reset_state")
    if first is None or later is None or not can_reset:
        return None
    takes_list = "bucket_cap_mb_list" in signature(nn.parallel.DistributedDataParallel).parameters
    return {"bucket_cap_mb_list": [first / 2**20, later]} if takes_list else None


def abort_collectives() -> None:
    """End NCCL calls that wait for a dead rank. In the fallback they wait for their timeout."""
    getattr(torch.distributed.distributed_c10d, "_abort_process_group", lambda: None)()


def default_store() -> Any:
    """Return the store of the default process group, or in the fallback its own part of that."""
    private = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    world: Any = torch.distributed.group.WORLD
    return private() if private else world.get_group_store()


def collectives_entered() -> int:
    """Count the collectives that this rank has entered, in all groups. In the fallback, 0."""
    world, count = getattr(torch.distributed.distributed_c10d, "_world", None), 0
    for group in [*world.pg_map] if world else ():
        with suppress(RuntimeError):  # a back end that does not count
            count += getattr(group, "_get_sequence_number_for_group", int)()
    return count


def eagerly() -> AbstractContextManager[object]:
    """Return a context in which compiled functions run their Python, and so call hooks."""
    # Without the compiler's module nothing is compiled, and importing it takes a second.
    is_loaded = "torch._dynamo" in sys.modules or find_spec("torch._dynamo") is None
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def outside_mode(kind: type) -> AbstractContextManager[object]:
    """Leave the innermost torch function mode, if it is of this kind. The fallback stays in it."""
    innermost = getattr(torch.overrides, "_get_current_function_mode", lambda: None)
    leave = getattr(torch.overrides, "_pop_mode_temporarily", nullcontext)
    is_inside = not torch.compiler.is_compiling() and isinstance(innermost(), kind)
    return leave() if is_inside else nullcontext()


@contextmanager
def criteria_seen_by_modes() -> Iterator[None]:
    """Have `torch.compile` show a `CrossEntropyLoss` that is made in compiled code to modes.

    Most Hugging Face models make theirs there. In the fallback, no torch function mode sees it.
    """
    variables, name = sys.modules.get("torch._dynamo.variables"), "_call_cross_entropy_loss"
    owner = getattr(variables, "UserDefinedClassVariable", None)
    function: Any = getattr(variables, "UserFunctionVariable", None)
    if function is None or (own := getattr(owner, name, None)) is None:
        yield
        return
    setattr(owner, name, lambda _, *call: function(_cross_entropy_loss).call_function(*call))
    try:
        yield
    finally:
        setattr(owner, name, own)


def _cross_entropy_loss(*args: Any, **kwargs: Any) -> Callable[[Tensor, Tensor], Tensor]:
    # The class and the function take their options in the same order.
    return lambda input, target: nn.functional.cross_entropy(input, target, *args, **kwargs)


def script_methods(module: nn.Module) -> dict[str, Any]:
    """Return a scripted module's compiled methods by name. The fallback has only `forward`."""
    compiled = getattr(module, "_c", None)
    names = getattr(compiled, "_method_names", lambda: ["forward"])()
    methods = {
        name: getattr(module if compiled is None else compiled, name, None)
        for name in sorted(names)
    }
    return {name: m for name, m in methods.items() if isinstance(m, torch.ScriptMethod)}


def custom_operators() -> dict[str, Any]:
    """Return the operators that `torch.library.custom_op` has made. The fallback has none."""
    return dict(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}))


def is_compiler_code(filename: str) -> bool:
    """Tell whether a file belongs to the wrappers of `torch.compile`."""
    return "_dynamo" in filename


def is_compiler_error(error: Exception) -> bool:
    """Tell whether `torch.compile` has failed, and not the code that it was running."""
    places = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    is_its_own = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    return is_its_own or "torch._dynamo.convert_frame" in places  # whatever tracing has raised


def is_graph_break(error: Exception) -> bool:
    """Tell whether `torch.compile` has failed at Python code that it cannot put into a graph."""
    names = ("Unsupported", "UserError", "GuardOnDataDependentSymNode")
    return any(kind.__name__ in names for kind in type(error).__mro__)


def draws_from_python(graph: torch.fx.GraphModule) -> bool:
    """Tell whether a traced graph takes numbers from Python's `random`."""
    return any(n.name.startswith("random_value") for n in graph.graph.find_nodes(op="placeholder"))


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile with Inductor, keeping eager random numbers. The fallback runs `graph` as it is."""
    module = _module("torch._inductor.compile_fx")
    if (compile_fx := getattr(module, "compile_fx", None)) is None:
        return graph
    wanted = {
        "fallback_random": True,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    options = _known(_module("torch._inductor.config"), wanted)
    compiled: Callable[..., Any] = compile_fx(graph, inputs, config_patches=options)
    return compiled


def deterministic_inductor() -> AbstractContextManager[object]:
    """Keep the Inductor of a model that the user has compiled from choosing kernels by timing."""
    return _patched(sys.modules.get("torch._inductor.config"), deterministic=True)


@contextmanager
def compiling_like_eager() -> Iterator[None]:
    """Have `torch.compile` keep NumPy's random stream, and notice hooks that are added later.

    It also compiles the backward pass at once and without autocast. In the fallback that happens
    within `backward()`, where a failure ends the step with an error.
    """
    dynamo, autograd = _module("torch._dynamo.config"), _module("torch._functorch.config")
    # transformers adds this method, which would be a graph break in many of its models.
    once = [logging.Logger.warning_once] if hasattr(logging.Logger, "warning_once") else []
    with (
        _patched(
            dynamo,
            use_numpy_random_stream=True,
            skip_nnmodule_hook_guards=False,
            # With these, torch 2.10 does not notice that a parameter has been unfrozen.
            skip_tensor_guards_with_matching_dict_tags=False,
            use_recursive_dict_tags_for_guards=False,
            ignore_logger_methods={*getattr(dynamo, "ignore_logger_methods", ()), *once},
        ),
        _patched(autograd, force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
    ):
        yield


def _patched(config: Any, **wanted: Any) -> AbstractContextManager[object]:
    return config.patch(options) if (options := _known(config, wanted)) else nullcontext()


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _known(config: object, options: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if getattr(config, name, None) is not None}


def _table(module: nn.Module, name: str, named: Callable[..., Any]) -> dict[str, Any]:
    table = getattr(module, name, None)
    return dict(named(recurse=False, remove_duplicate=False) if table is None else table.items())
