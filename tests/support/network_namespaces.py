"""A Dask cluster whose nodes are network namespaces on a bridge, with no route to anything else.

It needs root, iproute2 and util-linux. The workers cannot see the test's working directory.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SCHEDULER_PORT = 8786


def _run_ip_command(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def _kill_process_group(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class NamespaceCluster(ExitStack):
    """The nodes `scheduler` and `client` exist from the start, and each worker adds another.

    Attributes:
        address: The scheduler's address.
        directory: A temporary directory with the certificate and each node's log.
        environment: The environment variables of every process.
        processes: The last process that was started on each node.
    """

    def __init__(self, *, use_tls=True, comm_timeout=12):
        """Start the scheduler. Dask detects a lost peer after `comm_timeout` seconds."""
        super().__init__()
        self._namespace_prefix = f"hs{secrets.token_hex(3)}"
        self._switch_namespace = self._get_namespace("switch")
        self._ip_addresses = {}
        self._protocol = "tls" if use_tls else "tcp"
        self.processes = {}
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.environment = os.environ | {
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": f"{comm_timeout}s",
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": f"{comm_timeout}s",
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            # Otherwise the self-monitoring of dozens of idle workers would occupy a whole core.
            "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
            "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
            "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
        }
        self.environment.pop("PYTHONPATH", None)
        try:
            self._create_namespace("switch")
            _run_ip_command(f"-n {self._switch_namespace} link add hub up type bridge")
            if use_tls:
                self._configure_tls()
            self.add_node("client")
            scheduler_ip = self.add_node("scheduler")
            self.address = f"{self._protocol}://{scheduler_ip}:{SCHEDULER_PORT}"
            self.start_scheduler()
        except BaseException:
            self.close()
            raise

    def _configure_tls(self):
        """Create a self-signed certificate, and make every Dask role use it."""
        key_path = self.directory / "key.pem"
        certificate_path = self.directory / "certificate.pem"
        command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
        subprocess.run(
            [*command.split(), "-keyout", key_path, "-out", certificate_path],
            check=True,
            capture_output=True,
        )
        comm_settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate_path}
        for role in ("SCHEDULER", "WORKER", "CLIENT"):
            comm_settings[f"TLS__{role}__KEY"] = key_path
            comm_settings[f"TLS__{role}__CERT"] = certificate_path
        for name, value in comm_settings.items():
            self.environment[f"DASK_DISTRIBUTED__COMM__{name}"] = str(value)

    def _get_namespace(self, node):
        return self._namespace_prefix + node

    def _create_namespace(self, node):
        namespace = self._get_namespace(node)
        _run_ip_command(f"netns add {namespace}")
        self.callback(_run_ip_command, f"netns delete {namespace}")
        _run_ip_command(f"-n {namespace} link set lo up")
        return namespace

    def add_node(self, node):
        """Create a namespace that is connected to the bridge, and return its IP address."""
        namespace = self._create_namespace(node)
        ip_address = f"10.77.0.{len(self._ip_addresses) + 1}"
        self._ip_addresses[node] = ip_address
        _run_ip_command(
            f"-n {namespace} link add eth0 type veth peer name {node} "
            f"netns {self._switch_namespace}"
        )
        _run_ip_command(f"-n {namespace} address add {ip_address}/24 dev eth0")
        _run_ip_command(f"-n {namespace} link set eth0 up")
        self.connect_node(node)
        return ip_address

    def connect_node(self, node):
        _run_ip_command(f"-n {self._switch_namespace} link set {node} master hub up")

    def disconnect_node(self, node):
        """Drop the node's packets without notifying either side."""
        _run_ip_command(f"-n {self._switch_namespace} link set {node} nomaster")

    def start_process(self, node, *command, environment=None, **popen_options):
        """Start a command on a node, with `environment` added to the cluster's variables."""
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._get_namespace(node), *map(str, command)],
            env=self.environment | (environment or {}),
            start_new_session=True,
            text=True,
            **popen_options,
        )
        self.processes[node] = process
        self.callback(_kill_process_group, process)
        return process

    def _get_log_path(self, node):
        return self.directory / f"{node}.log"

    def _start_dask_process(self, node, *arguments, environment=None):
        ip_address = self._ip_addresses[node]
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            f"--host={ip_address}",
            f"--protocol={self._protocol}",
            "--no-dashboard",
            f"--dashboard-address={ip_address}:0",
        ]
        if not REPOSITORY_ROOT.is_relative_to(Path.cwd()):
            # An empty file system hides the working directory, in a private mount namespace.
            mount_script = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", mount_script, Path.cwd(), *command]
        with self._get_log_path(node).open("a") as log_file:
            self.start_process(
                node,
                *command,
                environment=environment,
                stdout=log_file,
                stderr=log_file,
                cwd=self.directory,
            )

    def start_scheduler(self):
        self._start_dask_process("scheduler", "scheduler", f"--port={SCHEDULER_PORT}")

    def start_worker(self, node, thread_count=1, environment=None):
        """Add a node, and start a Dask worker on it."""
        self.add_node(node)
        self._start_dask_process(
            node,
            "worker",
            self.address,
            f"--nthreads={thread_count}",
            "--no-nanny",
            f"--name={node}",
            environment=environment,
        )

    def wait_for_workers(self, *nodes):
        """Wait until the workers on these nodes have registered with the scheduler."""
        deadline = time.monotonic() + 60 + 5 * len(nodes)
        for node in nodes:
            log_path = self._get_log_path(node)
            while "Registered to" not in log_path.read_text():
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)

    def start_run(self, *overrides):
        """Start a training run on the client's node, with its output in a pipe."""
        command = [sys.executable, "-m", "hybrid_search.run", *overrides, f"cluster={self.address}"]
        return self.start_process(
            "client", *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def kill_process(self, node):
        """Kill the process group of the last process that was started on the node."""
        _kill_process_group(self.processes[node])
