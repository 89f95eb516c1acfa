"""torch's CUDA tensors. Without a GPU, a stand-in for torch wraps the simulator's arrays."""

import contextlib
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]


def stand_in_for_torch(cupy):
    torch, chosen = types.ModuleType("torch"), threading.local()

    class Stream:
        def __init__(self, handle=None, device=None):
            self.own = cupy.cuda.Stream(non_blocking=True) if handle is None else None
            self.cuda_stream = self.own.ptr if self.own else handle

    @contextlib.contextmanager
    def use(stream):
        previous, chosen.stream = current(), stream
        yield
        chosen.stream = previous

    def current(device=None):
        return getattr(chosen, "stream", Stream(0))

    def on_current():
        handle = current().cuda_stream
        foreign = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        return cupy.cuda.Stream.from_external(foreign) if handle else cupy.cuda.Stream.null

    class Tensor:
        is_cuda, is_cpu, is_quantized, is_nested, layout = True, False, False, False, "strided"

        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype
            self.device = types.SimpleNamespace(index=array.device.id)
            self.is_conj = self.is_neg = lambda: False
            self.data_ptr, self.numel = lambda: array.data.ptr, lambda: array.size
            self.element_size = lambda: array.itemsize
            self.stride = lambda: [step // array.itemsize for step in array.strides]

        def detach(self):
            return Tensor(self.array)

        def t(self):
            return Tensor(self.array.T)

        def tolist(self):
            with on_current():
                return self.array.get().astype(float).tolist()

    def making(make):
        def create(*arguments, dtype, device):
            with cupy.cuda.Device(int(device.removeprefix("cuda:"))), on_current():
                return Tensor(make(*arguments, dtype=dtype))

        return create

    torch.Tensor, torch.strided = Tensor, "strided"
    torch.float32, torch.bfloat16 = np.float32, ml_dtypes.bfloat16
    torch.empty, torch.full = making(cupy.empty), making(cupy.full)
    torch.cuda = types.SimpleNamespace(
        Stream=Stream,
        ExternalStream=Stream,
        default_stream=lambda device: Stream(0),
        current_stream=current,
        stream=use,
        is_initialized=lambda: True,
        set_device=lambda index: None,
    )
    return torch


@pytest.fixture
def torch(cupy, monkeypatch):
    if "simulation" not in sys.modules:
        if not (real := pytest.importorskip("torch")).cuda.is_available():
            pytest.skip("this torch has no CUDA")
        return real
    monkeypatch.setitem(sys.modules, "torch", stand_in_for_torch(cupy))
    return sys.modules["torch"]


@pytest.fixture(params=["nccl", "shm"])
def world_options(request, torch):
    return {"transport": request.param}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_use_torchs_stream_and_give_tensors(world, torch, dtype):
    torch.cuda.set_device(world.device.id)
    kind = {"dtype": getattr(torch, dtype), "device": f"cuda:{world.device.id}"}
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.full((2, 3), world.rank + 1, **kind)
        assert world.all_reduce(x, sync_op=False).wait() is x
        world.scan(x.t(), use_calc_stream=True)
        gathered = world.all_gather(x).wait()
        assert isinstance(gathered, torch.Tensor) and gathered.dtype == x.dtype
        assert gathered.tolist() == [[[3] * 3] * 2, [[6] * 3] * 2]
        parts = [torch.full((n,), 7, **kind) for n in (1, 2)] if world.rank == 0 else None
        assert world.scatter_v(parts, 0).wait().tolist() == [7] * (world.rank + 1)


def test_a_continuation_has_torchs_stream(world, torch):
    torch.cuda.set_device(world.device.id)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        work = world.all_reduce(
            torch.full((2,), 1, dtype=torch.float32, device=f"cuda:{world.device.id}")
        )
    assert (
        work.then(lambda _x: torch.cuda.current_stream().cuda_stream).wait() == stream.cuda_stream
    )
