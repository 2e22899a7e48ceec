"""The result of a search or comparison, as sentences, tables, plots and an HTML report."""
