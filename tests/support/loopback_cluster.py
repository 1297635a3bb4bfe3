"""A Dask scheduler and workers on 127.0.0.1, which need neither root nor a network.

Given a wildcard or `inproc://` address, Dask finds its own address by connecting a UDP socket to a
public one. Every address here is therefore explicit, including that of the HTTP server that Dask
starts even without a dashboard. An audit hook in every process enforces that.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

from helpers import wait_until

LOOPBACK_HOST = "127.0.0.1"

# Python imports `sitecustomize` at start-up. The hook runs before the system call, so the exception
# prevents it. The log is needed because Dask catches some of these exceptions.
_SITECUSTOMIZE_TEMPLATE = """
import socket
import sys


def check_socket_event(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"):
        sock, address = args
        if sock.family not in (socket.AF_INET, socket.AF_INET6) or address is None:
            return
        host = address[0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    with open({log_path!r}, "a") as log_file:
        print(host, file=log_file)
    if host != {allowed_host!r}:
        raise PermissionError(f"{{event}} for {{host!r}}, which is not the loopback address")


sys.addaudithook(check_socket_event)
"""


class LoopbackCluster(ExitStack):
    """A running cluster with one thread for each worker. Closing it kills its processes.

    Attributes:
        address: The scheduler's address.
        environment: The environment variables for a client process, which install the audit hook.
        worker_directories: The working directory of each worker.
    """

    def __init__(self, directory, worker_count):
        super().__init__()
        self._directory = directory
        self._host_log_path = directory / "hosts.log"
        hook_directory = directory / "audit_hook"
        hook_directory.mkdir()
        hook_source = _SITECUSTOMIZE_TEMPLATE.format(
            log_path=str(self._host_log_path), allowed_host=LOOPBACK_HOST
        )
        (hook_directory / "sitecustomize.py").write_text(hook_source)
        self.environment = os.environ | {
            "PYTHONPATH": str(hook_directory),
            "DASK_TEMPORARY_DIRECTORY": str(directory),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        worker_names = [f"worker_{index}" for index in range(worker_count)]
        self.worker_directories = [directory / name for name in worker_names]
        try:
            self.address = self._start_scheduler()
            workers = {name: self._start_worker(name) for name in worker_names}
            for name, process in workers.items():
                self._wait_for_log_message(name, process, "Registered to")
        except BaseException:
            self.close()
            raise

    def read_used_hosts(self):
        """Return every host that a process tried to bind to, connect to or resolve."""
        return set(self._host_log_path.read_text().splitlines())

    def _start_scheduler(self):
        address_path = self._directory / "scheduler.json"
        process = self._start_dask_process(
            "scheduler", "scheduler", "--port=0", f"--scheduler-file={address_path}"
        )
        self._wait_for_log_message("scheduler", process, "Scheduler at")
        wait_until(lambda: address_path.exists() and address_path.read_text().endswith("\n}"))
        return json.loads(address_path.read_text())["address"]

    def _start_worker(self, name):
        return self._start_dask_process(name, "worker", self.address, "--nthreads=1", "--no-nanny")

    def _start_dask_process(self, name, *arguments):
        working_directory = self._directory / name
        working_directory.mkdir()
        network_options = [
            f"--host={LOOPBACK_HOST}",
            "--protocol=tcp",
            "--no-dashboard",
            f"--dashboard-address={LOOPBACK_HOST}:0",
        ]
        with (self._directory / f"{name}.log").open("w") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *network_options],
                cwd=working_directory,
                env=self.environment,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.callback(kill_process_group, process)
        return process

    def _wait_for_log_message(self, name, process, message):
        log_path = self._directory / f"{name}.log"
        wait_until(lambda: message in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()


def kill_process_group(process):
    """Kill the group that `process` leads, unless `process` has already exited."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
