"""A script that renders one frame with $MUJOCO_GL, and prints its renderer and the variables that it used as JSON.

The optional argument is the CUDA device to render on.
"""

import ctypes
import json
import os
import sys
from collections.abc import Sequence

_EGL_CUDA_DEVICE_NV = 0x323A


def cuda_index_of_egl_devices() -> list[int | None]:
    """Return the CUDA index of each EGL device, or None for a device that has none.

    EGL numbers devices in its own order, includes software renderers, and ignores CUDA_VISIBLE_DEVICES.
    """
    from mujoco.egl import egl_ext

    library = ctypes.CDLL("libEGL.so.1")
    library.eglGetProcAddress.restype = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    query = signature(library.eglGetProcAddress(b"eglQueryDeviceAttribEXT"))
    indices: list[int | None] = []
    for device in egl_ext.eglQueryDevicesEXT():
        index = ctypes.c_ssize_t(-1)
        is_cuda = query(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(index))
        indices.append(index.value if is_cuda else None)
    library.eglGetError()  # Clear the error that a non-CUDA device leaves, or MuJoCo would report it.
    return indices


def egl_variables(gpu: int, cuda_indices: Sequence[int | None]) -> dict[str, str]:
    """Return the variable that selects the GPU, or {} if EGL lacks it, as in a container with only a compute driver."""
    return {"MUJOCO_EGL_DEVICE_ID": str(cuda_indices.index(gpu))} if gpu in cuda_indices else {}


def main() -> None:
    import mujoco
    from OpenGL import GL  # After MuJoCo, which chooses its platform.

    variables = {"MUJOCO_GL": os.environ["MUJOCO_GL"]}
    if sys.argv[1:] and variables["MUJOCO_GL"] == "egl" and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        variables |= egl_variables(int(sys.argv[1]), cuda_index_of_egl_devices())
    os.environ.update(variables)
    model = mujoco.MjModel.from_xml_string("<mujoco><visual><quality shadowsize='0'/></visual></mujoco>")
    with mujoco.Renderer(model, 8, 8) as renderer:
        renderer.render()
        name = (GL.glGetString(GL.GL_RENDERER) or b"").decode(errors="replace")
    print(json.dumps({"variables": variables, "renderer": name}))


if __name__ == "__main__":
    main()
