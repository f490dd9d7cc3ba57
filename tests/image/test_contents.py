"""What the build cuts from the image is not missed."""

from support.containers import docker, options

KERNEL = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values):
    places = values + tl.arange(0, 64)
    tl.store(places, 2 * tl.load(places))

kernel = triton.compile(triton.compiler.ASTSource(double, {"values": "*fp32"}), GPUTarget("cuda", 90, 32))
print(kernel.asm["cubin"][:4])
"""


def test_triton_compiles_a_kernel_for_a_gpu(image, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    printed = docker("run", "--rm", *options({tmp_path: "/work"}), "--entrypoint=python", image, "kernel.py")
    assert "ELF" in printed
