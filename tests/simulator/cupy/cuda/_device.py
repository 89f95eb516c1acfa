import functools

from simulation._process import state

from cupy.cuda import runtime


def get_device_id():
    return runtime.getDevice()


def is_available():
    return state.devices > 0


@functools.total_ordering
class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._earlier = []  # As in CuPy, so one object is not safe to enter from two threads.

    def __int__(self):
        return self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __lt__(self, other):
        return self.id < other.id

    def __enter__(self):
        earlier = runtime.getDevice()
        runtime.setDevice(self.id)
        self._earlier.append(earlier)
        return self

    def __exit__(self, *args):
        runtime.setDevice(self._earlier.pop())

    @property
    def pci_bus_id(self):
        return runtime.deviceGetPCIBusId(self.id)

    def use(self):
        runtime.setDevice(self.id)
        return self

    def synchronize(self):
        with Device(self.id):
            runtime.deviceSynchronize()
