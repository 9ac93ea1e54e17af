"""`status`."""

import msgspec
from rich.console import Console
from rich.table import Table

from expertmesh.cli.client import Client


def show_status(url: str, api_key: str | None, as_json: bool) -> None:
    status = Client(url, api_key).status()
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(status)).decode())
        return
    table = Table("worker", "pid", "cpus", "version", "details", box=None, pad_edge=False)
    for worker in status.workers:
        details = " ".join(f"{name}={value}" for name, value in worker.details.items())
        table.add_row(worker.id, str(worker.pid), ",".join(map(str, worker.cpus)), worker.version, details)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{status.model} ({status.precision})\n")
    console.print(table)
