"""Plotly figures, as plain dicts: importing Plotly's own classes costs more than a whole report."""
