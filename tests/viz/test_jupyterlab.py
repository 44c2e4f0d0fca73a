"""JupyterLab in headless Chromium, which is found on PATH or named by the variable CHROMIUM."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

import toolkit as tk

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds; the first dispatch compiles its kernels
CELLS = [
    "import toolkit as tk",
    'tk.Mesh({"dp": 2, "tp": 2})',
    "import matplotlib.pyplot as plt\nplt.close(plt.figure())\ntk.viz.loss_curve([3, 2, 1])",
    'with tk.ledger() as log:\n    tk.shard([1.0, 2.0], tk.Mesh({"<i>$x$": 2}), [tk.Shard(0)]).numpy()\nlog',
    'tk.viz.explore("moe_gate_dispatch")',
    "tk.viz.interact(lambda steps: tk.viz.loss_curve([3, 2, 2, 1][:steps]), steps=[2, 3, 4])",
]
LAB_OPTIONS = [
    *("--no-browser", "--allow-root", "--ServerApp.ip=127.0.0.1", "--ServerApp.port=0", "--expose-app-in-browser"),
    *("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.news_url=None"),
    "--LabApp.extension_manager=readonly",
]
CHROMIUM_OPTIONS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api", reason="install the `browser` extra")
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=CHROMIUM_OPTIONS)
        page = browser.new_page(viewport={"width": 1400, "height": 2600})
        page.set_default_timeout(PATIENCE * 1000)
        yield page
        browser.close()


@pytest.fixture
def notebook_url(tmp_path):
    """A server of our own, on loopback, with its settings and its kernel in a temporary folder."""
    kernel = {"name": "this", "display_name": "this", "language": "python"}
    cells = [nbformat.v4.new_code_cell(cell) for cell in CELLS]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "try.ipynb")
    for folder in ("notebooks", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "kernels/this").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (tmp_path / "kernels/this/kernel.json").write_text(json.dumps({**kernel, "argv": command}))
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    settings = {"JUPYTER_TOKEN": secrets.token_hex(), "PYTHONPATH": str(Path(tk.__file__).parents[1])}
    settings["TOOLKIT_COMPILE_NOTICE"] = "off"  # the page must have no stderr, with a cold cache too
    environment = os.environ | dict.fromkeys(folders, str(tmp_path)) | settings
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *LAB_OPTIONS], cwd=tmp_path, env=environment) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not any(tmp_path.glob("jpserver-*-open.html")):  # written after the server's details
                assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.2)
            port = json.loads(next(tmp_path.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/try.ipynb?token={settings['JUPYTER_TOKEN']}"
        finally:
            server.terminate()


def test_moving_a_slider_changes_the_picture(page, notebook_url):
    page.goto(notebook_url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
    )
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()

    outputs = page.locator(".jp-Cell-outputArea")
    picture = outputs.nth(4).locator("img.widget-image").first
    page.wait_for_function("image => image.naturalWidth > 0", arg=picture.element_handle())
    assert [outputs.nth(cell).locator("img").count() for cell in range(5)] == [0, 1, 1, 0, 2]
    assert outputs.nth(3).get_by_role("cell", name="<i>$x$", exact=True).count() == 1

    address, pixels = picture.get_attribute("src"), picture.screenshot()
    slider = outputs.nth(4).locator(".widget-slider", has_text="capacity factor")
    slider.locator(".noUi-handle").drag_to(slider.locator(".widget-readout"))
    page.wait_for_function(
        "([image, old]) => image.src !== old && image.complete", arg=[picture.element_handle(), address]
    )
    assert float(slider.locator(".widget-readout").inner_text()) == 3
    assert picture.screenshot() != pixels

    picture = outputs.nth(5).locator("img.widget-image")
    address = picture.get_attribute("src")
    slider = outputs.nth(5).locator(".widget-slider")
    slider.locator(".noUi-handle").drag_to(slider.locator(".widget-readout"))
    page.wait_for_function("([image, old]) => image.src !== old", arg=[picture.element_handle(), address])
    assert slider.locator(".widget-readout").inner_text() == "4"


def test_a_link_from_a_notebook_opens_the_manual(page, notebook_url):
    page.goto(notebook_url.replace("try.ipynb", "notebooks/11_pipelines.ipynb"))
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.content?.widgets?.length > 1")
    page.evaluate("""async () => {
        const notebook = window.jupyterapp.shell.currentWidget.content;
        const linking = notebook.widgets.findIndex(cell => cell.model.sharedModel.source.includes("../docs"));
        await notebook.scrollToItem(linking);
    }""")
    page.locator(".jp-MarkdownOutput a[href*='docs/pipelines.md']").click()
    page.wait_for_function("window.jupyterapp.shell.currentWidget?.context?.path === 'docs/pipelines.md'")
    page.locator(".jp-MarkdownViewer h1", has_text="Pipelines").wait_for()
