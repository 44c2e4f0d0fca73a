"""The one exception that the emulator raises about a kernel."""


class KernelError(RuntimeError):
    """A kernel did something that a GPU does not allow, or that the emulator cannot run."""
