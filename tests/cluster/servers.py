"""Real SLURM and a real S3 server, for `make test-cluster`. They expect the namespaces of tools/isolated."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

NODES = "node1", "node2"
ADDRESSES = {"head": "10.78.0.1", "node1": "10.78.0.2", "node2": "10.78.0.3"}
S3_VARIABLES = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "*",
    "no_proxy": "*",
}

# Tasks are bound to real cores. A "GPU" is a name for /dev/null, which SLURM hands out like any other.
_SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=threads
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=node[1-2] CPUs=2 Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def output(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wait_until(condition, explain, within_s=180):
    """`explain` returns what to show if the condition never holds."""
    deadline = time.monotonic() + within_s
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


@contextmanager
def daemon(log, *arguments):
    with log.open("a") as file:
        process = subprocess.Popen(list(map(str, arguments)), stdout=file, stderr=file, cwd=log.parent)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def slurm_cluster(folder):
    """Run a controller here and two nodes, each with its own host name and network. SLURM_CONF must be in `folder`."""
    _connect_nodes(folder)
    (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused. The v2 plug-in would ask systemd for one.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    for index in range(4):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    output("mkdir", "/run/munge", folder / "state")
    output("mungekey", f"--keyfile={folder}/munge.key")

    def logs():
        return "".join(f"\n{path.name}:\n{path.read_text()}" for path in folder.glob("*.log"))

    with ExitStack() as stack:
        munge_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "seed")]
        stack.enter_context(daemon(folder / "munged.log", "munged", "--foreground", "--force", *munge_files))
        wait_until(lambda: subprocess.run(["munge", "-n"], capture_output=True).returncode == 0, logs, 30)
        stack.enter_context(daemon(folder / "slurmctld.log", "slurmctld", "-D"))
        for node in NODES:
            on_node = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts", "sh", "-c"]
            stack.enter_context(daemon(folder / f"{node}.log", *on_node, f"hostname {node} && exec slurmd -D"))
        wait_until(lambda: output("sinfo", "--noheader", "--format=%D %t") == "2 idle", logs, 60)
        yield


def _connect_nodes(folder):
    output("hostname", "head")
    hosts = {"localhost": "127.0.0.1", **ADDRESSES}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
    output("mount", "--bind", folder / "hosts", "/etc/hosts")
    commands = ["link add switch up type bridge", f"address add {ADDRESSES['head']}/24 dev switch"]
    for node in NODES:
        commands += [
            f"netns add {node}",
            f"link add to-{node} up master switch type veth peer name eth0 netns {node}",
            f"-n {node} address add {ADDRESSES[node]}/24 dev eth0",
            f"-n {node} link set eth0 up",
            f"-n {node} link set lo up",
        ]
    for command in commands:
        output("ip", *command.split())


class SeaweedFS:
    """An S3 server that checks signatures, and keeps its data over a restart."""

    def __init__(self, folder):
        self._folder = folder
        self._running = ExitStack()
        credentials = {"accessKey": "test", "secretKey": "test"}
        identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        flags = ["-dir=/tmp", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=100MiB"]
        flags += ["-master.electionTimeout=1s", "-s3", "-s3.config=/tmp/s3.json", "-s3.port.iceberg=0"]
        # It puts sockets with fixed names in /tmp, so its folder is mounted there. That may hide its own program.
        in_folder = 'exec 3<"$(command -v weed)"; mount --bind . /tmp; exec /proc/self/fd/3 server "$@"'
        arguments = ["unshare", "--mount", "sh", "-ec", in_folder, "sh", *flags]
        self._running.enter_context(daemon(self._folder / "weed.log", *arguments))

    def kill(self):
        self._running.close()

    def log(self):
        return (self._folder / "weed.log").read_text()
