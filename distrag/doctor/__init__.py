"""Checks an installation, and says how to mend what is wrong."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from distrag.doctor import checks, remote

__all__ = ["check"]
_INDENT = "\n" + " " * 25


def check(client: Any = None) -> bool:
    """Print the state of this machine, or of the cluster of a `distributed.Client`. True if nothing is wrong."""
    by_process = {"this machine": checks.examine()} if client is None else remote.examine(client)
    alike = defaultdict(list)
    for process, findings in by_process.items():
        alike[tuple(findings)].append(process)
    for shared, processes in alike.items():
        print(*processes, sep="\n")
        for subject, found, remedy in shared:
            lines = [*found.splitlines(), *([f"To mend it: {remedy}."] if remedy else [])]
            print(f"  {'PROBLEM' if remedy else 'ok':9}{subject:14}{_INDENT.join(lines)}")
    problems = sum(finding.remedy is not None for findings in by_process.values() for finding in findings)
    print(f"{problems} problem(s) found." if problems else "No problems found.")
    return not problems
