"""The dashboard, in Chromium. All these tests share one browser, and one daemon with a fake GPU."""

import re
import shutil
import signal
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from logs.jobs import Queue, QueuedJob, State
from logs.records import Budget
from logs.store import open_log
from tests import fake_hip, models
from tests.conftest import Shell, skip_without
from tests.daemons import TOKEN, Daemon
from tests.log_records import RUN, add_long_run, kept
from tests.nginx import nginx_before
from tuner.options import FLAGS

NAME = "<img src=x onerror=alert(1)>.onnx"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PATIENCE_MS = 120_000
# The prepared log's runs and jobs.
TUNED, FP32, FP16, BATCH_64 = 1, 2, 3, 4
RUNNING, QUEUED, FAILED, CANCELLED = 1, 2, 3, 4
JOBS = 104


def prepare(log):
    """The jobs are another daemon's, so they stay as they are."""
    add_long_run(log)
    add_long_run(log, "fp16", slowdown=0.5)
    add_long_run(log, batch=64, slowdown=40)
    begun = log.start_run(RUN)
    log.add_trial(begun, kept("a", 5))
    job = QueuedJob("", "", {"target": "mi50"}, Budget(40), home="elsewhere", model="/m.onnx")
    jobs = [
        replace(job, name="busy.onnx", state=State.RUNNING, run=begun.id),
        replace(job, name="waiting.onnx"),
        replace(job, name="bad.onnx", state=State.FAILED, error="unsupported operators: Det"),
    ]
    jobs += [replace(job, name="unwanted.onnx", state=State.CANCELLED)] * (JOBS - len(jobs))
    for number, each in enumerate(jobs):
        Queue(log).add(replace(each, key=str(number), submitted="2020-01-01T00:00:00+00:00"), 9)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tuned, rocm):
    shell = Shell(tmp_path_factory.mktemp("dashboard")).with_gpu(rocm[6])
    with open_log(shutil.copy(tuned.folder / "gfxtune.db", shell.folder)) as log:
        prepare(log)
    with Daemon(shell, "--max-upload", 1) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        skip_without("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield launched.new_context(ignore_https_errors=True)
        launched.close()


@pytest.fixture
def page(browser):
    """No script may fail on it, and it may ask only its own server."""
    requested, trouble = [], []
    with browser.new_page() as tab:
        tab.set_default_timeout(PATIENCE_MS)
        tab.on("request", lambda request: requested.append(request.url))
        tab.on("pageerror", lambda error: trouble.append(error))
        yield tab
    assert not trouble
    assert len({url.removeprefix("blob:").split("/")[2] for url in requested}) == 1


def log_in(page, token=TOKEN):
    page.fill("[name=token]", token)
    page.click("#login button")


def visit(page, url, choice=""):
    page.goto(f"{url}/#{choice}")
    log_in(page)
    page.wait_for_selector("[name=place] option", state="attached")


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)


def dashes_of_the_curve(page):
    return page.locator("#curve path").evaluate("path => getComputedStyle(path).strokeDasharray")


def test_a_wrong_token_of_any_letters_gives_the_form_again(page, daemon):
    page.goto(daemon.url)
    for token in ("wrong", "\N{CYRILLIC SMALL LETTER ZHE}", "it\N{RIGHT SINGLE QUOTATION MARK}s"):
        log_in(page, token)
        shows(page, "#problem", "wrong token")
        page.reload()
    log_in(page)
    shows(page, "#devices", fake_hip.MI210["name"])
    expect(page.locator("header")).to_have_text("gfxtune")


