"""`cluster("slurm")` and the sbatch script, on a real SLURM."""

import ast
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import dask
import hist
import pytest
from coffea import processor
from coffea.nanoevents import BaseSchema
from distributed import Client, Event, Security

import distrag
from distrag import doctor
from distrag.demo.files import write_samples
from tests.deploy import slurm_farm, workload
from tests.deploy.servers import listening, until
from tests.deploy.slurm_farm import jobs, output
from tests.deploy.workload import AWKWARD_TEXT, RECIPES


@pytest.fixture(scope="module", autouse=True)
def farm():
    with slurm_farm.farm():
        yield


@pytest.fixture(autouse=True)
def on_loopback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DISTRAG_INTERFACE", "lo")
    yield
    slurm_farm.cancel_all()


def cluster(**options):
    return distrag.cluster("slurm", interface="lo", **options)


def variables(client, *names):
    return list(client.run(lambda: [os.environ.get(name) for name in names]).values())


def test_the_answer_survives_a_cancelled_job():
    with distrag.enable(fallback="raise"), cluster(gpus=0, workers=2) as jobqueue, Client(jobqueue) as client:
        client.wait_for_workers(2, timeout=120)
        job_of = client.run(lambda: os.environ["SLURM_JOB_ID"])
        victim = min(job_of)

        def hold_the_victim(dask_worker):
            """It generates its first partition, and then goes no further."""
            from distrag.demo import adl

            def columns(*arguments, original=adl.columns):
                Event("midway").set()
                time.sleep(600)
                return original(*arguments)

            adl.columns = columns

        client.run(hold_the_victim, workers=[victim])

        def cancel_midway():
            assert Event("midway", client).wait(60)
            output("scancel", job_of[victim])

        with ThreadPoolExecutor() as pool:
            cancelled = pool.submit(cancel_midway)
            workload.assert_right(dask.compute(workload.lazy())[0])
            cancelled.result()
        assert set(client.nthreads()) == set(job_of) - {victim}
    until(lambda: not jobs(), "closing the cluster to end its jobs")


def test_a_coffea_job(tmp_path):
    def spectra(events):
        leading = ak.drop_none(ak.max(events.Jet_pt, axis=1))
        return {"events": len(events), "leading": hist.Hist.new.Reg(20, 0, 200).Int64().fill(leading)}

    paths = list(map(str, write_samples(tmp_path, files=2, events=500)))
    with cluster(gpus=0, workers=2) as jobqueue, Client(jobqueue) as client:
        got, wanted = (
            kind(executor, schema=BaseSchema)({"a": paths}, spectra, treename="Events")
            for kind, executor in [
                (distrag.Runner, processor.DaskExecutor(client=client)),
                (processor.Runner, processor.IterativeExecutor(status=False)),
            ]
        )
    assert got == wanted and got["events"] == 1000


def test_text_stays_text_and_only_the_key_gets_in(tmp_path, capsys):
    folder = tmp_path / AWKWARD_TEXT.replace("$HOME", "").replace("$(HOME)", "")
    folder.mkdir()
    options = {"job_name": AWKWARD_TEXT, "name": AWKWARD_TEXT, "env": {"NOTE": f"{AWKWARD_TEXT}\n\\"}}
    options |= dict.fromkeys(["log_directory", "local_directory", "shared_temp_directory"], folder)
    with cluster(gpus=0, workers=1, cores=3, processes=1, walltime="7:00", **options) as jobqueue:
        assert type(jobqueue) is sys.modules["dask_jobqueue"].SLURMCluster
        with Client(jobqueue) as client:
            client.wait_for_workers(1, timeout=120)
            (job,) = jobs()
            assert output("squeue", "--noheader", "--format=%C %m %l %j") == f"3 12G 7:00 {AWKWARD_TEXT}"
            wanted = [f"{AWKWARD_TEXT}\n\\", "3", ""]
            assert variables(client, "NOTE", "DASK_DISTRAG__READ_THREADS", "CUDA_VISIBLE_DEVICES") == [wanted]
            (worker,) = client.scheduler_info()["workers"].values()
            assert worker["name"] == f"{AWKWARD_TEXT}-0"
            assert worker["local_directory"].startswith(str(folder))
            assert (folder / f"{AWKWARD_TEXT}-{job}.err").stat().st_size
            assert doctor.check(client), capsys.readouterr().out
            with distrag.enable(fallback="raise"):
                workload.assert_right(dask.compute(workload.lazy())[0])

        assert jobqueue.scheduler_address.startswith("tls://127.0.0.1:")
        with pytest.raises(OSError, match=r"(?i)certificate|timed out"):
            Client(jobqueue.scheduler_address, security=Security.temporary(), timeout=2)


