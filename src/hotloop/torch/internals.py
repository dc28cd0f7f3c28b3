"""Everything that touches PyTorch's private names, and the releases in which those are known to behave."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from hotloop.runtime.ownership import held_by_exactly

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("hotloop.torch needs PyTorch: pip install 'hotloop[torch]'") from error

TESTED_RELEASES = ("2.13",)

if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
    raise ImportError(
        f"hotloop.torch is tested with PyTorch {' and '.join(TESTED_RELEASES)}, and relies on details that change "
        f"between releases, but this is {torch.__version__}; pip install 'hotloop[torch]' gets a tested one"
    )

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass that has a shape, a dtype and a device, and no memory."""
swap_contents: Callable[[Any, Any], None] = torch._C._swap_tensor_impl
"""Exchanges what C++ sees of two tensors. Their Python objects keep their classes and attributes."""
without_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
has_compatible_memory = torch._has_compatible_shallow_copy_type
"""`Module.to` asks this before it assigns to a parameter's `data`."""
top_level_builtins: Any = torch._C._VariableFunctions
"""Where a function of PyTorch's in Python does not look inside a list for our tensors, its namesake here gets them."""

native_functions = torch._C._nn
"""What the Python of `torch.nn.functional` calls in the end."""
WEIGHT_NORM, GROUPED_PRODUCT = "torch._weight_norm", "torch._grouped_mm"
PACK_PADDED, PAD_PACKED = "torch._pack_padded_sequence", "torch._pad_packed_sequence"

VERSION = "_version"
PARAMETER_MARK = "_is_param"
"""The attribute that makes a tensor of any subclass pass for an `nn.Parameter`."""

_run_engine = torch.autograd._engine_run_backward


def run_engine(
    outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any] | None, retains: bool, tracks: bool
) -> Any:
    """PyTorch's own backward pass. It gives a gradient or None for each input, or without inputs, adds to `grad`."""
    arguments = tuple(outputs), tuple(cotangents), retains, tracks, tuple(inputs or ())
    return _run_engine(*arguments, allow_unreachable=True, accumulate_grad=inputs is None)


def _reaches(outputs: Sequence[Any], leaves: Collection[int]) -> bool:
    """Whether the history of an output, which may be a `GradientEdge`, has a leaf with one of these `id`s."""
    nodes = [y.grad_fn if isinstance(y, torch.Tensor) else y.node for y in outputs]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if not node.next_functions and id(getattr(node, "variable", None)) in leaves:
                return True
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


def divert_engine(leaves: Collection[int], differentiate: Callable[..., Any]) -> None:
    """A backward pass from plain tensors goes to `differentiate` if it reaches a leaf with one of these `id`s."""

    def run(outputs: Any, cotangents: Any, retains: bool, tracks: bool, inputs: Any, *rest: Any, **named: Any) -> Any:
        if not leaves or is_in_functional_transform() or not _reaches(outputs, leaves):
            return _run_engine(outputs, cotangents, retains, tracks, inputs, *rest, **named)
        accumulates = named["accumulate_grad"]
        allows_unused = accumulates or rest[0]
        return differentiate(outputs, cotangents, inputs or None, retains, tracks, accumulates, allows_unused)

    torch.autograd._engine_run_backward = run