def test_the_form_offers_every_option_and_says_what_is_wrong(page, daemon, tmp_path):
    visit(page, daemon.url)
    offered = page.eval_on_selector_all("#submit [name]", "all => all.map(each => each.name)")
    assert set(FLAGS.values()) - set(offered) == {"target", "device"}  # which are in "place"
    assert page.get_attribute("[name=schedules]", "type") == "file"

    def is_refused(cause):
        page.click("#send")
        shows(page, "#problem", cause)
        page.click("#submit [type=reset]")

    one, other = (models.saved(models.gemm(4, 5, 6), tmp_path, f"{n}.onnx") for n in "ab")
    is_refused("Choose an ONNX file")
    page.set_input_files("[name=files]", [one, other])
    is_refused("one model, but there are 2: a.onnx, b.onnx")
    page.select_option("[name=builtin]", "mobilenetv2")
    page.fill("#submit [name=time]", "soon")
    is_refused("is not of the form")
    np.savez(tmp_path / "sample.npz", unknown=np.zeros(3))
    page.set_input_files("[name=files]", one)
    page.set_input_files("[name=inputs]", tmp_path / "sample.npz")
    is_refused("the sample holds unknown")
    other.write_bytes(bytes(30 << 20))
    page.set_input_files("[name=files]", other)
    is_refused("larger than the daemon's limit")


def test_a_job_from_its_upload_to_its_deletion(page, daemon, tmp_path):
    net = models.Builder()
    model = net.model(y=net("Softmax", net("MatMul", net.input("x", [4, 8]), net.weight([8, 8]))))
    visit(page, daemon.url)
    page.set_input_files("[name=files]", models.saved(model, tmp_path, NAME))
    page.fill("#submit [name=trials]", "1")
    page.click("#submit summary")
    page.fill("[name=seed]", "7")
    page.click("#send")
    shows(page, "#summary", f"{NAME} is done")
    shows(page, "#summary", "1 of 2 tasks have a result")
    job = daemon.client.jobs()[0]
    assert job.options["seed"] == 7 and not page.locator("img").count()

    shows(page, "#download-hint", "gets its first working kernel")
    with page.expect_download() as download:
        page.click("#download")
    assert "manifest.json" in zipfile.ZipFile(download.value.path()).namelist()
    assert dashes_of_the_curve(page) == "none"

    page.click("#resume button")
    shows(page, "#problem", "give it more trials or more time")
    page.fill("#resume [name=trials]", "9000")
    page.click("#resume button")
    shows(page, "#summary", "of 9,002 trials")
    page.click("#cancel")
    shows(page, "#summary", "is cancelled")

    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#delete")
    shows(page, "#summary", "busy.onnx")
    assert NAME not in page.inner_text("#jobs")
    assert job.id not in [each.id for each in daemon.client.jobs()]


def test_weights_in_a_subfolder_and_a_lost_reply(page, daemon, tmp_path):
    (tmp_path / "weights").mkdir()
    location = {"location": "weights/part.bin", "size_threshold": 0}
    onnx.save(models.gemm(4, 5, 6), tmp_path / "a.onnx", save_as_external_data=True, **location)
    (tmp_path / "too large to send.bin").write_bytes(bytes(2 << 20))
    visit(page, daemon.url)
    before = len(daemon.client.jobs())

    def submitted():
        page.fill("#submit [name=trials]", "9000")
        with page.expect_response("**/api/jobs") as reply:
            page.click("#send")
        assert reply.value.status == 201, reply.value.text()
        daemon.client.cancel(reply.value.json()["id"])
        return len(daemon.client.jobs()) - before

    page.set_input_files("[name=folder]", tmp_path)
    page.fill("#submit [name=trials]", "9000")
    page.evaluate(
        """() => {
            const real = fetch;
            window.fetch = async (path, options) => {
                const response = await real(path, options);
                if (options.method !== "POST") return response;
                window.fetch = real;
                throw new TypeError("the reply was lost");
            };
        }"""
    )
    page.click("#send")
    shows(page, "#problem", "No reply came")
    assert submitted() == 1

    page.click("#submit [type=reset]")
    page.set_input_files("[name=files]", [tmp_path / "a.onnx", tmp_path / "weights" / "part.bin"])
    assert submitted() == 2