def test_gpu_jobs():
    options = {"gpus_per_node": 2, "gpu_type": "h100", "queue": "gpu", "account": "physics"}
    with cluster(gpus=2, **options) as jobqueue, Client(jobqueue) as client:
        client.wait_for_workers(2, timeout=120)
        assert output("squeue", "--noheader", "--format=%P %a %C %m %b") == "gpu physics 16 64G gres:gpu:h100:2"
        assert sorted(variables(client, "CUDA_VISIBLE_DEVICES", "DASK_DISTRAG__READ_THREADS")) == [
            ["0,1", "8"],
            ["1,0", "8"],
        ]
        workers = client.scheduler_info()["workers"].values()
        assert {worker["name"] for worker in workers} == jobqueue.plan
        assert [(worker["nthreads"], worker["memory_limit"] > 2**30) for worker in workers] == [(1, True)] * 2
        workload.assert_computes(client)


def test_workers_share_a_job_s_gpus():
    options = {"gpus_per_node": 2, "name": AWKWARD_TEXT, "death_timeout": 240}  # four are slow to start on few cores
    with cluster(gpus=2, workers=4, **options) as jobqueue, Client(jobqueue) as client:
        client.wait_for_workers(4, timeout=240)
        assert output("squeue", "--noheader", "--format=%C %m %b") == "16 64G gres:gpu:2"
        found = variables(client, "CUDA_VISIBLE_DEVICES", "DASK_DISTRAG__READ_THREADS")
        assert sorted(found) == [["0", "4"], ["0", "4"], ["1", "4"], ["1", "4"]]
        assert {worker["name"] for worker in client.scheduler_info()["workers"].values()} == jobqueue.plan
        workload.assert_computes(client)
        jobqueue.scale(0)
        until(lambda: not jobs(), "the job to end")


def test_scale_and_adapt():
    with cluster(gpus=0) as jobqueue, Client(jobqueue) as client:
        assert not jobs()
        jobqueue.scale(2)
        until(lambda: len(jobs()) == 2, "two jobs")
        jobqueue.scale(0)
        until(lambda: not jobs(), "no jobs")
        jobqueue.adapt(minimum=0, maximum=1, interval="200ms")
        assert client.submit(os.getenv, "SLURM_JOB_ID").result(timeout=120).isdigit()
        until(lambda: not jobs(), "the idle job to end")


def test_dashboards_stay_on_loopback_when_the_scheduler_does_not():
    with distrag.cluster("slurm", gpus=0, scheduler_options={"host": "127.0.0.2"}) as jobqueue:
        port = jobqueue.scheduler.http_server.port
        assert ("127.0.0.1", port) in listening(os.getpid())
        assert "--dashboard-address 127.0.0.1:0" in jobqueue.job_script()


