"""Statistics, reports and exports, from the tables alone."""
