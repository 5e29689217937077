"""The row types of the result tables. Each field of a row type is the one definition of a column.

The Arrow schemas, the titles in reports and docs/reference/columns.md all follow from these fields.
"""

from sweep.columns.evals import AnswerRow, EvalRow
from sweep.columns.points import PointRow, RequestRow, SampleRow
from sweep.columns.server import BootRow, ServerRow

__all__ = ["AnswerRow", "BootRow", "EvalRow", "PointRow", "RequestRow", "SampleRow", "ServerRow"]
