"""The device query. An image's own Python reads this from standard input, so it must stay valid Python 2.7.

    python - devices        the driver, each GPU, a kernel on each, and the frameworks that are installed
    python - frameworks     only which are installed
    python - NAME           what that framework sees

Each finding is one line, MARK and a JSON object, written at once: the next call may crash or hang.
"""

import sys

if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if folder]  # the user's own json.py or torch.py

import json
import os

MYPY = False
if MYPY:
    from typing import Any

MARK = "@sifman "
THREADS, SEED = 32, 1000003

# out[thread] = thread * thread + seed
PTX = """
.version %s
.target %s
.address_size 64
.visible .entry squares(.param .u64 out, .param .u32 seed) {
    .reg .u32 thread, value;
    .reg .u64 base, offset;
    ld.param.u64 base, [out];
    ld.param.u32 value, [seed];
    cvta.to.global.u64 base, base;
    mov.u32 thread, %%tid.x;
    mad.lo.u32 value, thread, thread, value;
    mul.wide.u32 offset, thread, 4;
    add.u64 base, base, offset;
    st.global.u32 [base], value;
    ret;
}
"""


def tell(kind, **fields):
    # type: (str, **Any) -> None
    sys.stdout.write("\n" + MARK + json.dumps(dict(fields, kind=kind)) + "\n")
    sys.stdout.flush()


class CudaError(Exception):
    """Its arguments are the call and its status. The status is -1 if the library lacks the call."""


class Driver(object):
    def __init__(self, ctypes):
        # type: (Any) -> None
        self.c = ctypes
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, name, *arguments):
        # type: (str, *Any) -> None
        status = getattr(self.library, name)(*arguments) if hasattr(self.library, name) else -1
        if status:
            raise CudaError(name, status)

    def get(self, kind, name, *arguments):
        # type: (Any, str, *Any) -> Any
        result = kind()
        self.call(name, self.c.byref(result), *arguments)
        return result

    def optional(self, kind, name, *arguments):
        # type: (Any, str, *Any) -> Any
        try:
            result = self.get(kind, name, *arguments)
        except CudaError:
            return None
        return result.value if hasattr(result, "value") else bytearray(result)

    def describe(self, device):
        # type: (Any) -> Any
        c = self.c
        name, bus = (
            self.optional(c.c_char * 256, call, 256, device) for call in ("cuDeviceGetName", "cuDeviceGetPCIBusId")
        )
        card, own = (self.optional(c.c_ubyte * 16, call, device) for call in ("cuDeviceGetUuid", "cuDeviceGetUuid_v2"))
        digits = "".join("%02x" % byte for byte in own or card or ())
        parts = [digits[start:end] for start, end in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32))]
        major, minor, count = (self.optional(c.c_int, "cuDeviceGetAttribute", key, device) for key in (75, 76, 16))
        return {
            "name": name and name.decode("utf-8", "replace"),
            "uuid": "-".join(["MIG" if own and card and own != card else "GPU"] + parts) if digits else None,
            "memory": self.optional(c.c_size_t, "cuDeviceTotalMem_v2", device),
            "pci_bus_id": bus and bus.decode("utf-8", "replace"),
            "capability": "%d.%d" % (major, minor or 0) if major else None,
            "multiprocessors": count,
        }

    def computes(self, device, capability):
        # type: (Any, float) -> bool
        c = self.c
        source = PTX % (("4.0", "sm_50") if capability >= 5 else ("3.0", "sm_20"))
        context = self.get(c.c_void_p, "cuCtxCreate_v2", 0, device)
        try:
            module = self.get(c.c_void_p, "cuModuleLoadData", source.encode("ascii"))
            kernel = self.get(c.c_void_p, "cuModuleGetFunction", module, b"squares")
            results, seed = (c.c_uint32 * THREADS)(), c.c_uint32(SEED)
            size = c.c_size_t(c.sizeof(results))
            memory = self.get(c.c_uint64, "cuMemAlloc_v2", size)
            self.call("cuMemcpyHtoD_v2", memory, results, size)  # else the last query's results may still be there
            arguments = (c.c_void_p * 2)(c.addressof(memory), c.addressof(seed))
            self.call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, arguments, None)
            self.call("cuCtxSynchronize")
            self.call("cuMemcpyDtoH_v2", results, memory, size)
        finally:
            if hasattr(self.library, "cuCtxDestroy_v2"):
                self.library.cuCtxDestroy_v2(context)
        return list(results) == [thread * thread + SEED for thread in range(THREADS)]


