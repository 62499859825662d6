"""Presentation of results: the self-contained HTML report, plots and text tables."""

from pathlib import Path

from caffe.system.atomic_write import write_text
from faceverify.report.content import Metric, Photos, Report, Result, Table

__all__ = ["REPORT_FILE", "Metric", "Photos", "Report", "Result", "Table", "write_report"]

REPORT_FILE = "report.html"


def write_report(report: Report, file: Path) -> None:
    """Write a report atomically as one HTML file without scripts or external resources.

    The file embeds face images unless `report.photos.crop` is None.

    Parameters
    ----------
    report : Report
        The content. The plots and the error analysis are computed from its results.
    file : Path
        The output path.

    Raises
    ------
    OSError
        If `file` cannot be written.
    """
    from faceverify.report.html import render_report  # slow to load

    write_text(file, render_report(report))
