"""After Stop, running the cell again works, or says to restart."""

import sys

import pytest

from tests.notebook.jupyter import needs_compiler

# The places where KeyboardInterrupt would leave a lock held: just after it is taken.
STOP_IN_LOCK = """
def stop_in_lock(file, function, skipped):
    def profile(frame, event, argument):
        nonlocal skipped
        if event == "return" and frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
            if (skipped := skipped - 1) < 0:
                sys.setprofile(None)
                stop()
    sys.setprofile(profile)
"""
LOCKS = {"numba": ("compiler_lock.py", "acquire", 5), "llvm": ("ffi.py", "__enter__", 0)}
CPU_KERNEL = """
from toolkit.simd.jit import kernel
cpu, out = tk.devices.get_device("cpu"), np.zeros(2)

@kernel
def fill(start, stop, out):
    out[start:stop] = 7
"""
ANOTHER_THREAD_COMPILES = """
done = []
thread = threading.Thread(target=lambda: done.append(numba.njit(lambda: 1)()), daemon=True)
thread.start(), thread.join(120)
assert done == [1], "a lock is still held"
"""


@needs_compiler
def test_in_the_first_imports_of_numba_and_numba_cuda(new_notebook):
    new_notebook.succeed("import toolkit as tk")
    for device, module in ("cpu", "numba.core.callwrapper"), ("emulator", "numba.cuda.dispatcher"):
        new_notebook.succeed(f"stop_on_importing({module!r})")
        cell = f"print((tk.tensor([1.0], device={device!r}) + 1).numpy())"
        assert new_notebook.stop_and_repeat(cell).stdout == "[2.]\n"


@needs_compiler
def test_in_the_users_own_import_of_numba_cuda_and_then_twice_in_a_compile(new_notebook):
    assert new_notebook.run("stop_on_importing('numba.cuda.dispatcher')\nimport numba.cuda").error
    shown = new_notebook.run("import toolkit as tk\ntk.tensor([1.0], device='emulator')").shown
    assert "restart the kernel" in shown.splitlines()[-1] and "install" not in shown.splitlines()[-1]

    new_notebook.succeed("""
import numba, toolkit.interrupts
tk.tensor([1.0], device="cpu")
toolkit.interrupts.PATIENCE_SECONDS = 0

@numba.extending.intrinsic
def endless(context):
    while True:
        stop()
""")
    for error in "KeyboardInterrupt", "RuntimeError":
        result = new_notebook.run("numba.njit(lambda: endless())()")
        assert result.error == error and "restart the kernel" in result.shown.splitlines()[-1]


@pytest.mark.parametrize("lock", LOCKS)
def test_in_a_cpu_kernels_compile(notebook, lock):
    notebook.succeed(STOP_IN_LOCK + CPU_KERNEL)
    result = notebook.run(f"stop_in_lock{LOCKS[lock]}\ncpu.parallel(fill, 2, out, cost=1)")
    assert result.error == "KeyboardInterrupt", result.shown
    notebook.succeed(ANOTHER_THREAD_COMPILES)
    assert notebook.succeed("cpu.parallel(fill, 2, out, cost=10**9)\nprint(out)").stdout == "[7. 7.]\n"


@needs_compiler
@pytest.mark.parametrize("lock", LOCKS)
def test_in_a_cuda_kernels_compile(notebook, lock):
    notebook.succeed(f"""{STOP_IN_LOCK}
from numba import cuda
tk.devices.get_device("emulator")
out, not_in_any_cache = np.zeros(1), time.time()

@cuda.jit
def fill(out):
    out[0] = not_in_any_cache
""")
    launch = "tk.emulator.launch(fill, 1, 1, out)"
    assert notebook.run(f"stop_in_lock{LOCKS[lock]}\n{launch}").error == "KeyboardInterrupt"
    notebook.succeed(f"assert out[0] == 0\n{ANOTHER_THREAD_COMPILES}")
    notebook.succeed(f"{launch}\nassert out[0] == not_in_any_cache")


@pytest.mark.skipif(sys.platform == "win32", reason="a wait for a lock sees no signal there")
def test_while_a_worker_compiles_and_the_caller_waits_behind_it(notebook):
    notebook.succeed("""
from toolkit import interrupts
worker_compiles, stopped = threading.Event(), []

@numba.extending.intrinsic
def seven(context):
    if not stopped:
        stopped.append(True)
        worker_compiles.set()
        while not interrupts.is_pending():  # the caller may not have reached Numba's lock yet
            if sys._current_frames()[threading.main_thread().ident].f_code.co_name == "acquire":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)
    return numba.int64(), lambda context, *_: context.get_constant(numba.int64, 7)

@numba.njit(nogil=True)
def fill(start, stop, out):
    out[start:stop] = seven()

def task(start, stop, out):
    if threading.current_thread() is threading.main_thread():
        worker_compiles.wait()
    fill(start, stop, out)

cpu, out = tk.devices.get_device("cpu"), np.zeros(2)
""")
    cell = "cpu.parallel(task, 2, out, cost=10**9)\nprint(out)"
    assert notebook.run(cell).error == "KeyboardInterrupt"
    notebook.succeed("assert not fill.signatures, 'Stop waited for the whole compile'")
    assert notebook.succeed(cell).stdout == "[7. 7.]\n"


def test_no_range_runs_after_a_parallel_kernel_has_stopped(notebook):
    notebook.succeed("""
worker_runs, caller_stopped, log = threading.Event(), threading.Event(), []

def task(start, stop_at):
    if threading.current_thread() is threading.main_thread():
        worker_runs.wait()
        try:
            stop()
        finally:
            caller_stopped.set()
    worker_runs.set()
    caller_stopped.wait()
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "abandon":
        time.sleep(0.01)
    log.append("range")
""")
    cell = "try:\n    tk.devices.get_device('cpu').parallel(task, 1000, cost=10**9)\nfinally:\n    log.append('end')"
    assert notebook.run(cell).error == "KeyboardInterrupt"
    assert notebook.succeed("print(log)").stdout == "['range', 'end']\n"


@needs_compiler
@pytest.mark.parametrize("sanitize", [True, False])
def test_in_a_running_launch(notebook, sanitize):
    notebook.succeed("""
from numba import cuda

@cuda.jit
def wait_for(flag):
    if cuda.grid(1) == 0:
        print("running")
    while not cuda.atomic.add(flag, 0, 0):
        pass

flag = np.zeros(1, np.int32)
""")
    cell = f"tk.emulator.launch(wait_for, 4, 32, flag, sanitize={sanitize})"
    assert notebook.run(cell, stop_on_output=True).error == "KeyboardInterrupt"
    assert notebook.succeed(f"flag[0] = 1\n{cell};").stdout == "running\n"


def test_a_lock_that_an_earlier_interrupt_left_held_is_released(new_notebook):
    new_notebook.succeed(f"import numba, threading\n{STOP_IN_LOCK}")
    assert new_notebook.run(f"stop_in_lock{LOCKS['numba']}\nnumba.njit(lambda: 2)()").error == "KeyboardInterrupt"
    new_notebook.succeed("assert numba.core.compiler_lock.global_compiler_lock.is_locked()")
    new_notebook.succeed(f"import toolkit as tk\ntk.tensor([1.0], device='cpu')\n{ANOTHER_THREAD_COMPILES}")
