"""The tuning options are declared once, and every interface offers all of them."""

import inspect
import json
import re
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest

import tuner
from tuner.choices import Choices
from tuner.daemon.client import Client
from tuner.daemon.form import JobForm
from tuner.options import FLAGS, OPTIONS, as_written, normalised, parsed

DOCUMENTED = {
    "target": None,
    "device": None,
    "shapes": None,
    "inputs": None,
    "outputs": None,
    "dtype": None,
    "max_threads": None,
    "trials": None,
    "time_s": None,
    "strategy": None,
    "seed": 0,
    "schedules": None,
}


@pytest.mark.parametrize("function", [tuner.tune, Client.submit])
def test_python_shows_each_as_a_keyword_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert {name: parameters[name].default for name in DOCUMENTED} == DOCUMENTED
    assert {parameters[name].kind for name in OPTIONS} == {inspect.Parameter.KEYWORD_ONLY}
    assert parameters["trials"].annotation == int | None


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'trails'"):
        tuner.tune("resnet50", target="mi50", trails=3)


@pytest.mark.parametrize("command", ["tune", "submit"])
def test_the_commands_offer_each(gfxtune, command):
    offered = re.findall(r"^  --([\w-]+)", gfxtune(command, "--help").stdout, re.M)
    assert offered[: len(FLAGS)] == [flag.replace("_", "-") for flag in FLAGS.values()]


def test_the_daemons_form_offers_each():
    assert set(FLAGS.values()) <= JobForm.model_json_schema()["properties"].keys()


def test_a_run_remembers_each_that_is_no_budget_and_no_file():
    remembered = {field.name for field in fields(Choices)}
    assert OPTIONS.keys() - remembered == {"trials", "time_s", "inputs", "schedules"}
    assert remembered <= OPTIONS.keys()


def test_what_a_client_writes_is_read_as_it_was_meant():
    given = {"device": 1, "shapes": {"a=b": (2, 3), "c": [(1,), (4,)]}, "time_s": 0.25, "seed": 0}
    meant = {"device": "1", "shapes": {"a=b": [[2, 3]], "c": [[1], [4]]}, "time_s": 0.25, "seed": 0}
    assert normalised(given) == parsed(as_written(given)) == meant


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("float16", "fp16"),
        ("FP16", "fp16"),
        (np.float16, "fp16"),
        ("bfloat16", "bf16"),
        ("torch.bfloat16", "bf16"),
        ("float32", "fp32"),
    ],
)
def test_a_precision_goes_by_its_usual_names(given, meant):
    assert Choices.among(normalised({"dtype": given})).dtype == meant


def test_help_imports_nothing_heavy():
    script = """
import atexit, json, sys, tuner.cli
atexit.register(lambda: json.dump(list(sys.modules), sys.stderr))
tuner.cli.main()"""
    done = subprocess.run([sys.executable, "-c", script, "tune", "--help"], capture_output=True)
    assert b"--max-threads" in done.stdout
    assert not {"numpy", "sqlalchemy", "fastapi"} & set(json.loads(done.stderr))
