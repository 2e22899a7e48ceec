"""The record: the ledger that resuming reads, and its mirror in MLflow."""
