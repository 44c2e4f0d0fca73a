"""What each PTX instruction does, as LLVM IR over the 32 lanes of a warp."""

from toolkit.emulator.instructions import floating, integer, memory, warp
from toolkit.emulator.instructions.form import Form, Shape, UnsupportedError, describe

__all__ = ["Form", "Shape", "UnsupportedError", "describe", "floating", "integer", "memory", "warp"]
