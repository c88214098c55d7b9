"""Python in another process."""

import os
import pathlib
import subprocess
import sys

TESTS = pathlib.Path(__file__).parent


def start_python(arguments, cwd, with_jaxops=True, **variables):
    paths = [str(TESTS.parent), str(TESTS)] if with_jaxops else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
    pipe = subprocess.PIPE
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    """What the process printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def run_python(source, cwd, **options):
    return finish(start_python(["-c", source], cwd, **options))
