"""The row types of the result tables. Each field of a row type is the one definition of a column.

The Arrow schemas, the titles in reports and the tables in docs/results.md all follow from these fields.
"""