def loaded_library():
    # type: () -> Any
    with open("/proc/self/maps", "rb") as maps:
        paths = [line.decode("utf-8", "replace").split(None, 5)[-1].strip() for line in maps]
    return next((path for path in paths if os.path.basename(path).startswith("libcuda.so")), None)


def devices():
    # type: () -> None
    import ctypes

    tell("started")
    try:
        driver = Driver(ctypes)
    except OSError as error:
        return tell("unloadable", text=str(error))
    tell("library", path=loaded_library(), cuda=driver.optional(ctypes.c_int, "cuDriverGetVersion"))
    try:
        driver.call("cuInit", 0)
        count = driver.get(ctypes.c_int, "cuDeviceGetCount").value
        found = [driver.get(ctypes.c_int, "cuDeviceGet", index) for index in range(count)]
    except CudaError as error:
        return tell("error", call=error.args[0], status=error.args[1])
    for index, device in enumerate(found):
        facts = driver.describe(device)
        tell("device", **facts)
        try:
            tell("kernel", index=index, right=driver.computes(device, float(facts["capability"] or 5)))
        except CudaError as error:
            tell("error", index=index, call=error.args[0], status=error.args[1])
    return None


def ask_torch(torch):
    # type: (Any) -> Any
    def add(index):
        # type: (int) -> Any
        return (torch.ones(1, device="cuda:%d" % index) + 1).item()

    return torch.cuda.device_count() if torch.cuda.is_available() else 0, add


def ask_tensorflow(tf):
    # type: (Any) -> Any
    def add(index):
        # type: (int) -> Any
        with tf.device("/GPU:%d" % index):
            total = tf.add(tf.constant(1.0), tf.constant(1.0))
        return total.numpy() if hasattr(total, "numpy") else tf.Session().run(total)

    if hasattr(getattr(tf, "config", None), "list_physical_devices"):
        return len(tf.config.list_physical_devices("GPU")), add
    listing = __import__("tensorflow.python.client.device_lib", fromlist=["list_local_devices"]).list_local_devices()
    return sum(device.device_type == "GPU" for device in listing), add


def ask_jax(jax):
    # type: (Any) -> Any
    found = [device for device in jax.devices() if device.platform != "cpu"]
    return len(found), lambda index: float(jax.device_put(1.0, found[index]) + 1)


FRAMEWORKS = {"tensorflow": ask_tensorflow, "torch": ask_torch, "jax": ask_jax}


def is_installed(name):
    # type: (str) -> bool
    """Without importing it, which can take a minute. A folder without __init__.py is what an uninstall leaves."""
    if sys.version_info[0] == 2:
        return __import__("pkgutil").find_loader(name) is not None
    spec = __import__("importlib.util").util.find_spec(name)
    return spec is not None and spec.origin not in (None, "namespace")


def framework(name):
    # type: (str) -> None
    # Both would otherwise take nearly all memory of every GPU.
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    try:
        module = __import__(name)
        count, add = FRAMEWORKS[name](module)
        tell("framework", version=str(getattr(module, "__version__", "")), gpus=count)
        try:
            tell("sums", right=all(add(index) == 2 for index in range(count)))
        except AttributeError:  # a version with another interface
            tell("sums", right=None)
    except Exception as error:
        tell("exception", text="%s: %s" % (type(error).__name__, error))


def main(task):
    # type: (str) -> None
    if task in FRAMEWORKS:
        return framework(task)
    if task == "devices":
        devices()
    return tell("finished", frameworks=sorted(filter(is_installed, FRAMEWORKS)))


if __name__ == "__main__":
    main(sys.argv[1])
