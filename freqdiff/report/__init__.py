"""What a search found, as sentences, plots and one report."""
