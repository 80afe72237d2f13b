"""What the runtime's tests share."""

import os
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings


def output_of(*scripts, **variables):
    """The words that a new Python prints. The variables are added to its environment."""
    command = [sys.executable, "-W", "ignore", "-c", "".join(map(textwrap.dedent, scripts))]
    environment = os.environ | variables
    return subprocess.check_output(command, text=True, timeout=120, env=environment).split()


def start_child(task):
    """Fork a process that exits with 0 if `task` returns. One that hangs is ended."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return child
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    try:
        task()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
