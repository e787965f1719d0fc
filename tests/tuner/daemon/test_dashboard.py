"""The dashboard, in Chromium."""

import shutil
import zipfile

import numpy as np
import pytest

from tests import fake_hip, models
from tests.conftest import skip_without
from tests.daemons import TOKEN, Daemon
from tuner.options import FLAGS

NAME = "<img src=x onerror=alert(1)>.onnx"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        skip_without("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def test_from_the_token_to_the_download(page, gfxtune, tuned, rocm):
    shutil.copy(tuned.folder / "gfxtune.db", gfxtune.folder)
    requested, trouble = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog))
    with Daemon(gfxtune.with_gpu(rocm[6])) as daemon:
        page.goto(daemon.url)
        for token, then in (("wrong", "text=token is missing or wrong"), (TOKEN, "#curve path")):
            page.fill("[name=token]", token)
            page.click("#login button")
            page.wait_for_selector(then, state="attached")
        assert fake_hip.MI210["name"] in page.inner_text("#devices")
        assert "estimated for mi210, not measured" in page.inner_text("#summary")
        assert page.locator("#tasks .bar.estimated").count() == 5
        assert "before compiling" in page.inner_text("#rejections")
        estimated = page.eval_on_selector("#curve path", "e => getComputedStyle(e).strokeDasharray")

        page.set_input_files(
            "[name=files]", models.saved(models.gemm(40, 64, 48), gfxtune.folder, NAME)
        )
        page.fill("[name=time]", "soon")
        page.click("#submit > button")
        page.wait_for_selector("#problem >> text=is not of the form")
        page.fill("[name=time]", "")
        page.fill("[name=trials]", "4")
        np.savez(gfxtune.folder / "sample.npz", unknown=np.zeros(3))
        page.set_input_files("[name=inputs]", gfxtune.folder / "sample.npz")
        page.click("#submit > button")
        page.wait_for_selector("#problem >> text=the sample holds unknown")
        page.set_input_files("[name=inputs]", [])
        offered = page.eval_on_selector_all("#submit [name]", "all => all.map(e => e.name)")
        assert set(FLAGS.values()) - set(offered) == {"target", "device"}  # which are in "place"
        assert page.get_attribute("[name=schedules]", "type") == "file"
        page.click("#submit summary")
        page.fill("[name=seed]", "7")
        page.click("#submit > button")
        page.wait_for_selector("#jobs .done")
        assert daemon.client.job(1).options["seed"] == 7
        page.wait_for_selector("#curve .measured")
        assert NAME in page.inner_text("#jobs") and not page.locator("img").count()
        assert (
            page.eval_on_selector("#curve path", "e => getComputedStyle(e).strokeDasharray")
            != estimated
        )

        page.click("#tasks button")
        assert "s_endpgm" in page.inner_text("#winner pre") and "registers" in page.inner_text(
            "#winner"
        )
        with page.expect_download() as download:
            page.click("#download")
        assert "manifest.json" in zipfile.ZipFile(download.value.path()).namelist()
    assert not trouble and all(
        url.removeprefix("blob:").startswith(daemon.url) for url in requested
    )