def intercept_functions(apply: Callable[..., Any]) -> None:
    """Every `autograd.Function.apply` becomes `apply(cls, pytorchs_apply, *arguments)`, even one already bound."""
    base = torch.autograd.function._SingleLevelFunction

    def intercepted(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        return apply(cls, super(base, cls).apply, *arguments, **keywords)

    base.apply = classmethod(intercepted)


def surround_module_calls(around: Callable[..., Any]) -> None:
    """Every call of a module becomes `around(call, module, *arguments)`."""
    call = torch.nn.Module._call_impl
    torch.nn.Module._call_impl = lambda module, /, *arguments, **keywords: around(call, module, *arguments, **keywords)


def overrides_functions(kind: Any) -> bool:
    """Whether PyTorch asks a class of tensors about each call. It never asks `Parameter` or its subclasses."""
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def defines_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def version_of(plain: Any) -> int:
    """How often it has been written, as far as PyTorch has counted."""
    return 0 if plain.is_inference() else int(plain._version)


def storage_of(plain: Any) -> int:
    """A number that is the same for all the tensors on one storage."""
    return int(plain.untyped_storage()._cdata)


def others_on_storage(plains: Sequence[Any]) -> int:
    """How many more tensors there are on the storage that these have in common, besides them and their bases."""
    storage = plains[0].untyped_storage()
    known = {id(x): x for plain in plains for x in (plain, plain._base) if x is not None}
    # Asking for the storage adds one holder.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1 - len(known)


def _holders_of_base(view: Any) -> tuple[int, int]:
    return sys.getrefcount(view._base), view._base._use_count()


_HOLDERS_OF_FORGOTTEN_BASE = _holders_of_base(torch.empty(1, device="cpu").view(()))


def is_only_tensor_on_its_memory(plain: Any) -> bool:
    """Whether no view, graph or NumPy array can reach it."""
    if plain._base is not None and _holders_of_base(plain) != _HOLDERS_OF_FORGOTTEN_BASE:
        return False
    return plain._use_count() == 1 and not others_on_storage([plain]) and not is_memory_of_held_array(plain)


def is_sole_owner(plain: Any) -> bool:
    """Whether nothing else can reach its memory. That of a NumPy array or a file is marked as not resizable."""
    is_private = plain.untyped_storage().resizable() and not (plain.is_cpu and plain.is_shared())
    return is_private and is_only_tensor_on_its_memory(plain)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


class _NumPyLoans:
    """Finds the array whose memory a storage has borrowed. PyTorch keeps it only in the closure that will release it.

    Where that lies is learnt from two examples, and a storage is followed only if it has the same deleter as they do.
    """

    def __init__(self) -> None:
        arrays = [np.zeros(1), np.zeros(1)]
        first, second = examples = [torch.from_numpy(array).untyped_storage() for array in arrays]
        # The data's address is followed by the deleter and its context, in either order.
        start = _words(first._cdata, 8).index(first.data_ptr()) + 1
        is_deleter_first = _words(first._cdata, 8)[start] == _words(second._cdata, 8)[start]
        self._deleter_at, self._context_at = (start, start + 1) if is_deleter_first else (start + 1, start)
        self._deleter = _words(first._cdata, 8)[self._deleter_at]
        one, other = [_words(_words(x._cdata, 8)[self._context_at], 5) for x in examples]
        self._array_at = one.index(id(arrays[0]))
        # The closure's code is named just before it by libc++, and two words after it by libstdc++.
        self._code_at = self._array_at - 1 if self._array_at > 1 else self._array_at + 2
        self._code = one[self._code_at] if one[self._code_at] == other[self._code_at] else None

    def lender_of(self, storage: Any) -> Any:
        words = _words(storage._cdata, 8)
        if words[self._deleter_at] != self._deleter:
            return None
        context = _words(words[self._context_at], 5)
        is_from_numpy = context[self._code_at] == self._code
        return ctypes.cast(context[self._array_at], ctypes.py_object).value if is_from_numpy else None


_numpy_loans = functools.cache(_NumPyLoans)


def is_memory_of_held_array(plain: Any) -> bool:
    """Whether it was made from a NumPy array, and the program can still reach that memory by another way."""
    storage = plain.untyped_storage()
    chain = [] if storage.resizable() else [_numpy_loans().lender_of(storage)]
    if not chain or chain[0] is None:
        return False
    while isinstance(chain[-1], np.ndarray) and chain[-1].base is not None:
        chain.append(chain[-1].base)
    # Each is held by this list, and by the storage or the array before it.
    return not (isinstance(chain[-1], np.ndarray | bytes) and held_by_exactly(tuple(chain), 1))


def written_arguments(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any] | None:
    """Those that an op's schema says it writes, or None for a function that has no schema."""
    schema = getattr(function, "_schema", None)
    if schema is None:
        return None
    given = {**dict(zip([formal.name for formal in schema.arguments], arguments)), **keywords}
    return [given.get(formal.name) for formal in schema.arguments if formal.is_write]


def entries_of(sparse: Any) -> tuple[Any, Any]:
    """The indices and values of a tensor in the COO layout. A position may repeat."""
    return sparse._indices(), sparse._values()


def hooks_of(plain: Any) -> tuple[Any, Any]:
    """A leaf's dicts of hooks, or None for each: those given its gradient, and those called once that is in `grad`."""
    return plain._backward_hooks, plain._post_accumulate_grad_hooks


def set_hooks(plain: Any, before: Any, after: Any) -> None:
    if before is not None:
        plain._backward_hooks = before
    if after is not None:
        plain._post_accumulate_grad_hooks = after


def export_through(kind: type, memory_of: Callable[[Any], Any]) -> None:
    """Guard the ways to a tensor's memory that ask no subclass, and would find a null pointer."""
    to_dlpack = torch.utils.dlpack.to_dlpack

    @functools.wraps(to_dlpack)
    def guarded(tensor: Any, *rest: Any, **named: Any) -> Any:
        return to_dlpack(memory_of(tensor) if isinstance(tensor, kind) else tensor, *rest, **named)

    torch.to_dlpack = torch.utils.dlpack.to_dlpack = guarded
    kind.__dlpack_c_exchange_api__ = None  # type: ignore[attr-defined]


def stop_being_a_sequence(kind: type) -> None:
    """Undo a side effect of a `__getitem__` in Python, by which `torch.tensor([x, y])` would take `x` for a list.

    Python fills two slots of a class for that method, and PyTorch's tensors have only the one for mappings.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    words = (ctypes.c_size_t * (type.__basicsize__ // ctypes.sizeof(ctypes.c_size_t))).from_address(id(kind))
    if function := get_slot(kind, _SEQUENCE_ITEM_SLOT):
        words[list(words).index(function)] = 0


_SEQUENCE_ITEM_SLOT = 44
"""`Py_sq_item`, which is part of Python's stable ABI."""

FOREACH_FUNCTIONS = {x.removeprefix("_foreach_"): getattr(torch, x) for x in dir(torch) if x.startswith("_foreach_")}


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def gathers_like(optimizer: Any, kind: Any) -> bool:
    """Whether a subclass has left alone the method that picks the gradients and makes the state."""
    return getattr(optimizer.__class__, "_init_group", None) is getattr(kind, "_init_group", None)


def wrap_steps(replacements: dict[Any, Callable[[Any], Any]], wrap: Callable[[Any], Any]) -> None:
    """Give the `step` of some optimizers to their replacements, and then that of every optimizer to `wrap`.

    PyTorch wraps a class's `step` as its first instance is made, to call hooks and to tell the profiler. That takes as
    long as a small model's update, so it is skipped while nobody listens.
    """
    module, base = sys.modules["torch.optim.optimizer"], torch.optim.Optimizer
    announcing = base.profile_hook_step

    def with_hooks(step: Any) -> Any:
        announced = announcing(quiet := wrap(step))

        @functools.wraps(step)
        def hooked(self: Any, *arguments: Any, **keywords: Any) -> Any:
            is_heard = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or module._global_optimizer_pre_hooks
                or module._global_optimizer_post_hooks
                or is_profiling()
            )
            return (announced if is_heard else quiet)(self, *arguments, **keywords)

        hooked.hooked = True  # type: ignore[attr-defined]
        return hooked

    base.profile_hook_step = staticmethod(with_hooks)
    kinds, replaced = [base], {}
    for kind in kinds:
        kinds += [x for x in kind.__subclasses__() if x not in kinds]
        if (step := vars(kind).get("step")) is not None:
            was_hooked = getattr(step, "__code__", None) is announcing(step).__code__
            step = step.__wrapped__ if was_hooked else step
            if kind in replacements:
                replaced[step] = replacements[kind](step)
            # A subclass that already has an instance holds the step that it inherited as its own.
            step = replaced.get(step, step)
            kind.step = with_hooks(step) if was_hooked else step


