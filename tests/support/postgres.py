"""A real PostgreSQL for tests, on a free loopback port."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from support.servers import eventually, free_port

PASSWORD = "s3cret-of-the-tests"


def _programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        pytest.skip("PostgreSQL is not installed")
    return Path(found).resolve().parent


class Postgres:
    def __init__(self):
        self._programs = _programs()
        self.port = free_port()
        self._numbers = itertools.count()
        # It refuses to run as root, and no other user may enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="cag-postgres-"))
        self._launch = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._launch["user"] = "nobody"
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = "-D data -U cag --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        subprocess.run([self._programs / "initdb", *options.split()], check=True, **self._launch)
        self.start()

    def url(self, database):
        return f"postgresql://cag:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        options = f"-D data -F -h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        command = [self._programs / "postgres", *options.split()]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._launch)
        eventually(self._answers)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # SIGTERM would wait for its clients
        self.process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
