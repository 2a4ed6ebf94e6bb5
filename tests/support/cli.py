import pytest

from attntune.cli.app import main


def invoke(capsys, *arguments):
    """Runs the command line in this process; gives its exit status, stdout and stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return (exit_info.value.code or 0, *capsys.readouterr())