def test_every_job_is_reachable_and_says_where_it_stands(page, daemon):
    visit(page, daemon.url)
    shows(page, "#jobs li >> nth=0", "job 1: busy.onnx")
    page.click("#older")
    expect(page.locator("#jobs li")).to_have_count(102)
    page.click("#older")
    expect(page.locator("#older")).to_have_count(0)
    assert page.locator("#jobs a[id^=job]").count() == len(daemon.client.jobs())
    for number, wanted in {
        RUNNING: "busy.onnx is running.*1 of 40 trials",
        QUEUED: "waiting.onnx is queued.*40 trials.*1 job ahead",
        FAILED: "bad.onnx is failed.*unsupported operators: Det",
        CANCELLED: "unwanted.onnx is cancelled.*before its first trial",
    }.items():
        page.click(f"#job-{number}")
        shows(page, "#summary", re.compile(wanted))
        expect(page.locator("#download")).to_be_disabled()
        shows(page, "#download-hint", "bundle")
    page.goto(f"{daemon.url}/#job=999")
    shows(page, "#summary", "there is no job 999")


def test_runs_are_told_apart_and_compared(page, daemon):
    visit(page, daemon.url, f"run={FP16}")
    shows(page, f"li:has(#run-{FP32})", re.compile(r"fp32 · image=1x3x224x224 · 40 trials.*\d{4}"))
    shows(page, f"li:has(#run-{FP16})", "fp16 · image=1x3")
    shows(page, f"li:has(#run-{BATCH_64})", "fp32 · image=64x3")
    for other, ratio in ((FP32, "0.50"), (BATCH_64, "0.01")):
        page.select_option("#compare", str(other))
        shows(page, "#comparison", f"run {FP16} takes {ratio}")
        shows(page, "#tasks tr >> nth=1", re.compile(f"_29to64.*33.3%.*µs.*µs{ratio}"))
        expect(page.locator("#curve .chart path")).to_have_count(2)


def test_the_address_keeps_the_run_and_the_task(page, daemon):
    visit(page, daemon.url)
    page.click(f"#run-{TUNED}")
    shows(page, "#summary", "estimated for mi210, not measured")
    shows(page, "#rejections", "lds")
    assert dashes_of_the_curve(page) != "none"
    page.click("#tasks a[id^=task-max_pool]")
    page.evaluate("sessionStorage.clear()")
    page.reload()
    log_in(page)
    shows(page, "#winner", re.compile("max_pool.*MaxPool at 'v2'.*registers.*s_endpgm", re.S))


def test_the_focus_stays_on_a_task_whose_row_moves(page, daemon):
    with open_log(daemon.shell.folder / "gfxtune.db") as log:
        run = add_long_run(log, "bf16")
        visit(page, daemon.url, f"run={run.id}")
        slowest = page.locator(f"#task-{run.tasks[-1].name}")
        slowest.focus()
        log.add_trial(run, kept(run.tasks[-1].key, 3 * 1.5**26.5))
    shows(page, "#tasks tr >> nth=3", run.tasks[-1].name)
    expect(slowest).to_be_focused()


def test_it_is_readable_on_a_phone(page, daemon):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, daemon.url, f"run={FP32}")
    expect(page.locator("#tasks a")).to_have_count(8)
    page.click("text=22 more tasks")
    expect(page.locator("#tasks a")).to_have_count(30)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#tasks a").first.evaluate("name => name.getClientRects().length") == 1
    assert page.locator("#curve text").first.bounding_box()["height"] >= 11


def test_behind_nginx_it_tells_when_the_daemon_is_frozen_or_stopped(page, daemon, tmp_path):
    with nginx_before(daemon, tmp_path) as url:
        visit(page, url, f"run={FP32}")
        shows(page, "#summary", "µs")
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            page.click(f"#run-{FP16}")
            shows(page, "#connection", "The daemon does not answer.")
            assert "µs" not in page.inner_text("article")
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        shows(page, "#summary", re.compile("fp16.*µs"))

        daemon.stop()
        try:
            shows(page, "#connection", "The daemon does not answer.")
            page.click("#download")
            shows(page, "#problem", "The daemon does not answer.")
        finally:
            daemon.start()
        expect(page.locator("#connection")).to_be_empty()
        page.set_input_files("[name=files]", models.saved(models.gemm(4, 5, 6), tmp_path))
        page.fill("#submit [name=trials]", "9000")
        page.click("#send")
        shows(page, "#summary", "model.onnx is")
        daemon.client.cancel(daemon.client.jobs()[0].id)
