"""The device query. An image's own Python reads this from standard input, so it must stay valid Python 2.7.

    python - devices        the driver, each GPU, a kernel on each, and the frameworks that are installed
    python - frameworks     only which frameworks are installed
    python - NAME           what that framework sees

Each message is one line: MARK and a JSON object. It is written at once, because the next call may crash or hang.
report.py reads the messages.
"""

import sys

if __name__ == "__main__":
    # Without the working directory, a json.py or torch.py of the user's is not imported by mistake.
    sys.path[:] = [folder for folder in sys.path if folder]

import json
import os

MYPY = False
if MYPY:
    from typing import Any

MARK = "@sifman "
MISSING_CALL = -1
"""The status that stands for a call that the library does not have."""

THREADS = 32
SEED = 1000003
TEXT_BYTES = 256
UUID_BYTES = 16

# These are values of CUdevice_attribute, from cuda.h.
MULTIPROCESSOR_COUNT = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76

MAXWELL = 5.0
"""The compute capability from which on the kernel is given as sm_50. An unknown GPU is taken to be that new."""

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


def emit(kind, **fields):
    # type: (str, **Any) -> None
    """Print one message. It starts on a new line, because another program may have left one unfinished."""
    sys.stdout.write("\n" + MARK + json.dumps(dict(fields, kind=kind)) + "\n")
    sys.stdout.flush()


class CudaError(Exception):
    """A call of libcuda has failed. The status is CUDA's own number for the error, or MISSING_CALL."""

    def __init__(self, call, status):
        # type: (str, int) -> None
        Exception.__init__(self, call, status)
        self.call = call
        self.status = status


class Libcuda(object):
    """The driver's library, loaded through ctypes."""

    def __init__(self, ctypes):
        # type: (Any) -> None
        self.ctypes = ctypes
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, name, *arguments):
        # type: (str, *Any) -> None
        """Call a function of the library, and raise CudaError if it fails."""
        status = getattr(self.library, name)(*arguments) if hasattr(self.library, name) else MISSING_CALL
        if status:
            raise CudaError(name, status)

    def get(self, result_type, name, *arguments):
        # type: (Any, str, *Any) -> Any
        """Return the ctypes object that a function fills in through its first parameter."""
        result = result_type()
        self.call(name, self.ctypes.byref(result), *arguments)
        return result

    def value_or_none(self, result_type, name, *arguments):
        # type: (Any, str, *Any) -> Any
        """Return the same as `get`, but as a Python value, or None if the call fails."""
        try:
            result = self.get(result_type, name, *arguments)
        except CudaError:
            return None
        return result.value if hasattr(result, "value") else bytearray(result)

    def describe(self, device):
        # type: (Any) -> Any
        """Return the fields of a "device" message. What the driver does not tell is None."""
        major = self._attribute(COMPUTE_CAPABILITY_MAJOR, device)
        minor = self._attribute(COMPUTE_CAPABILITY_MINOR, device)
        return {
            "name": self._text("cuDeviceGetName", device),
            "uuid": self._uuid(device),
            "memory": self.value_or_none(self.ctypes.c_size_t, "cuDeviceTotalMem_v2", device),
            "pci_bus_id": self._text("cuDeviceGetPCIBusId", device),
            "capability": "%d.%d" % (major, minor or 0) if major else None,
            "multiprocessors": self._attribute(MULTIPROCESSOR_COUNT, device),
        }

    def computes_correctly(self, device, capability):
        # type: (Any, float) -> bool
        """Run the kernel on the device, and return whether its results are right."""
        ctypes = self.ctypes
        source = PTX % (("4.0", "sm_50") if capability >= MAXWELL else ("3.0", "sm_20"))
        context = self.get(ctypes.c_void_p, "cuCtxCreate_v2", 0, device)
        try:
            module = self.get(ctypes.c_void_p, "cuModuleLoadData", source.encode("ascii"))
            kernel = self.get(ctypes.c_void_p, "cuModuleGetFunction", module, b"squares")
            results = (ctypes.c_uint32 * THREADS)()
            seed = ctypes.c_uint32(SEED)
            size = ctypes.c_size_t(ctypes.sizeof(results))
            memory = self.get(ctypes.c_uint64, "cuMemAlloc_v2", size)
            self.call("cuMemcpyHtoD_v2", memory, results, size)  # else the last query's results may still be there
            arguments = (ctypes.c_void_p * 2)(ctypes.addressof(memory), ctypes.addressof(seed))
            # The grid is one block of THREADS threads, with no shared memory, on the default stream.
            self.call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, arguments, None)
            self.call("cuCtxSynchronize")
            self.call("cuMemcpyDtoH_v2", results, memory, size)
        finally:
            if hasattr(self.library, "cuCtxDestroy_v2"):
                self.library.cuCtxDestroy_v2(context)
        return list(results) == [thread * thread + SEED for thread in range(THREADS)]

    def _attribute(self, attribute, device):
        # type: (int, Any) -> Any
        return self.value_or_none(self.ctypes.c_int, "cuDeviceGetAttribute", attribute, device)

    def _text(self, name, device):
        # type: (str, Any) -> Any
        data = self.value_or_none(self.ctypes.c_char * TEXT_BYTES, name, TEXT_BYTES, device)
        return None if data is None else data.decode("utf-8", "replace")

    def _uuid(self, device):
        # type: (Any) -> Any
        """Return the UUID as nvidia-smi spells it. For a MIG device, the older call gives that of the whole GPU."""
        uuid_type = self.ctypes.c_ubyte * UUID_BYTES
        gpu_uuid = self.value_or_none(uuid_type, "cuDeviceGetUuid", device)
        device_uuid = self.value_or_none(uuid_type, "cuDeviceGetUuid_v2", device)
        if not (gpu_uuid or device_uuid):
            return None
        prefix = "MIG" if gpu_uuid and device_uuid and gpu_uuid != device_uuid else "GPU"
        digits = "".join("%02x" % byte for byte in device_uuid or gpu_uuid)
        return "-".join([prefix, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])


