"""Where a bundle may be put, and what becomes of what was there."""

import json
import shutil
import subprocess
import sys
from itertools import count

import pytest

from gfxtune_runtime.bundle import variants_of
from tests.conftest import ROOT
from tests.disks import contents, obeying_modes, small_disk
from tuner.errors import InputError
from tuner.exporting.folder import replacing

MINE = {"notes.txt": b"mine", "results/manifest.json": b"mine too"}


@pytest.fixture(scope="module")
def bundles(tuned, tmp_path_factory):
    """Today's, a released one, and two of several shapes: with weights for each, and shared."""
    found = {"today": tuned.folder / "bundle"}
    samples = {"single": "log1-bundle1", "several": "log2-bundle1", "shared": "log2-bundle2"}
    for name, sample in samples.items():
        archive = ROOT / "tests" / "data" / "released" / f"{sample}.tar.xz"
        shutil.unpack_archive(archive, folder := tmp_path_factory.mktemp(name), filter="data")
        found[name] = folder / "bundle"
    return found


def put(bundle, folder):
    with replacing(folder) as staged:
        shutil.copytree(bundle, staged, dirs_exist_ok=True)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("new", ["today", "several", "shared"])
@pytest.mark.parametrize("old", ["today", "single", "several", "shared"])
def test_the_folder_and_the_users_files_stay_the_same_ones(bundles, tmp_path, old, new):
    write(folder := shutil.copytree(bundles[old], tmp_path / "bundle"), MINE)
    kept = [folder, folder / "results", folder / "notes.txt"]
    inodes = [path.stat().st_ino for path in kept]
    put(bundles[new], folder)
    assert contents(folder) == contents(bundles[new]) | MINE
    assert [path.stat().st_ino for path in kept] == inodes
    assert list(tmp_path.iterdir()) == [folder]


def test_export_dot_leaves_the_shell_in_the_bundle(gfxtune, tuned):
    gfxtune.prefix = ["sh", "-c", 'mkdir out && cd out && "$@" && "$@" && ls', "sh"]
    assert "manifest.json" in gfxtune("export", ".", "--log", tuned.folder / "gfxtune.db").stdout


def test_a_mount_point_takes_a_bundle_and_then_another(gfxtune, tuned):
    with small_disk(gfxtune, "out") as disk:
        (disk / "lost+found").mkdir()
        for mine in ({}, MINE):
            write(disk, mine)
            gfxtune("export", "out", "--log", tuned.folder / "gfxtune.db")
            assert contents(disk).keys() == (contents(tuned.folder / "bundle") | mine).keys()
    assert [path.name for path in gfxtune.folder.iterdir()] == ["out"]


def test_the_parent_need_not_be_writable(gfxtune, tuned):
    (folder := gfxtune.folder / "theirs" / "out").mkdir(parents=True)
    folder.parent.chmod(0o111)
    obeying_modes(gfxtune)("export", folder, "--log", tuned.folder / "gfxtune.db")
    folder.parent.chmod(0o755)
    assert contents(folder).keys() == contents(tuned.folder / "bundle").keys()


@pytest.mark.parametrize(
    "manifest",
    [
        lambda ours: {"files": ["notes.txt"], "launches": []},
        lambda ours: {"format": 1, "files": ["notes.txt"], "variants": []},
        lambda ours: {"format": 1, "files": ["schedules.json"], "variants": ["results", "."]},
        lambda ours: ours,
        lambda ours: [ours],
    ],
)
def test_a_manifest_alone_does_not_make_a_folder_ours(bundles, tmp_path, manifest):
    ours = json.loads((bundles["today"] / "manifest.json").read_text())
    files = MINE | {"weights.safetensors": b"my weights", "schedules.json": b"my week"}
    files["manifest.json"] = json.dumps(manifest(ours)).encode()
    write(tmp_path, files)
    with pytest.raises(InputError, match="is not a bundle"):
        put(bundles["today"], tmp_path)
    assert contents(tmp_path) == files


def test_a_real_manifest_cannot_claim_the_users_files(bundles, tmp_path):
    write(folder := shutil.copytree(bundles["today"], tmp_path / "bundle"), MINE)
    manifest = json.loads((folder / "manifest.json").read_text())
    shutil.copy(folder / "schedules.json", tmp_path / "outside.ll")
    manifest["files"] |= dict.fromkeys(
        [*MINE, "../outside.ll"], manifest["files"]["schedules.json"]
    )
    (folder / "manifest.json").write_text(json.dumps(manifest))
    put(bundles["single"], folder)
    assert contents(folder) == contents(bundles["single"]) | MINE
    assert (tmp_path / "outside.ll").exists()


def test_an_export_into_one_shapes_folder_leaves_the_weights_of_the_others(bundles, tmp_path):
    folder = shutil.copytree(bundles["shared"], tmp_path / "bundle")
    put(bundles["today"], folder / "2x24")
    assert contents(folder / "2x24") == contents(bundles["today"])
    others = {n: c for n, c in contents(bundles["shared"]).items() if not n.startswith("2x24")}
    assert contents(folder).items() >= others.items()


@pytest.mark.parametrize("old", ["today", "shared"])
@pytest.mark.parametrize("name", ["schedules.json", "weights.safetensors"])
def test_a_file_that_has_changed_is_kept_under_another_name(bundles, tmp_path, name, old):
    folder = shutil.copytree(bundles[old], tmp_path / "bundle")
    (folder / name).write_text("edited")
    put(bundles["today"], folder)
    assert contents(folder) == contents(bundles["today"]) | {f"{name}.changed-1": b"edited"}


@pytest.mark.parametrize("name", ["2x24", "2x24/weights.safetensors"])
def test_a_users_file_with_a_name_that_the_bundle_needs_stops_it(bundles, tmp_path, name):
    write(folder := shutil.copytree(bundles["today"], tmp_path / "bundle"), {name: b"mine"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name} is not part of the bundle"):
        put(bundles["several"], folder)
    assert contents(tmp_path) == before


# Each child dies just before its n-th change of a name, and the parent says when to go on.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, sys
from pathlib import Path
from tuner.exporting.folder import replacing

bundle, folder, cwd = sys.argv[1:]
for line in sys.stdin:
    if not os.fork():
        os.chdir(cwd)
        steps = itertools.count()
        def die(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == int(line):
                os._exit(9)
        with replacing(Path(folder)) as staged:
            shutil.copytree(bundle, staged, dirs_exist_ok=True)
            sys.addaudithook(die)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize("is_cwd", [False, True])
def test_a_kill_at_any_step_tears_no_bundle_and_loses_no_file(bundles, tmp_path, is_cwd):
    folder, old, new = tmp_path / "bundle", bundles["single"], bundles["several"]
    command = [sys.executable, "-c", KILLED_AT_EACH_STEP, new, folder, folder if is_cwd else "/"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as exporter:
        for step in count():
            write(shutil.copytree(old, folder), MINE)
            print(step, file=exporter.stdin, flush=True)
            status = int(exporter.stdout.readline())
            left = contents(folder)
            assert left.items() >= MINE.items()
            if not any(left.items() >= contents(whole).items() for whole in (old, new)):
                assert is_cwd
                with pytest.raises(InputError, match="not a whole bundle"):
                    variants_of(folder)
            put(bundles["today"], folder)
            assert contents(folder) == contents(bundles["today"]) | MINE
            assert list(tmp_path.iterdir()) == [folder]
            shutil.rmtree(folder)
            if status != 9:
                break
    assert status == 0 and step > len(contents(new))
