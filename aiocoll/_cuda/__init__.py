"""CuPy's side of device arrays: devices, streams and packing."""
