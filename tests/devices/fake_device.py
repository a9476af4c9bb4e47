"""An accelerator for machines that have none. It computes on the CPU, and is as strict as the real ones.

Like CUDA, it refuses an operation that mixes its tensors with the CPU's, and has a generator of its own. Like Apple's
MPS, it has no float64, and offers that generator only through functions, and pools only to sides that divide. It also
refuses the operations that are not deterministic on CUDA. Importing this changes PyTorch for the whole
process, so the tests on it run in a process of their own.
"""

from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_MOVES = {aten._to_copy.default, aten.copy_.default}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NOT_DETERMINISTIC = {aten.index_add, aten.index_add_, aten.cumsum, aten.cumsum_}


class Backend(_DummyBackendModule):
    generator = torch.Generator()
    memory = 8 * 2**30

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    def mem_get_info(self, device=None):
        return self.memory, self.memory

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("fake", backend_module=Backend())
DEVICE = torch.device("fake:0")


class FakeTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"FakeTensor({self.on_cpu})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _is_fake(device):
    return device is not None and torch.device(device).type == DEVICE.type


def _mapped(change, value):
    """`change` of each tensor in an operation's arguments or results. It is much quicker than `tree_map`."""
    if isinstance(value, torch.Tensor):
        return change(value)
    return type(value)([_mapped(change, each) for each in value]) if type(value) in (list, tuple) else value


def _run(func, args, kwargs):
    tensors = []
    _mapped(tensors.append, (args, list(kwargs.values())))
    given_fake = any(isinstance(each, FakeTensor) for each in tensors)
    if not (given_fake or _is_fake(kwargs.get("device"))):
        return func(*args, **kwargs)

    if func.overloadpacket in _TAKE_CPU_INDICES and isinstance(args[0], FakeTensor):
        tensors = [args[0], *args[2:3]]
    on_cpu = [each for each in tensors if not isinstance(each, FakeTensor) and each.ndim]
    if given_fake and on_cpu and func not in _MOVES:
        raise RuntimeError(f"{func} was given tensors on two devices, fake and cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} was given a CPU generator for a tensor on the fake device")
    if func.overloadpacket in _NOT_DETERMINISTIC and args[0].is_floating_point():
        raise RuntimeError(f"{func} is not deterministic on CUDA")
    if func.overloadpacket is aten._adaptive_avg_pool2d and any(map(int.__mod__, args[0].shape[-2:], args[1])):
        raise RuntimeError(f"{func} needs sides that divide on MPS")

    gives_fake = (
        _is_fake(kwargs["device"]) if kwargs.get("device") else func != aten.copy_.default or not args[0].is_cpu
    )
    plain_args, pairs = _mapped(lambda x: getattr(x, "on_cpu", x), (args, list(kwargs.items())))
    with _own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
        result = func(*plain_args, **dict(pairs) | ({"device": "cpu"} if "device" in kwargs else {}))
    if not gives_fake:
        return result
    result = _mapped(FakeTensor, result)
    aliases = given_fake and result is not None and (func.is_view or func._schema.is_mutable)
    return return_and_correct_aliasing(func, args, kwargs, result) if aliases else result


@contextmanager
def _own_generator():
    cpu = torch.get_rng_state()
    torch.set_rng_state(Backend.generator.get_state())
    yield
    Backend.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(cpu)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Makes tensors from Python's numbers, which bypass the dispatch mode. It refuses float64 here, and not there,
    because PyTorch's own decompositions use float64 on any device that is not MPS."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], FakeTensor):
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": DEVICE} | kwargs
        if func in (torch.tensor, torch.as_tensor) and _is_fake(kwargs.get("device")):
            result = func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.dtype == torch.float64:
            raise TypeError("the fake device, like MPS, has no float64")
        resamples = func is F.grid_sample or (func is F.adaptive_avg_pool2d and result.shape[-2:] != (1, 1))
        if resamples and isinstance(result, FakeTensor) and result.requires_grad:  # an error in backward would abort
            raise RuntimeError(f"the gradient of {func.__name__} is not deterministic on CUDA")
        return result


@contextmanager
def available():
    with _Functions(), _Operations():
        yield DEVICE