def loaded_library():
    # type: () -> Any
    """Return the path of the libcuda that this process has loaded."""
    with open("/proc/self/maps", "rb") as maps:
        paths = [line.decode("utf-8", "replace").split(None, 5)[-1].strip() for line in maps]
    return next((path for path in paths if os.path.basename(path).startswith("libcuda.so")), None)


def query_devices():
    # type: () -> None
    """Report the driver's library and each GPU, and run the kernel on each."""
    import ctypes  # a Python that lacks it ends here, and never reports "started"

    emit("started")
    try:
        libcuda = Libcuda(ctypes)
    except OSError as error:
        emit("unloadable", text=str(error))
        return
    emit("library", path=loaded_library(), cuda=libcuda.value_or_none(ctypes.c_int, "cuDriverGetVersion"))
    try:
        libcuda.call("cuInit", 0)
        count = libcuda.get(ctypes.c_int, "cuDeviceGetCount").value
        devices = [libcuda.get(ctypes.c_int, "cuDeviceGet", index) for index in range(count)]
    except CudaError as error:
        emit("error", call=error.call, status=error.status)
        return
    for index, device in enumerate(devices):
        facts = libcuda.describe(device)
        emit("device", **facts)
        capability = float(facts["capability"] or MAXWELL)
        try:
            emit("kernel", index=index, right=libcuda.computes_correctly(device, capability))
        except CudaError as error:
            emit("error", index=index, call=error.call, status=error.status)


def torch_gpus(torch):
    # type: (Any) -> Any
    """Return how many GPUs PyTorch sees, and a function that adds one and one on the GPU of an index."""

    def add(index):
        # type: (int) -> Any
        return (torch.ones(1, device="cuda:%d" % index) + 1).item()

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return count, add


def tensorflow_gpus(tf):
    # type: (Any) -> Any
    """Return how many GPUs TensorFlow 1 or 2 sees, and a function that adds one and one on the GPU of an index."""

    def add(index):
        # type: (int) -> Any
        with tf.device("/GPU:%d" % index):
            total = tf.add(tf.constant(1.0), tf.constant(1.0))
        return total.numpy() if hasattr(total, "numpy") else tf.Session().run(total)

    if hasattr(getattr(tf, "config", None), "list_physical_devices"):
        return len(tf.config.list_physical_devices("GPU")), add
    device_lib = __import__("tensorflow.python.client.device_lib", fromlist=["list_local_devices"])
    return sum(device.device_type == "GPU" for device in device_lib.list_local_devices()), add


def jax_gpus(jax):
    # type: (Any) -> Any
    """Return how many GPUs JAX sees, and a function that adds one and one on the GPU of an index."""
    gpus = [device for device in jax.devices() if device.platform != "cpu"]

    def add(index):
        # type: (int) -> Any
        return float(jax.device_put(1.0, gpus[index]) + 1)

    return len(gpus), add


FRAMEWORKS = {"tensorflow": tensorflow_gpus, "torch": torch_gpus, "jax": jax_gpus}


def is_installed(name):
    # type: (str) -> bool
    """Return whether a framework is installed, without importing it, which can take a minute."""
    if sys.version_info[0] == 2:
        return __import__("pkgutil").find_loader(name) is not None
    spec = __import__("importlib.util").util.find_spec(name)
    # A folder without __init__.py, which counts as a namespace package, is what an uninstall leaves.
    return spec is not None and spec.origin not in (None, "namespace")


def query_framework(name):
    # type: (str) -> None
    """Report a framework's version, how many GPUs it sees, and whether it can add on each."""
    # TensorFlow and JAX would otherwise take nearly all the memory of every GPU.
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    try:
        module = __import__(name)
        count, add = FRAMEWORKS[name](module)
        emit("framework", version=str(getattr(module, "__version__", "")), gpus=count)
        try:
            emit("sums", right=all(add(index) == 2 for index in range(count)))
        except AttributeError:  # this version of the framework has another interface
            emit("sums", right=None)
    except Exception as error:
        emit("exception", text="%s: %s" % (type(error).__name__, error))


def main(task):
    # type: (str) -> None
    """Do one of the tasks that the top of this file lists."""
    if task in FRAMEWORKS:
        query_framework(task)
        return
    if task == "devices":
        query_devices()
    emit("finished", frameworks=sorted(filter(is_installed, FRAMEWORKS)))


if __name__ == "__main__":
    main(sys.argv[1])
