"""An unchanged program under a real Slurm of two nodes."""

import os
import subprocess
import sys

import pytest
from conftest import HELLO, greeting, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0(10.77.0.1)
SlurmUser=root
AuthInfo=socket={own}/munge
DebugFlags=NO_CONF_HASH
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=gpu[0-1] NodeHostname=node[0-1] NodeAddr=10.77.0.1,10.77.0.2 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""

# Runs a command in a terminal, and types $KEYS into it.
IN_TERMINAL = """
import os, pty, sys
keys, typed = os.pipe()
os.write(typed, os.environ["KEYS"].encode())
os.dup2(keys, 0)
sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))
"""


class Slurm:
    """The nodes are called gpu0 and gpu1, and their hosts node0 and node1."""

    def __init__(self, cluster):
        self.hosts, self.folder = cluster.pair(), cluster.folder
        self.set_names("10.77.0.1 node0 gpu0\n10.77.0.2 node1 gpu1")
        subprocess.run(["mungekey", "--create", "--keyfile", self.folder / "munge.key"], check=True)
        # Each host has its own munged, which takes a credential that it sees twice for a replay.
        for host in self.hosts:
            files = [f"--{name}-file={host.files}/munge.{name}" for name in ["pid", "seed", "log"]]
            key, socket = f"--key-file={self.folder}/munge.key", f"--socket={host.files}/munge"
            host.start("munged", "--foreground", "--force", key, socket, *files)
            wait_for((host.files / "munge").exists)
            (host.files / "slurm.conf").write_text(CONFIGURATION.format(folder=self.folder, own=host.files))
        self.start("slurmctld", "-D")
        wait_for(lambda: any(address.endswith(":6817") for address in self.hosts[0].listeners()))
        for number in (0, 1):
            self.start("slurmd", "-D", "-N", f"gpu{number}", on=number)
        wait_for(lambda: self.start("sinfo", "--noheader", "--format=%t %D").finish() == "idle 2\n")

    def set_names(self, lines):
        for host in self.hosts:
            host.set_names(lines)

    def start(self, *command, on=0, **variables):
        return self.hosts[on].start(*command, SLURM_CONF=self.hosts[on].files / "slurm.conf", **variables)

    def run(self, *command, **variables):
        return self.start(*command, **variables).finish()

    def batch(self, options, script, through=()):
        """The output of a batch job, which the command `through` submits."""
        log = self.folder / "batch.log"
        self.run(*through, "sbatch", "--wait", f"--output={log}", *options, "--wrap", script)
        return log.read_text()


@pytest.fixture
def slurm(cluster):
    return Slurm(cluster)


def test_steps_on_one_node_and_on_two(slurm):
    for options in [["-N1"], ["-N2"], ["-N2", "--mpi=pmi2"], ["-N2", "-m", "cyclic"]]:
        assert slurm.run("srun", "-n4", *options, HELLO, "--all-pairs").count(greeting(4)) == 4


def test_rank_0_is_not_on_the_first_node(slurm):
    arbitrary = ["-n3", "-m", "arbitrary", "-w", "gpu1,gpu0,gpu1", HELLO]
    heterogeneous = ["-n2", "-w", "gpu1", HELLO, ":", "-n1", "-w", "gpu0", HELLO]
    for options in [arbitrary, heterogeneous]:
        assert slurm.run("srun", *options).count(greeting(3)) == 3


def test_every_task_learns_which_rank_is_missing(slurm):
    all_but_2 = ["sh", "-c", '[ $SLURM_PROCID = 2 ] || exec "$0"', HELLO]
    job = slurm.start(
        "srun", "-n4", "-m", "arbitrary", "-w", "gpu1,gpu0,gpu1,gpu1", *all_but_2, COLLECTIX_TIMEOUT=3
    )
    assert job.finish(1).count("rank 2 of 4 did not arrive") == 3


def test_node_names_that_do_not_resolve(slurm):
    slurm.set_names("10.77.0.1 node0\n10.77.0.2 node1")
    # From the second host, only the controller knows where the first node is.
    assert slurm.run("srun", "-N2", "-n4", HELLO, on=1).count(greeting(4)) == 4
    without_scontrol = ["env", "PATH=/nowhere", HELLO]
    assert slurm.run("srun", "-N2", "-n4", *without_scontrol).count(greeting(4)) == 4


def test_a_batch_script_is_a_group_of_one_and_can_start_groups(slurm):
    script = f"{HELLO}; {os.environ['COLLECTIX_TEST_COMMAND']} run -n 3 -- {HELLO}; srun {HELLO}"
    output = slurm.batch(["-N2", "-n4"], script)
    assert [output.count(greeting(size)) for size in (1, 3, 4)] == [1, 3, 4], output


@pytest.mark.parametrize(
    "launcher",
    [os.environ["COLLECTIX_TEST_MPICH"], "mpirun.openmpi --allow-run-as-root --map-by node"],
    ids=["MPICH", "Open MPI"],
)
def test_an_mpi_launcher_in_a_batch_script(slurm, launcher):
    output = slurm.batch(["-N2", "-n4", "--ntasks-per-node=2"], f"{launcher} -n 4 {HELLO} --all-pairs")
    assert output.count(greeting(4)) == 4, output


@pytest.mark.parametrize(
    "step", [["-N1", "-n2"], ["-N2", "-n2", "--mpi=pmi2"]], ids=["one node", "two nodes"]
)
def test_a_script_that_a_step_submits_is_a_group_of_one(slurm, step):
    by_task_1 = ["srun", *step, "sh", "-c", '[ $SLURM_PROCID = 0 ] || exec "$@"', "sh"]
    assert slurm.batch(["-N1", "-n1"], HELLO, through=by_task_1).endswith(greeting(1))


def test_a_terminal_makes_a_group_of_one_only_with_a_shell_in_it(slurm):
    def in_terminal(*program, keys=""):
        srun = ["srun", "-N1", "-n4", "--pty", *program]
        return slurm.run(sys.executable, "-c", IN_TERMINAL, *srun, KEYS=keys)

    output = in_terminal("bash", "--norc", keys=f"{HELLO}; srun --overlap {HELLO} </dev/null; exit\n")
    assert (output.count(greeting(1)), output.count(greeting(4))) == (1, 4), output
    assert greeting(4) in in_terminal(HELLO)
