"""`attntune dashboard`."""

import errno
import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.cli.options import ExistingResultsOption, TableOption
from attntune.cli.output import say, show
from attntune.dispatch.table import DispatchTable
from attntune.errors import InputError
from attntune.store.folder import now

# How the pages learn what to show.
RESULTS_VARIABLE, TABLE_FILE_VARIABLE = "_ATTNTUNE_DASHBOARD_RESULTS", "_ATTNTUNE_DASHBOARD_TABLE"

_ADDRESS = "127.0.0.1"
_USUAL_PORTS = range(8501, 8521)
# As flags, these outrank the user's Streamlit settings and environment.
_SETTINGS = {
    "server.address": _ADDRESS,
    "server.baseUrlPath": "",
    "server.headless": True,
    "server.enableCORS": True,
    "server.allowedHosts": [_ADDRESS, "localhost"],
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "logger.hideWelcomeMessage": True,
    "logger.level": "warning",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,
    "theme.light.primaryColor": "#0B6FB0",
    "theme.dark.primaryColor": "#1F86CC",
}


def dashboard(
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=65535,
            help="The port. The default is the first free one from 8501.",
        ),
    ] = None,
    table: TableOption = None,
    results: ExistingResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Show what is fast, why, and what changed, in a browser. Needs no GPU.

    It prints its address, and Ctrl-C stops it. The server listens only on 127.0.0.1, and makes no
    outside request. To see it from another machine, forward the port with
    `ssh -L 8501:127.0.0.1:8501 HOST`.
    """
    table_file = _file_of(table) if table else ""
    free_port = _free_port(port)
    os.environ[RESULTS_VARIABLE] = str(results.absolute())
    os.environ[TABLE_FILE_VARIABLE] = str(table_file)
    _warm_up(results.absolute())
    _serve(free_port)


def _free_port(wanted: int | None) -> int:
    reason = ""
    for port in _USUAL_PORTS if wanted is None else (wanted,):
        try:
            socket.create_server((_ADDRESS, port)).close()
            return port
        except OSError as error:
            busy = error.errno == errno.EADDRINUSE
            reason = "is in use" if busy else f"cannot be used ({error.strerror})"
    raise InputError(f"Port {port} {reason}. Choose another with --port.")


def _warm_up(results: Path) -> None:
    """Loads pandas, Plotly and the newest runs, for which the first page would otherwise wait."""
    from attntune.analysis.suites import Filters, select
    from attntune.analysis.views.overview import overview
    from attntune.store.catalog import Catalog

    list(overview(select(Catalog(results), Filters()), now()))


def _serve(port: int) -> None:
    from streamlit import net_util
    from streamlit.web import bootstrap

    # When a page of another origin connects, Streamlit asks an outside service for this machine's
    # address, and no setting stops it. A server on the loopback address has no other.
    for lookup in ("get_external_ip", "get_internal_ip"):
        setattr(net_util, lookup, lambda: None)

    flags = {name.replace(".", "_"): value for name, value in _SETTINGS.items()}
    flags["server_port"] = port
    bootstrap.load_config_options(flags)
    show(f"Dashboard: http://{_ADDRESS}:{port}")
    say("Ctrl-C stops it.")
    bootstrap.run(str(paths.DASHBOARD / "app.py"), False, [], flags)


def _file_of(table: Path) -> Path:
    path = DispatchTable.load(table).path.absolute()
    return paths.table_in(path) if path.is_dir() else path
