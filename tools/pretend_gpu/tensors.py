"""The tensors of a pretend GPU. This leans on torch's private interfaces."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

ops = torch.ops.aten
GPU, MEMORY = torch.device("cuda", 0), 80 * 2**30
FOLDER = Path(os.environ["PRETEND_GPU_FOLDER"])
EVERY = [*map(str, range(int(os.environ["PRETEND_GPUS"])))]
VISIBLE = [
    n for n in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(EVERY)).split(",") if n in EVERY
]
TAKE_CPU_TENSORS = (ops.copy_, ops.index, ops.index_put, ops.index_put_, ops._index_put_impl_)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=GPU, **layout
        )
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    def numpy(self, **options):
        raise TypeError("A tensor on the GPU has no numpy view.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.on_cpu!r} on the pretend GPU"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "on_cpu"})
        return twin


class _EveryOperator(TorchDispatchMode):
    """For those that make a tensor on the GPU out of none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _run(operator, args, kwargs):
    if operator is ops.to.device:  # inference mode leaves it undivided
        return _run(ops._to_copy.default, args[:1], {"device": args[1], "dtype": args[2]})
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    places = {isinstance(t, GpuTensor) for t in tensors if isinstance(t, GpuTensor) or t.ndim}
    destination = kwargs.get("device")
    if True not in places and not (destination and destination.type == "cuda"):
        return operator(*args, **kwargs)
    if len(places) > 1 and operator.overloadpacket not in TAKE_CPU_TENSORS:
        raise RuntimeError(f"{operator} was given tensors of the GPU and of the CPU.")
    if operator is ops.bmm.default and args[0].shape[2] == 1:
        raise RuntimeError("torch gives this product to Triton, which needs a C compiler.")
    if destination and destination.type == "cuda":
        _reach_gpu()
    result = _on_cpu(operator, *tree_map_only(GpuTensor, lambda t: t.on_cpu, (args, kwargs)))
    if destination and destination.type != "cuda":
        return result
    if operator is ops.copy_.default:
        return args[0]
    if operator.is_view:
        with torch.inference_mode(args[0].is_inference()):
            return tree_map_only(torch.Tensor, GpuTensor, result)
    result = tree_map_only(torch.Tensor, GpuTensor, result)
    is_in_place = operator._schema.is_mutable and result is not None
    return return_and_correct_aliasing(operator, args, kwargs, result) if is_in_place else result


def _on_cpu(operator, args, kwargs):
    if getattr(kwargs.get("device"), "type", None) == "cuda":
        kwargs = kwargs | {"device": torch.device("cpu")}
    # Only CUDA's softmax widens float16 by itself.
    if operator in (ops._softmax.default, ops._log_softmax.default) and args[2]:
        return operator(args[0].float(), args[1], False)
    if operator in (ops._softmax_backward_data.default, ops._log_softmax_backward_data.default):
        return operator(*args[:3], args[0].dtype).to(args[3])
    return operator(*args, **kwargs)


def _reach_gpu():
    if not VISIBLE:
        raise RuntimeError("No CUDA GPUs are available")
    if (fault := FOLDER / f"fault-{VISIBLE[0]}").exists():
        raise RuntimeError(fault.read_text())
    (FOLDER / f"used-{VISIBLE[0]}-{os.getpid()}").touch()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, **options):
    """torch's own would ask the driver which kernel to use."""
    twice = torch.cat([query, query], dim=-2)  # or a lone query's gradient would look like Triton's
    weights = (twice @ key.mT * query.shape[-1] ** -0.5).softmax(dim=-1)
    return (weights.to(value.dtype) @ value)[..., : query.shape[-2], :]


def _properties(device=None):
    if not VISIBLE:
        raise RuntimeError("No CUDA GPUs are available")
    return SimpleNamespace(uuid=f"pretend{VISIBLE[0]}", name="Pretend GPU", total_memory=MEMORY)


def install():
    answers = {
        "is_available": bool(VISIBLE),
        "device_count": len(VISIBLE),
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    idle = ("init", "_lazy_init", "synchronize", "set_per_process_memory_fraction", "set_rng_state")
    for name, answer in (answers | dict.fromkeys(idle)).items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.get_device_properties = _properties
    torch.Tensor.pin_memory = lambda tensor, *args: tensor
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch.backends.cudnn.enabled = False
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    _EveryOperator().__enter__()
