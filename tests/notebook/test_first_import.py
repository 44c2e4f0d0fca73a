"""Stop, while the toolkit or an op's kernels are first imported."""


def test_the_cell_works_the_second_time(new_notebook):
    new_notebook.succeed("stop_on_importing('numpy._core.numeric')")
    new_notebook.stop_and_repeat("import toolkit as tk\nassert tk.core and tk.devices and tk.ops.matmul")
    new_notebook.succeed("x = tk.tensor([[2.0]], device='cpu')\nstop_on_importing('toolkit.simd.vectors')")
    assert new_notebook.run("tk.ops.softmax(x)").error == "KeyboardInterrupt"
    new_notebook.succeed("assert 'toolkit.simd.vectors' in sys.modules, 'the import broke off'")
    assert new_notebook.succeed("print(tk.ops.softmax(x).numpy())").stdout == "[[1.]]\n"