def intercept_checkpoints(checkpoint: Callable[..., Any]) -> None:
    """`torch.utils.checkpoint.checkpoint` becomes `checkpoint(pytorchs, *arguments)`, even where already imported."""
    inner = importlib.import_module("torch.utils.checkpoint").checkpoint.__wrapped__

    def intercepted(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return checkpoint(inner, function, *arguments, **keywords)

    # The public function looks here for what to call, and would put a wrapper here that hides it from Dynamo.
    setattr(inner, "__dynamo_disable", intercepted)


is_all_true, check_and_unscale = torch._is_all_true, torch._amp_foreach_non_finite_check_and_unscale_


def failed_distribution_check(frame: FrameType) -> str | None:
    """If the frame is one in which a distribution checks a tensor, what to say should that fail."""
    base = torch.distributions.Distribution
    if frame.f_code is base.__init__.__code__:
        names = frame.f_locals
        kind = type(names["self"]).__name__
        return f"Expected parameter {names['param']} of distribution {kind} to satisfy its constraint"
    if frame.f_code is base._validate_sample.__code__:
        kind = type(frame.f_locals["self"]).__name__
        return f"Expected value argument to be within the support of the distribution {kind}"
    return None


is_in_functional_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
_is_jit_tracing, _forward_ad = torch._C._is_tracing, torch.autograd.forward_ad


def is_transforming() -> bool:
    """Whether a plain tensor may be more than its elements: a batch, a pair with its tangent, or a traced value."""
    return bool(is_in_functional_transform() or _is_jit_tracing() or _forward_ad._current_level >= 0)


def is_tracing() -> bool:
    """Whether a transform, a compiler or a mode such as that which counts flops has to see every op."""
    return bool(torch.compiler.is_compiling() or is_transforming() or has_dispatch_mode())


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors that are made here are constants to them."""
    tracing = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
            yield
    finally:
        torch._C._set_tracing_state(tracing)


def convert_inputs_of_transforms(convert: Callable[[Any], Any]) -> None:
    """`torch.func` wraps its inputs in C++, which asks no subclass."""

    def converting(wrap: Any) -> Any:
        return functools.wraps(wrap)(lambda tensor, *rest: wrap(convert(tensor), *rest))

    for path, name in (("vmap", "_add_batch_dim"), ("eager_transforms", "_wrap_for_grad")):
        module = importlib.import_module(f"torch._functorch.{path}")
        setattr(module, name, converting(getattr(module, name)))


def before_scripting(listener: Callable[[Any], Any]) -> None:
    """It is given each module that `torch.jit.script` or ONNX's tracer is about to take the tensors of.

    A wrapper of `torch.jit.script` itself would hide its caller's names from it.
    """

    def announcing(function: Any) -> Any:
        @functools.wraps(function)
        def announced(module: Any, *arguments: Any, **keywords: Any) -> Any:
            listener(module)
            return function(module, *arguments, **keywords)

        return announced

    torch.jit._recursive.create_script_module = announcing(torch.jit._recursive.create_script_module)
    torch.jit._unique_state_dict = announcing(torch.jit._unique_state_dict)


def before_tracking(listener: Callable[[Any], Any]) -> None:
    """It is given each module that is called under a `ModuleTracker`, such as that of `FlopCounterMode`."""
    tracker = importlib.import_module("torch.utils.module_tracker").ModuleTracker
    track = tracker._fw_pre_hook

    def announced(self: Any, module: Any, inputs: Any) -> Any:
        listener(module)
        return track(self, module, inputs)

    tracker._fw_pre_hook = announced


def wait_for_collectives(output: Any) -> None:
    """An op of `torch.distributed` gives an object that stands for writes which it has yet to make."""
    for x in output if isinstance(output, tuple) else (output,):
        if x.__class__.__name__ in ("Work", "ScriptObject") and hasattr(x, "wait"):
            x.wait()


def after_lazy_initialization(listener: Callable[[Any], Any]) -> None:
    """It is given each lazy layer whose parameters have just been made, before they are first used."""
    mixin = torch.nn.modules.lazy.LazyModuleMixin
    infer = mixin._infer_parameters

    @functools.wraps(infer)
    def inferring(self: Any, module: Any, *rest: Any) -> None:
        infer(self, module, *rest)
        listener(module)

    mixin._infer_parameters = inferring


def shorten_functional_calls(kind: type, entries: dict[Any, Callable[..., Any]]) -> None:
    """Send the Python of `torch.nn.functional` straight to `entries`, where no mode and no other subclass has a say."""
    ask_everyone, has_mode = torch.overrides.handle_torch_function, torch._C._is_torch_function_mode_enabled
    usual = frozenset((kind, torch.Tensor, torch.nn.Parameter, type(None)))

    def handle(function: Any, tensors: Any, /, *arguments: Any, **keywords: Any) -> Any:
        entry = entries.get(function)
        if entry is None or has_mode() or not usual.issuperset(map(type, tensors)):
            return ask_everyone(function, tensors, *arguments, **keywords)
        return entry(*arguments, **keywords)

    torch.nn.functional.handle_torch_function = handle


def guard_autograd_in_cpp(kind: type, plain_of: Callable[[Any], Any]) -> None:
    """`Variable(x)` and `asarray` tell only C++ that a gradient is wanted, and a node of `gradcheck` asks only it."""
    undefined = torch._C._functions.UndefinedGrad

    def passing_it_on(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def made(*arguments: Any, **keywords: Any) -> Any:
            tensor: Any = make(*arguments, **keywords)
            if not issubclass(tensor.__class__, kind):
                return tensor
            with without_overrides():
                is_wanted = torch.Tensor.requires_grad.__get__(tensor)
                torch.Tensor.requires_grad.__set__(tensor, False)
            return tensor.requires_grad_() if is_wanted else tensor

        return made

    torch.autograd.Variable.__new__ = passing_it_on(torch.autograd.Variable.__new__)
    torch.asarray = passing_it_on(torch.asarray)
    torch._C._functions.UndefinedGrad = lambda: lambda x: undefined()(plain_of(x))


_dispatch_modes = importlib.import_module("torch.utils._python_dispatch")
has_dispatch_mode: Callable[[], int] = torch._C._len_torch_dispatch_stack
has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
MODE_CLASSES = _dispatch_modes.TorchDispatchMode, torch.overrides.TorchFunctionMode


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """No mode of either class sees what is done here."""
    with _dispatch_modes._disable_current_modes(), contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def surround_modes(base: Any, around: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
    """Each `with mode`, for a mode of that class, is within `with around(mode)`."""
    enter, leave = base.__enter__, base.__exit__

    def entering(mode: Any) -> Any:
        (context := around(mode)).__enter__()
        vars(mode).setdefault("_surroundings", []).append(context)
        return enter(mode)

    def leaving(mode: Any, *exception: Any) -> Any:
        if contexts := vars(mode).get("_surroundings"):
            contexts.pop().__exit__(None, None, None)
        return leave(mode, *exception)

    base.__enter__, base.__exit__ = entering, leaving
