"""Several GPUs for one job, and several jobs for one GPU."""

from itertools import pairwise

from tests import fake_hip, models
from tests.conftest import rows
from tests.daemons import Daemon


def test_identical_gpus_share_a_job_and_others_stay_out(gfxtune, rocm):
    devices = [fake_hip.IGPU, fake_hip.MI210, fake_hip.MI210 | {"processors": 96}, fake_hip.MI210]
    gfxtune.with_gpu(rocm[6], devices=devices, diary=str(gfxtune.folder / "diary"))
    path = models.saved(models.gemm(40, 64, 48), gfxtune.folder)
    assert gfxtune.json("tune", path, "--device", "all", "--trials", 10)["trials"] == 10
    assert {device for device, _, _ in fake_hip.read_diary(gfxtune.folder / "diary")} == {1, 3}
    assert gfxtune.json("tune", path, "--device", 2, "--trials", 2)["trials"] == 2
    assert len(rows(gfxtune, "select * from setups")) == 2


def test_a_daemon_and_a_tune_beside_it_take_turns(gfxtune, rocm):
    gfxtune.with_gpu(rocm[6], diary=str(gfxtune.folder / "diary"))
    path = models.saved(models.gemm(40, 64, 48), gfxtune.folder)
    with Daemon(gfxtune) as daemon:
        job = daemon.client.submit(path, trials=5000)
        daemon.wait_for_trials(job, 1)
        assert [(d["device"], d["job"]) for d in daemon.client.devices()] == [("hip:0", job.id)]
        gfxtune("tune", path, "--trials", 6, "--log", "beside.db")
    turns = sorted(fake_hip.read_diary(gfxtune.folder / "diary"))
    assert len(turns) > 12 and all(one[2] <= other[1] for one, other in pairwise(turns))
