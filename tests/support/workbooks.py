"""Builds XLSX files in memory."""

from io import BytesIO

from openpyxl import Workbook


def build_workbook(*sheets):
    """Return the content of an XLSX file. Each of `sheets` is a list of rows."""
    workbook = Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    stream = BytesIO()
    workbook.save(stream)
    return stream.getvalue()