def test_a_site_s_configuration_and_an_image(tmp_path):
    site = {
        "queue": "gpu",
        "cores": 6,
        "job-script-prologue": ["module load gcc"],
        "job-extra-directives": ["--nice=3"],
    }
    with (
        dask.config.set({f"jobqueue.slurm.{name}": value for name, value in site.items()}),
        cluster(image="my image.sif") as jobqueue,
    ):
        script = jobqueue.job_script()
    for line in ("-p gpu", "--cpus-per-task=6", "--gres=gpu:1", "--nice=3", "module load gcc", "READ_THREADS=6"):
        assert f"{line}\n" in script
    assert f"\napptainer exec --nv --bind {tmp_path} 'my image.sif' python -m dask_cuda.cli tls://" in script


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gpus": 1, "queue": "absent"}, ValueError, "(?s)SLURM refuses.*invalid partition"),
        ({"gpus": 1, "gpu_type": "absent"}, ValueError, "(?s)SLURM refuses.*gpu:absent:1"),
        ({"gpus": 1, "walltime": "soon"}, ValueError, "(?s)SLURM refuses.*--time"),
        ({"gpus": 1, "queue": "gpu\ntouch x"}, ValueError, "queue must be one line"),
        ({"gpus": 1, "wall_time": "1:00"}, TypeError, "did you mean 'walltime'"),
        ({"gpus": 1, "namespace": "x"}, TypeError, "no option 'namespace'"),
        ({"gpus": 3, "gpus_per_node": 2}, ValueError, "gpus must be a multiple of gpus_per_node"),
        ({"gpus": 2, "gpus_per_node": 2, "cores": 1}, ValueError, "cores must be an integer of at least 2"),
        ({"gpus": 2, "workers": 3}, ValueError, "workers must be a multiple of gpus"),
        ({"gpus": 3, "workers": 6, "gpus_per_node": 2}, ValueError, "each job brings 2, not 3 in all"),
        ({"gpus": 2, "processes": 2}, TypeError, "gpus_per_node= instead"),
        ({"gpus": 0, "gpus_per_node": 2}, ValueError, "leave out gpus_per_node"),
        ({"gpus": 0, "workers": 6, "cores": 4}, ValueError, "each job brings 4"),
        ({"memory": "lots"}, ValueError, "memory must be a size"),
        ({"memory": 16}, ValueError, "such as '16GB'"),
        ({"env": {"A B": "c"}}, ValueError, "'A B' cannot name one"),
        ({"job_script_prologue": "module load gcc"}, ValueError, "must be a list of lines"),
        ({"worker_extra_args": ["--resources A=1"]}, ValueError, "one item for each argument"),
        ({"worker_extra_args": ["--lifetime", "1h"]}, ValueError, "take no --lifetime"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        cluster(**options)
    assert not jobs()


def test_away_from_a_login_node(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="sbatch is not on the PATH"):
        patch.setenv("PATH", "")
        cluster(gpus=1)


FIRST_CLUSTER = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
import distrag
distrag.cluster("slurm", interface="lo").close()
assert "dask_jobqueue" in sys.modules
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


def test_ctrl_c_still_interrupts():
    finished = subprocess.run([sys.executable, "-c", FIRST_CLUSTER], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr


def submit(tmp_path, *arguments):
    """The exit status and the output of the job."""
    command = ["sbatch", "--wait", "--output=job.log", *arguments]
    return subprocess.run(command, check=False, timeout=300).returncode, (tmp_path / "job.log").read_text()


def test_the_sbatch_script_on_two_nodes(tmp_path):
    (tmp_path / "my analysis.py").write_text(
        "import os, runpy\n"
        "from distributed import Client\n"
        "with Client() as client:\n"
        "    print(client.scheduler.address, sorted(client.run(os.getenv, 'SLURMD_NODENAME').values()))\n"
        f"runpy.run_path({str(RECIPES / 'demo.py')!r}, run_name='__main__')\n"
    )
    arguments = ["--gres=none", "--cpus-per-task=1", RECIPES / "job.sbatch", "my analysis.py", "--events", "700"]
    status, log = submit(tmp_path, *arguments)
    assert status == 0, log
    assert re.search(r"tls://127.0.0.1:\d+ \['node1', 'node2'\]", log), log
    workload.assert_printed(log, 700)
    assert not list(tmp_path.glob(".distrag-*"))


def test_the_sbatch_script_s_gpu_workers(tmp_path):
    """A module that takes dask-cuda's place shows the command, and then fails as a worker may."""
    (tmp_path / "dask_cuda").mkdir()
    (tmp_path / "dask_cuda" / "__init__.py").touch()
    (tmp_path / "dask_cuda" / "cli.py").write_text(
        "import os, sys\n"
        "sys.exit(f\"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ['DASK_DISTRAG__READ_THREADS']} {sys.argv[1:]}\")"
    )
    assert "to start at" in subprocess.check_output(
        ["sbatch", "--test-only", RECIPES / "job.sbatch", "analysis.py"], stderr=subprocess.STDOUT, text=True
    )
    status, log = submit(tmp_path, RECIPES / "job.sbatch", "analysis.py")
    assert status == 1 and "the workers did not start" in log, log
    commands = re.findall(r"^0,1,2,3 8 (\[.*\])$", log, re.MULTILINE)
    assert len(commands) == 2, log

    from dask_cuda.cli import worker

    parsed = worker.make_context("worker", ast.literal_eval(commands[0])).params
    assert (parsed["protocol"], parsed["memory_limit"], parsed["scheduler"]) == ("tls", "32768MiB", None)
